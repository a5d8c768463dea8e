"""The held-out subset: cases that pull requests do not run this month, so that nobody can tune against them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from statistics import fmean

from evalkit.leakage.stats import chance_of_gap, rotation
from evalkit.policy import decide
from evalkit.policy.rules import Rules
from evalkit.records.base import fingerprint
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.settings import Suite
from evalkit.records.wording import counted

PULL_REQUEST_TIER = "pr"
_LEAST_GAP = 0.1
_UNLIKELY = 0.01


def held_out_ids(suite: Suite, started: str = "") -> set[str]:
    """For the month in which a run `started`, or else this one."""
    if not suite.settings.gate.held_out:
        return set()
    day = datetime.fromisoformat(started) if started else datetime.now(UTC)
    return rotation(_ring(suite), suite.settings.gate.held_out, day.year * 12 + day.month)


def held_out_findings(suite: Suite, run: Run, policy: Policy) -> Iterator[Finding]:
    if not (share := suite.settings.gate.held_out):
        return
    held = held_out_ids(suite, run.info.started)
    if not held:
        message = f"gate.held_out = {share:g} holds out none of the {counted(len(_ring(suite)), 'case')} it may take."
        remedy = "Raise it or add cases: only those of the tier pr with a baseline entry and no hard rule take turns."
        yield Finding(level="warning", message=message, remedy=remedy)
    elif not held.isdisjoint(case.id for case in run.cases):
        yield from _gap(suite, run, policy, held)
    elif run.info.tier == PULL_REQUEST_TIER:
        message = (
            f"Held out this month and not run: {len(held):,} of {counted(len(run.cases) + len(held), 'case')} "
            f"(gate.held_out = {share:g}). A regression in those alone shows only in a run of every tier."
        )
        yield Finding(level="note", message=message)


def _ring(suite: Suite) -> list[str]:
    """The cases that take turns. One under a hard rule always runs, and so does one that is new or edited."""
    entries = suite.baseline.cases if suite.baseline else {}
    hard = Rules(suite.cases, suite.settings.policy).under_hard_rule
    ids = [
        case.id
        for case, is_hard in zip(suite.cases, hard, strict=True)
        if case.tier == PULL_REQUEST_TIER
        and not (is_hard or case.id in suite.added)
        and case.id in entries
        and entries[case.id].fingerprint == case.fingerprint
    ]
    return sorted(ids, key=fingerprint)


def _gap(suite: Suite, run: Run, policy: Policy, held: set[str]) -> Iterator[Finding]:
    """Gains are the sharper test. Pass rates still show the gap once a new baseline has taken the gains in."""
    ring = set(_ring(suite))
    rates, gains = {}, {}
    for case in decide(run, suite.baseline, policy).cases:
        if case.case_id in ring and case.draws and case.baseline_draws:
            rates[case.case_id] = case.passes / case.draws
            gains[case.case_id] = rates[case.case_id] - (case.baseline_passes or 0) / case.baseline_draws
    others, held_rates = _split(rates, held)
    if not (others and held_rates):
        return
    message = (
        f"The {counted(len(held_rates), 'case')} held out this month passed {fmean(held_rates):.2f} of the "
        f"time, and the {len(others):,} that pull requests run passed {fmean(others):.2f}"
    )
    if _is_gap(*_split(gains, held)) or _is_gap(others, held_rates):
        remedy = "Changes may be fitted to the cases they are shown. Look for those in the agent's prompt and memory."
        yield Finding(level="warning", message=f"{message}: a wider gap than chance explains.", remedy=remedy)
    else:
        yield Finding(level="note", message=f"{message}, which is no sign of a leak.")


def _split(values: dict[str, float], held: set[str]) -> tuple[list[float], list[float]]:
    others = [value for case_id, value in values.items() if case_id not in held]
    return others, [value for case_id, value in values.items() if case_id in held]


def _is_gap(others: list[float], held_out: list[float]) -> bool:
    return fmean(others) - fmean(held_out) >= _LEAST_GAP and chance_of_gap(others, held_out) <= _UNLIKELY
