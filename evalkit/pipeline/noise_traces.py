"""The traces that a noise study scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from evalkit.pipeline.canary import current_frozen
from evalkit.pipeline.recorded import Recording
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.noise import TraceSource
from evalkit.records.run import Finding
from evalkit.records.suite import Suite
from evalkit.records.trace import Draw, Trace
from evalkit.store.redaction import current_redactor

# The fewest that show the agent's noise beside the judge's.
FRESH_DRAWS = 2


@dataclass(frozen=True, kw_only=True)
class Subjects:
    source: TraceSource
    traces: list[tuple[Case, Trace]]
    findings: Sequence[Finding] = ()
    paid_draws: Sequence[Draw] = ()
    agent_calls: int = 0


def subjects_for(suite: Suite, paths: Iterable[Path | str]) -> Subjects:
    """The recorded traces if any are given, or else the frozen ones, or else fresh draws."""
    judged = [case for case in suite.cases if case.judge_names]
    recording = Recording(paths, suite.cases)
    if recording.sources:
        traces, findings = _answered(judged, recording)
        if not traces:
            raise InputError("none of the traces is an answer to a case that names a judge; check their case_id")
        if recording.unmatched:
            message = f"{len(recording.unmatched)} traces belong to no case, and were left out."
            findings.append(Finding(level="warning", message=message))
        return Subjects(source="recorded", traces=traces, findings=findings)
    frozen = [msgspec.convert(trace, Trace, from_attributes=True) for _, trace in current_frozen(judged, suite.frozen)]
    if frozen:
        return Subjects(source="frozen", traces=_answered(judged, frozen)[0])
    return _fresh(suite, judged)


def _fresh(suite: Suite, cases: list[Case]) -> Subjects:
    from evalkit.pipeline.gather import gather
    from evalkit.pipeline.job import Job
    from evalkit.pipeline.ledger import Ledger

    draws = FRESH_DRAWS if suite.settings.run.draws == "auto" else suite.settings.run.draws
    ledger = Ledger(Job(suite=suite, cases=cases, agent=suite.settings.agent, judge=None, no_judges=True), None)
    gather(ledger, lambda gatherer: gatherer.draw_each((case, draw) for case in cases for draw in range(draws)))
    run = ledger.close()
    traces, findings = _answered(cases, ledger.traces())
    if not traces:
        causes = [*(finding.message for finding in run.findings), *(draw.error for draw in run.draws)]
        raise EvalkitError(f"the agent gave no answer to score: {causes[0]}")
    return Subjects(
        source="fresh",
        traces=traces,
        findings=[*run.findings, *findings],
        paid_draws=run.draws,
        agent_calls=run.cost.agent_calls,
    )


def _answered(cases: list[Case], traces: Iterable[Trace]) -> tuple[list[tuple[Case, Trace]], list[Finding]]:
    """In the order of the cases, and without secrets, as a gate gives them to the judge."""
    clean = current_redactor().record
    by_case: dict[str, list[Trace]] = {case.id: [] for case in cases}
    crashes = 0
    for trace in traces:
        if trace.case_id in by_case and (trace.error is not None or trace.unavailable):
            crashes += 1
        elif trace.case_id in by_case:
            by_case[trace.case_id].append(clean(trace))
    findings = [Finding(level="warning", message=f"{crashes} draws gave no answer, and were left out.")]
    return [(case, trace) for case in cases for trace in by_case[case.id]], findings if crashes else []
