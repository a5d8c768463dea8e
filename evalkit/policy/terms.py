"""The terms a run is held to: the rules, and the baseline restated on the run's cases under those rules."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np

from evalkit.policy.rules import CAREFUL_DRAWS, Rules, rules_of_run
from evalkit.policy.sheet import Sheet, tally
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case
from evalkit.records.policy import COST, LATENCY, Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS
from evalkit.stats.evidence import Counts, Ratchet


class Terms:
    """`main` totals the baseline. A case that is new or was edited has no entry, and no draws in it."""

    def __init__(
        self, rules: Rules, baseline: Baseline | None, fingerprint: Callable[[Case], str] = attrgetter("fingerprint")
    ) -> None:
        self.rules, self.policy, self.baseline = rules, rules.policy, baseline
        entries = baseline.cases if baseline else {}
        self.main_sheet = baseline_sheet([_current(entries, case, fingerprint) for case in rules.cases], rules)
        self.main = tally(self.main_sheet, rules, list(rules.uses))
        self.has_entry = self.main.known > 0
        self.blocking_means = [name for name in rules.uses if rules.can_block_on_mean(name)]

    @classmethod
    def of_run(cls, run: Run, baseline: Baseline | None, policy: Policy) -> "Terms":
        return cls(rules_of_run(run, baseline, policy), baseline, run.fingerprint)

    @property
    def draws_adaptively(self) -> bool:
        return self.policy.draws == "auto" and self.policy.ratchet == "evidence"

    @cached_property
    def ratchet(self) -> Ratchet | None:
        """The evidence ratchet over the cases that have an entry, if the policy uses it and there are any."""
        if self.policy.ratchet != "evidence" or not self.has_entry.any():
            return None
        counts = (self.main.passes, self.main.known, self._least_draws)
        return _ratchet(*(tuple(column[self.has_entry].tolist()) for column in counts), self.policy.false_block_rate)

    @cached_property
    def first_draws(self) -> Counts:
        """What a live run starts with. Unless it draws adaptively, that is all of it."""
        draws = np.maximum(self._least_draws, CAREFUL_DRAWS if self.policy.draws == "auto" else self.policy.draws)
        if self.draws_adaptively and self.ratchet:
            draws[self.has_entry] = self.ratchet.first_draws()
        return draws

    @property
    def _least_draws(self) -> Counts:
        return np.where(self.rules.under_hard_rule, CAREFUL_DRAWS, 1)


@lru_cache(maxsize=8)
def _ratchet(passes: tuple[int, ...], draws: tuple[int, ...], least: tuple[int, ...], rate: float) -> Ratchet:
    """A ratchet may calibrate itself, and one run asks for the same one at every round."""
    return Ratchet(passes, draws, false_block_rate=rate, min_draws=least)


def _current(entries: dict[str, BaselineEntry], case: Case, fingerprint: Callable[[Case], str]) -> BaselineEntry | None:
    entry = entries.get(case.id)
    return entry if entry and entry.fingerprint == fingerprint(case) else None


def baseline_sheet(entries: Sequence[BaselineEntry | None], rules: Rules) -> Sheet:
    """The entries' draws, one entry or None for each of the rules' cases."""
    present = [entry for entry in entries if entry]
    case = np.repeat(np.arange(len(entries)), [len(entry.checks) if entry else 0 for entry in entries])
    values = {name: np.array([v for entry in present for v in _column(entry, name)], float) for name in rules.uses}
    missing = {name: np.zeros(len(case), dtype=bool) for name in rules.uses}
    for name in rules.judges:
        missing[name] = np.isnan(values[name]) & rules.uses[name][case] & (values[CHECKS] == 1)
    return Sheet(case, np.zeros(len(case), dtype=bool), values, missing)


def _column(entry: BaselineEntry, evaluator: str) -> Sequence[float | None]:
    """One value for each draw, whatever the length of the list that was stored."""
    if evaluator == CHECKS:
        return entry.checks
    usage = {COST: entry.cost_usd, LATENCY: entry.latency_s}
    stored = usage[evaluator] if evaluator in usage else entry.judges.get(evaluator, [])
    return stored[: len(entry.checks)] + [None] * (len(entry.checks) - len(stored))
