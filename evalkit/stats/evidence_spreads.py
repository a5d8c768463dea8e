"""What a baseline says about main: the spreads of true pass rates that could have produced it.

A spread is a distribution over RATES: the share of the suite's cases that pass at each rate. Ten passes in ten
mean more in a suite whose other cases never fail than in one where they all waver, and the spread carries that.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Dense near 0 and 1, where a small difference in rate matters most. The ends stop short so that logs stay finite.
RATES = np.clip(np.sin(np.linspace(0, np.pi / 2, 48)) ** 2, 1e-12, 1 - 1e-12)

# Fitting starts from several shapes because few draws cannot tell them apart: one draw a case looks the same when
# all cases pass half the time as when half always pass. A higher number is a shape gathered closer to the mean.
_CONCENTRATIONS = np.array([0, 2, 8, 64])
_FIT_STEPS = 10
# Made-up cases added to every fit, so that a small suite is not taken at its word.
_CASES_OF_START_SHAPE = 2.0
_CASES_OF_ANY_RATE = 1.0
# How many of the baseline's passes may have been luck.
_LUCKY_PASSES = np.append(0, 1.6 ** np.arange(18))


@dataclass(frozen=True)
class Spreads:
    """Spreads from the best-fitting on. `misfit` is the log of how many times worse each explains the baseline.

    `beliefs[group, spread]` is the distribution of one case's true rate, given its group's baseline counts.
    """

    misfit: Floats
    beliefs: Floats


def fit_spreads(passes: Counts, draws: Counts, sizes: Counts, *, max_misfit: float) -> Spreads:
    """The plausible spreads, for groups of `sizes` cases that each passed `passes` of `draws`."""
    chances = likelihood(passes, draws)
    fitted = _fit(_start_shapes(float(np.average(passes / draws, weights=sizes))), chances, sizes)
    spreads = (fitted @ fall(np.exp(-_LUCKY_PASSES / max(passes @ sizes, 1)))).reshape(-1, len(RATES))
    fit = np.log(spreads @ chances.T + 1e-300) @ sizes
    misfit = fit.max() - fit
    plausible = np.argsort(misfit, kind="stable")[: np.count_nonzero(misfit <= max_misfit)]
    beliefs = chances[:, None] * spreads[plausible]
    return Spreads(misfit[plausible], _normalised(beliefs))


def likelihood(passes: ArrayLike, draws: ArrayLike) -> Floats:
    """The chance of each count at each rate, as a share of its chance at the likeliest rate."""
    logs = _log_chance(passes, draws)
    scaled: Floats = np.exp(logs - logs.max(-1, keepdims=True))
    return scaled


@lru_cache(maxsize=64)
def binomial(draws: int) -> Floats:
    """The chance of each number of passes, from 0 to `draws`, at each rate."""
    passes = np.arange(draws + 1)
    log_ways = np.append(0, np.log(passes[:0:-1] / passes[1:]).cumsum())
    return np.exp(log_ways[:, None] + _log_chance(passes, draws))


def fall(kept: ArrayLike) -> Floats:
    """For each share of passes kept, the matrix that moves a distribution over RATES down to match."""
    position = np.interp(np.multiply.outer(kept, RATES), RATES, np.arange(len(RATES)))
    matrices: Floats = np.maximum(1 - np.abs(position[..., None] - np.arange(len(RATES))), 0)
    return matrices


def _log_chance(passes: ArrayLike, draws: ArrayLike) -> Floats:
    return np.outer(passes, np.log(RATES)) + np.outer(np.subtract(draws, passes), np.log1p(-RATES))


def _start_shapes(mean: float) -> Floats:
    always_or_never = np.zeros_like(RATES)
    always_or_never[[0, -1]] = 1 - mean, mean
    return _normalised(np.vstack([always_or_never, likelihood(_CONCENTRATIONS * mean, _CONCENTRATIONS)]))


def _fit(shapes: Floats, chances: Floats, sizes: Counts) -> Floats:
    """Expectation-maximisation: share each case among the rates that explain it, and add the shares up."""
    made_up = _CASES_OF_START_SHAPE * shapes + _CASES_OF_ANY_RATE / len(RATES)
    cases = made_up + sizes.sum() * shapes
    for _ in range(_FIT_STEPS):
        cases = made_up + cases * ((sizes / (cases @ chances.T)) @ chances)
    return _normalised(cases)


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares
