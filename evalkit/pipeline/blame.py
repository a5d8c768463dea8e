"""`blame` finds the hunks of a change that cause its regression."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from evalkit.agents.tree import exported
from evalkit.records.verdict import Verdict
from evalkit.records.wording import because, counted, listed
from evalkit.running.errors import findings_for
from evalkit.running.setup import RunOptions
from evalkit.store.documents import read_document
from evalkit.store.files import read_text, write_atomic
from evalkit.store.git import find_commit, fork_point, repository_of
from evalkit.store.redaction import redact
from evalkit.store.run_folder import RunFolder, default_out, is_ours
from evalkit.store.suite import read_suite
from evalkit.variants.experiment import Experiment, experiment
from evalkit.variants.hunks import Blame, Change, blamed
from evalkit.variants.search import MAX_DRAWS
from evalkit.variants.views import blame_html, blame_lines, blame_markdown


def blame(options: RunOptions, *, gated: Path | None = None, max_draws: int = MAX_DRAWS, report: bool = True) -> Blame:
    """Search the working tree's change, and write `blame.json`.

    Args:
        options: The suite, and in `base` the git ref that the change started from.
        gated: The folder of the gate that blocked the change, whose cases are tried first. By default, the suite's.
        max_draws: The most draws, besides those that look for a regressed case.
        report: Also write `report.html`.
    """
    with _experiment(options, gated) as (trial, change, regressed):
        result = blamed(trial, change, regressed, base=options.base or "", max_draws=max_draws)
        return trial.save(result, blame_html if report else None)


def describe(options: RunOptions, *, gated: Path | None = None, max_draws: int = MAX_DRAWS) -> str:
    """The calls that `blame` would make."""
    with _experiment(options, gated, dry_run=True) as (trial, change, regressed):
        cases, ends = len(trial.setup.cases), [frozenset(range(len(change.hunks))), frozenset()]
        least, most = (2 if regressed else cases, max_draws + 3 * cases) if change.hunks else (0, 0)
        files = list(dict.fromkeys(hunk.file for hunk in change.hunks))
        return "\n".join(
            [
                trial.describe(least, most, map(change.variant, ends)),
                f"Change:      {counted(len(change.hunks), 'hunk')}{f' in {listed(files)}' if files else ''}",
                f"Cases:       {listed(regressed) or 'no gate named any, so each is drawn to find those that fail'}",
            ]
        )


def blame_after_gate(options: RunOptions, verdict: Verdict, *, report: bool) -> str:
    """If the suite asks for it, blame a blocked change and add the hunks to its summary. This never raises."""
    folder = options.folder()
    try:
        if not (_blocking_cases(verdict) and read_suite(options.name).settings.gate.blame):
            return ""
        own = replace(options, out=folder.path / "blame", resume=False)
        result = blame(own, gated=folder.path, report=report)
        write_atomic(folder.summary, f"{read_text(folder.summary)}\n{blame_markdown(result)}")
        return blame_lines(result, folder.path / "blame")
    except BaseException as error:  # The verdict stands, and so must its exit code.
        return redact(because("evalkit blame could not run", findings_for(error)[0].message))


@contextmanager
def _experiment(
    options: RunOptions, gated: Path | None, *, dry_run: bool = False
) -> Iterator[tuple[Experiment, Change, list[str]]]:
    path = RunFolder(gated or default_out(options.name)).verdict
    named = _blocking_cases(read_document(path, Verdict)) if gated or is_ours(path) else []
    with experiment(replace(options, base=None), "blame", dry_run=dry_run) as trial:
        repository = repository_of(trial.setup.suite.folder)
        # What the base gained after the branch left it is no part of the change.
        commit = fork_point(repository, find_commit(repository, options.base or ""))
        ids = [case.id for case in trial.setup.cases]
        with exported(repository, commit) as base:
            yield trial, Change(base, trial.setup.suite), ids if options.cases else [i for i in named if i in ids]


def _blocking_cases(verdict: Verdict) -> list[str]:
    named = (case for finding in verdict.findings if finding.level == "blocked" for case in finding.case_ids)
    return list(dict.fromkeys([*verdict.regressed, *named])) if verdict.status == "blocked" else []
