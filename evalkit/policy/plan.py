"""What to draw and what to score again, given the run so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalkit.policy.decision import Terms, rule_on, standing
from evalkit.policy.rules import CAREFUL_DRAWS, RESCORES
from evalkit.policy.score_table import Observed, Tally
from evalkit.records.baseline import Baseline
from evalkit.records.case import named_judges
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.stats.estimates import Counts

REDRAWS = 3  # the most extra draws that a case gets in place of crashes


class Repeat(NamedTuple):
    """One more score of a trace. The first score is repeat 0."""

    case_id: str
    draw: int
    judge: str
    repeat: int


@dataclass(frozen=True)
class Plan:
    """`draws` says how many more each case needs, and `round` what to stamp on them. Falsy when nothing is left."""

    draws: dict[str, int] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)
    round: int | None = None

    def __bool__(self) -> bool:
        return bool(self.draws or self.repeats)


def plan_next(run: Run, baseline: Baseline | None, policy: Policy) -> Plan:
    """The next calls to make, once every draw in `run` has been scored.

    It depends on nothing but the run so far, so a run that was interrupted picks up where it stopped.
    """
    if not run.cases or not (run.info.live or named_judges(run.cases)):
        return Plan()
    terms = Terms.of_run(run, baseline, policy)
    seen = Observed(run, terms.rules)
    rescoring = _repeats(seen, seen.hard_misses, range(1, RESCORES + 1))
    if run.info.live and (owed := draws_owed(terms, seen)).any():
        return Plan(_by_case(terms, owed), rescoring, seen.last_round if terms.draws_adaptively else None)
    if rescoring:
        return Plan(repeats=rescoring)
    totals = seen.totals()
    if run.info.live and terms.draws_adaptively:
        wanted = rule_on(terms, totals, seen.last_round).next_draws
        if wanted.any():
            return Plan(_by_case(terms, wanted), round=seen.last_round + 1)
    return Plan(repeats=_repeats(seen, {name: seen.scored_rows(name) for name in near_misses(terms, totals)}, [1]))


def draws_owed(terms: Terms, seen: Observed) -> Counts:
    """The draws that the run's last round still lacks."""
    before = seen.last_round - 1
    due = rule_on(terms, seen.totals(before), before).next_draws if before else _first_round(terms, seen)
    owed: Counts = np.maximum(due - seen.count(seen.rounds == seen.last_round), 0)
    return owed


def _first_round(terms: Terms, seen: Observed) -> Counts:
    first, crashes = terms.first_draws, seen.count(seen.sheet.crashed)
    due: Counts = first + np.minimum(crashes, REDRAWS) * terms.rules.under_hard_rule
    if crashes.any() and not seen.answered.any() and first.sum() < CAREFUL_DRAWS:
        due = np.maximum(due, CAREFUL_DRAWS)  # one or two crashes do not show that the agent never answers
    return due


def near_misses(terms: Terms, totals: Tally) -> list[str]:
    """The judges to ask once more, because their mean missed by no more than their margin."""
    return [name for name in terms.blocking_means if standing(terms, name, totals.sums[name]).near_miss]


def _by_case(terms: Terms, counts: Counts) -> dict[str, int]:
    return {case_id: count for case_id, count in zip(terms.rules.ids, counts.tolist(), strict=True) if count}


def _repeats(seen: Observed, rows_by_judge: dict[str, list[int]], numbers: Sequence[int]) -> list[Repeat]:
    return [
        Repeat(seen.draws[row].case_id, seen.draws[row].draw, judge, number)
        for judge, rows in rows_by_judge.items()
        for row in rows
        for number in numbers
        if number not in seen.repeats[judge].get(row, {})
    ]
