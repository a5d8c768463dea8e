"""The baseline as the decision reads it, and a run turned into a baseline."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cached_property, lru_cache
from math import isnan
from operator import attrgetter

import numpy as np

from evalkit.policy.rules import CAREFUL_DRAWS, Rules, rules_of_run
from evalkit.policy.score_table import RunScores, ScoreTable, Totals, score_marks, totals_of
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case, named_judges
from evalkit.records.policy import COST, LATENCY, Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS
from evalkit.stats.estimates import Counts, Flags, Floats
from evalkit.stats.ratchet import Ratchet

_STORED_DIGITS = 6
_FEW_LOWS = 0.02  # as a share of the baseline's passes
# A few touched cases get the draws of untouched ones, up to this share of the whole suite's first two draws a case.
_LEAST_SHARE_DRAWN = 0.2
_MOST_DRAWS_PASSED_ON = 5


class Reference:
    """What a run is held to: the rules, and the baseline restated on the same cases.

    Attributes:
        table: The baseline's draws. A case that is new or was edited has none.
        marks: The scores under which a draw is low for its case.
        totals: That table summed for each case.
        has_entry: The cases that have draws in it.
        compared: Those of them that are drawn, and so held by the ratchet.
        has_control: Whether main can be asked how it does now.
        must_pass: The new cases, which block if they never pass, however main does.
        added: The cases that the change under test added to the suite.
        blocking_means: The evaluators whose mean has a floor, ceiling or delta that can block.
    """

    def __init__(
        self,
        rules: Rules,
        baseline: Baseline | None,
        fingerprint: Callable[[Case], str] = attrgetter("fingerprint"),
        added: Collection[str] = (),
        *,
        has_control: bool = False,
    ) -> None:
        self.rules, self.policy, self.baseline = rules, rules.policy, baseline
        entries = baseline.cases if baseline else {}
        self.table = baseline_table([_current(entries, case, fingerprint) for case in rules.cases], rules)
        self.marks = score_marks(self.table, rules)
        self.totals = totals_of(self.table, rules, self.marks, list(rules.uses))
        self.has_entry = self.totals.known > 0
        self.compared, self.has_control = self.has_entry & rules.live, has_control
        self.added: Flags = np.array([case_id in added for case_id in rules.ids], dtype=bool)
        self.must_pass = ~self.has_entry & rules.live & (self.added | (baseline is not None))
        self.blocking_means = [name for name in rules.uses if rules.can_block_on_mean(name)]

    @classmethod
    def of_run(cls, run: Run, baseline: Baseline | None, policy: Policy) -> "Reference":
        rules = rules_of_run(run, baseline, policy)
        reference = cls(rules, baseline, run.fingerprint, set(run.added), has_control=run.control is not None)
        if run.info.base and (run.added or not any(change.kind == "case" for change in run.suite_changes)):
            reference.must_pass &= reference.added  # The other cases with no entry were there before the change.
        return reference

    def against(self, main: Totals) -> "Reference":
        """The same rules with the control's draws in place of the baseline, for a check of a mean."""
        reference = copy(self)
        reference.totals, reference.has_entry = main, main.known > 0
        return reference

    @property
    def draws_adaptively(self) -> bool:
        return self.policy.draws == "auto" and self.policy.ratchet == "evidence"

    @cached_property
    def ratchet(self) -> Ratchet | None:
        """The evidence ratchet over the compared cases, if the policy uses it and there are any."""
        return self._ratchet_on(self.totals.held) if self.policy.ratchet == "evidence" and self.compared.any() else None

    @cached_property
    def ratchet_of_passes(self) -> Ratchet | None:
        """A second ratchet that ignores low scores, if the baseline has so many that they could hide failures."""
        has_many = self.totals.lows.sum() > _FEW_LOWS * self.totals.passes.sum()
        return self._ratchet_on(self.totals.passes) if self.ratchet and has_many else None

    @cached_property
    def first_draws(self) -> Counts:
        """The draws of each case that a live run starts with. Only an adaptive run makes more."""
        draws = np.maximum(self._least_draws, CAREFUL_DRAWS if self.policy.draws == "auto" else self.policy.draws)
        if self.draws_adaptively and self.ratchet:
            # As in the whole suite, since a ratchet on a few cases alone would draw each of them many times.
            draws[self.has_entry] = self._ratchet_on(self.totals.held, self.has_entry).first_draws()
        if self.draws_adaptively and (live := self.rules.live).any():
            saved = int(_LEAST_SHARE_DRAWN * 2 * len(live)) - draws[live].sum()
            draws += np.clip(saved // live.sum(), 0, _MOST_DRAWS_PASSED_ON)
        return draws * self.rules.live

    def _ratchet_on(self, passes: Counts, cases: Flags | None = None) -> Ratchet:
        cases = self.compared if cases is None else cases
        passed, known, least = (tuple(each[cases].tolist()) for each in (passes, self.totals.known, self._least_draws))
        return _ratchet(passed, known, least, self.policy.false_block_rate, self.has_control)

    @property
    def _least_draws(self) -> Counts:
        # An entry that is much shorter than the others is of a case that has just moved on main, and may move back.
        known = self.totals.known
        has_moved = self.has_entry & (known <= CAREFUL_DRAWS) & (2 * known < np.median(known))
        return np.where(self.rules.under_hard_rule | has_moved, CAREFUL_DRAWS, 1)


@lru_cache(maxsize=8)
def _ratchet(
    passes: tuple[int, ...], draws: tuple[int, ...], least: tuple[int, ...], rate: float, screening: bool
) -> Ratchet:
    """A cached ratchet, since fitting one is slow and a run asks for the same one at every round."""
    return Ratchet(passes, draws, false_block_rate=rate, min_draws=least, screening=screening)


def _current(entries: dict[str, BaselineEntry], case: Case, fingerprint: Callable[[Case], str]) -> BaselineEntry | None:
    entry = entries.get(case.id)
    return entry if entry and entry.fingerprint == fingerprint(case) else None


def baseline_table(entries: Sequence[BaselineEntry | None], rules: Rules) -> ScoreTable:
    """The entries' draws, one entry or None for each of the rules' cases."""
    present = [entry for entry in entries if entry]
    case = np.repeat(np.arange(len(entries)), [len(entry.checks) if entry else 0 for entry in entries])
    values = {name: _values(present, name, len(case)) for name in rules.uses}
    missing = {name: np.zeros(len(case), dtype=bool) for name in rules.uses}
    for name in rules.judges:
        missing[name] = np.isnan(values[name]) & rules.uses[name][case] & (values[CHECKS] == 1)
    return ScoreTable(case, np.zeros(len(case), dtype=bool), values, missing)


def _values(entries: Sequence[BaselineEntry], evaluator: str, draws: int) -> Floats:
    columns = [_column(entry, evaluator) for entry in entries]
    if not any(columns):
        return np.full(draws, np.nan)
    padded = (column or [None] * len(entry.checks) for column, entry in zip(columns, entries, strict=True))
    return np.array([value for column in padded for value in column], float)


def _column(entry: BaselineEntry, evaluator: str) -> Sequence[float | None]:
    """No value, or one for each draw, whatever the length of the list that was stored."""
    if evaluator == CHECKS:
        return entry.checks
    usage = {COST: entry.cost_usd, LATENCY: entry.latency_s}
    stored = usage[evaluator] if evaluator in usage else entry.judges.get(evaluator, [])
    return stored and stored[: len(entry.checks)] + [None] * (len(entry.checks) - len(stored))


def baseline_entries(run: Run) -> dict[str, BaselineEntry]:
    """A run as baseline entries. A draw whose code checks have no result is left out, as is a case with no other."""
    rules = Rules(run.cases, Policy(), named_judges(run.cases) if run.info.no_judges else ())
    table = RunScores(run, rules).table
    table = table.take(~np.isnan(table.values[CHECKS]))
    starts = np.searchsorted(table.case, np.arange(len(run.cases) + 1)).tolist()
    columns = {name: [None if isnan(v) else v for v in values.tolist()] for name, values in table.values.items()}

    def amounts(values: list[float | None]) -> list[float | None]:
        rounded = [None if value is None else float(f"{value:.{_STORED_DIGITS}g}") for value in values]
        return rounded if any(value is not None for value in rounded) else []

    entries = {}
    for case, start, stop in zip(run.cases, starts, starts[1:], strict=False):
        if start < stop:
            entries[case.id] = BaselineEntry(
                fingerprint=run.fingerprint(case),
                checks=[1 if value else 0 for value in columns[CHECKS][start:stop]],
                judges={name: columns[name][start:stop] for name in case.judge_names if name in columns},
                cost_usd=amounts(columns[COST][start:stop]),
                latency_s=amounts(columns[LATENCY][start:stop]),
            )
    return entries
