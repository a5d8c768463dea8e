"""Using a saved run again: whether the code behind it has changed, and the run on the suite as it is today."""

import math
import os
import shutil
from datetime import datetime

import msgspec
from msgspec.structs import replace

from evalkit.agents.fingerprint import changed_files, modified_at, snapshot, untracked_names
from evalkit.records.base import fingerprint
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.run import Finding, Run, Snapshot
from evalkit.records.settings import AgentSettings, JudgeSettings, Suite
from evalkit.records.wording import listed
from evalkit.running.checking import ScoringCode
from evalkit.running.setup import RunOptions, RunSetup, unknown_rules
from evalkit.store.git import git_answer, git_paths, top_level
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import RunFolder, SavedRun
from evalkit.store.settings import SETTINGS_FILE

# The keys of `[judge]` and `[user]` that alter no score.
PLUMBING = {"api_key_env", "timeout_s", "max_input_chars", "input_usd_per_million", "output_usd_per_million"}


class Watch:
    """The snapshot of a run under way. It learns which files are the run's own output, and which its checks read.

    A file that changes by the time that the first draw or score is in was written by the run. After that a person may
    have edited it, so it counts as output only if git does not track it and it is not code.
    """

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self.snapshot = take_snapshot(setup.suite, setup.code, setup.cases, judges=setup.judge_names)

    def look(self, *, is_first: bool = False) -> Snapshot:
        suite, code, taken = self._setup.suite, self._setup.code, self.snapshot
        root = suite.agent_folder.resolve()
        untracked = untracked_names(suite.settings.agent or AgentSettings(), root, taken.tracked)
        old = taken.untracked | (taken.tracked if is_first else {})
        # A file that is gone has no time.
        touched = [name for name in {*old, *untracked} if not 0 < modified_at(root / name) < code.started]
        written = [name for name in touched if not (name in old and name.endswith(".py"))]
        self.snapshot = replace(taken, written=sorted({*taken.written, *written}), read=code.all_read())
        return self.snapshot

    def resume(self, saved: SavedRun, folder: RunFolder) -> list[str]:
        """Take over what the earlier run had learnt, and say what changed since."""
        if (before := saved.snapshot) is None:
            suite = self._setup.suite
            names = _modified_since(saved, suite, self.snapshot, folder)
            names += [SETTINGS_FILE] * (modified_at(suite.agent_folder / SETTINGS_FILE) > _began(saved, folder))
            return [listed(names)] if names else []
        # A run that was killed had no last look.
        began, ended = before.taken, max(map(modified_at, (folder.traces, folder.scores)))
        root, is_here = self._setup.suite.agent_folder, before.checkout == self.snapshot.checkout
        late = [name for name in self.snapshot.untracked if is_here and began <= modified_at(root / name) <= ended]
        before = replace(before, written=[*before.written, *(name for name in late if not name.endswith(".py"))])
        self.snapshot = replace(self.snapshot, written=before.written)
        self._setup.code.written.update((root / name).resolve() for name in before.written)
        for reference, names in before.read.items():
            self._setup.code.recalled[reference].update(names)
        return _differences(before, self.snapshot, self._setup.suite, is_live=saved.run.info.live)


def take_snapshot(suite: Suite, code: ScoringCode, cases: list[Case], *, judges: list[str]) -> Snapshot:
    """The code and files from which these cases would be drawn and scored now."""
    settings = suite.settings
    parts: dict[str, object] = {"the [agent] table": settings.agent}
    checks = {check: case.id for case in cases for asserts in case.all_asserts for check in asserts.python}
    for reference, role in suite.scoring_functions.items():
        if reference in checks or (role == "judge" and judges) or role == "simulated user":
            folder = suite.agent_folder if checks.get(reference) in suite.added else suite.folder
            parts[f"the {role} {reference}"] = code.fingerprint(reference, folder)
    if any(case.user for case in cases):
        parts["the [user] table"] = _without_plumbing(settings.simulated_user)
    if judges:
        parts["the [judge] table"] = _without_plumbing(settings.judge)
    if judges and settings.judge and not settings.judge.python:
        from evalkit.scoring.judges.rubric import read_rubric, rubric_files

        rubrics = rubric_files(suite.folder)
        parts |= {f"the rubric of {name}": read_rubric(rubrics[name]) for name in judges if name in rubrics}
    files = snapshot(settings.agent or AgentSettings(), suite.agent_folder)
    return replace(files, parts={name: fingerprint(part) for name, part in parts.items()}, taken=code.started)


def stale(
    saved: SavedRun, suite: Suite, cases: list[Case], *, no_judges: bool = False, folder: RunFolder | None = None
) -> str:
    """What changed behind a saved run, or nothing. A run with no snapshot needs its `folder` to tell."""
    code = ScoringCode(suite)
    now = take_snapshot(suite, code, cases, judges=[] if no_judges else sorted(named_judges(cases)))
    if saved.snapshot is None:
        names = _modified_since(saved, suite, now, folder) if folder else []
        if names and folder and _may_be_foreign(saved, suite, folder):
            # A checkout gives files new times, so there only a difference from the run's commit shows an edit.
            edited = git_answer(
                "diff",
                "--name-only",
                "-z",
                "--end-of-options",
                saved.run.info.commit or "",
                "--",
                cwd=suite.agent_folder,
            )
            root = suite.agent_folder.resolve()
            paths = {(top_level(root) or root) / name for name in (edited or "").split("\0")}
            if edited is not None or _is_newer_copy(saved, suite, folder):
                names = [name for name in names if (root / name).resolve() in paths]
        return listed(names) if names else ""
    changed = _differences(saved.snapshot, now, suite, is_live=saved.run.info.live)
    if (fork := suite.fork) and suite.folder != suite.agent_folder and not saved.run.info.base:
        read = {name for names in saved.snapshot.read.values() for name in names}
        changed += [f"what scores it ({name})" for name in sorted(read) if code.is_edited(name, fork.tree)]
    return " and ".join(changed[-3:])


def _modified_since(saved: SavedRun, suite: Suite, now: Snapshot, folder: RunFolder) -> list[str]:
    """For a run with no snapshot: the files that were modified or deleted after it began, less its own output."""
    root, code = suite.agent_folder.resolve(), ScoringCode(suite)
    began, ended = _began(saved, folder), max(map(modified_at, (folder.traces, folder.scores)))
    output = {name for name in now.untracked if not name.endswith(".py") and modified_at(root / name) <= ended}
    names = {name for name in (now.tracked | now.untracked).keys() - output if modified_at(root / name) > began}
    if commit := saved.run.info.commit:
        options = ("--name-only", "--no-renames", "--diff-filter=D", "--end-of-options", commit, "--")
        gone = git_paths(top_level(root) or root, "diff", *options)
        names |= {os.path.relpath(path, root) for path in gone if not 0 < modified_at(path.parent) <= began}
    if not saved.run.info.live:
        reach = code.at(root).reach(*suite.scoring_functions)
        names &= {*reach.parts, *map(reach.name_of, reach.named_files)}
    return sorted(names - {os.path.normpath(name) for name in (suite.settings.cases, suite.settings.labels or ".")})


def _began(saved: SavedRun, folder: RunFolder) -> float:
    """The start is stored in whole seconds, so this is the latest that it can have been."""
    latest = datetime.fromisoformat(saved.run.info.started).timestamp() + 1 if saved.run.info.started else math.inf
    return min(latest, modified_at(folder.traces) or latest)


def _is_newer_copy(saved: SavedRun, suite: Suite, folder: RunFolder) -> bool:
    """Whether even the suite's own files came after the run, as in a fresh clone."""
    names = (SETTINGS_FILE, suite.settings.cases)
    return all(modified_at(suite.agent_folder / name) > _began(saved, folder) for name in names)


def _may_be_foreign(saved: SavedRun, suite: Suite, folder: RunFolder) -> bool:
    is_in_the_suite = folder.path.resolve().is_relative_to(suite.agent_folder.resolve() / ".evalkit")
    return not is_in_the_suite or _is_newer_copy(saved, suite, folder)


def _unverified(saved: SavedRun, suite: Suite, folder: RunFolder) -> list[Finding]:
    is_reconfigured = modified_at(suite.agent_folder / SETTINGS_FILE) > _began(saved, folder)
    if saved.snapshot or not (is_reconfigured or _may_be_foreign(saved, suite, folder)):
        return []
    message = "This run kept no record of its code, so it cannot be told whether the agent or its checks changed since."
    return [Finding(code="saved_run_unverified", level="warning", message=message, remedy="If so, gate it afresh.")]


def _differences(before: Snapshot, now: Snapshot, suite: Suite, *, is_live: bool) -> list[str]:
    """Recorded traces owe nothing to the agent, so only the files that their checks and judge read count for them."""
    parts = [name for name, value in before.parts.items() if now.parts.get(name, value) != value]
    own = {os.path.normpath(name) for name in (suite.settings.cases, suite.settings.labels or ".")}
    files = [name for name in changed_files(before, now, suite.agent_folder) if name not in own]
    if not is_live:
        read = {name for names in before.read.values() for name in names}
        parts = [name for name in parts if name != "the [agent] table"]
        files = [name for name in files if name in read or (name.rpartition("/")[0] or ".") in read]
    whose = "the agent or what scores it" if is_live else "what scores the traces"
    return [*parts, f"{whose} ({listed(files)})"] if files else parts


def _without_plumbing(settings: JudgeSettings | None) -> object:
    table = msgspec.to_builtins(settings or JudgeSettings())
    # Under --base, a judge that the change brings is named by its absolute path.
    return {key: value for key, value in table.items() if key not in PLUMBING} | {
        "python": table.get("python", "").rpartition("/")[2]
    }


def restated(saved: SavedRun, suite: Suite, cases: list[Case], options: RunOptions) -> Run:
    """The run on today's cases, whose weights, tiers and `critical` flags may have changed."""
    run, source = saved.run, RunFolder(options.saved or "")
    advice = (
        f"new or edited since the saved run; gate it afresh, or check the saved traces with --traces {source.traces}"
    )
    edited = [f"{suite.place(case)}: {advice}" for case in cases if run.fingerprints.get(case.id) != case.fingerprint]
    raise_problems([*unknown_rules(suite, options), *edited])
    if changed := stale(saved, suite, cases, no_judges=options.no_judges, folder=source):
        raise InputError(f"{options.saved}: this run is stale, because {changed} changed since; gate it afresh")
    ids = {case.id for case in cases}
    no_judges = run.info.no_judges or options.no_judges
    found = [*suite.findings, *_unverified(saved, suite, source)]
    return redacted(
        replace(
            run,
            info=replace(
                run.info, suite=options.name, tier=options.tier, no_judges=no_judges, is_partial=bool(options.cases)
            ),
            cases=cases,
            draws=[draw for draw in run.draws if draw.case_id in ids],
            scores=[score for score in run.scores if score.case_id in ids],
            suite_changes=list(suite.changes) or run.suite_changes,
            findings=[*run.findings, *(finding for finding in found if finding not in run.findings)],
        )
    )


def copy_run(saved: SavedRun, suite: Suite, source: RunFolder, folder: RunFolder) -> None:
    """Save the run in `folder`, which may be its own, under the suite's present baseline and rules."""
    if folder.path.resolve() != source.path.resolve():
        folder.forget_run()
        saved = replace(saved, command="gate")
        originals, copies = ([each.traces, each.scores, *each.control_files] for each in (source, folder))
        for original, copy in zip(originals, copies, strict=True):
            if original.exists():
                shutil.copyfile(original, copy)
    folder.write_run(replace(saved, baseline=suite.baseline, policy=suite.settings.policy))
