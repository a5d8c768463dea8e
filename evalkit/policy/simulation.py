"""A simulated agent that behaves as the baseline says main does, or as it would after a drop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evalkit.policy.decision import Terms
from evalkit.policy.score_table import Sheet, Tally, grade, tally
from evalkit.records.errors import InputError
from evalkit.records.policy import USAGE
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.stats.estimates import Counts, Flags, Floats, ratio, sample_true_rates

_RELIABLE = 0.9


@dataclass(frozen=True, kw_only=True)
class Drop:
    """A way of getting worse. The default is one reliable case that never passes again.

    `cases` is a number of cases, picked among those that are reliable on main, or their ids, or None for all.
    Each loses the share `by` of its passes. With `judge`, that judge's mean on them falls by `by` instead.
    """

    cases: int | Sequence[str] | None = 1
    by: float = 1.0
    judge: str | None = None


class Pools:
    """For each case, the rows of a sheet that its draws may copy."""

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


class Imitation:
    """Each draw passes with the case's true rate, then copies the scores of a baseline draw that went the same way.

    Copying whole draws keeps what goes together, such as two judges that dislike the same answer.
    """

    def __init__(self, terms: Terms) -> None:
        self.terms, rules = terms, terms.rules
        sheet, grades = terms.main_sheet, grade(terms.main_sheet, rules)
        needed = dict.fromkeys([*rules.pass_lines, *rules.hard_lines, *terms.blocking_means])
        passing, failing = self._stand_ins()
        self.values = {name: np.concatenate([sheet.values[name], passing[name], failing[name]]) for name in needed}

        cases = np.arange(len(rules.cases))
        stand_in = len(sheet.case) + cases[:, None]
        own_passes, own_fails = self._rows_by_case(grades.passed), self._rows_by_case(grades.failed)
        borrowed = self._fails_of_like_cases(own_fails)
        self.passes = Pools([_first_with_rows(own_passes[case], stand_in[case]) for case in cases])
        self.fails = Pools([_first_with_rows(own_fails[c], borrowed[c], stand_in[c] + len(cases)) for c in cases])
        self.own_rows = Pools([_first_with_rows(np.append(own_passes[c], own_fails[c]), stand_in[c]) for c in cases])

        # The true rate covers the doubt about passing. This is the doubt about the level of the passing draws.
        passed = tally(sheet.take(grades.passed), rules, terms.blocking_means).sums
        self.level_errors = {
            name: ratio(np.sqrt(sums.variances * sums.count), terms.main.sums[name].count)
            for name, sums in passed.items()
        }

    def _stand_ins(self) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """A passing and a failing draw for each case, for when the baseline has none to copy."""
        rules, main = self.terms.rules, self.terms.main
        passing = {name: np.where(uses, 1.0, np.nan) for name, uses in rules.uses.items()}
        passing |= {name: np.where(main.sums[name].count > 0, main.sums[name].means, np.nan) for name in USAGE}
        failing = {name: values.copy() for name, values in passing.items()}
        is_hard = {name: rules.is_hard(name) for name in rules.pass_lines}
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
        ends = np.searchsorted(self.terms.main_sheet.case[rows], np.arange(1, len(self.terms.rules.cases)))
        return np.split(rows, ends)

    def _fails_of_like_cases(self, own_fails: list[Counts]) -> list[Counts]:
        """A case that never failed on main fails as the cases with the same judges did."""
        kinds = [frozenset(case.judge_names) for case in self.terms.rules.cases]
        found: dict[frozenset[str], list[Counts]] = {}
        for kind, rows in zip(kinds, own_fails, strict=True):
            found.setdefault(kind, []).append(rows)
        pooled = {kind: np.concatenate(rows) for kind, rows in found.items()}
        return [pooled[kind] for kind in kinds]


class Runs:
    """Many independent runs of an imitation. Each has its own guess at the truth behind the baseline."""

    def __init__(self, imitation: Imitation, count: int, drop: Drop | None, rng: np.random.Generator) -> None:
        self._imitation, self._drop, self._rng = imitation, drop, rng
        terms = self._terms = imitation.terms
        self._rates = np.ones((count, len(terms.has_entry)))
        # People make a case hard because it is steady, so the other cases say little about it.
        for kind in (terms.rules.wholly_hard, ~terms.rules.wholly_hard):
            alike = kind & terms.has_entry
            self._rates[:, alike] = sample_true_rates(terms.main.passes[alike], terms.main.known[alike], count, rng)
        self._levels = {name: rng.normal(0, error, self._rates.shape) for name, error in imitation.level_errors.items()}
        self._hit = _cases_hit(terms, drop, count, rng) if drop else np.zeros(self._rates.shape, dtype=bool)
        if drop and drop.judge is None:
            self._rates[self._hit] *= 1 - drop.by

    def draw(self, runs: Counts, draws: Counts) -> Tally:
        """One round of the given runs, with `draws` shaped (runs, cases)."""
        imitation, rng = self._imitation, self._rng
        position, case = np.divmod(np.repeat(np.arange(draws.size), draws.ravel()), draws.shape[1])
        run, luck = runs[position], rng.random(len(case))
        rows = imitation.passes.pick(case, luck)
        failed = rng.random(len(case)) >= self._rates[run, case]
        rows[failed] = imitation.fails.pick(case[failed], luck[failed])
        values = {
            name: column[imitation.own_rows.pick(case, luck) if name in USAGE else rows]
            for name, column in imitation.values.items()
        }
        values[FORBIDDEN_TOOLS] = np.ones(len(case))
        if self._drop and self._drop.judge in values:
            self._lower(values[self._drop.judge], self._hit[run, case], self._drop.judge, self._drop.by)

        nothing = np.zeros(len(case), dtype=bool)
        sheet = Sheet(case, nothing, values, dict.fromkeys(values, nothing))
        totals = tally(sheet, self._terms.rules, self._terms.blocking_means, position, len(runs))
        sums = {}
        for name, copied in totals.sums.items():
            # Copies of a few draws vary less than fresh draws would, by the variance of their level.
            unseen = rng.normal(0, ratio(imitation.level_errors[name], np.sqrt(draws)))
            sums[name] = copied.shifted(self._levels[name][runs] + unseen)
        return replace(totals, sums=sums)

    def _lower(self, scores: Floats, hit: Flags, judge: str, by: float) -> None:
        """A judge that only ever says yes or no says no more often. Any other scores each draw lower."""
        on_main = self._terms.main_sheet.values[judge]
        on_main = on_main[~np.isnan(on_main)]
        if on_main.size and np.isin(on_main, (0, 1)).all():
            scores[hit] *= self._rng.random(hit.sum()) * on_main.mean() >= by
        else:
            scores[hit] = np.maximum(scores[hit] - by, 0)


def _cases_hit(terms: Terms, drop: Drop, runs: int, rng: np.random.Generator) -> Flags:
    rules = terms.rules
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
    reliability = np.minimum(ratio(terms.main.passes, terms.main.known), _RELIABLE) + eligible
    order = np.argsort(rng.random((runs, len(eligible))) * 1e-6 - reliability, axis=1)
    hit = np.zeros(order.shape, dtype=bool)
    np.put_along_axis(hit, order[:, : drop.cases], True, axis=1)
    return hit & eligible


def _first_with_rows(*choices: Counts) -> Counts:
    return next(rows for rows in choices if len(rows))
