"""An evaluator's mean against its floor or ceiling and its delta. Arrays have one value a run."""

from dataclasses import dataclass

import numpy as np

from evalkit.policy.rules import CAREFUL_DRAWS, USAGE, shortfall
from evalkit.policy.terms import Terms
from evalkit.records.base import TOLERANCE
from evalkit.stats.evidence import Flags, Floats
from evalkit.stats.means import Estimate, Sums, draw_variances, estimate, ratio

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
