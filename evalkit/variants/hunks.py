"""The hunks of a change, the search among them as real draws, and the record that `blame.json` holds."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.fingerprint import is_suite_file, printable
from evalkit.records.base import Record, fingerprint
from evalkit.records.run import Cost, Finding
from evalkit.records.settings import Suite, Tree
from evalkit.records.wording import because, counted, listed
from evalkit.store.redaction import redact
from evalkit.store.settings import SETTINGS_FILE
from evalkit.variants.experiment import Drawn, Experiment
from evalkit.variants.search import Applied, Search, Seen
from evalkit.variants.variant import Content, Variant, changed_paths

# In these, neighbouring lines are separate rules, and either can be undone without the other.
_PROSE = (".md", ".txt", ".prompt")
_MOST_LINES_SPLIT = 20
_LARGEST_SPLIT = 2**20
_RELIABLE = 0.9
_ALIKE_IF_MOVED = 0.5


class HunkEvidence(Record, frozen=True, kw_only=True):
    """The passes and draws of a case under two partial changes that differ only in the hunk."""

    case_id: str
    kept: tuple[int, int]
    undone: tuple[int, int]


class Hunk(Record, frozen=True, kw_only=True, omit_defaults=False):
    """A part of a change.

    Attributes:
        file: Its path from the top of the repository.
        line: Where it starts in the working tree's file, from 1.
        text: Its removed lines, each after a `-`, and its added lines, each after a `+`.
        cases: The cases that it makes fail.
        only_with: The places, as FILE:LINE, of the hunks without which it breaks nothing.
    """

    file: str
    line: int
    text: str
    cases: list[str] = []
    only_with: list[str] = []
    evidence: list[HunkEvidence] = []

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class Blame(Record, frozen=True, kw_only=True, omit_defaults=False):
    """The content of `blame.json`.

    Attributes:
        hunks: Those that were shown to cause the regression. It is empty if none was.
        unexplained: The cases that regressed, and for which no hunk could be named.
        searched: How many hunks the change has.
    """

    base: str
    conclusion: str
    hunks: list[Hunk]
    unexplained: list[str]
    searched: int
    draws: int
    cost: Cost
    caveats: list[str]
    findings: list[Finding]


@dataclass(frozen=True)
class _Edit:
    """What undoes a hunk: these `old` lines in place of lines `start` to `stop`, or with None the base's whole file."""

    path: Path
    start: int = 0
    stop: int = 0
    old: list[bytes] | None = None


class Change:
    """How the working tree differs from a commit, as hunks that can be undone one by one.

    Args:
        base: A copy of the commit.
        suite: The working tree's suite. Its own files score every variant, so only its settings are part of a change.
    """

    def __init__(self, base: Tree, suite: Suite) -> None:
        self._base = base
        self._lines: dict[Path, list[bytes]] = {}
        own = {(suite.folder / name).resolve() for name in (suite.settings.cases, suite.settings.labels or ".")}
        paths = [path for path in changed_paths(base.repository, base.commit) if path not in own]
        paths = [path for path in paths if path.name == SETTINGS_FILE or not is_suite_file(path)]
        self._origins = self._moves(paths)
        moved_away = set(self._origins.values())
        found = [pair for path in paths if path not in moved_away for pair in self._hunks_of(path)]
        self.hunks = [hunk for hunk, _ in found]
        self._edits = [edit for _, edit in found]

    def variant(self, applied: Applied) -> Variant:
        """The working tree with every other hunk undone."""
        files: dict[Path, Content] = {}
        lines = {path: list(own) for path, own in self._lines.items()}
        for index, edit in reversed(list(enumerate(self._edits))):
            if index in applied:
                continue
            if edit.old is None and (origin := self._origins.get(edit.path)):
                # A move comes before its file's edits, so those have been undone by now.
                content, before = b"".join(lines[edit.path]), self._before(origin)
                files |= {edit.path: None, origin: before if content == before.read_bytes() else content}
            elif edit.old is None:
                files[edit.path] = before if _is_file(before := self._before(edit.path)) else None
            else:
                lines[edit.path][edit.start : edit.stop] = edit.old
                files[edit.path] = b"".join(lines[edit.path])
        name = f"{len(applied)} of {counted(len(self.hunks), 'hunk')} {fingerprint(sorted(applied))[:6]}"
        return Variant(name=name, files=files)

    def _before(self, path: Path) -> Path:
        return self._base.root / path.relative_to(self._base.repository)

    def _name(self, path: Path) -> str:
        return printable(str(path.relative_to(self._base.repository)))

    def _moves(self, paths: list[Path]) -> dict[Path, Path]:
        """Where each moved text file came from. Git would not say, for one that is untracked."""
        gone = {path: _words(self._before(path)) for path in paths if not _is_file(path)}
        added = {path: _words(path) for path in paths if gone and not _is_file(self._before(path))}
        pairs = [
            (share, path.name == origin.name, path, origin)
            for (path, new), (origin, old) in product(added.items(), gone.items())
            if new and (share := 2 * len(new & old) / (len(new) + len(old))) >= _ALIKE_IF_MOVED
        ]
        origins: dict[Path, Path] = {}
        for *_, path, origin in sorted(pairs, reverse=True):
            is_same_mode = os.access(self._before(origin), os.X_OK) == os.access(path, os.X_OK)
            if is_same_mode and path not in origins and origin in gone:
                origins[path] = origin
                del gone[origin]
        return origins

    def _hunks_of(self, path: Path) -> Iterator[tuple[Hunk, _Edit]]:
        origin = self._origins.get(path, path)
        name, before = self._name(path), self._before(origin)
        if origin != path:
            yield Hunk(file=name, line=1, text=f"The file was moved from {self._name(origin)}."), _Edit(path)
        old, new = _text_lines(before), _text_lines(path)
        if old is None or new is None or os.access(before, os.X_OK) != os.access(path, os.X_OK):
            if _content(before) != _content(path):
                what = "changed" if _is_file(before) and _is_file(path) else "added" if _is_file(path) else "deleted"
                text = _shown(old or [], new or []) if old != new and what != "changed" else ""
                yield Hunk(file=name, line=1, text=text or f"The file was {what}."), _Edit(path)
            return
        self._lines[path] = new
        for tag, old_start, old_stop, start, stop in SequenceMatcher(None, old, new).get_opcodes():
            if tag == "equal":
                continue
            for removed, added in _pieces(old[old_start:old_stop], new[start:stop], path.suffix in _PROSE):
                hunk = Hunk(file=name, line=start + 1, text=_shown(removed, added))
                yield hunk, _Edit(path, start, start := start + len(added), removed)


def _is_file(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _content(path: Path) -> object:
    if path.is_symlink():
        return path.readlink()
    return (path.read_bytes(), os.access(path, os.X_OK)) if path.is_file() else None


def _text_lines(path: Path) -> list[bytes] | None:
    """None for what can be undone only as a whole: a link, or a file that is missing, binary or very large."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_SPLIT:
        return None
    content = path.read_bytes()
    return None if b"\0" in content else content.splitlines(keepends=True)


def _words(path: Path) -> set[bytes]:
    return set(b"".join(_text_lines(path) or []).split())


def _pieces(removed: list[bytes], added: list[bytes], is_prose: bool) -> list[tuple[list[bytes], list[bytes]]]:
    count, lines = max(len(removed), len(added)), [*removed, *added]
    is_even = len(removed) == len(added) or not (removed and added)
    # A last line with no line break would run into whatever was put after it.
    if is_prose and is_even and count <= _MOST_LINES_SPLIT and all(line.endswith(b"\n") for line in lines):
        return [(removed[index : index + 1], added[index : index + 1]) for index in range(count)]
    return [(removed, added)]


def _shown(removed: list[bytes], added: list[bytes]) -> str:
    """Redacted before the signs go in, or a key that spans lines would not be recognised."""
    sides = (("-", removed), ("+", added))
    texts = ((sign, redact(b"".join(lines).decode(errors="replace"))) for sign, lines in sides)
    return "\n".join(sign + line for sign, text in texts for line in text.splitlines())


class _Drawer:
    """What turns the draws of partial changes into passes and fails.

    A crash is a failure only if the whole change crashes in that way too. Any other means that the partial change does
    not hold together, which says nothing about its hunks.
    """

    def __init__(self, trial: Experiment, change: Change) -> None:
        self._trial, self._change = trial, change
        self._whole = frozenset(range(len(change.hunks)))
        self._crashes: set[tuple[str, str]] = set()
        self.draws = 0
        self.last_errors: dict[Applied, str] = {}

    async def __call__(self, applied: Applied, counts: Mapping[str, int]) -> dict[str, Seen]:
        variant = self._change.variant(applied)
        drawn = await self._trial.draw(variant, counts)
        self.draws += len(drawn)
        if applied == self._whole:
            self._crashes |= {_crash(each) for each in drawn if each.outcome == "crash"}
        errors = [self._trial.not_running.get(variant.name), *(each.draw.error for each in drawn)]
        self.last_errors[applied] = next(filter(None, errors), "")
        seen: dict[str, Seen] = {}
        # With a score missing, what is left leans towards the failures, which need no judge.
        unscored = {each.draw.case_id for each in drawn if each.outcome == "unscored"}
        for each in drawn:
            failed = each.outcome == "fail" or (each.outcome == "crash" and _crash(each) in self._crashes)
            if (case := each.draw.case_id) not in unscored and (failed or each.outcome == "pass"):
                passes, fails = seen.get(case, Seen())
                seen[case] = Seen(passes + (not failed), fails + failed)
        return seen


def _crash(drawn: Drawn) -> tuple[str, str]:
    """The case, and the kind of error."""
    return drawn.draw.case_id, (drawn.draw.error or "").partition(":")[0]


def blamed(trial: Experiment, change: Change, regressed: Sequence[str], *, base: str, max_draws: int) -> Blame:
    """Search the change for what makes the `regressed` cases fail, or else any other case."""
    drawer = _Drawer(trial, change)
    search = Search(len(change.hunks), drawer, max_draws)
    if change.hunks:
        trial.run(lambda: search.run(regressed, *_by_reliability(trial)))
    hunks = _named(change.hunks, search)
    unexplained = [case for case in search.suspects if case not in search.causes]
    findings = [*trial.findings, *_findings(change, search, drawer, unexplained)]
    if hunks:
        verb = "causes" if len(hunks) == 1 else "cause"
        opening = f"{len(hunks)} of {counted(len(change.hunks), 'hunk')} {verb} the regression"
        conclusion = f"{opening}: {listed([hunk.place for hunk in hunks])}."
    elif not change.hunks:
        conclusion = f"Not found: no file of the agent differs from {base}."
    elif unexplained:
        conclusion = f"Not found: {listed(unexplained)} regressed, but no hunk was shown to be the cause."
    elif any(each.level == "error" or each.code in ("spend_cap", "out_of_draws") for each in findings):
        conclusion = "Not found: the search was cut short."
    else:
        conclusion = f"Not found: no case was shown to do worse with the change than at {base}."
    return Blame(
        base=base,
        conclusion=conclusion,
        hunks=hunks,
        unexplained=unexplained,
        searched=len(change.hunks),
        draws=drawer.draws,
        cost=trial.cost,
        caveats=trial.caveats,
        findings=findings,
    )


def _by_reliability(trial: Experiment) -> tuple[list[str], list[str]]:
    """The cases that main nearly always passes, and the others, whose failures take many draws to read."""
    baseline = trial.setup.suite.baseline
    checks = {case: entry.checks for case, entry in baseline.cases.items()} if baseline else {}
    flaky = {case for case, passes in checks.items() if sum(passes) < _RELIABLE * len(passes)}
    ids = [case.id for case in trial.setup.cases]
    return [case for case in ids if case not in flaky], [case for case in ids if case in flaky]


def _named(hunks: list[Hunk], search: Search) -> list[Hunk]:
    evidence: dict[int, list[HunkEvidence]] = defaultdict(list)
    partners: dict[int, list[set[int]]] = defaultdict(list)
    for case, cause in search.causes.items():
        for contrast in search.contrasts(case, cause):
            kept, undone = search.seen[case][contrast.kept], search.seen[case][contrast.undone]
            counts = {"kept": (kept.passes, sum(kept)), "undone": (undone.passes, sum(undone))}
            evidence[contrast.hunk].append(HunkEvidence(case_id=case, **counts))
            partners[contrast.hunk].append(set(cause.hunks) - {contrast.hunk} if cause.together else set())
    return [
        replace(
            hunks[index],
            cases=[each.case_id for each in evidence[index]],
            only_with=[hunks[other].place for other in sorted(set.intersection(*partners[index]))],
            evidence=evidence[index],
        )
        for index in sorted(evidence)
    ]


def _findings(change: Change, search: Search, drawer: _Drawer, unexplained: list[str]) -> Iterator[Finding]:
    for applied, name in ((search.whole, "The change"), (frozenset[int](), "With every hunk undone, the agent")):
        lacking = [case for case, broken in search.not_running.items() if applied in broken]
        if lacking and not search.causes:
            has_none = not any(applied in seen for seen in search.seen.values())
            message = because(f"{name} gave no score on {listed(lacking)}", drawer.last_errors[applied])
            yield Finding(code="no_scores", level="error" if has_none else "warning", message=message, case_ids=lacking)
    for case in unexplained:
        places = [change.hunks[index].place for index in search.suspects[case]]
        where = f"; it may lie among {listed(places)}" if places else ""
        why = " Some partial changes did not run." if search.not_running[case] else ""
        message = f'The cause of the regression of "{case}" was not found{where}.{why}'
        yield Finding(code="cause_not_found", level="warning", message=message, case_ids=[case])
    if search.is_out_of_draws:
        message, remedy = "The search ran out of draws.", "To go on, add --resume and a larger --max-draws."
        yield Finding(code="out_of_draws", level="warning", message=message, remedy=remedy)
