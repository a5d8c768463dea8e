"""How much a judge's scores vary on the same trace, and what that does to a suite's mean.

It uses no numpy: the lists are short, and `evalkit noise` starts sooner.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean

from evalkit.stats.estimates import Z_95

Repeats = Sequence[Sequence[float]]


def variance(values: Sequence[float]) -> float | None:
    """None for one value, whose spread is unknown. Exactly 0 for equal values."""
    if len(values) < 2:
        return None
    offsets = [value - values[0] for value in values]
    mean = fmean(offsets)
    return math.fsum((offset - mean) ** 2 for offset in offsets) / (len(values) - 1)


def pooled_variance(scores: Repeats) -> float | None:
    """The variance within a trace, over all traces that have a second score."""
    variances, weights = _variances(scores)
    return fmean(variances, weights) if variances else None


def sd_interval(scores: Repeats) -> tuple[float, float] | None:
    """The 95% interval of the pooled standard deviation. Its upper end is never 0."""
    variances, weights = _variances(scores)
    if not variances:
        return None
    pooled, freedom = fmean(variances, weights), float(sum(weights))
    if pooled == 0:
        # The rule of three: a full flip, as often as 3 times in that many calls, could have gone unseen.
        return 0.0, min(0.5, math.sqrt(3 / freedom))
    # Judges' noise is seldom normal. Where it sits in a few traces, the data say less than their count suggests.
    if spread := variance(variances):
        freedom = min(freedom, 2 * pooled**2 * len(variances) / spread)
    return math.sqrt(pooled / _chi_square_ratio(Z_95, freedom)), math.sqrt(pooled / _chi_square_ratio(-Z_95, freedom))


def flip_rate(verdicts: Sequence[Sequence[Hashable]]) -> float | None:
    """The share of repeats that differ from their trace's most common verdict, as a mean over traces."""
    shares = [1 - max(Counter(repeats).values()) / len(repeats) for repeats in verdicts if len(repeats) > 1]
    return fmean(shares) if shares else None


def sd_of_mean(variances: Sequence[float], weights: Sequence[float]) -> float:
    """Of a weighted mean over cases, given the variance of each case's score."""
    return math.sqrt(math.fsum(w * w * each for w, each in zip(weights, variances, strict=True))) / math.fsum(weights)


def _variances(scores: Repeats) -> tuple[list[float], list[int]]:
    """Each trace's variance, and its degrees of freedom."""
    repeated = [repeats for repeats in scores if len(repeats) > 1]
    return [variance(repeats) or 0.0 for repeats in repeated], [len(repeats) - 1 for repeats in repeated]


def _chi_square_ratio(z: float, freedom: float) -> float:
    """A quantile of chi-square over its degrees of freedom (Wilson and Hilferty). Exact enough from 2 up."""
    skew = 2 / (9 * freedom)
    return max(1 - skew + z * math.sqrt(skew), 0.1) ** 3
