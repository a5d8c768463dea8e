"""What to draw and what to score again, given the run so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
import numpy as np

from evalkit.policy.control import CONTROL_ROUNDS, Review, review, wants_control
from evalkit.policy.decision import Assessment, assess
from evalkit.policy.means import check_mean
from evalkit.policy.reference import Reference
from evalkit.policy.rules import CAREFUL_DRAWS, RESCORES
from evalkit.policy.score_table import Marks, RunScores, Totals, lowered_marks, score_marks
from evalkit.records.baseline import Baseline
from evalkit.records.case import named_judges
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.stats.estimates import Counts
from evalkit.stats.ratchet import ROUNDS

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
        control: The calls to make of main at the same time, if any.
    """

    draws: dict[str, int] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)
    round: int | None = None
    control: "Plan | None" = None

    def __bool__(self) -> bool:
        return bool(self.draws or self.repeats or self.control)


def plan_next(run: Run, baseline: Baseline | None, policy: Policy) -> Plan:
    """The next calls to make, once every draw in `run` has been scored.

    It depends on nothing but the run so far, so a run that was interrupted picks up where it stopped.
    """
    if not run.cases or not (run.info.live or named_judges(run.cases)):
        return Plan()
    reference = Reference.of_run(run, baseline, policy)
    drawn = RunScores(run, reference.rules)
    rescoring = _repeats(drawn, drawn.hard_misses, range(1, RESCORES + 1))
    if (drawn.rounds > ROUNDS).any() or (run.control and run.control.draws):
        return _with_control(reference, drawn, rescoring)
    if run.info.live and (owed := draws_owed(reference, drawn)).any():
        return Plan(_by_case(reference, owed), rescoring, drawn.last_round if reference.draws_adaptively else None)
    if rescoring:
        return Plan(repeats=rescoring)
    totals = drawn.totals(reference.marks)
    if run.info.live and reference.draws_adaptively:
        wanted = assess(reference, totals, drawn.last_round).next_draws
        if wanted.any():
            return Plan(_by_case(reference, wanted), round=drawn.last_round + 1)
    if again := _repeats(drawn, {name: drawn.scored_rows(name) for name in near_misses(reference, totals)}, [1]):
        return Plan(repeats=again)
    return _with_control(reference, drawn, []) if run.info.live and run.control else Plan()


class OwnRounds:
    """What a run's own rounds come to, before main is asked.

    Attributes:
        judged_again: The judges that were due a second score of every draw.
        table: The scores, where each of those judges has the mean of its two.
        totals: Passes, failures and missing draws for each case, and the sums of `table`.
        assessment: What blocks.
        wanted_more: Whether the policy would have drawn again, had the run not ended.
    """

    def __init__(self, reference: Reference, drawn: RunScores) -> None:
        self.totals = drawn.totals(reference.marks)
        round = drawn.last_round if drawn.adaptive else None
        self.assessment: Assessment = assess(reference, self.totals, round)
        self.wanted_more = bool(self.assessment.next_draws.any())
        self.judged_again = near_misses(reference, self.totals)
        self.table = drawn.judged_again(self.judged_again)
        if self.judged_again:
            self.totals = replace(self.totals, sums=drawn.totals(reference.marks, table=self.table).sums)
        if self.judged_again or self.wanted_more:
            # A run that simply ended is decided on what it has. One that was cut short keeps its doubts.
            self.assessment = assess(reference, self.totals, round if drawn.cut_short or not round else ROUNDS)


class ControlRounds:
    """The rounds of a real run in which main was drawn beside the change.

    Attributes:
        main: The control's draws and scores.
        count: How many such rounds have begun.
        marks: Where scores become low. A case with no baseline entry takes its marks from the control's first round.
    """

    def __init__(self, reference: Reference, drawn: RunScores, own: OwnRounds) -> None:
        run, self._reference, self._drawn, self._own = drawn.run, reference, drawn, own
        assert run.control is not None
        self.main = RunScores(
            msgspec.structs.replace(run, draws=run.control.draws, scores=run.control.scores), drawn.rules
        )
        self.count = int(np.append(drawn.rounds, self.main.rounds).max(initial=ROUNDS)) - ROUNDS
        self.marks = dict(reference.marks)
        first = (self.main.rounds == ROUNDS + 1) & ~reference.has_entry[self.main.table.case]
        for name, marks in score_marks(self.main.table.take(first), drawn.rules).items():
            self.marks[name] = np.fmax(marks, self.marks.get(name, np.nan))
        self.is_wanted = bool(wants_control(reference, own.assessment, own.totals))

    def totals(self, rounds: int = CONTROL_ROUNDS, marks: Marks | None = None) -> tuple[Totals, Totals]:
        """Main's totals and the change's after so many rounds."""
        first, last = (ROUNDS + 1, ROUNDS + rounds) if rounds else (-1, -1)
        main, beside = (side.totals(marks or self.marks, first, last) for side in self._sides)
        return main, beside

    def review(self, rounds: int) -> Review:
        """The control's say. Where main's scores are low too, the change is also held to what they are now."""
        reference, found = self._reference, self._review(rounds, self.marks)
        sides = [side.table.take((side.rounds > ROUNDS) & (side.rounds <= ROUNDS + rounds)) for side in self._sides]
        lowered = lowered_marks(reference.marks, reference.table, sides, reference.rules)
        if not lowered or found.assessment.blocked:
            return found
        deeper = self._review(rounds, {name: np.fmin(old, lowered.get(name, old)) for name, old in self.marks.items()})
        if deeper.assessment.ratchet.blocked and not deeper.kept:
            return replace(deeper, failing_on_main=found.failing_on_main & ~deeper.assessment.ratchet.blame)
        draws = np.maximum(found.assessment.next_draws, deeper.assessment.next_draws)
        return replace(found, assessment=replace(found.assessment, next_draws=draws))

    def _review(self, rounds: int, marks: Marks) -> Review:
        own = self._own
        totals = replace(own.totals, lows=self._drawn.totals(marks).lows) if rounds else own.totals
        return review(self._reference, own.assessment, totals, *self.totals(rounds, marks), rounds)

    def owed(self) -> list[Counts]:
        """The draws that the last round still lacks, on main and of the change."""
        due = self.review(self.count - 1).assessment.next_draws if self.count else 0
        return [
            np.maximum(due - side.count(side.rounds == ROUNDS + self.count), 0) * bool(self.count)
            for side in self._sides
        ]

    @property
    def _sides(self) -> tuple[RunScores, RunScores]:
        return self.main, self._drawn


def _with_control(reference: Reference, drawn: RunScores, rescoring: list[Repeat]) -> Plan:
    if drawn.run.no_control or not drawn.run.info.live:
        return Plan(repeats=rescoring)
    control = ControlRounds(reference, drawn, OwnRounds(reference, drawn))
    if not control.is_wanted:
        return Plan(repeats=rescoring)
    on_main, here = control.owed()
    round = ROUNDS + control.count
    of_main = _repeats(control.main, control.main.hard_misses, range(1, RESCORES + 1))
    if not (on_main.any() or here.any() or rescoring or of_main):
        on_main = here = control.review(control.count).assessment.next_draws
        round += 1
    main = Plan(_by_case(reference, on_main), of_main, round)
    return Plan(_by_case(reference, here), rescoring, round, main or None)


def draws_owed(reference: Reference, drawn: RunScores) -> Counts:
    """The draws that the run's last round still lacks."""
    before = drawn.last_round - 1
    due = (
        assess(reference, drawn.totals(reference.marks, last=before), before).next_draws
        if before
        else _first_round(reference, drawn)
    )
    owed: Counts = np.maximum(due - drawn.count(drawn.rounds == drawn.last_round), 0)
    return owed


def _first_round(reference: Reference, drawn: RunScores) -> Counts:
    first, crashes = reference.first_draws, drawn.count(drawn.table.crashed & (drawn.rounds <= ROUNDS))
    due: Counts = first + np.minimum(crashes, REDRAWS) * reference.rules.under_hard_rule
    if crashes.any() and not drawn.answered.any() and first.sum() < CAREFUL_DRAWS:
        due = np.maximum(due, CAREFUL_DRAWS)  # one or two crashes do not show that the agent never answers
    return due * reference.rules.live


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
