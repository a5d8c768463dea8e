"""An evaluator's mean against its floor or ceiling and its delta. Arrays have one value a run."""

from dataclasses import dataclass

import numpy as np

from evalkit.policy.rules import CAREFUL_DRAWS, TOLERANCE, USAGE, shortfall
from evalkit.policy.terms import Terms
from evalkit.stats.evidence import Flags, Floats
from evalkit.stats.means import Estimate, Sums, draw_variances, estimate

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

    def limit(mean: Estimate, line: Floats, line_error: Floats | float) -> Limit:
        gap = shortfall(evaluator, mean.mean, line)
        # Cost and latency never repeat exactly, so they must miss by more than their noise.
        excess = gap - CLEAR_ERRORS * np.hypot(mean.error, line_error) if usage else gap
        missed = excess > TOLERANCE
        close = (np.abs(gap) < CLEAR_ERRORS * mean.error - TOLERANCE) | (~missed & (gap > TOLERANCE))
        close |= missed & (sums.count.sum(-1) < CAREFUL_DRAWS)
        if not usage:
            close &= ~(missed & (line >= 1))  # no later score can bring a mean back to 1
        return Limit(line, gap, missed, close & (complete | missed))

    bound = terms.rules.bound(evaluator)
    bound_limit = limit(means.overall, np.array(np.nan if bound is None else bound), 0.0)
    delta = np.nan if rule.delta is None else rule.delta
    delta_line = means.baseline.mean * (1 + delta) if usage else means.baseline.mean - delta
    delta_limit = limit(means.paired, delta_line, means.baseline.error * (1 + delta))
    widest = np.fmax(bound_limit.gap, delta_limit.gap)
    may_rerun = rule.on_miss == "rerun" and evaluator in terms.rules.judges
    return Standing(bound_limit, delta_limit, may_rerun & (widest > TOLERANCE) & (widest <= rule.margin + TOLERANCE))
