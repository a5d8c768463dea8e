"""The statistics of `evalkit compare`: whether two variants' scores differ, and where the next draws should go.

A score is the weighted mean of the cases' pass rates, so the cases are strata and only the draws are random. The test
is Mantel and Haenszel's, with Pocock's constant threshold for the repeated looks and Bonferroni's for the pairs. The
control's evidence would not do here: it asks whether any case fell, which is true of two variants that trade cases.
"""

import math
from collections.abc import Collection, Mapping
from functools import cache
from itertools import combinations
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from evalkit.stats.estimates import Counts, Floats, ratio, wilson_interval

ERROR_RATE = 0.04  # of calling any pair of equal variants different; the rest of 5% is room for the approximations
MARGIN = 0.05
DRAWS_A_CASE = 20

_GROWTH = 1 / 8  # of the draws so far, in each round
_SMALLEST_ROUND = 10
_UNSEEN = 3.7  # Draws that all agree still leave room for this many that would not have.
# It keeps draws coming to a case that has not varied yet. With less, early passes would stand while early failures were
# diluted, and scores would read high.
_PRIOR_VARIANCE = 0.8

PairOutcome = Literal["better", "worse", "same", "unclear"]


class VariantTally(NamedTuple):
    """How one variant's draws of each case went. `unscored` ones were answered, and `lost` ones were not."""

    passes: Counts
    fails: Counts
    unscored: Counts
    lost: Counts

    @property
    def known(self) -> Counts:
        return self.passes + self.fails

    @property
    def made(self) -> Counts:
        return self.known + self.unscored + self.lost

    @property
    def gaps(self) -> Counts:
        """The draws that could have gone either way. Only answers that look right are judged, so these lean one way."""
        gaps: Counts = np.maximum(self.unscored, self.known == 0)
        return gaps


class ScoreGap(NamedTuple):
    """The second variant's score less the first's.

    Attributes:
        interval: It allows for every look and every pair, and for missing scores going either way.
        more_draws: About how many further draws of the two would settle an `unclear` pair, if any number would.
    """

    outcome: PairOutcome
    difference: float | None
    interval: tuple[float, float]
    more_draws: int | None = None


class Comparer:
    """What decides pairs and plans draws, from the tallies alone.

    Args:
        weights: The weight of each case.
        margin: The largest difference that still counts as `same`.
        draws: The most draws of a variant, as an average for each case.
    """

    def __init__(self, weights: Floats, margin: float = MARGIN, draws: int = DRAWS_A_CASE) -> None:
        self._weights, self._margin, self._draws = weights / weights.sum(), margin, draws

    def score(self, tally: VariantTally) -> tuple[float, tuple[float, float]] | None:
        """A variant's score on the cases that have one, and its 95% interval."""
        if not (weights := self._weights * (tally.known > 0)).any():
            return None
        weights = weights / weights.sum()
        score, size = min(float(weights @ ratio(tally.passes, tally.known)), 1.0), _size(weights, tally.known)
        return score, wilson_interval(score * size, size)

    def gaps(self, tallies: Mapping[str, VariantTally]) -> dict[tuple[str, str], ScoreGap]:
        pairs = list(combinations(tallies, 2))
        threshold = _threshold(len(pairs), self._draws)
        return {(a, b): self._gap(tallies[a], tallies[b], threshold) for a, b in pairs}

    def next_draws(self, tallies: Mapping[str, VariantTally], live: Collection[str]) -> dict[str, Counts]:
        """The next round of the `live` variants. It is empty once further draws would settle nothing."""
        if first := {name: (tallies[name].made == 0) * 1 for name in live if not tallies[name].made.all()}:
            return first
        doubted = {name for pair, gap in self.gaps(tallies).items() if gap.more_draws for name in pair}
        passes, known = (sum(getattr(tallies[name], column) for name in doubted) for column in ("passes", "known"))
        variances = (passes * (1 - ratio(passes, known)) + _PRIOR_VARIANCE) / (known + 1)
        plan = {name: self._round(tallies[name].made, variances) for name in live if name in doubted}
        return {name: counts for name, counts in plan.items() if counts.any()}

    def _round(self, made: Counts, variances: Floats) -> Counts:
        """Each draw goes where it narrows the interval most, which is Neyman's allocation."""
        size = min(max(_SMALLEST_ROUND, int(made.sum() * _GROWTH)), self._draws * len(made) - made.sum())
        planned = made.copy()
        for _ in range(size):
            planned[np.argmax(self._weights**2 * variances / (planned * (planned + 1)))] += 1
        return planned - made

    def _gap(self, a: VariantTally, b: VariantTally, threshold: float) -> ScoreGap:
        weights, draws_a, draws_b = self._weights, a.known + a.gaps, b.known + b.gaps
        unseen = _UNSEEN / _size(weights, np.minimum(draws_a, draws_b))

        def bounds(passes_a: Counts, passes_b: Counts) -> tuple[float, float]:
            draws = draws_a + draws_b
            pooled = (passes_a + passes_b) / draws
            variances = pooled * (1 - pooled) * draws / (draws - 1) * (1 / draws_a + 1 / draws_b)
            half = max(threshold * math.sqrt(weights**2 @ variances), unseen)
            centre = float(weights @ (passes_b / draws_b - passes_a / draws_a))
            return centre - half, centre + half

        low, high = bounds(a.passes + a.gaps, b.passes)[0], bounds(a.passes, b.passes + b.gaps)[1]
        interval, shared = (max(low, -1.0), min(high, 1.0)), weights * (a.known > 0) * (b.known > 0)
        if not shared.any():
            return ScoreGap("unclear", None, interval)
        difference = float(shared @ (ratio(b.passes, b.known) - ratio(a.passes, a.known)) / shared.sum())
        if -self._margin <= low and high <= self._margin:
            return ScoreGap("same", difference, interval)
        if low > 0 or high < 0:
            return ScoreGap("better" if low > 0 else "worse", difference, interval)

        # Further draws narrow the noise, but not the part of the interval that missing scores leave open.
        missing = float(weights @ (a.gaps / draws_a + b.gaps / draws_b)) / 2
        centre, noise = abs(low + high) / 2, (high - low) / 2 - missing
        room = max(centre, self._margin - centre, self._margin / 2) - missing
        if room <= 0 and missing > noise / 2:
            return ScoreGap("unclear", difference, interval)
        # While the draws all agree, the interval shrinks with their number, and otherwise with its root.
        factor = (noise / (room if room > 0 else self._margin)) ** (1 if math.isclose(noise, unseen) else 2)
        return ScoreGap("unclear", difference, interval, max(math.ceil((factor - 1) * (draws_a + draws_b).sum()), 2))


def _size(weights: Floats, draws: Counts) -> float:
    """How many draws of equal weight would tell as much."""
    return float(1 / ratio(weights**2, draws).sum())


@cache
def _threshold(pairs: int, draws: int) -> float:
    """The z-score that equal variants reach at any look with the error rate, by Siegmund's approximation."""
    normal = NormalDist()

    def chance(z: float) -> float:
        later = z * normal.pdf(z) * math.log(draws) * math.exp(-0.583 * z * math.sqrt(_GROWTH))
        return 2 * normal.cdf(-z) + later

    return next(z / 100 for z in range(196, 1000) if chance(z / 100) <= ERROR_RATE / pairs)
