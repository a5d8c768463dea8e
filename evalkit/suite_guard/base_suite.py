"""`--base`: a change is held to the suite as it was before the change."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.integrations.github.api import ACCEPT_LABEL
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Finding, SuiteChange
from evalkit.records.settings import Settings, Suite
from evalkit.records.wording import counted
from evalkit.scoring.judges.rubric import RUBRICS_FOLDER, rubric_files
from evalkit.store.suite import judge_names, read_suite
from evalkit.suite_guard.changes import suite_changes
from evalkit.suite_guard.file_changes import file_changes
from evalkit.suite_guard.tree import Tree, exported, find_commit, fork_point, repository_of

_HOW_TO_ACCEPT = (
    "Undo that, or if it is meant, gate with --accept-suite-change. "
    f"On GitHub, someone other than the author does so by adding the label {ACCEPT_LABEL}."
)


@contextmanager
def suite_at_base(
    folder: Path, ref: str, *, accept_change: bool = False
) -> Iterator[tuple[Suite, list[SuiteChange], list[Finding]]]:
    """The suite to run, how the working tree's differs, and what follows from that. No user code is run here."""
    head = read_suite(folder)
    repository = repository_of(head.folder)
    commit = find_commit(repository, ref)
    with ExitStack() as stack:
        tree = stack.enter_context(exported(repository, commit))
        # What the base gained after the branch left it is not something that the branch removed.
        forked = fork_point(repository, commit)
        fork_tree = tree if forked == commit else stack.enter_context(exported(repository, forked))
        yield _choose(head, tree, fork_tree, accept_change)


def _choose(head: Suite, tree: Tree, fork_tree: Tree, accept: bool) -> tuple[Suite, list[SuiteChange], list[Finding]]:
    try:
        base = tree.suite_before(head)
        if base is None:
            return head, [], [_note(f"There is no suite at the base, {tree.commit[:12]}, so the change's own ran.")]
        before = base if fork_tree is tree else fork_tree.suite_before(head) or base
    except InputError as error:
        if accept:
            return head, [], [_note(f"The base's suite cannot be read, so the change's own ran: {error.problems[0]}")]
        way_out = "the base's suite cannot be read; if this change repairs it, gate with --accept-suite-change"
        raise InputError(*error.problems, way_out) from None
    changes = [*suite_changes(before, head), *file_changes(before, head)]
    if accept:
        return head, changes, [_note("The suite change was accepted, so the change's own suite ran.")]
    known = {case.id for case in [*base.cases, *before.cases]}
    added = [case for case in head.cases if case.id not in known]
    return _with_added(base, head, added, tree.root), changes, _weakening(changes)


def _note(message: str) -> Finding:
    return Finding(level="note", message=message)


def _weakening(changes: list[SuiteChange]) -> list[Finding]:
    weakening = [change.description for change in changes if change.weakens]
    if not weakening:
        return []
    more = f", and {counted(len(weakening) - 3, 'more change')}" if len(weakening) > 3 else ""
    message = f"This change weakens the gate, or alters how it scores: {'; '.join(weakening[:3])}{more}."
    return [Finding(level="blocked", message=message, remedy=_HOW_TO_ACCEPT)]


def _with_added(base: Suite, head: Suite, added: list[Case], root: Path) -> Suite:
    """The base's suite with the change's agent, and the added cases with whatever only they need."""
    new_judges = set(judge_names(added)) - set(judge_names(base.cases))
    _bring_rubrics(new_judges, head.folder, base.folder, root)
    return dataclasses.replace(
        base,
        agent_folder=head.folder,
        settings=_settings(base, head, new_judges),
        cases=[*base.cases, *added],
        baseline=_baseline(base.baseline, head.baseline, added, new_judges),
        added=frozenset(case.id for case in added),
        case_places=head.case_places | base.case_places,
    )


def _bring_rubrics(names: set[str], source: Path, folder: Path, root: Path) -> None:
    rubrics = (folder / RUBRICS_FOLDER).resolve()
    if not rubrics.is_relative_to(root):  # A link to a place outside the repository, which both sides share.
        return
    for name, path in rubric_files(source).items():
        if name in names:
            rubrics.mkdir(exist_ok=True)
            (rubrics / f"{name}.txt").unlink(missing_ok=True)
            shutil.copyfile(path, rubrics / f"{name}.txt")


def _settings(base: Suite, head: Suite, new_judges: set[str]) -> Settings:
    judge = base.settings.judge
    if new_judges and not judge_names(base.cases):
        judge = head.settings.judge
        if judge and judge.python and ".py:" in judge.python:
            judge = replace(judge, python=f"{head.folder.resolve()}/{judge.python}")
    new_rules = {name: rule for name, rule in head.settings.rules.items() if name in new_judges}
    return replace(base.settings, agent=head.settings.agent, judge=judge, rules=new_rules | base.settings.rules)


def _baseline(old: Baseline | None, new: Baseline | None, added: list[Case], new_judges: set[str]) -> Baseline | None:
    entries = {case.id: new.cases[case.id] for case in added if new and case.id in new.cases}
    if new is None or not entries:
        return old
    if old is None:
        return replace(new, cases=entries)
    judge = old.judge or new.judge
    if old.judge and new.judge:
        brought = {name: mark for name, mark in new.judge.fingerprints.items() if name in new_judges}
        judge = replace(old.judge, fingerprints=old.judge.fingerprints | brought)
    return replace(old, cases=old.cases | entries, judge=judge)
