"""The evidence ratchet: did any case get worse by more than the agent's own noise explains?

Counts are arrays whose last axis is the cases. A run's counts may have leading batch axes, so that thousands of
simulated runs go through at once. docs/method.md explains the method and gives its error rates.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.evidence_bets import BETS, Bets, Weighing
from evalkit.stats.evidence_spreads import Counts, Flags, Floats, fall, likelihood

__all__ = ["ROUNDS", "BlindSpot", "Counts", "Flags", "Floats", "Look", "Ratchet"]

ROUNDS = 5

# Fair bets win 1 / rate in at most that share of runs, but only winnings that stop exactly on the line come near the
# bound. Ours jump far past it, which leaves room for a lower line. tests/benchmarks/gate_rules_sweep.py checks it.
_LINE = 0.4
# A spread is set aside when the baseline alone is this many times the line's worth of evidence against it.
_IMPLAUSIBLE = 3

# A case is drawn until a draw's worth, the chance that it fell times what a draw would show, is below its price.
_IS_BROAD = np.array([bet.share > 0 for bet in BETS])
_PRICES = np.where(_IS_BROAD, 0.02, 0.085)
_SMALL_SUITE = 4
_MOST_DRAWS_A_ROUND = 10
_BOOST = 2.0
_OFF = 0.3
_BL = [0.95, 0.3, 2.5]

_THIN_BELOW = 5
_MOST_FIXED_DRAWS = 30
_DROPS = np.array([1, 2, 3, 5, 7, *range(10, 101, 5)]) / 100
_RULED_OUT = 0.1


@dataclass(frozen=True)
class Look:
    """`blocked` and `settled` have one value a run; `blame` and `next_draws` one a case."""

    blocked: Flags
    settled: Flags
    blame: Flags
    next_draws: Counts


@dataclass(frozen=True)
class BlindSpot:
    """The share of its passes, from 0 to 1, that one reliable case or every case may have lost unnoticed."""

    one_case: float
    every_case: float


class Ratchet:
    """Holds runs to one baseline, in which every case has at least one draw."""

    def __init__(
        self,
        baseline_passes: ArrayLike,
        baseline_draws: ArrayLike,
        *,
        false_block_rate: float,
        min_draws: ArrayLike = 1,
    ) -> None:
        self._passes, self._draws = _counts(baseline_passes, baseline_draws)
        self._min_draws = np.maximum(min_draws, 1)
        self._line = np.log(_LINE / false_block_rate)
        self._bets = Bets(self._passes, self._draws, max_misfit=self._line + np.log(_IMPLAUSIBLE))
        self._information = _information(self._bets)

    @property
    def thin(self) -> bool:
        """Whether the baseline has too few draws to vouch for a single case."""
        return bool(np.median(self._draws) < _THIN_BELOW)

    def first_draws(self) -> Counts:
        """The draws of each case in round 1."""
        nothing = np.zeros_like(self._passes)[None]
        wanted = self._worth_drawing(self._bets.weigh(nothing, nothing), round=0)[0]
        # One lucky pass must not clear a case that broke.
        least = np.where(2 * self._passes > self._draws, 2, 1)
        first: Counts = np.maximum(np.maximum(wanted, least), self._min_draws)
        return first

    def most_draws(self) -> int:
        """The most that the rounds after the first can ask for, over all cases."""
        return (ROUNDS - 1) * _MOST_DRAWS_A_ROUND * int(np.count_nonzero(self._passes))

    def look(self, passes: ArrayLike, draws: ArrayLike, round: int) -> Look:
        """Decide on the cumulative counts after a round, from 1 to ROUNDS. The first settled look is final."""
        passes, draws = _counts(passes, draws)
        shape = passes.shape
        passes, draws = passes.reshape(-1, shape[-1]), draws.reshape(-1, shape[-1])
        weighing = self._bets.weigh(passes, draws)
        blocked = weighing.log_evidence >= self._line
        blame, next_draws = np.zeros_like(passes, dtype=bool), np.zeros_like(draws)
        if blocked.any():
            blame[blocked] = self._blame(weighing, blocked, passes[blocked], draws[blocked])
        if round < ROUNDS:
            next_draws = self._worth_drawing(weighing, round) * ~blocked[:, None]
        settled = ~next_draws.any(-1)
        return Look(
            blocked.reshape(shape[:-1]), settled.reshape(shape[:-1]), blame.reshape(shape), next_draws.reshape(shape)
        )

    def decide_fixed(self, passes: ArrayLike, draws: ArrayLike) -> Look:
        """Decide on recorded traces or a fixed number of draws."""
        return self.look(passes, draws, ROUNDS)

    def draws_needed(self) -> int | None:
        """The fewest fixed draws a case at which failing all of them blocks; None if no number does."""
        nothing = np.zeros_like(self._passes)[None]
        for draws in range(1, _MOST_FIXED_DRAWS + 1):
            if self._bets.weigh(nothing, nothing + draws).log_evidence[0] >= self._line:
                return draws
        return None

    def blind_spot(self, passes: ArrayLike, draws: ArrayLike) -> BlindSpot:
        """The smallest drops that one run rules out, by being ten times likelier without them."""
        bets, (passes, draws) = self._bets, _counts(passes, draws)
        if not self._passes.any():
            return BlindSpot(0.0, 0.0)
        shape = (len(bets.sizes), draws.max() + 1, draws.max() + 1)
        keys = np.ravel_multi_index((bets.group, passes, draws), shape)[self._passes > 0]
        states, sizes = np.unique(keys, return_counts=True)
        group, passes, draws = np.unravel_index(states, shape)
        chances, beliefs = likelihood(passes, draws), bets.beliefs[group]
        ratios = ((beliefs @ fall(1 - _DROPS) * chances).sum(-1) + 1e-200) / ((beliefs * chances).sum(-1) + 1e-200)
        reliable = bets.rates[group] >= 0.9 * bets.rates[group].max()
        one_case = np.average(ratios, axis=1, weights=sizes * reliable)
        return BlindSpot(_first_ruled_out(np.log(one_case)), _first_ruled_out(np.log(ratios) @ sizes))

    def _worth_drawing(self, weighing: Weighing, round: int) -> Counts:
        """The draws that would clear each case if it is innocent, and more as the doubt grows and the rounds run out."""
        bets = self._bets
        doubt = np.exp(-np.logaddexp(0, -weighing.log_evidence))[:, None]
        # Each pass lowers the log of a suspicion by about its information; for a broad fall, every case's does.
        together = np.maximum(bets.sizes @ (self._information * bets.fall_chances**2), 0.1)
        clearing = np.where(_IS_BROAD, together, np.maximum(self._information, 0.2))
        worth = self._information * max(len(bets.group), _SMALL_SUITE) / _PRICES
        over_price = weighing.suspicion * doubt[..., None] * worth[bets.group]
        wanted = (np.log(np.maximum(over_price, 1)) / clearing[bets.group]).max(-1)
        wanted *= 1 + _BOOST * doubt**2 * round / (ROUNDS - 1)
        draws: Counts = np.minimum(np.ceil(wanted - _OFF), _MOST_DRAWS_A_ROUND).astype(np.int64)
        return draws

    def _blame(self, weighing: Weighing, runs: Flags, passes: Counts, draws: Counts) -> Flags:
        """The cases that clearly fell. Where those alone would not block, also the ones that probably did."""
        as_on_main = -(-draws * self._passes // self._draws)
        fell = passes < as_on_main
        suspicion = (weighing.suspicion[runs] * (weighing.payouts[runs] > 1)).sum(-1) * fell
        top = suspicion.max(-1, keepdims=True)
        clearly, probably = suspicion >= _BL[0] * top, suspicion >= _BL[1] * top
        alone = self._bets.weigh(np.where(clearly, passes, as_on_main), draws)
        enough = alone.log_evidence >= np.minimum(self._line, weighing.log_evidence[runs] - np.log(_BL[2]))
        return fell & np.where(enough[:, None], clearly, probably)


def _counts(passes: ArrayLike, draws: ArrayLike) -> tuple[Counts, Counts]:
    passes, draws = np.broadcast_arrays(passes, draws)
    return passes.astype(np.int64), draws.astype(np.int64)


def _information(bets: Bets) -> Floats:
    """How well one draw tells a fall from no change (twice the Bhattacharyya distance), by [group, bet]."""
    same, fallen = bets.rates[:, None], bets.fallen_rates
    overlap = np.sqrt(same * fallen) + np.sqrt((1 - same) * (1 - fallen))
    return np.where(bets.passes[:, None] > 0, -2 * np.log(overlap), 0)


def _first_ruled_out(log_ratios: Floats) -> float:
    """The drop from which on all are ruled out, or 1 if not even the largest is."""
    still_open = np.flatnonzero(log_ratios > np.log(_RULED_OUT))
    return float(_DROPS[min(still_open.max(initial=-1) + 1, len(_DROPS) - 1)])
