"""A mean over cases, and how much it would move if the same cases were drawn again.

The last axis of every array is the cases. Any axes before it are separate runs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_ROUNDING = 1e-12  # equal values leave this share of their sum of squares behind


@dataclass(frozen=True)
class Sums:
    """One evaluator's values, summed for each case. `missing` counts those that should be there and are not."""

    count: Floats
    total: Floats
    squares: Floats
    missing: Floats

    @property
    def means(self) -> Floats:
        """0 for a case with no value, which every mean gives no weight."""
        return ratio(self.total, self.count)

    @property
    def variances(self) -> Floats:
        """The variance between draws of each case; 0 where there are too few to tell."""
        spread = self.squares - self.total * self.means
        varies = (self.count >= 2) & (spread > _ROUNDING * self.squares)
        return ratio(spread, np.where(varies, self.count - 1, 0))

    def plus(self, other: "Sums", weight: Floats) -> "Sums":
        return Sums(
            self.count + weight * other.count,
            self.total + weight * other.total,
            self.squares + weight * other.squares,
            self.missing + weight * other.missing,
        )

    def filled(self, value: float) -> "Sums":
        """As if every missing value had been `value`."""
        if not self.missing.any():
            return self
        total, squares = self.total + value * self.missing, self.squares + value**2 * self.missing
        return Sums(self.count + self.missing, total, squares, np.zeros_like(self.missing))

    def shifted(self, step: Floats) -> "Sums":
        """As if `step` had been added to every value."""
        squares = self.squares + 2 * step * self.total + step**2 * self.count
        return Sums(self.count, self.total + step * self.count, squares, self.missing)

    def of_runs(self, runs: NDArray[np.bool_]) -> "Sums":
        return Sums(self.count[runs], self.total[runs], self.squares[runs], self.missing[runs])


@dataclass(frozen=True)
class Estimate:
    """A weighted mean and its standard error, one of each a run. The mean is NaN when no case has a value."""

    mean: Floats
    error: Floats


def ratio(top: ArrayLike, bottom: ArrayLike) -> Floats:
    """`top / bottom`, and 0 where `bottom` is 0."""
    top, bottom = np.broadcast_arrays(top, bottom)
    quotient: Floats = np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)
    return quotient


def estimate(sums: Sums, weights: Floats, variances: Floats) -> Estimate:
    """The mean of the cases' means, given the variance of one draw of each."""
    weights = weights * (sums.count > 0)
    whole = weights.sum(-1)
    mean = np.where(whole > 0, ratio((weights * sums.means).sum(-1), whole), np.nan)
    return Estimate(mean, ratio(np.sqrt((weights**2 * ratio(variances, sums.count)).sum(-1)), whole))


def draw_variances(sums: Sums, before: Sums, *, proportional: bool) -> Floats:
    """The variance of one draw of each case, judged by this run or by the earlier one, whichever saw more.

    A case drawn once has no spread of its own. It is measured against its earlier mean, moved as the whole suite
    moved (by a factor if `proportional`, else by a step), so that a real change is not taken for noise.
    """
    scored = sums.count > 0
    now, earlier = sums.means, before.means * scored
    now_sum, earlier_sum = now.sum(-1, keepdims=True), earlier.sum(-1, keepdims=True)
    expected = earlier + ratio(now_sum - earlier_sum, scored.sum(-1, keepdims=True))
    if proportional:
        expected = np.where(earlier_sum > 0, earlier * ratio(now_sum, earlier_sum), expected)
    seen_now = np.where(sums.count >= 2, sums.variances, (now - expected) ** 2) * scored
    seen_before = before.variances * scored
    return np.where(seen_now.sum(-1, keepdims=True) > seen_before.sum(-1, keepdims=True), seen_now, seen_before)
