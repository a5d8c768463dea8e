"""Draws as columns of numbers, and their totals for each case. A run, a baseline and a simulation all become these."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from evalkit.policy.rules import RESCORES, Rules, misses
from evalkit.records.policy import COST, LATENCY, USAGE
from evalkit.records.run import Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, Score
from evalkit.records.trace import Draw
from evalkit.stats.estimates import Counts, Flags, Floats, Sums, ratio
from evalkit.stats.ratchet import ROUNDS

# For each judge, the score under which a draw of each case is low, or NaN. `score_marks` sets them.
Marks = dict[str, Floats]

_MARK_DEVIATIONS = 2.5
_FEWEST_SCORES_FOR_A_MARK = 3
_BOTH_LOW_FROM = 0.6  # the share of two sides' scores that one side alone cannot make low
_ROOM_WITH_A_FLOOR = 0.1  # in place of a delta, since whoever sets a floor accepts some fall towards it
_UNSEEN_VARIANCE = 0.1**2  # counts as one more score, since a few that agree do not show that all will


@dataclass(frozen=True)
class ScoreTable:
    """Scores, costs and latencies, with one row a draw and one column an evaluator.

    A value is NaN where there is none, and `missing` marks those that should have been there.
    """

    case: Counts
    crashed: Flags
    values: dict[str, Floats]
    missing: dict[str, Flags]

    def take(self, rows: Flags | Counts) -> "ScoreTable":
        values = {name: column[rows] for name, column in self.values.items()}
        missing = {name: column[rows] for name, column in self.missing.items()}
        return ScoreTable(self.case[rows], self.crashed[rows], values, missing)

    def with_absent(self, counts: Counts, rules: Rules) -> "ScoreTable":
        """Adds `counts` rows for each case, for draws that were due and never made."""
        case = np.repeat(np.arange(len(counts)), counts)
        values = {name: np.append(column, np.full(len(case), np.nan)) for name, column in self.values.items()}
        missing = {name: np.append(column, rules.uses[name][case]) for name, column in self.missing.items()}
        return ScoreTable(
            np.append(self.case, case), np.append(self.crashed, np.zeros(len(case), bool)), values, missing
        )


@dataclass(frozen=True)
class Outcomes:
    """How each row of a table went. An `unknown` draw has not failed, but lacks a score that it needs to pass."""

    failed: Flags
    unknown: Flags
    violated: Flags

    @property
    def passed(self) -> Flags:
        return ~self.failed & ~self.unknown


@dataclass(frozen=True)
class Totals:
    """A table summed for each case. The last axis is the cases, and any before it are simulated runs.

    `draws` includes the `unknown` ones, and `sums` has an item for each evaluator. `lows` are the draws that passed
    with a low score. The evidence ratchet counts only the other passes, as having `held`.
    """

    draws: Counts
    fails: Counts
    unknown: Counts
    violations: Counts
    lows: Counts
    crashes: Counts
    sums: dict[str, Sums]

    @property
    def known(self) -> Counts:
        return self.draws - self.unknown

    @property
    def passes(self) -> Counts:
        return self.known - self.fails

    @property
    def passes_at_best(self) -> Counts:
        return self.draws - self.fails

    @property
    def held(self) -> Counts:
        return self.passes - self.lows

    @property
    def held_at_best(self) -> Counts:
        return self.passes_at_best - self.lows

    @property
    def _counts(self) -> tuple[Counts, ...]:
        return self.draws, self.fails, self.unknown, self.violations, self.lows, self.crashes

    def then(self, later: "Totals", rules: Rules) -> "Totals":
        """These totals with a later round added.

        Extra draws go to the cases that looked bad, so pooling them would dilute failures and not passes. In the
        sums behind a mean, a round is therefore weighted down to the fewest draws that any of the cases got in it.
        """
        sums = {}
        for name, so_far in self.sums.items():
            even = later.draws.min(-1, keepdims=True, where=rules.uses[name] & rules.live, initial=later.draws.max())
            sums[name] = so_far.plus(later.sums[name], ratio(even, later.draws))
        return replace(self.plus(later), sums=sums)

    def plus(self, other: "Totals") -> "Totals":
        """These totals with the other's counts added, and their own sums."""
        draws, fails, unknown, violations, lows, crashes = map(np.add, self._counts, other._counts)
        return Totals(draws, fails, unknown, violations, lows, crashes, self.sums)


def violations(table: ScoreTable, rules: Rules, evaluator: str) -> Flags:
    """The rows that break the evaluator's hard rule. A crash scores 0 on the code checks, but breaks no rule."""
    missed = misses(evaluator, table.values[evaluator], rules.hard_thresholds[evaluator][table.case])
    return missed & ~table.crashed if evaluator == CHECKS else missed


def outcomes_of(table: ScoreTable, rules: Rules) -> Outcomes:
    violated = np.zeros(len(table.case), dtype=bool)
    for name in rules.hard_thresholds:
        violated |= violations(table, rules, name)
    failed, lacking = violated.copy(), np.zeros_like(violated)
    for name, threshold in rules.pass_thresholds.items():
        failed |= misses(name, table.values[name], threshold)
        lacking |= table.missing[name]
    return Outcomes(failed, lacking & ~failed, violated)


def score_marks(table: ScoreTable, rules: Rules) -> Marks:
    """Where each case's scores become low: under its median in this table by the judge's noise, margin and delta."""
    marks, cases = {}, len(rules.cases)
    for name in rules.failing_judges if rules.policy.ratchet == "evidence" else ():
        rule, rows = rules.policy.rule(name), np.flatnonzero(table.values[name] >= rules.pass_thresholds[name])
        rows = rows[np.argsort(2 * table.case[rows] + table.values[name][rows])]  # by case, then by score
        case, scores = table.case[rows], table.values[name][rows]
        count = np.bincount(case, minlength=cases)
        if not (enough := count >= _FEWEST_SCORES_FOR_A_MARK).any():
            continue
        deviations = scores - ratio(np.bincount(case, scores, cases), count)[case]
        variances = ratio(np.bincount(case, deviations**2, cases), count - 1)[enough]
        # The root mean square leans towards the noisiest cases, which would otherwise be low by chance.
        variance = np.sqrt(np.mean(variances**2)) + _UNSEEN_VARIANCE / count.sum()
        # The median is itself an estimate, the more so the fewer the scores.
        noise = _MARK_DEVIATIONS * np.sqrt(variance * (1 + ratio(1.5, count)))
        medians = scores[np.where(enough, count.cumsum() - count + (count - 1) // 2, 0)]
        room = _ROOM_WITH_A_FLOOR * (rule.floor is not None) if rule.delta is None else rule.delta
        marks[name] = np.where(enough, medians - noise - rule.margin - room, np.nan)
    return marks


def lowered_marks(marks: Marks, baseline: ScoreTable, sides: list[ScoreTable], rules: Rules) -> Marks:
    """Marks that tell two sides apart where both score low, or none if there is no such case.

    A mark falls as far as the better side has. It is read from both sides' scores together, so it favours neither.
    """
    lowered = {}
    case = np.concatenate([side.case for side in sides])
    for name, old in marks.items():
        scores, new = np.concatenate([side.values[name] for side in sides]), old.copy()
        passed = scores >= rules.pass_thresholds[name]
        count, lows = (np.bincount(case[rows], minlength=len(old)) for rows in (passed, passed & (scores < old[case])))
        for each in np.flatnonzero((count >= _FEWEST_SCORES_FOR_A_MARK) & (lows > _BOTH_LOW_FROM * count)):
            before = baseline.values[name][baseline.case == each]
            usual = np.median(before[before >= rules.pass_thresholds[name]])
            new[each] -= max(usual - np.quantile(scores[passed & (case == each)], 0.75), 0)
        if (new < old).any():
            lowered[name] = new
    return lowered


def low_scores(table: ScoreTable, marks: Marks, judge: str) -> Flags:
    return misses(judge, table.values[judge], marks[judge][table.case])


def totals_of(
    table: ScoreTable, rules: Rules, marks: Marks, evaluators: list[str], run: Counts | None = None, runs: int = 1
) -> Totals:
    """Totals a table, with sums for `evaluators`. For many runs at once, `run` says which each row belongs to."""
    cases = len(rules.cases)
    cell, shape = (table.case, (cases,)) if run is None else (run * cases + table.case, (runs, cases))

    def count(rows: Flags | slice) -> Counts:
        return np.bincount(cell[rows], minlength=prod(shape)).reshape(shape)

    def sums(name: str) -> Sums:
        scored = ~np.isnan(table.values[name])
        cells, values = cell[scored], table.values[name][scored]
        columns = [np.bincount(cells, power, prod(shape)) for power in (None, values, values**2)]
        skipped = ~scored & ~table.missing[name] & rules.uses[name][table.case]
        columns += [count(table.missing[name]), count(skipped)]
        return Sums(*(column.reshape(shape).astype(np.float64) for column in columns))

    outcomes = outcomes_of(table, rules)
    low = np.zeros_like(outcomes.failed)
    for name in marks:
        low |= low_scores(table, marks, name)
    counts = (count(slice(None)), count(outcomes.failed), count(outcomes.unknown), count(outcomes.violated))
    return Totals(*counts, count(low & outcomes.passed), count(table.crashed), {n: sums(n) for n in evaluators})


class RunScores:
    """The draws and scores of one real run, laid out as a table in case and draw order.

    Attributes:
        draws: The draw behind each row. Rows that `add_absent` appends have none.
        scores: Each evaluator's first score of each draw.
        repeats: Each evaluator's further scores, by row and repeat number.
        rounds: The round of each row. Those after ROUNDS were made beside the control.
        last_round: The last of the run's own rounds.
        made: How many draws each case has.
        cut_short: Whether something outside the policy, such as a spend cap, stopped the run.
        hard_misses: For each judge under a hard rule, the rows whose first score missed it.
    """

    def __init__(self, run: Run, rules: Rules) -> None:
        self.run, self.rules = run, rules
        self.cut_short = any(finding.level == "error" for finding in run.findings)
        self.draws, case = _ordered_draws(run, rules)
        self.scores, self.repeats = _scores_by_row(run, rules, self.draws)
        self.made: Counts = np.bincount(case, minlength=len(rules.cases))
        self.adaptive = any(draw.round is not None and draw.round <= ROUNDS for draw in self.draws)
        self.rounds: Counts = np.array([draw.round or 1 for draw in self.draws], dtype=np.int64)
        if run.control is None:
            self.rounds = np.minimum(self.rounds, ROUNDS)
        self.last_round = int(self.rounds.max(initial=1, where=self.rounds <= ROUNDS))

        self.answered = np.array([draw.error is None and not draw.unavailable for draw in self.draws], dtype=bool)
        self.unavailable = np.array([draw.unavailable for draw in self.draws], dtype=bool)
        self.table = self._lay_out(case)
        self.hard_misses = {name: self._hard_misses(name) for name in rules.judges if name in rules.hard_thresholds}
        for name, rows in self.hard_misses.items():
            for row in rows:
                self._apply_rescoring(name, row)

    def count(self, rows: Flags) -> Counts:
        """How many of the marked rows each case has."""
        return np.bincount(self.table.case[: len(rows)][rows], minlength=len(self.rules.cases))

    def add_absent(self, counts: Counts) -> None:
        """Adds rows for draws that were never made: to the last round, or the first if the case has no draw."""
        self.table = self.table.with_absent(counts, self.rules)
        self.rounds = np.append(self.rounds, np.repeat(np.where(self.made, self.last_round, 1), counts))

    def totals(self, marks: Marks, first: int = 1, last: int = ROUNDS, table: ScoreTable | None = None) -> Totals:
        """The totals of these rounds, which by default are the run's own."""
        table, evaluators = table or self.table, list(self.rules.uses)
        total = totals_of(table.take(self.rounds == first), self.rules, marks, evaluators)
        for round in range(first + 1, self.rounds.max(initial=0, where=self.rounds <= last) + 1):
            total = total.then(totals_of(table.take(self.rounds == round), self.rules, marks, evaluators), self.rules)
        return total

    def judged_again(self, judges: list[str]) -> ScoreTable:
        """The table with each of these judges' scores replaced by the mean of the first and the second."""
        values, missing = dict(self.table.values), dict(self.table.missing)
        for name in judges:
            values[name], missing[name] = values[name].copy(), missing[name].copy()
            for row in self.scored_rows(name):
                second = self.repeats[name].get(row, {}).get(1)
                if second and second.value is not None:
                    values[name][row] = (values[name][row] + second.value) / 2
                elif second or self.cut_short:
                    values[name][row], missing[name][row] = np.nan, True
        return replace(self.table, values=values, missing=missing)

    def scored_rows(self, evaluator: str) -> list[int]:
        """The rows of the run's own rounds that have a score."""
        rows: list[int] = np.flatnonzero(~np.isnan(self.table.values[evaluator]) & (self.rounds <= ROUNDS)).tolist()
        return rows

    def first_error(self, evaluator: str, rows: Iterable[int]) -> Score | None:
        """The first score of these rows, repeats included, that the evaluator failed to give."""
        for row in rows:
            for score in (self.scores[evaluator][row], *self.repeats[evaluator].get(row, {}).values()):
                if score and score.status == "error":
                    return score
        return None

    def rescores(self, judge: str, row: int) -> list[float | None]:
        """The further scores of a hard miss, None for each that failed or that the run ended before."""
        repeats = self.repeats[judge].get(row, {})
        due = range(1, RESCORES + 1)
        return [repeats[n].value if n in repeats else None for n in due if n in repeats or self.cut_short]

    def _lay_out(self, case: Counts) -> ScoreTable:
        crashed = ~self.answered & ~self.unavailable
        # A crash fails a draw, unless the case is under a hard rule and never answered, or no case did.
        own_answers = self.answered & ((self.rounds <= ROUNDS) | (self.rounds.min(initial=ROUNDS + 1) > ROUNDS))
        silent = np.bincount(case[own_answers], minlength=len(self.rules.cases)) == 0
        silent &= self.rules.live  # An untouched case answered in its replay.
        lost = self.unavailable | (silent & (self.rules.under_hard_rule | silent.all()))[case]
        values = {name: self._values(name, case) for name in self.rules.uses}
        failed_checks = (values[CHECKS] == 0) | (values[FORBIDDEN_TOOLS] == 0) | (crashed & ~lost)
        values[CHECKS][failed_checks] = 0

        missing = {}
        for name, uses in self.rules.uses.items():
            sees_every_answer = name not in self.rules.judges or self.rules.policy.is_hard(name)
            due = self.answered | lost if sees_every_answer else ~failed_checks
            missing[name] = due & uses[case] & np.isnan(values[name])
        return ScoreTable(case, crashed, values, missing)

    def _values(self, evaluator: str, case: Counts) -> Floats:
        if evaluator == COST:
            found = [draw.cost_usd for draw in self.draws]
        elif evaluator == LATENCY:
            found = [draw.latency_s for draw in self.draws]
        else:
            found = [score.value if score and score.status == "scored" else None for score in self.scores[evaluator]]
        values = np.array(found, dtype=float)
        # A forbidden call or a broken ceiling still happened if a crash followed. Nothing else about a crash counts.
        counts = self.answered
        if evaluator == FORBIDDEN_TOOLS:
            counts = counts | (values == 0)
        elif (ceiling := self.rules.policy.rule(evaluator).ceiling) is not None:
            counts = counts | (misses(evaluator, values, ceiling) & ~self.unavailable)
        return np.where(counts & self.rules.uses[evaluator][case], values, np.nan)

    def _hard_misses(self, judge: str) -> list[int]:
        missed = misses(judge, self.table.values[judge], self.rules.hard_thresholds[judge][self.table.case])
        rows: list[int] = np.flatnonzero(missed).tolist()
        return rows

    def _apply_rescoring(self, judge: str, row: int) -> None:
        """Replaces a hard miss by the median of its further scores, which misses exactly when most of them do."""
        rescores = self.rescores(judge, row)
        if not rescores:
            return
        threshold = self.rules.hard_thresholds[judge][self.table.case[row]]
        worst, best = (sorted(fill if v is None else v for v in rescores)[len(rescores) // 2] for fill in (0.0, 1.0))
        if misses(judge, best, threshold):
            self.table.values[judge][row] = best
        elif not misses(judge, worst, threshold):
            self.table.values[judge][row] = worst
        else:
            self.table.values[judge][row], self.table.missing[judge][row] = np.nan, True


def _ordered_draws(run: Run, rules: Rules) -> tuple[list[Draw], Counts]:
    by_case: dict[str, dict[int, Draw]] = {case_id: {} for case_id in rules.ids}
    for draw in run.draws:
        if draw.case_id in by_case:
            by_case[draw.case_id][draw.draw] = draw
    draws = [of_case[number] for of_case in by_case.values() for number in sorted(of_case)]
    return draws, np.repeat(np.arange(len(by_case)), [len(of_case) for of_case in by_case.values()])


def _scores_by_row(
    run: Run, rules: Rules, draws: list[Draw]
) -> tuple[dict[str, list[Score | None]], dict[str, dict[int, dict[int, Score]]]]:
    """Each evaluator's first score for each row, and its repeats by row and number."""
    rows: dict[str, dict[int, int]] = defaultdict(dict)
    for position, draw in enumerate(draws):
        rows[draw.case_id][draw.draw] = position
    first: dict[str, list[Score | None]] = {name: [None] * len(draws) for name in rules.uses if name not in USAGE}
    repeats: dict[str, dict[int, dict[int, Score]]] = {name: {} for name in first}
    for score in run.scores:
        row = rows[score.case_id].get(score.draw)
        if row is None or score.evaluator not in first:
            continue
        if score.repeat:
            repeats[score.evaluator].setdefault(row, {})[score.repeat] = score
        else:
            first[score.evaluator][row] = score
    return first, repeats
