"""A result: a run, what it was held to, and its verdict."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from evalkit.records.base import Record
from evalkit.records.baseline import Baseline
from evalkit.records.policy import OnMiss, Policy
from evalkit.records.run import Cost, Finding, Run
from evalkit.records.trace import FrozenTrace, Trace

Status = Literal["pass", "blocked", "error", "inconclusive"]
DrawOutcome = Literal["pass", "fail", "crash", "error"]
RuleOutcome = Literal["held", "missed", "warned", "error", "not compared"]

EXIT_CODES: dict[Status, int] = {"pass": 0, "blocked": 1, "error": 2, "inconclusive": 3}
_PRECEDENCE: tuple[Status, ...] = ("blocked", "error", "inconclusive")
_LEVELS = (*_PRECEDENCE, "warning", "note")


def status_of(levels: Iterable[str]) -> Status:
    """The status that findings of these levels call for: `blocked`, then `error`, then `inconclusive`, else `pass`."""
    present = set(levels)
    return next((status for status in _PRECEDENCE if status in present), "pass")


class CaseResult(Record, frozen=True, kw_only=True):
    """How one case did, here and in the baseline.

    Attributes:
        outcomes: How each draw went, by its number. An `error` is left out of `passes` and `draws`.
        control_passes, control_draws: How main did beside the change, if it was asked about the case.
        hard: Whether a hard rule covers the case.
        summary: The counts in words: "passed 10 of 10 on main and 1 of 6 here".
    """

    case_id: str
    change: Literal["regressed", "dipped", "error", "fixed", "new", "same"]
    outcomes: dict[int, DrawOutcome]
    passes: int
    draws: int
    baseline_passes: int | None = None
    baseline_draws: int | None = None
    control_passes: int | None = None
    control_draws: int | None = None
    hard: bool = False
    summary: str


class RuleResult(Record, frozen=True, kw_only=True, omit_defaults=False):
    """A row of the rules table. `interval` is the 95% interval of `mean`.

    `paired_mean` and `baseline_mean` cover only the `paired_cases` that both sides scored; the delta compares them.
    `case_means` and `baseline_case_means` are the distributions behind the means.
    """

    evaluator: str
    outcome: RuleOutcome
    mean: float | None = None
    interval: tuple[float, float] | None = None
    paired_mean: float | None = None
    baseline_mean: float | None = None
    paired_cases: int = 0
    floor: float | None = None
    ceiling: float | None = None
    delta: float | None = None
    margin: float
    on_miss: OnMiss
    planned: int
    scored: int = 0
    errored: int = 0
    skipped: int = 0
    case_means: list[float] = []
    baseline_case_means: list[float] = []


class Verdict(Record, frozen=True, kw_only=True, omit_defaults=False):
    """The status of a run and the findings behind it: the content of `verdict.json`.

    `reasons` and `warnings` are `findings` as text, remedies included. Both scores are pass^`k`.
    """

    status: Status
    exit_code: int
    reasons: list[str] = []
    warnings: list[str] = []
    score: float | None = None
    baseline_score: float | None = None
    k: int | None = None
    regressed: list[str] = []
    fixed: list[str] = []
    flaky: list[str] = []
    failing_on_main: list[str] = []
    untouched: list[str] = []
    cost: Cost = Cost()
    findings: list[Finding] = []
    rules: list[RuleResult] = []
    cases: list[CaseResult] = []

    def with_findings(self, *added: Finding) -> "Verdict":
        """A copy with further findings, gravest first. They can make the status graver, and never milder."""
        findings = sorted([*self.findings, *added], key=lambda finding: _LEVELS.index(finding.level))
        status = status_of([self.status, *(finding.level for finding in added)])
        return replace(
            self,
            status=status,
            exit_code=EXIT_CODES[status],
            reasons=[finding.text for finding in findings if finding.level in _PRECEDENCE],
            warnings=[finding.text for finding in findings if finding.level == "warning"],
            findings=findings,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """A run, what it was held to, and its verdict.

    `traces` and `frozen` may be read from disk afresh on each pass, so go through them once.
    """

    run: Run
    baseline: Baseline | None
    policy: Policy
    verdict: Verdict
    traces: Iterable[Trace] = ()
    frozen: Iterable[FrozenTrace] = ()
    out: Path | None = None
