"""A tuning tries other rules on a finished run. Nothing here calls an agent or a judge."""

import dataclasses
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.integrations.jupyter.settings_edits import PolicyEdit
from evalkit.leakage.signs import cases_to_run
from evalkit.policy import Drop, ErrorRates, decide, error_rates, suggest, trade_off
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.settings import Suite
from evalkit.records.verdict import Result, Status, Verdict
from evalkit.records.wording import because
from evalkit.running.canary import canary_calls
from evalkit.running.saved import restated
from evalkit.running.setup import RunOptions
from evalkit.store.documents import read_document
from evalkit.store.redaction import redacting
from evalkit.store.run_folder import RunFolder, SavedRun, is_ours
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import ADDITIONS_FOLDER, BASELINE_FILE, FROZEN_FILE, RUBRICS_FOLDER, read_frozen, read_suite

MOST_SOURCES = 500


class Simulation(NamedTuple):
    """All that the long-run figures of a policy depend on. It can be sent to another process."""

    cases: list[Case]
    baseline: Baseline | None
    policy: Policy
    has_control: bool
    usd_per_judge_call: float | None
    frozen: Path | None

    def error_rates(self, drop: Drop) -> ErrorRates:
        """Unlike the policy's own, these count the canary's calls."""
        rates = error_rates(self.cases, self.baseline, self.policy, drop=drop, control=self.has_control)
        frozen, price = read_frozen(self.frozen) if self.frozen else (), self.usd_per_judge_call
        calls = rates.judge_calls + canary_calls(self.cases, frozen, self.policy, named_judges(self.cases))[0]
        return dataclasses.replace(rates, judge_calls=calls, judge_usd=None if price is None else calls * price)

    def trade_off(self, drop: Drop) -> list[tuple[Policy, ErrorRates]]:
        return trade_off(self.cases, self.baseline, self.policy, drop=drop, control=self.has_control)

    def suggest(self, rate: float) -> Policy:
        return suggest(self.cases, self.baseline, self.policy, false_block_rate=rate, control=self.has_control)


class Tuning:
    """A run as `evalkit gate --from` would decide it, on the suite as it is now and under unsaved rules.

    Attributes:
        edit: The rules that are being tried.
        can_save: Whether the folder is this run's suite, so that `edit` may be saved.
        caveat: Why the run is not on the suite as it is now, if it is not.
        is_stale: Whether that is because the suite or the agent changed since.
        sources: The files whose change calls for `take`.
    """

    def __init__(self, result: Result, folder: Path) -> None:
        self._folder = folder
        self.edit, self.can_save = PolicyEdit(folder / SETTINGS_FILE, result.policy), False
        self.take(result)

    def take(self, result: Result) -> None:
        """Tune this run from now on, and read the suite again. The unsaved rules are kept."""
        self._result, self.run, self.baseline, self.cases = result, result.run, result.baseline, result.run.cases
        self.caveat, self.is_stale = "", False
        self.sources = [
            self._folder / name for name in (SETTINGS_FILE, BASELINE_FILE, ADDITIONS_FOLDER, RUBRICS_FOLDER)
        ]
        self.sources += self._folder.glob(f"{RUBRICS_FOLDER}/*")
        try:
            if self.can_save:
                self.edit.reload()
            self.sources.append(self._folder / read_settings(self._folder / SETTINGS_FILE).cases)
            self._take_suite(read_suite(self._folder), RunFolder(result.out or ""))
        except InputError as error:
            self.caveat = because("This is the run on the cases and baseline that it had", error.problems[0])
            self.is_stale = True

    def verdict(self) -> Verdict:
        return decide(self.run, self.baseline, self.edit.policy)

    def status_under_new_rules(self) -> Status | None:
        """The run's status under the suite's saved rules and baseline, if it was decided under others."""
        if (self.edit.saved, self.baseline) == (self._result.policy, self._result.baseline):
            return None
        return decide(self.run, self.baseline, self.edit.saved).status

    def simulation(self) -> Simulation:
        cost, frozen = self.run.cost, self._folder.absolute() / FROZEN_FILE if self.can_save else None
        price = cost.judge_usd / cost.judge_calls if cost.judge_usd is not None and cost.judge_calls else None
        return Simulation(self.cases, self.baseline, self.edit.policy, self.run.control is not None, price, frozen)

    def _take_suite(self, suite: Suite, source: RunFolder) -> None:
        info, ran = self.run.info, {case.id for case in self.run.cases}
        cases = [case for case in cases_to_run(suite, info.tier, info.started) if case.id in ran or not info.is_partial]
        self.can_save = not ran.isdisjoint(case.id for case in cases)
        if not self.can_save:
            self.caveat = f"{self._folder} has none of this run's cases; to save rules, set `suite` to the run's own."
            return
        self.edit.reload()
        saved = read_document(source.saved_run, SavedRun) if is_ours(source.saved_run) else SavedRun(run=self.run)
        if files := saved.snapshot:
            names = (name for name in files.untracked | files.tracked if name not in files.written)
            nearest = sorted(names, key=lambda name: name.count("../"))
            self.sources += (self._folder / name for name in islice(nearest, MOST_SOURCES))
        picked = [*ran] if info.is_partial else ()
        with redacting(suite):
            options = RunOptions(suite=self._folder, tier=info.tier, saved=source.path, cases=picked)
            self.run = restated(replace(saved, run=self.run), suite, cases, options)
        # The run's own copies are redacted, which would part them from their baseline entries.
        self.cases = cases
        is_pooled = any(finding.code == "history_pooled" for finding in self.run.findings)
        if not (is_pooled and self.baseline and suite.baseline and self.baseline.recorded == suite.baseline.recorded):
            self.baseline = suite.baseline
