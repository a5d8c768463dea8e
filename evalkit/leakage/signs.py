"""Gains too good to be chance, and the rotation of held-out cases."""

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
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.settings import Suite
from evalkit.records.wording import counted, listed
from evalkit.stats.estimates import Floats

_PERFECT = 0.99
_STRAY_MISSES = 0.02  # the share of draws that may still fall short
_LEAST_CASES = 3  # mending one or two cases is ordinary work
_UNLIKELY_JUMP = 0.005

PULL_REQUEST_TIER = "pr"
_LEAST_GAP = 0.1
_UNLIKELY_GAP = 0.01

_SHUFFLES = 2000


class Misses(NamedTuple):
    """How many of one case's draws fell short of a perfect score, on main and here."""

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
        cases = dict(_misses(run, baseline, name, values))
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
        yield Finding(level="warning", message=message, remedy=remedy)


def _is_jump(cases: list[Misses]) -> bool:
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


def _misses(run: Run, baseline: Baseline, name: str, values: dict[str, list[float]]) -> Iterator[tuple[str, Misses]]:
    for case in run.cases:
        entry, now = baseline.cases.get(case.id), values.get(case.id)
        if now and entry and entry.fingerprint == run.fingerprint(case):
            stored = entry.checks if name == CHECKS else entry.judges.get(name, [])
            if before := [value for value in stored if value is not None]:
                yield case.id, Misses(_short(before), len(before), _short(now), len(now))


def _short(values: list[float]) -> int:
    return sum(value < _PERFECT for value in values) if min(values) < _PERFECT else 0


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
    return fmean(others) - fmean(held_out) >= _LEAST_GAP and chance_of_gap(others, held_out) <= _UNLIKELY_GAP


def chance_of_so_few(cases: Sequence[Misses]) -> float:
    """That an unchanged agent leaves so few of each case's misses to this run. Exact for none, else a bound."""
    seen, expected = sum(case.now for case in cases), sum(case.expected for case in cases)
    if seen:
        return math.exp(seen - expected + seen * math.log(expected / seen)) if seen < expected else 1.0
    return math.prod(
        math.comb(case.draws_before, case.before) / math.comb(case.draws_before + case.draws_now, case.before)
        for case in cases
    )


def chance_of_gap(others: Sequence[float], held_out: Sequence[float]) -> float:
    """That as many cases, picked at random, do as badly as the held-out ones."""
    values, counts = np.unique([*others, *held_out], return_counts=True)
    picked = np.random.default_rng(0).multivariate_hypergeometric(counts, len(held_out), _SHUFFLES)
    totals: Floats = picked @ values
    return float((np.sum(totals <= math.fsum(held_out) + 1e-9) + 1) / (_SHUFFLES + 1))


def rotation(ring: Sequence[str], share: float, period: int) -> set[str]:
    """A slice of the ring that moves on by `share` each period. A longer or shorter ring shifts only its ends."""
    start = int(period * share % 1 * len(ring) + 1e-6)
    return {ring[(start + step) % len(ring)] for step in range(int(share * len(ring) + 1e-9))}
