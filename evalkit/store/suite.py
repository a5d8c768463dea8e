"""Reading a suite's folder, and writing its baseline.

Git cannot merge two changes that add a line at the same place, and GitHub runs no merge driver. So entries that are
added to a baseline go into a folder of their own, an addition, which is read as part of it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import msgspec
from msgspec.structs import replace

from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings, Settings, Suite
from evalkit.records.trace import FrozenTrace
from evalkit.store.cases import read_numbered_cases
from evalkit.store.documents import Reread, read_document, read_lines, stamped, write_lines
from evalkit.store.files import write_atomic
from evalkit.store.git import top_level
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted
from evalkit.store.settings import SETTINGS_FILE, read_settings

BASELINE_FILE = "baseline.json"
FROZEN_FILE = "frozen.jsonl"
REPLAY_FILE = "replay.jsonl"
ADDITIONS_FOLDER = "baseline-additions"
# The files and folders from which coding agents read their rules.
RULES_FILES = (
    "AGENTS.md",
    "CLAUDE.md",
    "GEMINI.md",
    ".cursorrules",
    ".windsurfrules",
    ".clinerules",
    ".claude/CLAUDE.md",
    ".claude/rules",
    ".cursor/rules",
    ".windsurf/rules",
    ".github/copilot-instructions.md",
    ".github/instructions",
)
HISTORY_FILE = "history.jsonl"
LABELLED_FILE = "labelled.jsonl"
LABELS_FILE = "labels.jsonl"
RUBRICS_FOLDER = "rubrics"
# What a suite holds beside its cases and its code, none of which is a part of the agent.
SUITE_NAMES = (
    SETTINGS_FILE,
    BASELINE_FILE,
    FROZEN_FILE,
    REPLAY_FILE,
    ADDITIONS_FOLDER,
    HISTORY_FILE,
    LABELLED_FILE,
    LABELS_FILE,
    RUBRICS_FOLDER,
)


def read_baseline(path: Path | str) -> Baseline:
    """A `baseline.json`, with the additions beside it."""
    return _with_additions(Path(path))[0]


def _with_additions(path: Path) -> tuple[Baseline, dict[str, Path]]:
    """Also the folder of each entry that an addition gave.

    Where two changes measured the same case, the better entry holds, since the merge has the fixes of both. A whole
    baseline that is newer than an addition holds in any case.
    """
    baseline = _read_part(path)
    sources: dict[str, Path] = {}
    parts = {each.parent: _read_part(each) for each in _additions(path)}
    for folder, part in sorted(parts.items(), key=lambda item: item[1].recorded):
        # Another branch may have changed a judge or the simulated user, and recorded the baseline again.
        judge, user = baseline.judge or part.judge, baseline.user or part.user
        if part.user not in (None, user):
            continue
        marks = part.judge.fingerprints if part.judge else {}
        if judge:
            judge = replace(judge, fingerprints=marks | judge.fingerprints)
        entries = {
            case_id: entry
            for case_id, entry in part.cases.items()
            if (
                (old := baseline.cases.get(case_id)) is None
                or old.fingerprint != entry.fingerprint
                or (entry.merit > old.merit and (case_id in sources or part.recorded > baseline.recorded))
            )
            and not (judge and any(judge.fingerprints.get(name) != marks.get(name) for name in entry.judges))
        }
        baseline = replace(baseline, judge=judge, user=user, cases=baseline.cases | entries)
        sources |= dict.fromkeys(entries, folder)
    return baseline, sources


def _additions(path: Path) -> list[Path]:
    """The files of the same name in the additions beside this one."""
    return sorted((path.parent / ADDITIONS_FOLDER).glob(f"*/{path.name}"))


def _read_part(path: Path) -> Baseline:
    with _restorable(path):
        baseline = read_document(path, Baseline)
    raise_problems(
        [
            f'{path} (case "{case_id}"): its lists should have one value for each draw; restore the file from git'
            for case_id, entry in baseline.cases.items()
            if not entry.checks
            or any(len(values) != len(entry.checks) for values in entry.judges.values())
            or any(len(values) not in (0, len(entry.checks)) for values in (entry.cost_usd, entry.latency_s))
        ]
    )
    return baseline


def read_frozen(path: Path) -> Iterable[FrozenTrace]:
    """Each case's traces come from where its baseline entry does."""

    def read() -> Iterator[FrozenTrace]:
        baseline, additions = path.with_name(BASELINE_FILE), _additions(path)
        sources = _with_additions(baseline)[1] if additions and baseline.exists() else {}
        for file in filter(Path.exists, [path, *additions]):
            with _restorable(file):
                traces = read_lines(file, FrozenTrace)
                yield from (trace for trace in traces if sources.get(trace.case_id, path.parent) == file.parent)

    return Reread(read)


def write_addition(folder: Path, added: Baseline, frozen: Iterable[FrozenTrace]) -> Path:
    """Add entries to the suite's baseline, in files that no other change has. Returns their folder."""
    addition = folder / ADDITIONS_FOLDER / f"{added.recorded[:10]}-{token_hex(4)}"
    write_baseline(addition, added, frozen)
    return addition


def write_baseline(folder: Path, baseline: Baseline, frozen: Iterable[FrozenTrace]) -> None:
    """Replace the baseline and its additions. Each case has one line, so that a diff shows which cases moved."""
    write_lines(folder / FROZEN_FILE, frozen)
    table = msgspec.to_builtins(redacted(baseline))
    entries = [b"    %s: %s" % (_spaced(case_id), _spaced(entry)) for case_id, entry in table.pop("cases").items()]
    head = msgspec.json.format(stamped(msgspec.json.encode(table)), indent=2).removesuffix(b"\n}")
    write_atomic(folder / BASELINE_FILE, b'%s,\n  "cases": {\n%s\n  }\n}\n' % (head, b",\n".join(entries)))
    for path in [path for name in (BASELINE_FILE, FROZEN_FILE, REPLAY_FILE) for path in _additions(folder / name)]:
        path.unlink()
        with suppress(OSError):  # A folder stays while it holds anything else.
            os.removedirs(path.parent)


@contextmanager
def _restorable(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        way_out = f"{path}: restore it from git, or delete it and run evalkit baseline"
        raise InputError(*error.problems, way_out) from None


def _spaced(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=0)


def suite_folder(suite: Path | str) -> Path:
    """A suite may be named by its folder or by its `evalkit.toml`."""
    path = Path(suite)
    return path.parent if path.name == SETTINGS_FILE else path


def read_suite(suite: Path | str) -> Suite:
    """Read a suite's settings, cases and baseline. None of the user's code is run.

    Args:
        suite: Its folder, or the `evalkit.toml` in it.

    Raises:
        InputError: With the problems of all its files at once.
    """
    folder = suite_folder(suite)
    if not (folder / SETTINGS_FILE).is_file():
        raise InputError(f"{folder}: no {SETTINGS_FILE} here; name a suite's folder, or make one with evalkit init")
    problems: list[str] = []
    settings, numbered, baseline = Settings(), [], None
    try:
        settings = read_settings(folder / SETTINGS_FILE)
    except InputError as error:
        problems += error.problems
    cases_path = folder / settings.cases
    try:
        numbered = [] if problems and not cases_path.exists() else read_numbered_cases(cases_path)
    except InputError as error:
        problems += error.problems
    try:
        baseline = _baseline_in(folder)
    except InputError as error:
        problems += error.problems
    raise_problems(problems)
    home = folder.absolute()  # a Python agent may change the working directory
    return Suite(
        folder=home,
        agent_folder=home,
        settings=settings,
        cases=[case for _, case in numbered],
        baseline=baseline,
        frozen=read_frozen(home / FROZEN_FILE),
        case_places={case.id: f"{cases_path}:{line}" for line, case in numbered},
    )


def judge_names(cases: list[Case]) -> list[str]:
    return sorted(named_judges(cases))


def _baseline_in(folder: Path) -> Baseline | None:
    return read_baseline(folder / BASELINE_FILE) if (folder / BASELINE_FILE).exists() else None


def repository_root(agent: AgentSettings | None, folder: Path) -> Path:
    """The repository that an agent works in: the one that it names, or else the one that holds the suite's folder."""
    if agent and agent.repository:
        return (folder / agent.repository).resolve()
    return top_level(folder.resolve()) or folder.resolve()
