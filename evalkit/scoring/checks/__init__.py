"""Code checks: the first pass over a trace, which costs no model call."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, Miss, Score
from evalkit.records.trace import OriginalChecks, Trace
from evalkit.scoring.checks.check import CannotCheck, Check
from evalkit.scoring.checks.custom import custom_checks
from evalkit.scoring.checks.text import text_checks
from evalkit.scoring.checks.tools import forbidden_checks, limit_checks, tool_checks
from evalkit.store.redaction import redacted

__all__ = ["CannotCheck", "Check", "Checker"]


class Checker:
    """Scores traces on one case's code checks. `checks` and `forbidden` list them one by one."""

    def __init__(self, case: Case, folder: Path) -> None:
        self.case = case
        self.checks = list(_checks_of(case, folder))
        self.forbidden = forbidden_checks(case)

    def __call__(self, trace: Trace, shown: Trace | None = None) -> list[Score]:
        """`shown` is the trace redacted. Checks see the original, but a miss quotes only that."""
        if trace.original_checks and trace.original_checks.fingerprint == self.case.fingerprint:
            return [replace(score, case_id=self.case.id, draw=trace.draw) for score in trace.original_checks.scores]
        shown = shown or redacted(trace)
        scores = [self._score(FORBIDDEN_TOOLS, self.forbidden, trace, shown)] if self.forbidden else []
        # A forbidden call counts even if the agent then crashed, or other spans were lost.
        violations = [score for score in scores if score.misses]
        if trace.error is not None or trace.unavailable:
            return violations
        if shortfall := self._span_shortfall(trace):
            return [self._error(CHECKS, trace, shortfall), *violations]
        checks = self._score(CHECKS, self.checks, trace, shown)
        if trace.original_checks and checks.value and self.case.asserts and self.case.asserts.must_not_match:
            reason = "a secret was redacted from this trace before the case was edited; run the agent again"
            checks = self._error(CHECKS, trace, reason)
        return [checks, *scores]

    def for_storing(self, trace: Trace, shown: Trace, scores: list[Score]) -> Trace:
        """The redacted trace, remembering its scores if redaction may have removed what they rest on."""
        if shown is trace or trace.original_checks:
            return shown
        return replace(shown, original_checks=OriginalChecks(fingerprint=self.case.fingerprint, scores=scores))

    def _score(self, evaluator: str, checks: list[Check], trace: Trace, shown: Trace) -> Score:
        misses, unknown = [], []
        for check in checks:
            try:
                if miss := check.find_miss(trace):
                    miss = miss if shown is trace else _without_secrets(check, shown, miss)
                    misses.append(replace(miss, check=check.name, expected=check.expected))
            except CannotCheck as error:
                unknown.append(f"{check.name} ({check.expected}) cannot be checked: {error}")
            except InputError as error:
                raise InputError(f'case "{self.case.id}": {error}') from None
        if unknown and not misses:
            return self._error(evaluator, trace, unknown[0])
        return Score(
            case_id=self.case.id,
            draw=trace.draw,
            evaluator=evaluator,
            status="scored",
            value=0.0 if misses else 1.0,
            reason="; ".join(map(str, misses)) if misses else "",
            misses=tuple(misses),
        )

    def _error(self, evaluator: str, trace: Trace, reason: str) -> Score:
        return Score(case_id=self.case.id, draw=trace.draw, evaluator=evaluator, status="error", reason=reason)

    def _span_shortfall(self, trace: Trace) -> str | None:
        if not self.case.min_spans or (trace.span_count or 0) >= self.case.min_spans:
            return None
        arrived = "the trace has no span_count" if trace.span_count is None else f"only {trace.span_count} arrived"
        return f"min_spans asks for {self.case.min_spans} spans, but {arrived}; check the agent's exporter"


def _checks_of(case: Case, folder: Path) -> Iterator[Check]:
    yield from tool_checks(case)
    if case.asserts:
        yield from text_checks(case.asserts)
        yield from custom_checks(case.asserts, folder)
    if case.limits:
        yield from limit_checks(case.limits)


def _without_secrets(check: Check, shown: Trace, miss: Miss) -> Miss:
    """Quoting the original and redacting later would let a clipped or partly matched secret through."""
    return check.find_miss(shown) or replace(miss, actual="it missed on text that holds a secret, now redacted")
