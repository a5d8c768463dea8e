"""Draws as columns of numbers, and their totals for each case. A run, a baseline and a simulation all become these."""

from dataclasses import dataclass
from math import prod

import numpy as np

from evalkit.policy.rules import Rules, misses
from evalkit.records.score import CHECKS
from evalkit.stats.evidence import Counts, Flags, Floats
from evalkit.stats.means import Sums, ratio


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
