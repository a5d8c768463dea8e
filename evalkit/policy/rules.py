"""A policy applied to a list of cases: which evaluators count for each case, and which of them are hard."""

from collections.abc import Collection, Sequence

import numpy as np

from evalkit.records.base import TOLERANCE
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.policy import BUILT_IN_EVALUATORS, USAGE, Policy
from evalkit.records.run import Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, JudgeIdentity
from evalkit.stats.estimates import Flags, Floats

CAREFUL_DRAWS = 3  # what a case gets under the strict ratchet, under a hard rule, or with no baseline entry
RESCORES = 5  # further scores of a draw on which a judge missed a hard rule


def shortfall(evaluator: str, value: Floats | float, threshold: Floats | float) -> Floats:
    """How far a value is on the wrong side of a threshold. Lower is better only for cost and latency."""
    gap: Floats = np.subtract(value, threshold) if evaluator in USAGE else np.subtract(threshold, value)
    return gap


def misses(evaluator: str, value: Floats | float, threshold: Floats | float) -> Flags:
    """Whether a value is on the wrong side of a threshold. It is False where either of them is NaN."""
    return shortfall(evaluator, value, threshold) > TOLERANCE


class Rules:
    """A policy applied to a list of cases. Each array has one item a case.

    Attributes:
        uses: For each evaluator, the cases that it scores. Judges in `left_out` count as if no case named them.
        pass_thresholds: The score that a draw needs from each evaluator that can fail it.
        hard_thresholds: For each evaluator with a hard rule, the value that every draw must keep to, or NaN.
        under_hard_rule: The cases that any hard rule covers.
        wholly_hard: The cases on which every wrong answer breaks a hard rule.
        judged: The cases that a judge can fail.
        live: The cases that are drawn, which are all but the `untouched`.
    """

    def __init__(
        self, cases: Sequence[Case], policy: Policy, left_out: Collection[str] = (), untouched: Collection[str] = ()
    ) -> None:
        self.cases, self.policy = cases, policy
        self.ids = [case.id for case in cases]
        self.live: Flags = np.array([case_id not in untouched for case_id in self.ids], dtype=bool)
        self.weights = np.array([case.weight for case in cases])
        self.uses = _users(cases, left_out)
        self.judges = [name for name in self.uses if name not in BUILT_IN_EVALUATORS]
        self.pass_thresholds = {CHECKS: 1.0, FORBIDDEN_TOOLS: 1.0} | {
            name: policy.rule(name).pass_at for name in self.judges if not self.warns_only(name)
        }
        self.failing_judges = [name for name in self.judges if name in self.pass_thresholds]
        self.judged: Flags = np.any([np.zeros(len(cases)), *map(self.uses.__getitem__, self.failing_judges)], axis=0)
        self._critical = np.array([case.critical for case in cases], dtype=bool)
        self.hard_thresholds = {
            name: threshold for name in self.uses if not np.isnan(threshold := self._hard_threshold(name)).all()
        }
        self.under_hard_rule: Flags = np.any([np.zeros(len(cases)), *map(self.is_hard, self.hard_thresholds)], axis=0)
        self.wholly_hard: Flags = np.all([self.guards(name) for name in self.pass_thresholds], axis=0)

    def weights_of(self, evaluator: str) -> Floats:
        """Each case's weight in the evaluator's mean. Cost and latency weigh all cases alike."""
        return np.ones_like(self.weights) if evaluator in USAGE else self.weights

    def warns_only(self, evaluator: str) -> bool:
        return self.policy.rule(evaluator).on_miss == "warn"

    def is_hard(self, evaluator: str) -> Flags:
        """The cases on which one miss of the evaluator blocks."""
        return ~np.isnan(self.hard_thresholds.get(evaluator, np.full(len(self.cases), np.nan)))

    def bound(self, evaluator: str) -> float | None:
        """The floor or ceiling of the evaluator's mean. A hard rule has none: its threshold is for each trace."""
        return None if self.policy.is_hard(evaluator) else self._stated_bound(evaluator)

    def can_block_on_mean(self, evaluator: str) -> bool:
        has_threshold = self.bound(evaluator) is not None or self.policy.rule(evaluator).delta is not None
        return has_threshold and not self.warns_only(evaluator) and bool(self.uses[evaluator].any())

    def _stated_bound(self, evaluator: str) -> float | None:
        rule = self.policy.rule(evaluator)
        return rule.ceiling if evaluator in USAGE else rule.floor

    def _hard_threshold(self, evaluator: str) -> Floats:
        """The threshold that each trace of a case must keep to; NaN where there is none."""
        thresholds = np.full(len(self.cases), np.nan)
        usual = self.pass_thresholds.get(evaluator, np.nan)
        if self.policy.is_hard(evaluator):
            stated = self._stated_bound(evaluator)
            thresholds[:] = usual if stated is None else stated
        always_hard = self._critical | (evaluator == FORBIDDEN_TOOLS)
        if evaluator == CHECKS and self.policy.is_hard("Refusal"):
            always_hard |= np.array(["Refusal" in case.judges for case in self.cases], dtype=bool)
        thresholds[always_hard] = np.fmax(thresholds[always_hard], usual)
        return np.where(self.uses[evaluator], thresholds, np.nan)

    def guards(self, evaluator: str) -> Flags:
        """The cases that cannot fail on this evaluator without breaking a hard rule."""
        covered = self.hard_thresholds.get(evaluator, np.nan) >= self.pass_thresholds[evaluator]
        return ~self.uses[evaluator] | covered


def _users(cases: Sequence[Case], left_out: Collection[str]) -> dict[str, Flags]:
    judged: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        for name in case.judge_names:
            judged.setdefault(name, []).append(index)
    everyone = np.ones(len(cases), dtype=bool)
    uses = {CHECKS: everyone, FORBIDDEN_TOOLS: np.array([case.forbids_tools for case in cases], dtype=bool)}
    for name in sorted(judged.keys() - left_out):
        uses[name] = np.bincount(judged[name], minlength=len(cases)) > 0
    return uses | dict.fromkeys(USAGE, everyone)


def changed_judges(now: JudgeIdentity | None, before: JudgeIdentity | None) -> set[str]:
    if now is None or before is None:
        return set()
    return {name for name, mark in now.fingerprints.items() if before.fingerprints.get(name, mark) != mark}


def untrusted_judges(run: Run, baseline: Baseline | None) -> set[str]:
    """The run's judges that drifted or changed, so that their scores cannot be compared with the baseline's."""
    if run.info.no_judges:
        return set()
    drifted = {group.judge for group in run.canary if group.drifted}
    changed = changed_judges(run.info.judge, baseline.judge if baseline else None)
    return (drifted | changed) & named_judges(run.cases)


def rules_of_run(run: Run, baseline: Baseline | None, policy: Policy) -> Rules:
    left_out = named_judges(run.cases) if run.info.no_judges else untrusted_judges(run, baseline)
    return Rules(run.cases, policy, left_out, set(run.untouched))
