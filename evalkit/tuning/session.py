"""Trying other rules on a finished run. Nothing here calls an agent or a judge."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.leakage.signs import cases_to_run
from evalkit.policy import Drop, ErrorRates, decide, error_rates, suggest, trade_off
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.verdict import Result, Verdict
from evalkit.running.saved import restated, stale
from evalkit.running.setup import RunOptions
from evalkit.store.documents import read_document
from evalkit.store.redaction import redacting
from evalkit.store.run_folder import RunFolder, SavedRun, is_ours
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import read_suite
from evalkit.tuning.settings_edits import PolicyEdit, with_rule


class Tuning:
    """The run as `evalkit gate --from` would decide it, on the suite's cases and baseline as they are now.

    Where that cannot be, `caveat` says why. `edit` is None if the folder is not this run's suite.
    The unsaved changes of an `earlier` tuning are kept.
    """

    def __init__(self, result: Result, folder: Path, *, earlier: "Tuning | None" = None) -> None:
        self.run, self.baseline, self.cases = result.run, result.baseline, result.run.cases
        self.edit: PolicyEdit | None = None
        self.caveat = ""
        self._policy, self._has_control = result.policy, result.run.control is not None
        try:
            self._take_up_suite(folder, RunFolder(result.out or ""))
        except InputError as error:
            self.caveat = f"This is the run on the cases and baseline it had at the time. {error.problems[0]}"
        if self.edit and earlier and earlier.edit:
            self.edit.take_edits(earlier.edit)

    @property
    def policy(self) -> Policy:
        return self.edit.policy if self.edit else self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = policy
        if self.edit:
            self.edit.policy = policy

    def set_rule(self, evaluator: str, **changes: Any) -> None:
        self.policy = with_rule(self.policy, evaluator, **changes)

    def set_gate(self, **changes: Any) -> None:
        self.policy = replace(self.policy, **changes)

    def verdict(self) -> Verdict:
        return decide(self.run, self.baseline, self.policy)

    def error_rates(self, drop: Drop) -> ErrorRates:
        cost = self.run.cost
        price = cost.judge_usd / cost.judge_calls if cost.judge_usd is not None and cost.judge_calls else None
        return error_rates(
            self.cases, self.baseline, self.policy, drop=drop, usd_per_judge_call=price, control=self._has_control
        )

    def trade_off(self, drop: Drop) -> list[tuple[Policy, ErrorRates]]:
        return trade_off(self.cases, self.baseline, self.policy, drop=drop, control=self._has_control)

    def suggest(self, false_block_rate: float) -> None:
        self.policy = suggest(
            self.cases, self.baseline, self.policy, false_block_rate=false_block_rate, control=self._has_control
        )

    def _take_up_suite(self, folder: Path, source: RunFolder) -> None:
        suite, info = read_suite(folder), self.run.info
        ran = {case.id for case in self.run.cases}
        cases = [case for case in cases_to_run(suite, info.tier, info.started) if case.id in ran or not info.is_partial]
        if {case.id for case in cases}.isdisjoint(case.id for case in self.run.cases):
            raise InputError(f"{folder} has none of its cases; to save rules, set `suite` to the run's own.")
        self.edit = PolicyEdit(folder / SETTINGS_FILE)
        with redacting(suite):
            options = RunOptions(
                suite=folder, tier=info.tier, saved=source.path, cases=[*ran] if info.is_partial else ()
            )
            self.run = restated(SavedRun(run=self.run), suite, cases, options)
        # The run's own copies are redacted, which would part them from their baseline entries.
        self.cases, self.baseline = cases, suite.baseline
        if is_ours(source.saved_run) and (changed := stale(read_document(source.saved_run, SavedRun), suite, cases)):
            self.caveat = f"This run is stale, because {changed} changed since. Gate afresh for today's verdict."
