"""Whether a judge's scores on the same traces have shifted, and how few calls it takes to tell.

Scores come as one list of repeats for each trace. A quick first pass raises suspicion, and a larger second pass
decides alone. Both are sized from the judge's own noise so that a shift of twice the margin gets through neither.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean

from evalkit.records.base import TOLERANCE
from evalkit.stats.noise import Repeats, pooled_variance

FALSE_ALARM_RATE = 0.006
# In standard errors: how far a shift of twice the margin stays clear of each pass's threshold.
CLEARANCE = 2.3
FEWEST_FROZEN_CALLS = 40
FEWEST_SECOND_CALLS = 20
MOST_CALLS = 240


@dataclass(frozen=True, kw_only=True)
class Shift:
    before: float
    after: float
    standard_error: float


@dataclass(frozen=True, kw_only=True)
class DriftTest:
    """For one judge on one group of traces. `groups` is how many share the false-alarm rate."""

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
        return max(FEWEST_FROZEN_CALLS, self._calls)

    @property
    def first_calls(self) -> int:
        return math.ceil(self._calls / 3)

    @property
    def second_calls(self) -> int:
        return max(FEWEST_SECOND_CALLS, self._calls)

    def suspects(self, before: Repeats, after: Repeats) -> bool:
        shift = _shift(before, after, self._shifted_variance)
        threshold = min(self.catches / 2, self.catches - CLEARANCE * shift.standard_error)
        return abs(shift.after - shift.before) > max(0.0, threshold) + TOLERANCE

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
