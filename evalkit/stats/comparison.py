"""A comparison of two agents that drew the same cases at the same time: is the second worse than the first?

Nothing is assumed about either agent's pass rates, so whatever hits both alike, such as a provider's bad hour, is no
evidence. The last axis of every array is the cases, and any axes before it are separate runs. To ask whether the second
agent is better, swap the two.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.estimates import Counts, Flags, Floats, ratio
from evalkit.stats.ratchet_model import RATES, TINY, binomial, likelihood

# How many times higher a worse case's odds of failing are, and the chance of each when only a few cases are worse.
_ODDS_RATIOS = np.array([2, 4, 12, 60, 1000])
_FEW_CASES = np.array([0, 0.1, 0.25, 0.4, 0.25])
# When all cases lose a share of their passes, the odds move most in the reliable ones. Each pair is the index of the
# odds ratio in a flaky case and in a reliable one.
_ALL_CASES = ((0, 0), (0, 1), (0, 2), (1, 2))
_CASES_IN_A_FEW = 3
_BLAMED_FROM = 30  # a case's own likelihood ratio
_MOST_DRAWS_COUNTED = 120

# What is believed of a pass rate before any draw, and how likely it is that earlier draws no longer describe it.
_PRIOR = 1 + 20 * RATES**20
_MOVED = 0.1
_KEPT = np.array([0.03, 0.55])  # the shares of its passes that a fallen case may keep


class Tally(NamedTuple):
    """The passes and draws of each case on one side."""

    passes: Counts
    draws: Counts

    @property
    def fails(self) -> Counts:
        return self.draws - self.passes

    @property
    def rates(self) -> Floats:
        return ratio(self.passes, self.draws)

    def of_cases(self, cases: Flags) -> "Tally":
        return Tally(self.passes * cases, self.draws * cases)


@dataclass(frozen=True)
class Difference:
    """The evidence that the second side is worse.

    Attributes:
        log_e_value: The log of a statistic whose mean is 1 if both sides have the same pass rates, whatever they are.
        blame: The case that shows it most, and any other that shows it on its own.
    """

    log_e_value: Floats
    blame: Flags

    def is_worse(self, error_rate: float) -> Flags:
        """Whether the evidence suffices. Over a few looks, equal sides reach it in under `error_rate` of runs."""
        worse: Flags = self.log_e_value >= np.log1p(0.5 / error_rate)
        return worse


def compare(first: Tally, second: Tally, *, suspicion: ArrayLike = 1.0, reliable: ArrayLike = True) -> Difference:
    """Weigh how each case's failures are split between the sides, given their number, as Fisher's exact test does.

    Args:
        first: The side to compare with.
        second: The side that may be worse.
        suspicion: How likely each case is to be worse, relative to the others.
        reliable: The cases that nearly always pass. Neither this nor `suspicion` may come from the draws compared.
    """
    logs = _log_likelihood_ratios(first, second)
    own = np.exp(np.minimum(logs, 300)) @ _FEW_CASES
    shares = np.broadcast_to(suspicion, own.shape) + TINY
    shares = shares / shares.sum(-1, keepdims=True)
    chances = np.minimum(_CASES_IN_A_FEW * shares, 0.6)

    one = np.log((shares * own).sum(-1) + TINY)
    few = np.log1p(chances * (own - 1) + TINY).sum(-1)
    every = [np.where(reliable, logs[..., steady], logs[..., flaky]).sum(-1) for flaky, steady in _ALL_CASES]
    log_e_value = np.logaddexp.reduce([one, few, np.logaddexp.reduce(every) - np.log(len(every))]) - np.log(3)

    weight = shares * own * (second.rates < first.rates) * (second.draws > 0)
    blame = (weight > 0) & ((own >= _BLAMED_FROM) | (weight == weight.max(-1, keepdims=True)))
    return Difference(log_e_value, blame)


def fall_in_one(first: Tally, second: Tally, earlier: Tally) -> Floats:
    """For each case, how many times likelier the counts are if the second side lost half or all of its passes.

    A small value rules such a fall out, which the evidence of `compare` cannot. It rests on a prior, so it is fit to
    plan draws, and not to block. `earlier` are old draws of the first side, which may have changed since.
    """
    columns = np.array(np.broadcast_arrays(*_scaled(first), *_scaled(second), *_scaled(earlier)))
    shape = (_MOST_DRAWS_COUNTED + 1,) * len(columns)
    states, state = np.unique(np.ravel_multi_index(tuple(columns), shape), return_inverse=True)
    first, second, earlier = (Tally(*pair) for pair in np.reshape(np.unravel_index(states, shape), (3, 2, -1)))

    unmoved = _PRIOR * likelihood(*earlier)
    rate = ((1 - _MOVED) * unmoved / unmoved.sum(-1, keepdims=True) + _MOVED / len(RATES)) * likelihood(*first)

    def chance(kept: float, weights: Floats) -> Floats:
        logs = np.outer(second.passes, np.log(kept * RATES)) + np.outer(second.fails, np.log1p(-kept * RATES))
        total: Floats = (weights * np.exp(logs)).sum(-1) + TINY
        return total

    # Half the passes of a case that has few are a small loss, and would take very many draws to rule out.
    fallen = sum(chance(kept, rate * RATES ** (1 + 3 * kept)) for kept in _KEPT) / len(_KEPT)
    ratios: Floats = (fallen / chance(1, rate))[state].reshape(columns.shape[1:])
    return ratios


def log_fall_in_all(first: Tally, second: Tally, share: Floats | float) -> Floats:
    """The log of how many times likelier the counts are if the second side lost this share of every case's passes.

    It is a normal approximation to the Mantel-Haenszel sum, and like `fall_in_one` is for planning.
    """
    draws = first.draws + second.draws
    pooled, pairs = ratio(first.passes + second.passes, draws), ratio(2 * first.draws * second.draws, draws)
    # A loss is easier to see in a case that mostly passes. A few imagined passes keep that weight steady.
    weights = 1 / (1 - (1 - share) * (pooled * draws + 8) / (draws + 9))
    lost = (weights * pairs * (first.rates - second.rates)).sum(-1)
    expected = weights * pairs * pooled * share / (1 - share / 2)
    variance = (weights**2 * 2 * pairs * pooled * (1 - pooled) * ratio(draws, draws - 1)).sum(-1)
    variance = np.maximum(variance, (weights * expected * (1 - share)).sum(-1))  # that of the loss alone
    return ratio(expected.sum(-1) * (lost - expected.sum(-1) / 2), variance)


def _scaled(side: Tally) -> Tally:
    """Very many draws are scaled down, because the tables grow with them."""
    if side.draws.max(initial=0) <= _MOST_DRAWS_COUNTED:
        return side
    scale = _MOST_DRAWS_COUNTED / np.maximum(side.draws, _MOST_DRAWS_COUNTED)
    return Tally(*(np.rint(column * scale).astype(np.int64) for column in side))


def _log_likelihood_ratios(first: Tally, second: Tally) -> Floats:
    """Each case's ratio of the noncentral hypergeometric distribution to the central one, by odds ratio."""
    first, second = _scaled(first), _scaled(second)
    width = _MOST_DRAWS_COUNTED + 1
    sizes = first.draws * width + second.draws
    present = np.flatnonzero(np.bincount(sizes.ravel()))
    tables = [_log_normalisers(*divmod(size, width)) for size in present.tolist()]
    starts = np.zeros(present[-1] + 1, np.int64)
    starts[present] = np.cumsum([0, *map(len, tables[:-1])])
    normalisers = np.concatenate(tables)[starts[sizes] + first.fails + second.fails]
    logs: Floats = second.fails[..., None] * np.log(_ODDS_RATIOS) - normalisers
    return logs


@lru_cache(maxsize=1024)
def _log_normalisers(first: int, second: int) -> Floats:
    """The log of the mean of odds_ratio ** (the second side's failures), by [failures of both, odds ratio]."""
    ways, its_ways = (binomial(draws)[:, len(RATES) // 2] for draws in (first, second))
    # Powers are taken about the middle, so that they neither overflow nor vanish.
    tilted = [np.convolve(ways, its_ways * odds ** (np.arange(second + 1) - second / 2)) for odds in _ODDS_RATIOS]
    logs: Floats = np.log(tilted / np.convolve(ways, its_ways)).T + np.log(_ODDS_RATIOS) * second / 2
    return logs
