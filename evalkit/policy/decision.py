"""The decision itself, on totals alone. The gate calls it for one run, and the error rates for thousands at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np

from evalkit.policy.rules import CAREFUL_DRAWS, Rules, rules_of_run, shortfall
from evalkit.policy.score_table import Sheet, Tally, tally
from evalkit.records.base import TOLERANCE
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case
from evalkit.records.policy import COST, LATENCY, USAGE, Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS
from evalkit.stats.estimates import Counts, Estimate, Flags, Floats, Sums, draw_variances, estimate, pass_k, ratio
from evalkit.stats.ratchet import ROUNDS, Look, Ratchet


class Terms:
    """`main` totals the baseline. A case that is new or was edited has no entry, and no draws in it."""

    def __init__(
        self, rules: Rules, baseline: Baseline | None, fingerprint: Callable[[Case], str] = attrgetter("fingerprint")
    ) -> None:
        self.rules, self.policy, self.baseline = rules, rules.policy, baseline
        entries = baseline.cases if baseline else {}
        self.main_sheet = baseline_sheet([_current(entries, case, fingerprint) for case in rules.cases], rules)
        self.main = tally(self.main_sheet, rules, list(rules.uses))
        self.has_entry = self.main.known > 0
        self.blocking_means = [name for name in rules.uses if rules.can_block_on_mean(name)]

    @classmethod
    def of_run(cls, run: Run, baseline: Baseline | None, policy: Policy) -> "Terms":
        return cls(rules_of_run(run, baseline, policy), baseline, run.fingerprint)

    @property
    def draws_adaptively(self) -> bool:
        return self.policy.draws == "auto" and self.policy.ratchet == "evidence"

    @cached_property
    def ratchet(self) -> Ratchet | None:
        """The evidence ratchet over the cases that have an entry, if the policy uses it and there are any."""
        if self.policy.ratchet != "evidence" or not self.has_entry.any():
            return None
        counts = (self.main.passes, self.main.known, self._least_draws)
        return _ratchet(*(tuple(column[self.has_entry].tolist()) for column in counts), self.policy.false_block_rate)

    @cached_property
    def first_draws(self) -> Counts:
        """What a live run starts with. Unless it draws adaptively, that is all of it."""
        draws = np.maximum(self._least_draws, CAREFUL_DRAWS if self.policy.draws == "auto" else self.policy.draws)
        if self.draws_adaptively and self.ratchet:
            draws[self.has_entry] = self.ratchet.first_draws()
        return draws

    @property
    def _least_draws(self) -> Counts:
        return np.where(self.rules.under_hard_rule, CAREFUL_DRAWS, 1)


@lru_cache(maxsize=8)
def _ratchet(passes: tuple[int, ...], draws: tuple[int, ...], least: tuple[int, ...], rate: float) -> Ratchet:
    """A ratchet may calibrate itself, and one run asks for the same one at every round."""
    return Ratchet(passes, draws, false_block_rate=rate, min_draws=least)


def _current(entries: dict[str, BaselineEntry], case: Case, fingerprint: Callable[[Case], str]) -> BaselineEntry | None:
    entry = entries.get(case.id)
    return entry if entry and entry.fingerprint == fingerprint(case) else None


def baseline_sheet(entries: Sequence[BaselineEntry | None], rules: Rules) -> Sheet:
    """The entries' draws, one entry or None for each of the rules' cases."""
    present = [entry for entry in entries if entry]
    case = np.repeat(np.arange(len(entries)), [len(entry.checks) if entry else 0 for entry in entries])
    values = {name: np.array([v for entry in present for v in _column(entry, name)], float) for name in rules.uses}
    missing = {name: np.zeros(len(case), dtype=bool) for name in rules.uses}
    for name in rules.judges:
        missing[name] = np.isnan(values[name]) & rules.uses[name][case] & (values[CHECKS] == 1)
    return Sheet(case, np.zeros(len(case), dtype=bool), values, missing)


def _column(entry: BaselineEntry, evaluator: str) -> Sequence[float | None]:
    """One value for each draw, whatever the length of the list that was stored."""
    if evaluator == CHECKS:
        return entry.checks
    usage = {COST: entry.cost_usd, LATENCY: entry.latency_s}
    stored = usage[evaluator] if evaluator in usage else entry.judges.get(evaluator, [])
    return stored[: len(entry.checks)] + [None] * (len(entry.checks) - len(stored))


CLEAR_ERRORS = 2.33  # standard errors between a mean and its line; chance alone goes that far in 1% of runs


@dataclass(frozen=True)
class Means:
    """`paired` and `baseline` cover the cases that both sides scored, so that a delta compares like with like."""

    overall: Estimate
    paired: Estimate
    baseline: Estimate
    paired_cases: Flags


@dataclass(frozen=True)
class Limit:
    """A line, and whether the mean `missed` it. `close` means that more draws could change that."""

    line: Floats
    gap: Floats
    missed: Flags
    close: Flags


@dataclass(frozen=True)
class Standing:
    """`near_miss` is a miss within the margin that the judge may score once more."""

    bound: Limit
    delta: Limit
    near_miss: Flags

    @property
    def missed(self) -> Flags:
        return self.bound.missed | self.delta.missed

    @property
    def clearly_missed(self) -> Flags:
        return (self.bound.missed & ~self.bound.close) | (self.delta.missed & ~self.delta.close)

    @property
    def wants_draws(self) -> Flags:
        return (self.bound.close | self.delta.close) & ~self.clearly_missed


def measure(terms: Terms, evaluator: str, sums: Sums) -> Means:
    before = terms.main.sums[evaluator]
    weights = np.ones_like(terms.rules.weights) if evaluator in USAGE else terms.rules.weights
    variances = draw_variances(sums, before, proportional=evaluator in USAGE)
    paired = (sums.count > 0) & (before.count > 0)
    # A baseline of one draw shows no spread, but it was as noisy as this run is.
    variances_before = np.where(before.count >= 2, before.variances, variances)
    return Means(
        overall=estimate(sums, weights, variances),
        paired=estimate(sums, weights * paired, variances),
        baseline=estimate(before, weights * paired, variances_before),
        paired_cases=paired,
    )


def standing(terms: Terms, evaluator: str, sums: Sums) -> Standing:
    """Missing values count at their most favourable, so that a miss stands whatever they would have been."""
    rule, usage = terms.policy.rule(evaluator), evaluator in USAGE
    complete = ~sums.missing.any(-1)
    if not terms.rules.warns_only(evaluator):
        sums = sums.filled(0.0 if usage else 1.0)
    means = measure(terms, evaluator, sums)

    def limit(mean: Estimate, line: Floats, noise: Floats | float = 0.0) -> Limit:
        gap = shortfall(evaluator, mean.mean, line)
        # Amounts are skewed upwards, so their noise, a share of the mean, is allowed for on the log scale.
        missed = gap > TOLERANCE + line * np.expm1(CLEAR_ERRORS * noise)
        close = (np.abs(gap) < CLEAR_ERRORS * mean.error - TOLERANCE) | (~missed & (gap > TOLERANCE))
        close |= missed & (sums.count.sum(-1) < CAREFUL_DRAWS)
        if not usage:
            close &= ~(missed & (line >= 1))  # no later score can bring a mean back to 1
        return Limit(line, gap, missed, close & (complete | missed))

    stated = (terms.rules.bound(evaluator), rule.delta)
    bound, delta = (np.array(np.nan if value is None else value) for value in stated)
    if usage:
        noise = _usage_noise(terms.main.sums[evaluator], sums, means)
        noise_of_rise = np.hypot(noise, ratio(means.baseline.error, means.baseline.mean))
        limits = (
            limit(means.overall, bound, noise),
            limit(means.paired, means.baseline.mean * (1 + delta), noise_of_rise),
        )
    else:
        limits = limit(means.overall, bound), limit(means.paired, means.baseline.mean - delta)
    widest = np.fmax(limits[0].gap, limits[1].gap)
    may_rerun = rule.on_miss == "rerun" and evaluator in terms.rules.judges
    return Standing(*limits, may_rerun & (widest > TOLERANCE) & (widest <= rule.margin + TOLERANCE))


def _usage_noise(before: Sums, sums: Sums, means: Means) -> Floats:
    """The standard error of a mean cost or latency, as a share of it.

    It comes from main's spread where that is known, because one runaway draw would swell this run's own spread until
    it hid any rise.
    """
    as_main = estimate(sums, means.paired_cases.astype(np.float64), before.variances)
    known = (means.paired_cases & (before.count >= 2)).any(-1)
    return np.where(known, ratio(as_main.error, means.baseline.mean), ratio(means.overall.error, means.overall.mean))


@dataclass(frozen=True)
class Ruling:
    """What blocks if the run ends here, and the draws to make first if it need not. All zero means settled."""

    violated: Flags
    failed_new: Flags
    ratchet: Look
    standings: dict[str, Standing]
    next_draws: Counts

    @property
    def blocks(self) -> dict[str, Flags]:
        """Whether each part of the policy blocks."""
        parts = {
            "hard rules": np.asarray(self.violated.any(-1)),
            "new cases": np.asarray(self.failed_new.any(-1)),
            "ratchet": self.ratchet.blocked,
        }
        return parts | {name: standing.missed for name, standing in self.standings.items()}


def rule_on(terms: Terms, tally: Tally, round: int | None) -> Ruling:
    """`round` is the last round of adaptive draws, or None when the number of draws was fixed beforehand."""
    violated = tally.violations > 0
    failed_new = ~terms.has_entry & (tally.fails > 0) & ~_left_to_hard_rules(terms, tally)
    ratchet = look(terms, tally, round)
    standings = {name: standing(terms, name, tally.sums[name]) for name in terms.blocking_means}
    if round is None or round >= ROUNDS:
        return Ruling(violated, failed_new, ratchet, standings, np.zeros_like(tally.draws))

    settled = violated.any(-1) | failed_new.any(-1) | ratchet.blocked
    wanted = ratchet.next_draws
    for name, mean in standings.items():
        settled |= mean.clearly_missed & ~mean.near_miss
        wanted = np.maximum(wanted, mean.wants_draws[..., None] * terms.rules.uses[name] * draws_for_a_mean(round))
    return Ruling(violated, failed_new, ratchet, standings, wanted * ~settled[..., None])


def draws_for_a_mean(round: int) -> int:
    """The draws that each of an evaluator's cases gets after this round while its mean is close to a line."""
    return round + 1


def look(terms: Terms, tally: Tally, round: int | None) -> Look:
    """The suite's ratchet, with every unknown draw counted as a pass."""
    blame, next_draws = np.zeros(tally.draws.shape, dtype=bool), np.zeros_like(tally.draws)
    if terms.ratchet is None:
        _, now, before = green_chances(terms, tally)
        blocked = now.sum(-1) < before.sum(-1) - TOLERANCE
        return Look(blocked, np.ones_like(blocked), blocked[..., None] & (now < before - TOLERANCE), next_draws)
    passes, draws = tally.passes_at_best[..., terms.has_entry], tally.draws[..., terms.has_entry]
    found = terms.ratchet.decide_fixed(passes, draws) if round is None else terms.ratchet.look(passes, draws, round)
    blame[..., terms.has_entry], next_draws[..., terms.has_entry] = found.blame, found.next_draws
    fell = tally.passes_at_best * terms.main.known < terms.main.passes * tally.draws
    return Look(found.blocked, found.settled, blame & fell, next_draws)


def green_chances(terms: Terms, tally: Tally) -> tuple[Flags, Floats, Floats]:
    """The cases under the strict ratchet, and each one's chance of passing every draw, here and on main.

    Ten draws all pass less often than three do, so both sides are restated at the smaller number.
    """
    held = terms.has_entry & ~_left_to_hard_rules(terms, tally)
    k = np.minimum(tally.draws, terms.main.known)
    now, before = pass_k(tally.passes_at_best, tally.draws, k), pass_k(terms.main.passes, terms.main.known, k)
    return held, now * held, before * held


def _left_to_hard_rules(terms: Terms, tally: Tally) -> Flags:
    """Where every check is hard, only a crash fails a draw without blocking. It is let off unless most draws crash."""
    return terms.rules.wholly_hard & ((tally.violations > 0) | (2 * tally.fails <= tally.draws))
