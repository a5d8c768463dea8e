"""Leakage shows in the scores as a jump to 1.00, or as a gap between the held-out cases and the others.

These signs only warn, because a leak makes a pass mean less and does not make a change worse. Held-out cases are those
that pull requests do not run this month, so that nobody can tune against them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evalkit.leakage.copied_cases import copied_case_findings
from evalkit.policy import decide, untrusted_judges
from evalkit.policy.rules import Rules
from evalkit.records.base import fingerprint
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.settings import Suite
from evalkit.records.wording import counted, listed
from evalkit.stats.estimates import Floats
from evalkit.store.parsing import did_you_mean

_PERFECT = 0.99
_STRAY_MISSES = 0.02  # the share of draws that may still fall short
_LEAST_CASES = 3  # fixing one or two cases is ordinary work
_UNLIKELY_JUMP = 0.005

PULL_REQUEST_TIER = "pr"
_LEAST_GAP = 0.1
_UNLIKELY_GAP = 0.01

_SHUFFLES = 2000


class Shortfalls(NamedTuple):
    """How many of one case's draws fell short of a perfect score, in the baseline and in this run."""

    before: int
    draws_before: int
    now: int
    draws_now: int

    @property
    def expected(self) -> float:
        """The misses that this run would have if the agent had not changed, given those on both sides."""
        return (self.before + self.now) * self.draws_now / (self.draws_before + self.draws_now)


def leakage_findings(suite: Suite, run: Run, policy: Policy) -> list[Finding]:
    jump = _jump_findings(run, suite.baseline) if suite.baseline else ()
    return [*copied_case_findings(suite), *jump, *held_out_findings(suite, run, policy)]


def _jump_findings(run: Run, baseline: Baseline) -> Iterator[Finding]:
    jumped: dict[str, list[str]] = {}
    for name, values in _perfect_evaluators(run, baseline).items():
        cases = dict(_shortfalls(run, baseline, name, values))
        risen = [case_id for case_id, misses in cases.items() if misses.before and not misses.now]
        if len(risen) >= _LEAST_CASES and _is_jump(list(cases.values())):
            jumped[name] = risen
    if jumped:
        case_ids = list(dict.fromkeys(case_id for risen in jumped.values() for case_id in risen))
        message = (
            f"Scores jumped to 1.00 across the board on {listed(list(jumped))}, beyond what the baseline's noise "
            f"explains. On main, {counted(len(case_ids), 'case')} fell short of that: {listed(case_ids)}."
        )
        remedy = "Unless this change earned that, the suite may have leaked into the agent's prompt or memory."
        yield Finding(code="score_jump", level="warning", message=message, remedy=remedy)


def _is_jump(cases: list[Shortfalls]) -> bool:
    """Nine in ten of the misses that main's rates predict are gone, and not by luck."""
    predicted = sum(case.before / case.draws_before * case.draws_now for case in cases)
    return sum(case.now for case in cases) <= predicted / 10 and chance_of_so_few(cases) <= _UNLIKELY_JUMP


def _perfect_evaluators(run: Run, baseline: Baseline) -> dict[str, dict[str, list[float]]]:
    """The scores, by case, of each evaluator that gave all but a stray few a perfect one. A crash fails the checks."""
    ignored = {FORBIDDEN_TOOLS, *untrusted_judges(run, baseline)}
    scored = [(CHECKS, draw.case_id, 0.0) for draw in run.draws if draw.error is not None]
    scored += [
        (score.evaluator, score.case_id, score.value)
        for score in run.scores
        if score.value is not None and not score.repeat and score.evaluator not in ignored
    ]
    given = Counter(name for name, _, _ in scored)
    short = Counter(name for name, _, value in scored if value < _PERFECT)
    perfect: dict[str, dict[str, list[float]]] = {
        name: defaultdict(list) for name, count in given.items() if short[name] <= _STRAY_MISSES * count
    }
    for name, case_id, value in scored if perfect else ():
        if name in perfect:
            perfect[name][case_id].append(value)
    return perfect


def _shortfalls(
    run: Run, baseline: Baseline, name: str, values: dict[str, list[float]]
) -> Iterator[tuple[str, Shortfalls]]:
    for case in run.cases:
        entry, now = baseline.cases.get(case.id), values.get(case.id)
        if now and entry and entry.fingerprint == run.fingerprint(case):
            stored = entry.checks if name == CHECKS else entry.judges.get(name, [])
            if before := [value for value in stored if value is not None]:
                yield case.id, Shortfalls(_short(before), len(before), _short(now), len(now))


def _short(values: list[float]) -> int:
    return sum(value < _PERFECT for value in values) if min(values) < _PERFECT else 0


def cases_to_run(suite: Suite, tier: str | None, started: str = "") -> list[Case]:
    """The cases of the tier. For a pull request, less those held out in the month that the run `started`."""
    held_out = held_out_ids(suite, started) if tier == PULL_REQUEST_TIER else set()
    cases = [case for case in suite.cases if tier in (None, case.tier) and case.id not in held_out]
    if tier and not cases:
        tiers = sorted({case.tier for case in suite.cases})
        raise InputError(f'no case has the tier "{tier}"; {did_you_mean(tier, tiers)}')
    return cases


def held_out_ids(suite: Suite, started: str = "") -> set[str]:
    """The ids of the cases that are held out in the month in which a run `started`, or else in this one."""
    if not suite.settings.gate.held_out:
        return set()
    day = datetime.fromisoformat(started) if started else datetime.now(UTC)
    return rotation(_eligible_ids(suite), suite.settings.gate.held_out, day.year * 12 + day.month)


def held_out_findings(suite: Suite, run: Run, policy: Policy) -> Iterator[Finding]:
    if not (share := suite.settings.gate.held_out):
        return
    held = held_out_ids(suite, run.info.started)
    if not held:
        message = (
            f"No case is held out: gate.held_out = {share:g} of {counted(len(_eligible_ids(suite)), 'eligible case')} "
            "rounds down to none."
        )
        remedy = "Raise it or add cases. A case is eligible if it has the tier pr, a baseline entry and no hard rule."
        yield Finding(code="none_held_out", level="warning", message=message, remedy=remedy)
    elif not held.isdisjoint(case.id for case in run.cases):
        yield from _gap_findings(suite, run, policy, held)
    elif run.info.tier == PULL_REQUEST_TIER:
        message = (
            f"Held out this month and not run: {len(held):,} of {counted(len(run.cases) + len(held), 'case')} "
            f"(gate.held_out = {share:g})."
        )
        remedy = "Run every tier to see a regression in those alone."
        yield Finding(code="held_out_not_run", level="note", message=message, remedy=remedy)


def _eligible_ids(suite: Suite) -> list[str]:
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


def _gap_findings(suite: Suite, run: Run, policy: Policy, held: set[str]) -> Iterator[Finding]:
    """Compare the held-out cases with the others, both by their gain on the baseline and by their pass rate.

    The gain is the more sensitive test, but it is gone once a new baseline is recorded.
    """
    eligible = set(_eligible_ids(suite))
    rates, gains = {}, {}
    for case in decide(run, suite.baseline, policy).cases:
        if case.case_id in eligible and case.draws and case.baseline_draws:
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
        yield Finding(
            code="held_out_gap", level="warning", message=f"{message}: a wider gap than chance explains.", remedy=remedy
        )
    else:
        yield Finding(code="held_out_no_gap", level="note", message=f"{message}, which is no sign of a leak.")


def _split(values: dict[str, float], held: set[str]) -> tuple[list[float], list[float]]:
    others = [value for case_id, value in values.items() if case_id not in held]
    return others, [value for case_id, value in values.items() if case_id in held]


def _is_gap(others: list[float], held_out: list[float]) -> bool:
    return fmean(others) - fmean(held_out) >= _LEAST_GAP and chance_of_gap(others, held_out) <= _UNLIKELY_GAP


def chance_of_so_few(cases: Sequence[Shortfalls]) -> float:
    """The chance that an unchanged agent falls short so seldom in this run: exact for never, or else a bound."""
    seen, expected = sum(case.now for case in cases), sum(case.expected for case in cases)
    if seen:
        return math.exp(seen - expected + seen * math.log(expected / seen)) if seen < expected else 1.0
    return math.prod(
        math.comb(case.draws_before, case.before) / math.comb(case.draws_before + case.draws_now, case.before)
        for case in cases
    )


def chance_of_gap(others: Sequence[float], held_out: Sequence[float]) -> float:
    """The chance that as many cases, picked at random, do as badly as the held-out ones."""
    values, counts = np.unique([*others, *held_out], return_counts=True)
    picked = np.random.default_rng(0).multivariate_hypergeometric(counts, len(held_out), _SHUFFLES)
    totals: Floats = picked @ values
    return float((np.sum(totals <= math.fsum(held_out) + 1e-9) + 1) / (_SHUFFLES + 1))


def rotation(ids: Sequence[str], share: float, period: int) -> set[str]:
    """The `share` of the ids whose turn it is. The slice moves on each period, and an added id shifts only its ends."""
    start = int(period * share % 1 * len(ids) + 1e-6)
    return {ids[(start + step) % len(ids)] for step in range(int(share * len(ids) + 1e-9))}
