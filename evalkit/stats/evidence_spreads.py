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
TINY = 1e-200
_NEVER, _ALWAYS = np.eye(len(RATES))[[0, -1]]

# Fitting starts from several shapes because few draws cannot tell them apart: one draw a case looks the same when
# all cases pass half the time as when half always pass. A hump's tightness is in draws: 64 is as narrow as what 64
# draws say about a rate.
_TIGHTNESSES = np.array([1, 8, 64])
_SIDE_HUMP_RATES = np.array([0.3, 0.6, 0.8, 0.93])
_SIDE_HUMP_TIGHTNESS = 24
_FIT_STEPS = 10
# Made-up cases added to every fit, so that a small suite is not taken at its word.
_CASES_OF_START_SHAPE = 2.0
_CASES_OF_ANY_RATE = 1.0
# Each fit is also tried lower down, as if this many of the baseline's passes had been luck.
_LUCKY_PASSES = np.append(0, 1.6 ** np.arange(18))
_MISFIT_STEP = 0.7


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
    mean = float(np.average(passes / draws, weights=sizes))
    luck_of_all = fall(np.exp(-_LUCKY_PASSES / max(passes @ sizes, 1)))
    luck_of_the_flaky = luck_of_all.copy()
    luck_of_the_flaky[:, -1] = _ALWAYS
    humps = _fit(_one_hump(mean), chances, sizes) @ luck_of_all
    spikes = _fit(_hump_and_spike(mean), chances, sizes) @ luck_of_the_flaky
    spreads = np.hstack([humps, spikes])  # [luck, shape, rate]

    fit = np.log(spreads @ chances.T + TINY) @ sizes
    misfit = fit.max() - fit
    plausible = (misfit <= max_misfit) & _worth_keeping(misfit)
    order = np.argsort(misfit[plausible], kind="stable")
    return Spreads(misfit[plausible][order], _normalised(chances[:, None] * spreads[plausible][order]))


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
    chances: Floats = np.exp(log_ways[:, None] + _log_chance(passes, draws))
    return chances


def fall(kept: ArrayLike) -> Floats:
    """For each share of passes kept, the matrix that moves a distribution over RATES down to match."""
    position = np.interp(np.multiply.outer(kept, RATES), RATES, np.arange(len(RATES)))
    matrices: Floats = np.maximum(1 - np.abs(position[..., None] - np.arange(len(RATES))), 0)
    return matrices


def _log_chance(passes: ArrayLike, draws: ArrayLike) -> Floats:
    failures = np.subtract(draws, passes)
    logs: Floats = np.multiply.outer(passes, np.log(RATES)) + np.multiply.outer(failures, np.log1p(-RATES))
    return logs


def _one_hump(mean: float) -> Floats:
    """Shapes in which all cases gather around the mean, loosely or tightly."""
    return _normalised(likelihood(_TIGHTNESSES * mean, _TIGHTNESSES))


def _hump_and_spike(mean: float) -> Floats:
    """Shapes in which some cases gather elsewhere, and the rest always or never pass, as the mean requires."""
    side_humps = likelihood(_SIDE_HUMP_RATES * _SIDE_HUMP_TIGHTNESS, _SIDE_HUMP_TIGHTNESS)
    humps = np.vstack([_NEVER, _normalised(side_humps)])
    centres = (humps @ RATES)[:, None]
    share = np.minimum((1 - mean) / (1 - centres), mean / centres)
    shapes: Floats = share * humps + (1 - share) * np.where(centres <= mean, _ALWAYS, _NEVER)
    return shapes


def _fit(shapes: Floats, chances: Floats, sizes: Counts) -> Floats:
    """Expectation-maximisation: share each case among the rates that explain it, and add the shares up."""
    made_up = _CASES_OF_START_SHAPE * shapes + _CASES_OF_ANY_RATE / len(RATES)
    cases = made_up + sizes.sum() * shapes
    for _ in range(_FIT_STEPS):
        cases = made_up + cases * ((sizes / (cases @ chances.T)) @ chances)
    return _normalised(cases)


def _worth_keeping(misfit: Floats) -> Flags:
    """Each shape's best fit, and the luckiest of any neighbours that fit alike. The others would only cost time."""
    step = misfit // _MISFIT_STEP
    keep: Flags = (misfit == misfit.min(0)) | (step != np.roll(step, -1, axis=0))
    return keep


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares
