"""Gains too good to be chance, and the rotation of held-out cases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalkit.stats.estimates import Floats

_SHUFFLES = 2000


class Misses(NamedTuple):
    """How many of one case's draws fell short of a perfect score, on main and here."""

    before: int
    draws_before: int
    now: int
    draws_now: int

    @property
    def expected(self) -> float:
        """The misses that this run would have if the agent had not changed, given those on both sides."""
        return (self.before + self.now) * self.draws_now / (self.draws_before + self.draws_now)


def chance_of_so_few(cases: Sequence[Misses]) -> float:
    """That an unchanged agent leaves so few of each case's misses to this run. Exact for none, else a bound."""
    seen, expected = sum(case.now for case in cases), sum(case.expected for case in cases)
    if seen:
        return math.exp(seen - expected + seen * math.log(expected / seen)) if seen < expected else 1.0
    return math.prod(
        math.comb(case.draws_before, case.before) / math.comb(case.draws_before + case.draws_now, case.before)
        for case in cases
    )


def chance_of_gap(others: Sequence[float], held_out: Sequence[float]) -> float:
    """That as many cases, picked at random, do as badly as the held-out ones."""
    values, counts = np.unique([*others, *held_out], return_counts=True)
    picked = np.random.default_rng(0).multivariate_hypergeometric(counts, len(held_out), _SHUFFLES)
    totals: Floats = picked @ values
    return float((np.sum(totals <= math.fsum(held_out) + 1e-9) + 1) / (_SHUFFLES + 1))


def rotation(ring: Sequence[str], share: float, period: int) -> set[str]:
    """A slice of the ring that moves on by `share` each period. A longer or shorter ring shifts only its ends."""
    start = int(period * share % 1 * len(ring) + 1e-6)
    return {ring[(start + step) % len(ring)] for step in range(int(share * len(ring) + 1e-9))}
