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

    `draws` includes the `unknown` ones, and `sums` has an item for each evaluator.
    """

    draws: Counts
    fails: Counts
    unknown: Counts
    violations: Counts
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

    def then(self, later: "Totals", rules: Rules) -> "Totals":
        """These totals with a later round added.

        Extra draws go to the cases that looked bad, so pooling them would dilute failures and not passes. In the
        sums behind a mean, a round is therefore weighted down to the fewest draws that any of the cases got in it.
        """
        sums = {}
        for name, so_far in self.sums.items():
            even = later.draws.min(-1, keepdims=True, where=rules.uses[name], initial=later.draws.max())
            sums[name] = so_far.plus(later.sums[name], ratio(even, later.draws))
        return Totals(
            self.draws + later.draws,
            self.fails + later.fails,
            self.unknown + later.unknown,
            self.violations + later.violations,
            sums,
        )

    def of_runs(self, runs: Flags) -> "Totals":
        sums = {name: sums.of_runs(runs) for name, sums in self.sums.items()}
        return Totals(self.draws[runs], self.fails[runs], self.unknown[runs], self.violations[runs], sums)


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


def totals_of(
    table: ScoreTable, rules: Rules, evaluators: list[str], run: Counts | None = None, runs: int = 1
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
    counts = (count(slice(None)), count(outcomes.failed), count(outcomes.unknown), count(outcomes.violated))
    return Totals(*counts, {name: sums(name) for name in evaluators})


class RunScores:
    """The draws and scores of one real run, laid out as a table in case and draw order.

    Attributes:
        draws: The draw behind each row. Rows that `add_absent` appends have none.
        scores: Each evaluator's first score of each draw.
        repeats: Each evaluator's further scores, by row and repeat number.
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
        self.adaptive = any(draw.round is not None for draw in self.draws)
        self.rounds: Counts = np.minimum([draw.round or 1 for draw in self.draws], ROUNDS).astype(np.int64)
        self.last_round = int(self.rounds.max(initial=1))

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

    def totals(self, through_round: int = ROUNDS, table: ScoreTable | None = None) -> Totals:
        table, evaluators = table or self.table, list(self.rules.uses)
        total = totals_of(table.take(self.rounds == 1), self.rules, evaluators)
        for round in range(2, min(through_round, self.last_round) + 1):
            total = total.then(totals_of(table.take(self.rounds == round), self.rules, evaluators), self.rules)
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
        rows: list[int] = np.flatnonzero(~np.isnan(self.table.values[evaluator])).tolist()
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
        silent = np.bincount(case[self.answered], minlength=len(self.rules.cases)) == 0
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
