"""Evidence as the winnings of fair bets that the agent got worse.

A stake of 1 is split among a few kinds of regression. Each bet pays the likelihood ratio of its regression against
no change, so an unchanged agent pays back 1 on average and seldom much more. The bets are settled under every
plausible spread, and the evidence is the least that they win.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evalkit.stats.evidence_spreads import RATES, TINY, Counts, Floats, binomial, fall, fit_spreads


class Bet(NamedTuple):
    """That about `cases` cases fell, or else a `share` of all. `kept` maps the share of passes left to its chance."""

    kept: dict[float, float]
    cases: int = 0
    share: float = 0.0


BETS = (
    Bet({0.02: 0.7, 0.3: 0.2, 0.6: 0.1}, cases=1),
    Bet({0.3: 0.15, 0.6: 0.85}, cases=3),
    Bet({0.3: 0.3, 0.6: 0.7}, share=0.25),
    Bet({0.6: 1}, share=1),
    Bet({0.85: 1}, share=1),
    Bet({0.95: 1}, share=1),
)
# One stake for each bet. Further rounds convict a single broken case cheaply; without them, that bet needs more.
STAKES = np.array([0.14, 0.28, 0.04, 0.04, 0.47, 0.03])
ONE_LOOK_STAKES = np.array([0.35, 0.25, 0.04, 0.03, 0.30, 0.03])
_FALLS = np.array([np.tensordot(list(bet.kept.values()), fall(list(bet.kept)), 1) for bet in BETS])


@dataclass(frozen=True)
class Weighing:
    """The evidence in each run, and by [run, case, bet] where it comes from under the best-fitting spread.

    `suspicion` is the chance that the case fell in the bet's way, if the agent got worse at all. `payouts` is what
    the case alone pays: above 1, its own draws point to that fall.
    """

    log_evidence: Floats
    suspicion: Floats
    payouts: Floats


class Bets:
    """The bets against one baseline. Cases with equal baseline counts form a group, and are worked out once."""

    def __init__(self, passes: Counts, draws: Counts, *, max_misfit: float) -> None:
        width = draws.max() + 1
        keys, self.group, self.sizes = np.unique(passes * width + draws, return_inverse=True, return_counts=True)
        self.passes, self.draws = np.divmod(keys, width)
        self.spreads = fit_spreads(self.passes, self.draws, self.sizes, max_misfit=max_misfit)
        self.beliefs = self.spreads.beliefs[:, 0]
        self.rates = self.beliefs @ RATES
        self.fallen_rates = self.beliefs @ (_FALLS @ RATES).T

        # A bet on a few cases goes mostly on the reliable ones, where a fall can be seen.
        pick = self.rates**2 / (self.rates**2 @ self.sizes)
        self.fall_chances = np.transpose([np.minimum(bet.cases * pick, 0.5) + bet.share for bet in BETS])
        self._nobody_fell = np.prod((1 - self.fall_chances) ** self.sizes[:, None], axis=0)
        self._tables: dict[tuple[int, int], Floats] = {}
        self._fallen_beliefs = np.tensordot(self.spreads.beliefs, _FALLS, (2, 1))

    def weigh(self, passes: Counts, draws: Counts, stakes: Floats = STAKES) -> Weighing:
        """The evidence in counts of shape [run, case]."""
        state, group, payouts = self._look_up(passes, draws)
        chances = self.fall_chances[group, None]
        mixed = 1 - chances + chances * payouts
        log_products = np.tensordot(_tally(state, len(group)), np.log(mixed), 1)

        # A product covers every set of fallen cases. The empty set is no regression, so it is taken out.
        scale = np.maximum(log_products.max(-1, keepdims=True), 0)
        products, stakes = np.exp(log_products - scale), stakes / (1 - self._nobody_fell)
        won = np.maximum((products - self._nobody_fell * np.exp(-scale)) @ stakes, 1e-12)
        log_evidence = np.log(won) + scale[..., 0] + self.spreads.misfit

        bet_is_right = stakes * products[:, :1] / won[:, :1, None]
        case_fell = (chances * payouts / mixed)[:, 0]
        return Weighing(log_evidence.min(-1), bet_is_right * case_fell[state], payouts[state, 0])

    def _look_up(self, passes: Counts, draws: Counts) -> tuple[Counts, Counts, Floats]:
        """Each case's state, a number for its (group, draws, passes); then each state's group and payouts."""
        width = draws.max() + 1
        pairs, pair = _distinct(self.group * width + draws)
        states, state = _distinct(pair * width + passes)
        group, state_draws = np.divmod(pairs[states // width], width)
        tables = map(self._table, group.tolist(), state_draws.tolist())
        return state, group, np.array([table[row] for table, row in zip(tables, states % width, strict=True)])

    def _table(self, group: int, draws: int) -> Floats:
        """What one case pays, by [passes, spread, bet]."""
        if (group, draws) not in self._tables:
            unchanged = (binomial(draws) @ self.spreads.beliefs[group].T)[..., None] + TINY
            fallen = binomial(draws) @ self._fallen_beliefs[group].reshape(-1, len(RATES)).T + TINY
            ratios = fallen.reshape(draws + 1, -1, len(BETS)) / unchanged
            # Beating main pays the same as matching it, so a gain excuses nothing. Fewer passes never pay less.
            enough = as_on_main(draws, self.passes[group], self.draws[group])
            ratios[enough:] = ratios[enough]
            ratios = np.maximum.accumulate(ratios[::-1])[::-1]
            self._tables[group, draws] = ratios / (unchanged * ratios).sum(0)  # fair again
        return self._tables[group, draws]


def as_on_main(draws: ArrayLike, baseline_passes: Counts, baseline_draws: Counts) -> Counts:
    """The fewest passes in `draws` that match the baseline's rate."""
    passes: Counts = np.ceil(np.multiply(draws, baseline_passes) / baseline_draws).astype(np.int64)
    return passes


def _distinct(keys: Counts) -> tuple[Counts, Counts]:
    """np.unique with its inverse, without the sorting that would take most of a simulation's time."""
    seen = np.bincount(keys.ravel()) > 0
    return np.flatnonzero(seen), (seen.cumsum() - 1)[keys]


def _tally(state: Counts, states: int) -> Floats:
    """How many of each run's cases are in each state."""
    cells = np.arange(len(state))[:, None] * states + state
    return np.bincount(cells.ravel(), minlength=len(state) * states).reshape(-1, states).astype(float)
