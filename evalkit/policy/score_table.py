"""Draws as columns of numbers, and their totals for each case. A run, a baseline and a simulation all become these."""

from collections import defaultdict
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
class Sheet:
    """One row a draw. A value is NaN when there is none; `missing` marks those that should have been there."""

    case: Counts
    crashed: Flags
    values: dict[str, Floats]
    missing: dict[str, Flags]

    def take(self, rows: Flags | Counts) -> "Sheet":
        values = {name: column[rows] for name, column in self.values.items()}
        missing = {name: column[rows] for name, column in self.missing.items()}
        return Sheet(self.case[rows], self.crashed[rows], values, missing)

    def with_absent(self, counts: Counts, rules: Rules) -> "Sheet":
        """Adds `counts` rows for each case, for draws that were due and never made."""
        case = np.repeat(np.arange(len(counts)), counts)
        values = {name: np.append(column, np.full(len(case), np.nan)) for name, column in self.values.items()}
        missing = {name: np.append(column, rules.uses[name][case]) for name, column in self.missing.items()}
        return Sheet(np.append(self.case, case), np.append(self.crashed, np.zeros(len(case), bool)), values, missing)


@dataclass(frozen=True)
class Grades:
    """How each row of a sheet went. An `unknown` draw has not failed, but lacks a score that it needs to pass."""

    failed: Flags
    unknown: Flags
    violated: Flags

    @property
    def passed(self) -> Flags:
        return ~self.failed & ~self.unknown


@dataclass(frozen=True)
class Tally:
    """Totals whose last axis is the cases. `draws` includes the `unknown` ones."""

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

    def then(self, later: "Tally", rules: Rules) -> "Tally":
        """Adds a later round.

        Extra draws go to cases that looked bad, so pooling them would water down the failures and not the passes.
        In a mean, a round therefore counts for as many draws as every one of the evaluator's cases got in it.
        """
        sums = {}
        for name, so_far in self.sums.items():
            even = later.draws.min(-1, keepdims=True, where=rules.uses[name], initial=later.draws.max())
            sums[name] = so_far.plus(later.sums[name], ratio(even, later.draws))
        return Tally(
            self.draws + later.draws,
            self.fails + later.fails,
            self.unknown + later.unknown,
            self.violations + later.violations,
            sums,
        )

    def of_runs(self, runs: Flags) -> "Tally":
        sums = {name: sums.of_runs(runs) for name, sums in self.sums.items()}
        return Tally(self.draws[runs], self.fails[runs], self.unknown[runs], self.violations[runs], sums)


def violations(sheet: Sheet, rules: Rules, evaluator: str) -> Flags:
    """The rows that break the evaluator's hard rule. A crash scores 0 on the code checks, but breaks no rule."""
    missed = misses(evaluator, sheet.values[evaluator], rules.hard_lines[evaluator][sheet.case])
    return missed & ~sheet.crashed if evaluator == CHECKS else missed


def grade(sheet: Sheet, rules: Rules) -> Grades:
    violated = np.zeros(len(sheet.case), dtype=bool)
    for name in rules.hard_lines:
        violated |= violations(sheet, rules, name)
    failed, lacking = violated.copy(), np.zeros_like(violated)
    for name, line in rules.pass_lines.items():
        failed |= misses(name, sheet.values[name], line)
        lacking |= sheet.missing[name]
    return Grades(failed, lacking & ~failed, violated)


def tally(sheet: Sheet, rules: Rules, evaluators: list[str], run: Counts | None = None, runs: int = 1) -> Tally:
    """Totals a sheet, with sums for `evaluators`. For many runs at once, `run` says which each row belongs to."""
    cases = len(rules.cases)
    cell, shape = (sheet.case, (cases,)) if run is None else (run * cases + sheet.case, (runs, cases))

    def count(rows: Flags | slice) -> Counts:
        return np.bincount(cell[rows], minlength=prod(shape)).reshape(shape)

    def sums(name: str) -> Sums:
        scored = ~np.isnan(sheet.values[name])
        cells, values = cell[scored], sheet.values[name][scored]
        columns = [np.bincount(cells, terms, prod(shape)) for terms in (None, values, values**2)]
        return Sums(*(column.reshape(shape).astype(np.float64) for column in [*columns, count(sheet.missing[name])]))

    grades = grade(sheet, rules)
    counts = (count(slice(None)), count(grades.failed), count(grades.unknown), count(grades.violated))
    return Tally(*counts, {name: sums(name) for name in evaluators})


class Observed:
    """Rows are in case and draw order. Those that `add_absent` appends have no item in `draws` or `scores`."""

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
        self.sheet = self._lay_out(case)
        self.hard_misses = {name: self._hard_misses(name) for name in rules.judges if name in rules.hard_lines}
        for name, rows in self.hard_misses.items():
            for row in rows:
                self._apply_rescoring(name, row)

    def count(self, rows: Flags) -> Counts:
        """How many of the marked rows each case has."""
        return np.bincount(self.sheet.case[: len(rows)][rows], minlength=len(self.rules.cases))

    def add_absent(self, counts: Counts) -> None:
        """They belong to the last round, or to the first for a case that has no draw at all."""
        self.sheet = self.sheet.with_absent(counts, self.rules)
        self.rounds = np.append(self.rounds, np.repeat(np.where(self.made, self.last_round, 1), counts))

    def totals(self, through_round: int = ROUNDS, sheet: Sheet | None = None) -> Tally:
        sheet, evaluators = sheet or self.sheet, list(self.rules.uses)
        total = tally(sheet.take(self.rounds == 1), self.rules, evaluators)
        for round in range(2, min(through_round, self.last_round) + 1):
            total = total.then(tally(sheet.take(self.rounds == round), self.rules, evaluators), self.rules)
        return total

    def judged_again(self, judges: list[str]) -> Sheet:
        """The sheet with each of these judges' scores replaced by the mean of the first and the second."""
        values, missing = dict(self.sheet.values), dict(self.sheet.missing)
        for name in judges:
            values[name], missing[name] = values[name].copy(), missing[name].copy()
            for row in self.scored_rows(name):
                second = self.repeats[name].get(row, {}).get(1)
                if second and second.value is not None:
                    values[name][row] = (values[name][row] + second.value) / 2
                elif second or self.cut_short:
                    values[name][row], missing[name][row] = np.nan, True
        return replace(self.sheet, values=values, missing=missing)

    def scored_rows(self, evaluator: str) -> list[int]:
        rows: list[int] = np.flatnonzero(~np.isnan(self.sheet.values[evaluator])).tolist()
        return rows

    def rescores(self, judge: str, row: int) -> list[float | None]:
        """The further scores of a hard miss, None for each that failed or that the run ended before."""
        repeats = self.repeats[judge].get(row, {})
        due = range(1, RESCORES + 1)
        return [repeats[n].value if n in repeats else None for n in due if n in repeats or self.cut_short]

    def _lay_out(self, case: Counts) -> Sheet:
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
        return Sheet(case, crashed, values, missing)

    def _values(self, evaluator: str, case: Counts) -> Floats:
        if evaluator == COST:
            found = [draw.cost_usd for draw in self.draws]
        elif evaluator == LATENCY:
            found = [draw.latency_s for draw in self.draws]
        else:
            found = [score.value if score and score.status == "scored" else None for score in self.scores[evaluator]]
        values = np.array(found, dtype=float)
        # A forbidden call that came before a crash was still made. Nothing else about a draw with no answer counts.
        counts = self.answered | (values == 0) if evaluator == FORBIDDEN_TOOLS else self.answered
        return np.where(counts & self.rules.uses[evaluator][case], values, np.nan)

    def _hard_misses(self, judge: str) -> list[int]:
        missed = misses(judge, self.sheet.values[judge], self.rules.hard_lines[judge][self.sheet.case])
        rows: list[int] = np.flatnonzero(missed).tolist()
        return rows

    def _apply_rescoring(self, judge: str, row: int) -> None:
        """A hard miss takes the median of its further scores, which misses exactly when most of them do."""
        rescores = self.rescores(judge, row)
        if not rescores:
            return
        line = self.rules.hard_lines[judge][self.sheet.case[row]]
        worst, best = (sorted(fill if v is None else v for v in rescores)[len(rescores) // 2] for fill in (0.0, 1.0))
        if misses(judge, best, line):
            self.sheet.values[judge][row] = best
        elif not misses(judge, worst, line):
            self.sheet.values[judge][row] = worst
        else:
            self.sheet.values[judge][row], self.sheet.missing[judge][row] = np.nan, True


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
