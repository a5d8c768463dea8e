"""Simulated runs of an agent that behaves as its baseline says, or as it would after a drop. No model is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits

from evalkit.policy.control import CONTROL_ROUNDS, review, wants_control
from evalkit.policy.decision import Assessment, assess
from evalkit.policy.reference import Reference
from evalkit.policy.score_table import ScoreTable, Totals, outcomes_of, totals_of
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import USAGE
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.stats.estimates import (
    Counts,
    Flags,
    Floats,
    ratio,
    sample_true_rates,
)
from evalkit.stats.ratchet import ROUNDS

T = TypeVar("T")

_CELLS = 200_000  # runs times cases that are simulated at once
_MOST_RUNS, _FEWEST_RUNS = 2_000, 100
_RULE_NAMES = {"hard_rule_broken": "hard rules", "new_case_failed": "new cases", "new_case_never_passes": "new cases"}
_RELIABLE = 0.9


@dataclass(frozen=True, kw_only=True)
class Drop:
    """A way of getting worse. The default is one reliable case that never passes again.

    Attributes:
        cases: A number of cases, picked among those that are reliable in the baseline; or their ids; or None for all.
        by: The share of its passes that each of them loses.
        judge: If given, this judge's mean on those cases falls by `by` instead.
    """

    cases: int | Sequence[str] | None = 1
    by: float = 1.0
    judge: str | None = None


@dataclass(frozen=True)
class Simulated:
    """A simulation's result: the share of runs blocked, in all and by rule, and each case's mean draws."""

    blocked: float
    by_rule: dict[str, float]
    draws: Floats


def usual_runs(cases: Sequence[Case]) -> int:
    return min(max(_CELLS // max(len(cases), 1), _FEWEST_RUNS), _MOST_RUNS)


def simulate(agent: SimulatedAgent, drop: Drop | None, runs: int, seed: int) -> Simulated:
    with threadpool_limits(1, "blas"):  # the matrices are small, so further threads would only spin
        return _play(agent, drop, runs, seed)


def _play(agent: SimulatedAgent, drop: Drop | None, runs: int, seed: int) -> Simulated:
    reference, rng = agent.reference, np.random.default_rng(seed)
    blocked, by_rule, draws = 0, Counter[str](), np.zeros(len(reference.has_entry))
    batch = max(_CELLS // len(draws), 1)
    for start in range(0, runs, batch):
        count = min(batch, runs - start)
        for ended in play(reference, Runs(agent, count, drop, rng).draw, count):
            blocks: dict[str, Flags] = {}
            for block, flags in ended.assessment.blocks.items():
                name = block.evaluator or _RULE_NAMES.get(block.code, "ratchet")
                blocks[name] = flags | blocks.get(name, False)
            blocked += int(ended.assessment.blocked.sum())
            by_rule.update({name: int(flags.sum()) for name, flags in blocks.items()})
            draws += ended.draws.sum(0)
    return Simulated(
        blocked / runs, {name: count / runs for name, count in by_rule.most_common() if count}, draws / runs
    )


class Ended(NamedTuple):
    """Simulated runs that ended together: their numbers, what blocked, and the draws of each case on both sides."""

    runs: Counts
    assessment: Assessment
    draws: Counts
    asked_main: bool = False


def play(reference: Reference, draw: Callable[[Counts, Counts, bool], Totals], runs: int) -> Iterator[Ended]:
    """Take runs through their rounds, as `plan_next` and `decide` would.

    `draw(runs, draws, on_main)` makes one round of the runs with these numbers, with `draws` shaped (runs, cases).
    """
    going, waiting = np.arange(runs), []
    totals = draw(going, np.tile(reference.first_draws, (runs, 1)), False)
    for round in range(1, ROUNDS + 1):
        assessment = assess(reference, totals, round if reference.draws_adaptively else None)
        more = np.asarray(assessment.next_draws.any(-1))
        asks = ~more & (wants_control(reference, assessment, totals) if reference.has_control else False)
        done = ~more & ~asks
        yield Ended(going[done], _of_runs(assessment, done), totals.draws[done])
        waiting.append((going[asks], *_of_runs((assessment, totals), asks)))
        if not more.any():
            break
        going = going[more]
        totals = _of_runs(totals, more).then(draw(going, assessment.next_draws[more], False), reference.rules)

    going, alone, totals = _combine(np.concatenate, waiting)
    if not len(going):
        return
    main = beside = draw(going, np.zeros_like(totals.draws), True)
    for round in range(CONTROL_ROUNDS + 1):
        assessment = review(reference, alone, totals, main, beside, round).assessment
        more = np.asarray(assessment.next_draws.any(-1))
        spent = totals.draws + main.draws + beside.draws
        yield Ended(going[~more], _of_runs(assessment, ~more), spent[~more], asked_main=True)
        if not more.any():
            return
        going, alone, totals, main, beside = _of_runs((going, alone, totals, main, beside), more)
        on_main, here = (draw(going, assessment.next_draws[more], side) for side in (True, False))
        main = main.then(on_main, reference.rules) if round else on_main
        beside = beside.then(here, reference.rules) if round else here


def _of_runs(batch: T, runs: Flags) -> T:
    return _combine(lambda arrays: arrays[0][runs], [batch])


def _combine(function: Callable[[list[Any]], Any], batches: Sequence[T]) -> T:
    """Apply a function to the matching arrays of some batches of runs. What all their runs share is kept as it is."""
    parts: Sequence[Any] = batches
    first = parts[0]
    if isinstance(first, np.ndarray) and first.ndim:
        first = function(list(parts))
    elif isinstance(first, tuple):
        first = tuple(_combine(function, items) for items in zip(*parts, strict=True))
    elif isinstance(first, dict):
        first = {key: _combine(function, [part[key] for part in parts]) for key in first}
    elif hasattr(first, "__dataclass_fields__"):
        first = type(first)(*(_combine(function, [getattr(part, f.name) for part in parts]) for f in fields(first)))
    return cast(T, first)


class Pools:
    """For each case, the rows of a table that its draws may copy."""

    def __init__(self, rows_of_cases: list[Counts]) -> None:
        # Cases that borrow share one array, which is stored once.
        distinct = {id(rows): rows for rows in rows_of_cases}
        starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]), strict=False))
        self._rows = np.concatenate(list(distinct.values()))
        self._starts = np.array([starts[id(rows)] for rows in rows_of_cases])
        self._sizes = np.array([len(rows) for rows in rows_of_cases])

    def pick(self, case: Counts, luck: Floats) -> Counts:
        rows: Counts = self._rows[self._starts[case] + (luck * self._sizes[case]).astype(np.int64)]
        return rows


class SimulatedAgent:
    """An agent modelled on a baseline.

    Each draw passes with the case's true rate, then copies the scores of a baseline draw that went the same way.
    Copying whole draws keeps what goes together, such as two judges that dislike the same answer.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference, rules = reference, reference.rules
        table, outcomes = reference.table, outcomes_of(reference.table, rules)
        needed = dict.fromkeys([*rules.pass_thresholds, *rules.hard_thresholds, *reference.blocking_means])
        passing, failing = self._stand_ins()
        self.values = {name: np.concatenate([table.values[name], passing[name], failing[name]]) for name in needed}

        cases = np.arange(len(rules.cases))
        stand_in = len(table.case) + cases[:, None]
        own_passes, own_fails = self._rows_by_case(outcomes.passed), self._rows_by_case(outcomes.failed)
        borrowed = self._fails_of_like_cases(own_fails)
        self.passes = Pools([_first_with_rows(own_passes[case], stand_in[case]) for case in cases])
        self.fails = Pools([_first_with_rows(own_fails[c], borrowed[c], stand_in[c] + len(cases)) for c in cases])
        self.own_rows = Pools([_first_with_rows(np.append(own_passes[c], own_fails[c]), stand_in[c]) for c in cases])

        # The mean score of a case's passing draws is itself an estimate. Each run shifts it by its standard error.
        passed = totals_of(table.take(outcomes.passed), rules, {}, reference.blocking_means).sums
        self.level_errors = {
            name: ratio(np.sqrt(sums.variances * sums.count), reference.totals.sums[name].count)
            for name, sums in passed.items()
        }

    def _stand_ins(self) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """A passing and a failing draw for each case, for when the baseline has none to copy."""
        rules, baseline = self.reference.rules, self.reference.totals
        passing = {name: np.where(uses, 1.0, np.nan) for name, uses in rules.uses.items()}
        passing |= {name: np.where(baseline.sums[name].count > 0, baseline.sums[name].means, np.nan) for name in USAGE}
        failing = {name: values.copy() for name, values in passing.items()}
        is_hard = {name: rules.is_hard(name) for name in rules.pass_thresholds}
        for index, case in enumerate(rules.cases):
            ways = [CHECKS] * case.has_code_checks + [name for name in case.judge_names if name in is_hard]
            # It breaks a hard rule only if it has no other way to fail.
            way = min(ways, key=lambda name: int(is_hard[name][index]), default=CHECKS)
            failing[way][index] = 0
            for name in failing.keys() & case.judge_names:
                if way == CHECKS and not rules.policy.is_hard(name):
                    failing[name][index] = np.nan
        return passing, failing

    def _rows_by_case(self, marked: Flags) -> list[Counts]:
        rows = np.flatnonzero(marked)
        ends = np.searchsorted(self.reference.table.case[rows], np.arange(1, len(self.reference.rules.cases)))
        return np.split(rows, ends)

    def _fails_of_like_cases(self, own_fails: list[Counts]) -> list[Counts]:
        """A case that never failed on main fails as the cases with the same judges did."""
        kinds = [frozenset(case.judge_names) for case in self.reference.rules.cases]
        found: dict[frozenset[str], list[Counts]] = {}
        for kind, rows in zip(kinds, own_fails, strict=True):
            found.setdefault(kind, []).append(rows)
        pooled = {kind: np.concatenate(rows) for kind, rows in found.items()}
        return [pooled[kind] for kind in kinds]


class Runs:
    """Many independent runs of a simulated agent. Each samples its own true pass rates from the posterior."""

    def __init__(self, agent: SimulatedAgent, count: int, drop: Drop | None, rng: np.random.Generator) -> None:
        self._agent, self._drop, self._rng = agent, drop, rng
        reference = self._reference = agent.reference
        self._rates = np.ones((count, len(reference.has_entry)))
        # People make a case hard because it is steady, so the other cases say little about it.
        for kind in (reference.rules.wholly_hard, ~reference.rules.wholly_hard):
            alike = kind & reference.has_entry
            self._rates[:, alike] = sample_true_rates(
                reference.totals.passes[alike], reference.totals.known[alike], count, rng
            )
        self._levels = {name: rng.normal(0, error, self._rates.shape) for name, error in agent.level_errors.items()}
        self._hit = _cases_hit(reference, drop, count, rng) if drop else np.zeros(self._rates.shape, dtype=bool)
        self._dropped_rates = self._rates * (1 - self._hit * (drop.by if drop and drop.judge is None else 0))

    def draw(self, runs: Counts, draws: Counts, on_main: bool) -> Totals:
        """One round of the given runs, with `draws` shaped (runs, cases). Main has not had the drop."""
        agent, rng = self._agent, self._rng
        position, case = np.divmod(np.repeat(np.arange(draws.size), draws.ravel()), draws.shape[1])
        run, luck = runs[position], rng.random(len(case))
        rows = agent.passes.pick(case, luck)
        failed = rng.random(len(case)) >= (self._rates if on_main else self._dropped_rates)[run, case]
        rows[failed] = agent.fails.pick(case[failed], luck[failed])
        values = {
            name: column[agent.own_rows.pick(case, luck) if name in USAGE else rows]
            for name, column in agent.values.items()
        }
        values[FORBIDDEN_TOOLS] = np.ones(len(case))
        if self._drop and self._drop.judge in values and not on_main:
            self._lower(values[self._drop.judge], self._hit[run, case], self._drop.judge, self._drop.by)

        nothing = np.zeros(len(case), dtype=bool)
        table = ScoreTable(case, nothing, values, dict.fromkeys(values, nothing))
        reference = self._reference
        totals = totals_of(table, reference.rules, reference.marks, reference.blocking_means, position, len(runs))
        sums = {}
        for name, copied in totals.sums.items():
            # Resampling a few draws understates the variance of fresh ones, so the difference is added as noise.
            unseen = rng.normal(0, ratio(agent.level_errors[name], np.sqrt(draws)))
            sums[name] = copied.shifted(self._levels[name][runs] + unseen)
        return replace(totals, sums=sums)

    def _lower(self, scores: Floats, hit: Flags, judge: str, by: float) -> None:
        """A judge that only ever says yes or no says no more often. Any other scores each draw lower."""
        on_main = self._reference.table.values[judge]
        on_main = on_main[~np.isnan(on_main)]
        if on_main.size and np.isin(on_main, (0, 1)).all():
            scores[hit] *= self._rng.random(hit.sum()) * on_main.mean() >= by
        else:
            scores[hit] = np.maximum(scores[hit] - by, 0)


def _cases_hit(reference: Reference, drop: Drop, runs: int, rng: np.random.Generator) -> Flags:
    rules = reference.rules
    if not 0 < drop.by <= 1:
        raise InputError(f"A drop is by more than 0 and at most 1, not {drop.by}.")
    if drop.judge is not None and drop.judge not in rules.judges:
        raise InputError(f'No case names the judge "{drop.judge}", so its scores cannot drop.')
    eligible = rules.uses[drop.judge or CHECKS]
    if drop.cases is None:
        return np.tile(eligible, (runs, 1))
    if isinstance(drop.cases, Iterable):
        ids = [drop.cases] if isinstance(drop.cases, str) else list(drop.cases)
        if unknown := sorted(set(ids) - set(rules.ids)):
            raise InputError(*(f'There is no case "{case_id}" to drop.' for case_id in unknown))
        return np.tile(np.isin(rules.ids, ids), (runs, 1))
    if drop.cases < 1:
        raise InputError(f"A drop needs at least one case, not {drop.cases}.")
    reliability = np.minimum(ratio(reference.totals.passes, reference.totals.known), _RELIABLE) + eligible
    order = np.argsort(rng.random((runs, len(eligible))) * 1e-6 - reliability, axis=1)
    hit = np.zeros(order.shape, dtype=bool)
    np.put_along_axis(hit, order[:, : drop.cases], True, axis=1)
    return hit & eligible


def _first_with_rows(*choices: Counts) -> Counts:
    return next(rows for rows in choices if len(rows))
