"""What to draw and what to score again, given the run so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalkit.policy.decision import assess
from evalkit.policy.means import check_mean
from evalkit.policy.reference import Reference
from evalkit.policy.rules import CAREFUL_DRAWS, RESCORES
from evalkit.policy.score_table import RunScores, Totals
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
    """The calls to make next. It is false when none is left.

    Attributes:
        draws: How many more draws each case needs, by id.
        repeats: The draws to score again.
        round: The round to record on the new draws, or None if their number is fixed.
    """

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
    reference = Reference.of_run(run, baseline, policy)
    drawn = RunScores(run, reference.rules)
    rescoring = _repeats(drawn, drawn.hard_misses, range(1, RESCORES + 1))
    if run.info.live and (owed := draws_owed(reference, drawn)).any():
        return Plan(_by_case(reference, owed), rescoring, drawn.last_round if reference.draws_adaptively else None)
    if rescoring:
        return Plan(repeats=rescoring)
    totals = drawn.totals()
    if run.info.live and reference.draws_adaptively:
        wanted = assess(reference, totals, drawn.last_round).next_draws
        if wanted.any():
            return Plan(_by_case(reference, wanted), round=drawn.last_round + 1)
    return Plan(
        repeats=_repeats(drawn, {name: drawn.scored_rows(name) for name in near_misses(reference, totals)}, [1])
    )


def draws_owed(reference: Reference, drawn: RunScores) -> Counts:
    """The draws that the run's last round still lacks."""
    before = drawn.last_round - 1
    due = assess(reference, drawn.totals(before), before).next_draws if before else _first_round(reference, drawn)
    owed: Counts = np.maximum(due - drawn.count(drawn.rounds == drawn.last_round), 0)
    return owed


def _first_round(reference: Reference, drawn: RunScores) -> Counts:
    first, crashes = reference.first_draws, drawn.count(drawn.table.crashed)
    due: Counts = first + np.minimum(crashes, REDRAWS) * reference.rules.under_hard_rule
    if crashes.any() and not drawn.answered.any() and first.sum() < CAREFUL_DRAWS:
        due = np.maximum(due, CAREFUL_DRAWS)  # one or two crashes do not show that the agent never answers
    return due


def near_misses(reference: Reference, totals: Totals) -> list[str]:
    """The judges to ask once more, because their mean missed by no more than their margin."""
    return [name for name in reference.blocking_means if check_mean(reference, name, totals.sums[name]).near_miss]


def _by_case(reference: Reference, counts: Counts) -> dict[str, int]:
    return {case_id: count for case_id, count in zip(reference.rules.ids, counts.tolist(), strict=True) if count}


def _repeats(drawn: RunScores, rows_by_judge: dict[str, list[int]], numbers: Sequence[int]) -> list[Repeat]:
    return [
        Repeat(drawn.draws[row].case_id, drawn.draws[row].draw, judge, number)
        for judge, rows in rows_by_judge.items()
        for row in rows
        for number in numbers
        if number not in drawn.repeats[judge].get(row, {})
    ]
