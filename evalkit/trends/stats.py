"""The search for changes in arrays of runs by cases, with the oldest run first and NaN for a missing value."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.estimates import Floats, ratio

LEAST_RUNS = 12  # with fewer, no order of the runs is rare enough to be evidence

_LATE_SPANS = (5, 7, 10, 15, 20)
_SHUFFLES = 4000
_SHUFFLES_AT_ONCE = 200
_PLAINLY_CHANCE = 20  # shuffles that match the real order, after which more cannot matter
_STEP_SPAN = 7
_MOST_FROM_ONE_CASE = 3.0
_MEDIAN_OF_NORMAL = 0.6745
_LEVELLING_ROUNDS = 20
_JOINED_RUNS = 2


class Rise(NamedTuple):
    """A rise lasts from the run `start` to the end. `scores` has each column's rise in standard errors."""

    chance: float
    start: int
    scores: Floats


class Step(NamedTuple):
    """A change between `run` and the one before it. `changes` has a value for each case that both scored.

    The runs around a large step all have a tiny `chance`; `sharpness` is highest at the step itself.
    """

    chance: float
    sharpness: float
    run: int
    changes: Floats


class Burst(NamedTuple):
    """A passing rise, in the runs from `start` to before `stop`."""

    chance: float
    start: int
    stop: int


def known_mean(values: Floats, axis: int = 0) -> Floats:
    """The mean of the values that are there; NaN if none is."""
    count = np.sum(~np.isnan(values), axis)
    return np.where(count > 0, ratio(np.nansum(values, axis), count), np.nan)


def means(values: Floats, weights: Floats) -> Floats:
    """Each run's own weighted mean; NaN for a run with no value."""
    known = ~np.isnan(values) * weights
    return np.where(known.any(1), ratio((np.nan_to_num(values) * known).sum(1), known.sum(1)), np.nan)


def breaks(values: Floats) -> list[int]:
    """The runs that have no column in common with the last run before them that has any value."""
    known = ~np.isnan(values)
    rows = np.flatnonzero(known.any(1)).tolist()
    return [row for before, row in pairwise(rows) if not (known[before] & known[row]).any()]


def levels(values: Floats, weights: Floats) -> Floats:
    """Each run's mean, restated on the latest run's cases, so that adding or editing a case moves nothing.

    Nothing tells how the runs on the two sides of a break compare, so they are joined as if it had moved nothing.
    """
    parts = [_levels_of_linked_runs(part, weights) for part in np.split(values, breaks(values))]
    for later, part in pairwise(reversed(parts)):
        start, end = later[~np.isnan(later)][:_JOINED_RUNS], part[~np.isnan(part)][-_JOINED_RUNS:]
        part *= start.mean() / end.mean() if start.any() and end.any() else 1
    return np.concatenate(parts)


def _levels_of_linked_runs(values: Floats, weights: Floats) -> Floats:
    """A value is fitted as its case's size times its run's factor."""
    known = ~np.isnan(values) * weights
    weighted, factors = np.nan_to_num(values) * known, np.ones(len(values))
    for _ in range(_LEVELLING_ROUNDS):
        sizes = ratio(weighted.sum(0), factors @ known)
        factors = ratio(weighted.sum(1), known @ sizes)
    has_values = known.any(1)
    latest = known[has_values][-1] if has_values.any() else weights
    return np.where(has_values, factors * ratio(latest @ sizes, latest.sum()), np.nan)


def ranks(values: Floats) -> Floats:
    """Each value's place among its column's, so that one wild run counts for no more than a high one."""
    places = np.array([np.nansum(np.sign(row - values), axis=0) for row in values])
    return np.where(np.isnan(values), np.nan, places)


def late_rise(values: Floats) -> Rise:
    """Whether any columns are higher in the last runs than before.

    Whole runs are shuffled, so the chance holds however the values are spread, and one bad night is no evidence.
    """
    runs = len(values)
    centred = np.nan_to_num(values - known_mean(values))
    standard = ratio(centred, np.sqrt((centred**2).sum(0) / (runs - 1)))
    spans = np.array([span for span in _LATE_SPANS if span <= runs - _LATE_SPANS[0]])
    contrasts = (np.arange(runs) >= runs - spans[:, None]) / np.sqrt(spans * (runs - spans) / runs)[:, None]

    def evidence(scores: Floats) -> Floats:
        total: Floats = (np.maximum(scores - 1, 0) ** 2).sum(-1)
        return total

    seen = contrasts @ standard
    best = int(evidence(seen).argmax())
    rng, as_strong, tried = np.random.default_rng(0), 0, 0
    while tried < _SHUFFLES and as_strong < _PLAINLY_CHANCE:
        tried += _SHUFFLES_AT_ONCE
        orders = rng.random((_SHUFFLES_AT_ONCE, runs)).argsort()
        shuffled = evidence(contrasts[:, orders] @ standard).max(0)
        as_strong += int(np.sum(shuffled >= evidence(seen[best]) - 1e-9))
    return Rise((as_strong + 1) / (tried + 1), runs - int(spans[best]), seen[best])


def steps(values: Floats, stretches: Sequence[range]) -> Iterator[Step]:
    """For each pair of neighbours within a stretch of runs: how surely the cases moved together between them."""
    places = ranks(values)
    nightly = np.diff(places, axis=0)
    spread = np.sqrt(known_mean(nightly**2))
    # Some nights are better than others for every case at once, which is no news if it happens all the time.
    joint = [_jointly(ratio(night, spread)[~np.isnan(night)]) for night in nightly]
    usual = max(1.0, float(np.median(joint)) / _MEDIAN_OF_NORMAL) if len(values) >= LEAST_RUNS else 1.0
    for stretch in stretches:
        for run in stretch[1:]:
            before = slice(max(stretch.start, run - _STEP_SPAN), run)
            after = slice(run, min(stretch.stop, run + _STEP_SPAN))
            changes = known_mean(values[after]) - known_mean(values[before])
            if (known := ~np.isnan(changes)).any():
                moves = _moves(places[before, known], places[after, known], spread[known])
                chance = 2 * NormalDist().cdf(-_jointly(moves) / usual)
                yield Step(chance, abs(float(moves.sum())), run, changes[known])


def _moves(before: Floats, after: Floats, spread: Floats) -> Floats:
    """Each case's change in standard errors, given the spread of its changes from one run to the next."""
    counts = [np.sum(~np.isnan(side), axis=0) for side in (before, after)]
    return ratio(known_mean(after) - known_mean(before), spread * np.sqrt((1 / counts[0] + 1 / counts[1]) / 2))


def _jointly(moves: Floats) -> float:
    """The size of the cases' joint move in standard errors. No single case can make it large."""
    return abs(float(np.clip(moves, -_MOST_FROM_ONE_CASE, _MOST_FROM_ONE_CASE).sum())) / math.sqrt(len(moves) or 1)


def burst(shares: Floats) -> Burst:
    """The stretch of runs in which events are most surely commoner than in the runs before it, case by case."""
    events, chances = (_running_totals(each) for each in (np.nan_to_num(shares), ~np.isnan(shares)))
    most, start, end = 0.0, 0, 0
    for stop in range(2, len(shares) + 1):
        varies = events[stop] < chances[stop]  # a case that always has the event tells nothing
        before = events[1:stop, varies].sum(1)
        due_before = chances[1:stop, varies] @ (events[stop, varies] / chances[stop, varies])
        total = events[stop, varies].sum()
        surprise = _poisson_surprise(before, due_before) + _poisson_surprise(total - before, total - due_before)
        surprise[before >= due_before] = 0
        if surprise.max() > most:
            most, start, end = float(surprise.max()), int(surprise.argmax()) + 1, stop
    stretches_tried = max(1, len(shares) * (len(shares) - 1) // 2)
    return Burst(min(1.0, stretches_tried * float(np.exp(-most))), start, end)


def _running_totals(values: Floats | NDArray[np.bool_]) -> Floats:
    return np.vstack([np.zeros(values.shape[1]), values.cumsum(0)])


def _poisson_surprise(seen: Floats, due: Floats) -> Floats:
    surprise: Floats = seen * np.log(np.where((seen > 0) & (due > 0), ratio(seen, due), 1))
    return surprise
