"""The evidence ratchet: did any case get worse by more than the agent's own noise explains?

Counts are arrays whose last axis is the cases. A run's counts may have leading batch axes, so that thousands of
simulated runs go through at once. docs/method.md explains the method and gives its error rates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.estimates import Counts, Flags, Floats
from evalkit.stats.ratchet_model import (
    BETS,
    ONE_LOOK_STAKES,
    STAKES,
    TINY,
    Bets,
    Weighing,
    as_on_main,
    fall,
    likelihood,
)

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


# Evidence blocks from 1 + line / false_block_rate on. Fair bets reach 1 / rate in at most that share of runs, but
# only winnings that creep up to the line come near that bound. Five looks leave room for a lower line, and one look
# for a lower one still. Very few draws, on either side, move the evidence in steps that can land just over the line.
# tests/benchmarks/gate_rules_sweep.py measures what these lines really let through.
_LINE = 0.3
_ONE_LOOK_LINE = 0.17
_ONE_DRAW_LINE = 0.5  # for one draw a case, or a run that is only one pass short
_THIN_BASELINE_FACTOR = 1.75
# A spread is set aside when it explains the baseline more than this / false_block_rate times worse than the best.
_IMPLAUSIBLE = 1.2
# A case is blamed from this share of the top suspicion on.
_BLAMED_FROM = 0.96

_DRAWS_IF_NOTHING_PASSED = 3
_THIN_BELOW = 5
_MOST_DRAWS_NEEDED = 30
_MOST_DRAWS_WEIGHED = 200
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
        self._min_draws, self._rate = min_draws, false_block_rate
        self._bets = Bets(self._passes, self._draws, max_misfit=np.log(_IMPLAUSIBLE / false_block_rate))
        self._planner = Planner(self._bets)

    @cached_property
    def thin(self) -> bool:
        """Whether the baseline has too few draws to vouch for a single case."""
        return bool(np.median(self._draws) < _THIN_BELOW)

    def first_draws(self) -> Counts:
        """The draws of each case in round 1."""
        draws: Counts = np.maximum(self._planner.first_draws, self._min_draws)
        return draws

    def most_draws(self) -> int:
        """The most that the rounds after the first can ask for, over all cases."""
        return (ROUNDS - 1) * self._planner.most_a_round

    def look(self, passes: ArrayLike, draws: ArrayLike, round: int) -> Look:
        """Decide on the cumulative counts after a round, from 1 to ROUNDS. The first settled look is final."""
        return self._look(*_counts(passes, draws), round, STAKES, _LINE)

    def decide_fixed(self, passes: ArrayLike, draws: ArrayLike) -> Look:
        """Decide once, on recorded traces or a fixed number of draws."""
        passes, draws = _counts(passes, draws)
        passes_short = np.maximum(as_on_main(draws, self._passes, self._draws) - passes, 0).sum(-1)
        line = np.where((draws.mean(-1) < 2) | (passes_short < 2), _ONE_DRAW_LINE, _ONE_LOOK_LINE)
        # Neither a thin baseline nor one draw can convict a single case, so more on that bet would only add risk.
        stakes = STAKES if self.thin or draws.mean() < 2 else ONE_LOOK_STAKES
        if self.thin:
            net_loss = _log_evidence_of_net_loss(passes, draws, self._passes, self._draws)
            return self._look(passes, draws, ROUNDS, stakes, line, proven=net_loss >= -np.log(self._rate))
        return self._look(passes, draws, ROUNDS, stakes, line)

    def draws_needed(self) -> int | None:
        """The fewest fixed draws a case at which failing all of them blocks; None if no number does."""
        nothing = np.zeros_like(self._passes)
        tried = range(1, _MOST_DRAWS_NEEDED + 1)
        return next((draws for draws in tried if self.decide_fixed(nothing, draws).blocked), None)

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
        ratios = ((beliefs @ fall(1 - _DROPS) * chances).sum(-1) + TINY) / ((beliefs * chances).sum(-1) + TINY)
        reliable = bets.rates[group] >= 0.9 * bets.rates[group].max()
        one_case = np.average(ratios, axis=1, weights=sizes * reliable)
        return BlindSpot(_first_ruled_out(np.log(one_case)), _first_ruled_out(np.log(ratios) @ sizes))

    def _look(
        self, passes: Counts, draws: Counts, round: int, stakes: Floats, line: ArrayLike, proven: ArrayLike = False
    ) -> Look:
        shape = passes.shape
        passes, draws = passes.reshape(-1, shape[-1]), draws.reshape(-1, shape[-1])
        weighing = self._bets.weigh(passes, draws, stakes)
        line = np.ravel(line) * (_THIN_BASELINE_FACTOR if self.thin else 1)
        blocked = (weighing.log_evidence >= np.log1p(line / self._rate)) | np.ravel(proven)
        fell = blocked[:, None] & (passes < as_on_main(draws, self._passes, self._draws))
        more = self._planner.next_draws(weighing, round)
        if round < ROUNDS:
            # Among flaky cases one draw shows so little that a run in which nothing passed could look not worth more.
            nothing_passed = ~passes.any(-1, keepdims=True) & ~more.any(-1, keepdims=True)
            more += _DRAWS_IF_NOTHING_PASSED * nothing_passed * (self._passes > 0)
        more *= ~blocked[:, None]
        return Look(
            blocked=blocked.reshape(shape[:-1]),
            settled=(more == 0).all(-1).reshape(shape[:-1]),
            blame=_most_suspect(weighing, fell).reshape(shape),
            next_draws=more.reshape(shape),
        )


def _counts(passes: ArrayLike, draws: ArrayLike) -> tuple[Counts, Counts]:
    """Very many draws are scaled down: the tables grow with them, and the grid of rates can tell no more."""
    passes, draws = np.broadcast_arrays(passes, draws)
    scale = _MOST_DRAWS_WEIGHED / np.maximum(draws, _MOST_DRAWS_WEIGHED)
    return np.rint(passes * scale).astype(np.int64), np.rint(draws * scale).astype(np.int64)


def _log_evidence_of_net_loss(passes: Counts, draws: Counts, main_passes: Counts, main_draws: Counts) -> Floats:
    """How surely the run has fewer than its share of both sides' passes: Bennett's bound on a Mantel-Haenszel sum.

    Against a thin baseline an unchanged agent loses many cases by chance, and gains as many. The bets ignore gains,
    so they cannot see that these are missing. This can, and it needs no spread.
    """
    total = draws + main_draws
    pooled = (passes + main_passes) / total
    shortfall = (draws * pooled - passes).sum(-1, keepdims=True)
    variance = (pooled * (1 - pooled) * draws * main_draws / np.maximum(total - 1, 1)).sum(-1, keepdims=True)
    tilts = np.array([0.25, 0.5, 1])
    log_evidence: Floats = (tilts * shortfall - (np.expm1(tilts) - tilts) * variance).max(-1)
    return log_evidence


def _most_suspect(weighing: Weighing, fell: Flags) -> Flags:
    """Of the cases that fell, the likeliest culprit and those about as likely."""
    suspicion = np.einsum("rcb,rcb->rc", weighing.suspicion, weighing.payouts > 1) * fell
    blame: Flags = fell & (suspicion >= _BLAMED_FROM * suspicion.max(-1, keepdims=True))
    return blame


def _first_ruled_out(log_ratios: Floats) -> float:
    """The drop from which on all are ruled out, or 1 if not even the largest is."""
    still_open = np.flatnonzero(log_ratios > np.log(_RULED_OUT))
    return float(_DROPS[min(still_open.max(initial=-1) + 1, len(_DROPS) - 1)])
