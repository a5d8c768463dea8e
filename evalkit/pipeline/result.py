"""A gate's result: as Python users get it, and as it is written to a folder."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalkit.leakage.signs import leakage_findings
from evalkit.policy import decide
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run, RunInfo
from evalkit.records.settings import Suite
from evalkit.records.trace import FrozenTrace, Trace
from evalkit.records.verdict import Result, Status, Verdict
from evalkit.store.documents import write_document, write_lines
from evalkit.store.files import write_atomic
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import RunFolder
from evalkit.views.junit import junit_xml
from evalkit.views.markdown import summary_markdown
from evalkit.views.text import closing_lines

if TYPE_CHECKING:
    import pandas as pd

MAX_BASELINE_TRACES = 500


class GateResult(Result):
    """The verdict and everything behind it. It is true only if the gate passed.

    Attributes:
        verdict: The fields of `verdict.json`.
        traces: Every trace of the run.
    """

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def regressed(self) -> list[str]:
        return self.verdict.regressed

    @property
    def scores(self) -> "pd.DataFrame":
        """One row for each score."""
        from evalkit.views.tables import scores_table

        return scores_table(self.run)

    def assert_passed(self) -> None:
        """Raise `AssertionError`, with the reasons as the terminal gives them, unless the status is `pass`."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(closing_lines(self))

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        return closing_lines(self)

    def _repr_html_(self) -> str:
        from evalkit.views.report import overview_html

        return overview_html(self)


def conclude(suite: Suite, run: Run, traces: Iterable[Trace], folder: RunFolder | None) -> GateResult:
    baseline, policy = suite.baseline, suite.settings.policy
    run = replace(run, added=sorted({*run.added, *suite.added}))
    found = map(redacted, leakage_findings(suite, run, policy) if run.info.suite and run.draws else ())
    run = replace(run, findings=[*run.findings, *(each for each in found if each not in run.findings)])
    verdict = decide(run, baseline, policy)
    if any(finding.code == "lost_on_main" for finding in verdict.findings):
        from evalkit.trends.pooling import with_losses

        verdict = with_losses(verdict)
    return GateResult(
        run=run,
        baseline=baseline,
        policy=policy,
        verdict=verdict,
        traces=traces,
        frozen=_passing_examples(suite.frozen, verdict),
        out=folder.path if folder else None,
    )


def error_result(findings: list[Finding], *, suite: str, out: Path | None) -> GateResult:
    """The result of a gate that could not start."""
    info = RunInfo(started=datetime.now(UTC).isoformat(timespec="seconds"), suite=suite)
    run = redacted(Run(info=info, findings=findings))
    return GateResult(run=run, baseline=None, policy=Policy(), verdict=decide(run, None, Policy()), out=out)


def _passing_examples(frozen: Iterable[FrozenTrace], verdict: Verdict) -> list[FrozenTrace]:
    """How main answered the cases that failed here, for the report to set beside them."""
    failing = [case for case in verdict.cases if case.passes < case.draws]
    failing.sort(key=lambda case: case.change != "regressed")
    wanted = {case.case_id for case in failing[:MAX_BASELINE_TRACES]}
    examples = (trace for trace in frozen if trace.passed and trace.case_id in wanted)
    return [redacted(trace) for trace in islice(examples, len(wanted))]


def write_verdict(folder: RunFolder, result: Result) -> None:
    """`verdict.json` comes last: once it is there, so is the rest."""
    folder.traces.touch()
    folder.scores.touch()
    if result.frozen:
        write_lines(folder.baseline_traces, result.frozen)
    write_atomic(folder.summary, summary_markdown(result))
    write_atomic(folder.junit, junit_xml(result))
    write_document(folder.verdict, result.verdict)


def open_result(out: Path | str) -> GateResult:
    """Reopen a gate's result with no calls.

    Args:
        out: The folder that the gate wrote, here or downloaded from CI.
    """
    return GateResult(**vars(RunFolder(out).read_result()))
