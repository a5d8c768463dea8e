"""`--base`: a change is held to the suite as it was before the change."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.tree import exported, lend_untracked
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Finding, SuiteChange
from evalkit.records.settings import JudgeSettings, Settings, Suite, Tree, Version
from evalkit.records.wording import ACCEPT_LABEL, counted
from evalkit.running.setup import RunSetup
from evalkit.scoring.judges.rubric import rubric_files
from evalkit.store.git import find_commit, fork_point, repository_of
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import RUBRICS_FOLDER, judge_names, read_suite
from evalkit.suite_guard.changes import suite_changes
from evalkit.suite_guard.file_changes import data_changes, file_changes

_REVIEW_IT = "Review its cases and rules before merging."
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


def add_data_changes(setup: RunSetup, findings: list[Finding]) -> None:
    """Add the edits to what the checks and the judge were seen to read, which is known only once they have run."""
    if (fork := setup.suite.fork) and (found := list(data_changes(fork, setup))):
        changes = [*setup.run.suite_changes, *found]
        setup.run = replace(setup.run, suite_changes=changes)
        if not setup.options.accept_suite_change:
            findings[:] = [*(each for each in findings if each.code != "suite_weakened"), *_weakening(changes)]


def suite_in(tree: Tree, head: Suite) -> Suite | None:
    """What the working tree's suite was at the tree's commit. Moving a suite does not make it a new one."""
    place = tree.root / head.folder.resolve().relative_to(tree.repository)
    if (place / SETTINGS_FILE).is_file():
        return _read(tree, place)
    ids = {case.id for case in head.cases}
    vanished = [_read(tree, path.parent) for path in sorted(tree.root.rglob(SETTINGS_FILE)) if _is_gone(tree, path)]
    return max(vanished, key=lambda suite: len(ids & {case.id for case in suite.cases}), default=None)


def _is_gone(tree: Tree, path: Path) -> bool:
    now = tree.repository / path.relative_to(tree.root)
    return not now.is_file() or (now.resolve() != now and not path.is_symlink())


def _read(tree: Tree, folder: Path) -> Suite:
    def as_git_names_it(text: str) -> str:
        return text.replace(f"{tree.root}/", f"{tree.commit[:12]}:")

    try:
        suite = read_suite(folder)
    except InputError as error:
        raise InputError(*map(as_git_names_it, error.problems)) from None
    places = {case_id: as_git_names_it(place) for case_id, place in suite.case_places.items()}
    return dataclasses.replace(suite, case_places=places)


def _choose(head: Suite, tree: Tree, fork_tree: Tree, accept: bool) -> tuple[Suite, list[SuiteChange], list[Finding]]:
    try:
        base = suite_in(tree, head)
        if base is None:
            message = f"There is no suite at the base, {tree.commit[:12]}, so the change's own ran."
            return head, [], [Finding(code="no_base_suite", level="note", message=message, remedy=_REVIEW_IT)]
        forked = base if fork_tree is tree else suite_in(fork_tree, head)
    except InputError as error:
        if accept:
            message = f"The base's suite cannot be read, so the change's own ran: {error.problems[0]}"
            return head, [], [Finding(code="base_suite_unreadable", level="note", message=message, remedy=_REVIEW_IT)]
        way_out = "the base's suite cannot be read; if this change repairs it, gate with --accept-suite-change"
        raise InputError(*error.problems, way_out) from None
    fork = Version(fork_tree, forked) if forked else Version(tree, base)
    for each in {tree, fork.tree} if base.scoring_functions else ():
        lend_untracked(each)
    changes = [*suite_changes(fork.suite, head), *file_changes(fork.suite, head)]
    if accept:
        message = "The suite change was accepted, so the change's own suite ran."
        suite, findings = head, [Finding(code="suite_change_accepted", level="note", message=message)]
    else:
        known = {case.id for case in [*base.cases, *fork.suite.cases]}
        added = [case for case in head.cases if case.id not in known]
        suite, findings = _with_added(base, head, added, tree.root), _weakening(changes)
    return dataclasses.replace(suite, base=Version(tree, base), fork=fork), changes, findings


def _weakening(changes: list[SuiteChange]) -> list[Finding]:
    weakening = [change.description for change in changes if change.weakens]
    if not weakening:
        return []
    more = f", and {counted(len(weakening) - 3, 'more change')}" if len(weakening) > 3 else ""
    message = f"This change weakens the gate, or alters how it scores: {'; '.join(weakening[:3])}{more}."
    return [Finding(code="suite_weakened", level="blocked", message=message, remedy=_HOW_TO_ACCEPT)]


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
    """The base's, with the change's agent. A judge or a user is the change's only if the base has no use for one."""
    judge, user = base.settings.judge, base.settings.simulated_user
    if new_judges and not judge_names(base.cases):
        judge = _found_from_anywhere(head.settings.judge, head.folder)
    if not any(case.user for case in base.cases):
        user = _found_from_anywhere(head.settings.simulated_user, head.folder)
    elif judge is base.settings.judge:
        user = base.settings.user
    rules = {name: rule for name, rule in head.settings.rules.items() if name in new_judges} | base.settings.rules
    return replace(base.settings, agent=head.settings.agent, judge=judge, user=user, rules=rules)


def _found_from_anywhere(table: JudgeSettings | None, folder: Path) -> JudgeSettings | None:
    if table and table.python and ".py:" in table.python:
        return replace(table, python=f"{folder.resolve()}/{table.python}")
    return table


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
    return replace(old, cases=old.cases | entries, judge=judge, user=old.user or new.user)
