"""A judge's noise on the same traces, and the test of whether its scores have drifted.

Scores come as one list of repeats for each trace. The lists are short, so plain Python is enough.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean

from evalkit.records.base import TOLERANCE
from evalkit.stats.estimates import Z_95

Repeats = Sequence[Sequence[float]]


def variance(values: Sequence[float]) -> float | None:
    """None for one value, whose variance is unknown. Exactly 0 for equal values."""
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
    if scatter := variance(variances):
        freedom = min(freedom, 2 * pooled**2 * len(variances) / scatter)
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


FALSE_ALARM_RATE = 0.006
# In standard errors: how far a shift of twice the margin stays clear of the second pass's threshold.
CLEARANCE = 2.3
# The likelihood ratio that clears a judge. The normal law underrates a binary one's runs of luck.
SURE, SURE_IF_BINARY = 13, 45
FEWEST_FROZEN_CALLS = 40
FEWEST_SECOND_CALLS = 20
MOST_CALLS = 240


@dataclass(frozen=True, kw_only=True)
class Shift:
    """A judge's mean score on the same traces, then and now."""

    before: float
    after: float
    standard_error: float


@dataclass(frozen=True, kw_only=True)
class DriftTest:
    """A test of whether one judge's scores on one group of traces have shifted.

    The first pass is a sequential likelihood-ratio test, which ends as soon as it clears the judge. If it does not, a
    second pass decides alone. Both are sized from the judge's own noise to catch a shift of twice the margin. `groups`
    is how many such tests share the false-alarm rate.
    """

    margin: float
    variance: float
    step: float
    groups: int

    @classmethod
    def of(cls, scores: Repeats, *, other_scores: Repeats = (), margin: float, groups: int) -> "DriftTest":
        """A group that seems steadier than the judge is on its `other_scores` may just have been lucky."""
        every = [*scores, *other_scores]
        variance = max(pooled_variance(scores) or 0.0, pooled_variance(every) or 0.0)
        values = sorted({value for repeats in every for value in repeats})
        step = min(high - low for low, high in pairwise(values)) if variance else 0.0
        return cls(margin=margin, variance=variance, step=step, groups=groups)

    @property
    def catches(self) -> float:
        """The smallest shift that is all but sure to be caught: twice the margin, unless that takes too many calls."""
        return max(2 * self.margin, self.shift_caught_with(MOST_CALLS))

    def shift_caught_with(self, calls: int) -> float:
        """With that many calls on each side."""
        return (self._critical_z + CLEARANCE) * math.sqrt(2 * self._shifted_variance / calls)

    @property
    def frozen_calls(self) -> int:
        """They are paid for once, and the less noise they leave, the sooner every gate is sure."""
        return max(FEWEST_FROZEN_CALLS, min(MOST_CALLS, 2 * self._calls))

    @property
    def first_calls(self) -> int:
        """About the fewest that can clear the judge."""
        return math.ceil(self._calls / 9)

    @property
    def most_first_calls(self) -> int:
        return math.ceil(self._calls * 3 / 4)

    @property
    def second_calls(self) -> int:
        return max(FEWEST_SECOND_CALLS, self._calls)

    def likelihood_ratio(self, before: Repeats, after: Repeats) -> float:
        """The log of how much likelier the scores are with a shift of `catches` than with none."""
        shift = _shift(before, after, self._shifted_variance)
        excess = abs(shift.after - shift.before) - self.catches / 2 - TOLERANCE
        return excess * self.catches / max(shift.standard_error, TOLERANCE / 100) ** 2

    def is_sure(self, log_ratio: float) -> bool:
        """Whether the first pass can end. Suspicion costs a second pass, so it takes twice the evidence."""
        threshold = math.log(SURE_IF_BINARY if self.step == 1 else SURE)
        return not -threshold < log_ratio < 2 * threshold

    def measure(self, before: Repeats, after: Repeats) -> Shift:
        return _shift(before, after, pooled_variance([*before, *after]) or 0.0)

    def confirms(self, shift: Shift) -> bool:
        return abs(shift.after - shift.before) > max(self.margin, self._critical_z * shift.standard_error) + TOLERANCE

    @property
    def _critical_z(self) -> float:
        return NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / (2 * self.groups))

    @property
    def _shifted_variance(self) -> float:
        """A judge that scores in steps can shift by less than a step only by flipping more often."""
        return self.variance + max(0.0, self.margin * (self.step - 2 * self.margin))

    @property
    def _calls(self) -> int:
        return min(MOST_CALLS, math.ceil((self.shift_caught_with(1) / self.catches) ** 2)) if self.variance else 1


def _shift(before: Repeats, after: Repeats, variance: float) -> Shift:
    """Each trace counts once, however many scores it has."""
    return Shift(
        before=_mean_of_means(before),
        after=_mean_of_means(after),
        standard_error=math.sqrt(variance * sum(1 / len(repeats) for repeats in [*before, *after])) / len(before),
    )


def _mean_of_means(scores: Repeats) -> float:
    return fmean(fmean(repeats) for repeats in scores)
