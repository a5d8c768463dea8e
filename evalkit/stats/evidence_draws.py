"""Where the next draws go: to each case, as many as would clear it if it is innocent.

A draw's worth is the chance that its case fell, times how much the draw would show. Every pass lowers that chance,
and a case is drawn until the worth would be down to a draw's price. When no case is worth one, the run is settled.
"""

from functools import cached_property

import numpy as np

from evalkit.stats.evidence_bets import BETS, Bets, Weighing
from evalkit.stats.evidence_spreads import TINY, Counts, Floats

ROUNDS = 5

# These numbers trade draws against catches; tests/benchmarks/gate_rules.py shows both.
_IS_BROAD = np.array([bet.share > 0 for bet in BETS])
_PRICES = np.where(_IS_BROAD, 0.065, 0.108)
_FIRST_ROUND_DISCOUNT = 0.64  # so that one round is often enough
_HURRY = 3  # in the last round, a run that is almost surely worse gets 1 + this many times the draws
_ROUND_UP_FROM = 0.3
_SMALLEST_SUITE = 4  # a smaller one is cheap anyway, and spends as if it had this many cases
_MOST_A_CASE = 12  # in one round


class Planner:
    """Plans the draws of runs against one baseline."""

    def __init__(self, bets: Bets) -> None:
        self._bets = bets
        information = _information(bets)
        # Where most cases are flaky a broad fall shows slowly, so draws for it are made cheaper.
        pace = np.average(information, axis=0, weights=bets.sizes) / information.max(0).clip(TINY)
        prices = _PRICES * np.where(_IS_BROAD, pace.clip(0.25), 1)
        # Suspicion is shared among the cases. Scaling it back keeps the draws a case alike at every suite size.
        self._worth = (information * max(len(bets.group), _SMALLEST_SUITE) / prices)[bets.group]
        # How far one more draw lowers the log of a suspicion. A broad fall is cleared by all the cases together.
        together = np.maximum(bets.sizes @ (information * bets.fall_chances**2), 0.1)
        self._clearing = np.where(_IS_BROAD, together, np.maximum(information, 0.2))[bets.group]
        can_fall = int(bets.sizes @ (bets.passes > 0))
        self.most_a_round = min(_MOST_A_CASE * can_fall, 3 * can_fall + 120)  # bounds the bill of a large suite

    @cached_property
    def first_draws(self) -> Counts:
        """Every case is drawn, and one that mostly passed is drawn twice, so that one lucky pass cannot clear it."""
        bets, nothing = self._bets, np.zeros((1, len(self._bets.group)), np.int64)
        least = np.where(2 * bets.passes > bets.draws, 2, 1)[bets.group]
        draws: Counts = np.maximum(self.next_draws(bets.weigh(nothing, nothing), round=0)[0], least)
        return draws

    def next_draws(self, weighing: Weighing, round: int) -> Counts:
        """The draws to make after a round, by [run, case]."""
        if round >= ROUNDS:
            return np.zeros(weighing.suspicion.shape[:-1], np.int64)
        doubt = np.exp(-np.logaddexp(0, -weighing.log_evidence))[:, None]  # the chance of a regression, from even odds
        worth = self._worth if round else self._worth / _FIRST_ROUND_DISCOUNT
        over_price = weighing.suspicion * doubt[..., None] * worth
        wanted = (np.log(np.maximum(over_price, 1)) / self._clearing).max(-1)
        # Convicting takes more draws than clearing, and there are fewer and fewer rounds to do it in.
        wanted *= 1 + _HURRY * doubt**2 * round / (ROUNDS - 1)
        wanted = np.minimum(np.ceil(wanted - _ROUND_UP_FROM), _MOST_A_CASE).astype(np.int64)
        total = np.maximum(wanted.sum(-1, keepdims=True), 1)
        draws: Counts = wanted * np.minimum(total, self.most_a_round) // total
        return draws


def _information(bets: Bets) -> Floats:
    """How well one draw tells a fall from no change (twice the Bhattacharyya distance), by [group, bet]."""
    same, fallen = bets.rates[:, None], bets.fallen_rates
    overlap = np.sqrt(same * fallen) + np.sqrt((1 - same) * (1 - fallen))
    return np.where(bets.passes[:, None] > 0, -2 * np.log(overlap), 0)
