"""The evidence ratchet: did any case get worse by more than the agent's own noise explains?

Every argument is an array of counts whose last axis is the cases. A run's counts may have leading batch axes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

ROUNDS = 5
_GRID = np.sin((np.arange(40) + 0.5) / 40 * np.pi / 2) ** 2
_KEPT = np.array([1.0, 0.85, 0.6, 0.3, 0.03])


@dataclass(frozen=True)
class Look:
    """`blocked` and `settled` have one value a run; `blame` and `next_draws` one a case."""

    blocked: Flags
    settled: Flags
    blame: Flags
    next_draws: Counts


@dataclass(frozen=True)
class BlindSpot:
    """The largest share of its passes that one reliable case, or every case, may have lost unnoticed (0 to 1)."""

    one_case: float
    every_case: float


class Ratchet:
    """Holds runs to one baseline."""

    def __init__(
        self,
        baseline_passes: ArrayLike,
        baseline_draws: ArrayLike,
        *,
        false_block_rate: float,
        min_draws: ArrayLike = 1,
    ) -> None:
        self._passes, self._draws = np.asarray(baseline_passes), np.asarray(baseline_draws)
        self._min_draws = np.broadcast_to(min_draws, self._passes.shape)
        self._threshold = 0.4 / false_block_rate
        likelihood = _GRID ** self._passes[:, None] * (1 - _GRID) ** (self._draws - self._passes)[:, None]
        prior = np.ones(len(_GRID))
        for _ in range(4):
            self._posterior = likelihood * prior / (likelihood @ prior)[:, None]
            prior = self._posterior.sum(0) + 3 / len(_GRID)

    @property
    def thin(self) -> bool:
        """Whether the baseline has too few draws to vouch for a single case."""
        return bool(np.median(self._draws) < 5)

    def first_draws(self) -> Counts:
        """The draws of each case in round 1."""
        return np.maximum(self._min_draws, 2).astype(np.int64)

    def look(self, passes: ArrayLike, draws: ArrayLike, round: int) -> Look:
        """Decide on the cumulative counts after a round, from 1 to ROUNDS."""
        evidence, suspicion = self._weigh(passes, draws)
        blocked = evidence > self._threshold
        wanted = np.where(blocked[..., None] | (round >= ROUNDS), 0, np.log(np.maximum(suspicion * 4, 1)) * 2)
        next_draws = np.minimum(wanted, 10).astype(np.int64)
        blame = blocked[..., None] & (suspicion > 0.5 * suspicion.max(-1, keepdims=True))
        return Look(blocked, ~next_draws.any(-1), blame, next_draws)

    def decide_fixed(self, passes: ArrayLike, draws: ArrayLike) -> Look:
        """Decide once, on draws whose number did not depend on how they went."""
        return self.look(passes, draws, ROUNDS)

    def draws_needed(self) -> int | None:
        """The fewest fixed draws a case at which failing all of them blocks; None if no number does."""
        nothing = np.zeros_like(self._passes)
        return next((draws for draws in range(1, 31) if self.decide_fixed(nothing, nothing + draws).blocked), None)

    def blind_spot(self, passes: ArrayLike, draws: ArrayLike) -> BlindSpot:
        """The drops that one run's counts do not rule out."""
        kept = np.linspace(1, 0.01, 34)
        factors = self._factors(passes, draws, kept)
        reliable = self._posterior @ _GRID >= np.median(self._posterior @ _GRID)
        one_case = kept[factors[reliable].mean(0) > 0.1].min()
        every_case = kept[np.log(factors).sum(0) > np.log(0.1)].min()
        return BlindSpot(float(1 - one_case), float(1 - every_case))

    def _factors(self, passes: ArrayLike, draws: ArrayLike, kept: Floats) -> Floats:
        passes, draws, case = np.broadcast_arrays(passes, draws, np.arange(len(self._passes)))
        shape = (len(self._passes), draws.max() + 1, draws.max() + 1)
        states, index = np.unique(np.ravel_multi_index((case, passes, draws), shape), return_inverse=True)
        case, passes, draws = (column[:, None, None] for column in np.unravel_index(states, shape))
        rate = kept[:, None] * _GRID
        mass = (self._posterior[case[:, 0]] * rate**passes * (1 - rate) ** (draws - passes)).sum(-1) + 1e-300
        factors: Floats = (mass / mass[:, :1])[index]
        return factors

    def _weigh(self, passes: ArrayLike, draws: ArrayLike) -> tuple[Floats, Floats]:
        factors, cases = self._factors(passes, draws, _KEPT), len(self._passes)
        fell, share = factors[..., 2:] @ [0.5, 0.2, 0.3], min(0.5, 1.5 / cases)
        mix, nobody = 1 - share + share * fell, (1 - share) ** cases
        few = (np.exp(np.minimum(np.log(mix).sum(-1), 200)) - nobody) / (1 - nobody)
        every = np.exp(np.minimum(np.log(factors[..., 1]).sum(-1), 200))
        return (2 * few + every) / 3, few[..., None] * cases * share * fell / mix + every[..., None] / 2
