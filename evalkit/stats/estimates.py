"""Estimates from draws: means over cases with their standard errors, intervals, pass^k and true pass rates.

The last axis of every array is the cases. Any axes before it are separate runs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

Z_95 = 1.959964


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """The interval of a share. It has a width even when every trial went the same way."""
    centre = (successes + Z_95**2 / 2) / (trials + Z_95**2)
    half = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4) / (trials + Z_95**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def mean_interval(mean: float, standard_error: float) -> tuple[float, float]:
    """The interval of the mean of an amount, which cannot be negative."""
    return max(mean - Z_95 * standard_error, 0.0), mean + Z_95 * standard_error


def score_interval(mean: float, standard_error: float, scores: int) -> tuple[float, float]:
    """The interval of a mean score from 0 to 1. Scores that all agree still leave room for a rare one that differs."""
    unseen = 1 - 0.05 ** (1 / scores)
    low, high = mean_interval(mean, standard_error)
    return min(low, mean * (1 - unseen)), min(max(high, mean + (1 - mean) * unseen), 1.0)


def pass_k(passes: ArrayLike, draws: ArrayLike, k: ArrayLike) -> Floats:
    """The unbiased estimate for each case, C(passes, k) / C(draws, k). The three arguments broadcast.

    Raising the pass rate to the power k would overstate it, the more so the fewer the draws.
    """
    passes, draws, k = np.broadcast_arrays(passes, draws, k)
    if (k > draws).any():
        raise ValueError("pass^k needs at least k draws of every case")
    chance = np.ones(passes.shape)
    for taken in range(k.max(initial=0)):
        chance *= np.divide(np.maximum(passes - taken, 0), draws - taken, out=np.ones(passes.shape), where=taken < k)
    return chance


_RATES = np.sin(np.linspace(0, np.pi / 2, 17)) ** 2  # finest near 0 and 1, which are both on it
_FITS = 40
_STEPS = 150


def sample_true_rates(passes: Counts, draws: Counts, samples: int, rng: np.random.Generator) -> Floats:
    """Plausible pass rates, shaped (samples, cases), by empirical Bayes.

    Ten passes in ten mean "always" in a suite where no case wavers, and "nearly always" where many do, so the prior
    is fitted to the suite. It is fitted to many reweightings of the cases, because it is uncertain too.
    """
    if ((passes == 0) | (passes == draws)).all():
        return np.tile(passes / draws, (samples, 1))
    records, record_of, sizes = np.unique([passes, draws], axis=1, return_inverse=True, return_counts=True)
    likelihood = _likelihood(*records)
    shares = rng.dirichlet(sizes, _FITS)
    priors = np.full((_FITS, len(_RATES)), 1 / len(_RATES))
    for _ in range(_STEPS):
        priors *= (shares / (priors @ likelihood.T)) @ likelihood

    # Every fit and record has its own cumulative posterior. Laid end to end, one search samples them all.
    cumulative = (priors[:, None, :] * likelihood).reshape(-1, len(_RATES)).cumsum(-1)
    end_to_end = cumulative / cumulative[:, -1:] + np.arange(len(cumulative))[:, None]
    posterior = (np.arange(samples) % _FITS)[:, None] * len(sizes) + record_of.ravel()
    found = np.searchsorted(end_to_end.ravel(), posterior + rng.random(posterior.shape), side="right")
    rates: Floats = _RATES[found % len(_RATES)]
    return rates


def _likelihood(passes: Counts, draws: Counts) -> Floats:
    """The likelihood of each case's counts at each rate, scaled so that a long record does not underflow."""
    chances = np.log(np.maximum([_RATES, 1 - _RATES], 1e-300))
    logs = np.stack([passes, draws - passes], axis=1) @ chances
    likelihood: Floats = np.exp(logs - logs.max(axis=1, keepdims=True))
    return likelihood


_ROUNDING = 1e-12  # equal values leave this share of their sum of squares behind


@dataclass(frozen=True)
class Sums:
    """One evaluator's values, summed for each case.

    `missing` counts the values that should be there and are not, and `skipped` the draws that were not due one.
    """

    count: Floats
    total: Floats
    squares: Floats
    missing: Floats
    skipped: Floats

    @cached_property
    def means(self) -> Floats:
        """0 for a case with no value, which every mean gives no weight."""
        return ratio(self.total, self.count)

    @cached_property
    def variances(self) -> Floats:
        """The variance between draws of each case; 0 where there are too few to tell."""
        deviations = self.squares - self.total * self.means
        varies = (self.count >= 2) & (deviations > _ROUNDING * self.squares)
        return ratio(deviations, np.where(varies, self.count - 1, 0))

    @property
    def _columns(self) -> tuple[Floats, ...]:
        return self.count, self.total, self.squares, self.missing, self.skipped

    def plus(self, other: Sums, weight: Floats) -> Sums:
        return Sums(*(own + weight * more for own, more in zip(self._columns, other._columns, strict=True)))

    def filled(self, value: float) -> Sums:
        """As if every missing value had been `value`."""
        if not self.missing.any():
            return self
        total, squares = self.total + value * self.missing, self.squares + value**2 * self.missing
        return Sums(self.count + self.missing, total, squares, np.zeros_like(self.missing), self.skipped)

    def with_skipped_as_zero(self) -> Sums:
        return Sums(self.count + self.skipped, self.total, self.squares, self.missing, np.zeros_like(self.skipped))

    def shifted(self, step: Floats) -> Sums:
        """As if `step` had been added to every value."""
        squares = self.squares + 2 * step * self.total + step**2 * self.count
        return Sums(self.count, self.total + step * self.count, squares, self.missing, self.skipped)

    def of_cases(self, cases: Flags) -> Sums:
        """As if only the marked cases had been drawn."""
        return Sums(*(column * cases for column in self._columns))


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


def mean_of(sums: Sums, weights: Floats) -> Floats:
    """The mean of the cases' means, or NaN if no case has a value."""
    return estimate(sums, weights, np.zeros_like(weights)).mean


def draw_variances(sums: Sums, before: Sums, *, proportional: bool) -> Floats:
    """The variance of one draw of each case, judged by this run or by the earlier one, whichever saw more.

    A case drawn once has no variance of its own. It is measured against its earlier mean, moved as the whole suite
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
