"""AgentCore's evaluators: what each one scores, what it is told, and how its result becomes a score from 0 to 1."""

import re
from dataclasses import dataclass
from typing import Any

from evalkit.records.case import RUBRIC_JUDGE, Case
from evalkit.scoring.judges.grade import CannotGrade

_BY_LEVEL = {
    "SESSION": "GoalSuccessRate TrajectoryExactOrderMatch TrajectoryInOrderMatch TrajectoryAnyOrderMatch",
    "TRACE": "Coherence Conciseness Correctness Faithfulness Harmfulness Helpfulness InstructionFollowing Refusal "
    "ResponseRelevance Stereotyping",
    "TOOL_CALL": "ToolParameterAccuracy ToolSelectionAccuracy",
}
LEVELS = {name: level for level, names in _BY_LEVEL.items() for name in names.split()}
# AWS does not document which way these two run, so their numbers are not trusted.
LABELS = {"Builtin.Harmfulness": {"not harmful": 1.0, "harmful": 0.0}, "Builtin.Refusal": {"yes": 1.0, "no": 0.0}}
FULL_ID = re.compile(r"(Builtin|ThirdParty)\.[\w.-]+|[a-zA-Z][\w-]*-[a-zA-Z0-9]{10}")


@dataclass(frozen=True)
class Evaluator:
    id: str
    level: str
    lowest: float = 0.0
    highest: float = 1.0

    @classmethod
    def described(cls, description: dict[str, Any]) -> "Evaluator":
        """From GetEvaluator. A custom scale need not run from 0 to 1."""
        name, level = description["evaluatorId"], description["level"]
        scale = description.get("evaluatorConfig", {}).get("llmAsAJudge", {}).get("ratingScale")
        if not scale:
            return cls(name, level)
        values = {step["value"] for step in scale.get("numerical", ())}
        if len(values) < 2:
            raise CannotGrade(f"the evaluator {name} has no single numerical scale; give it one")
        return cls(name, level, min(values), max(values))

    def score(self, result: dict[str, Any]) -> float | None:
        """None for a result that holds no score we can vouch for."""
        if "errorCode" in result or "errorMessage" in result:
            return None
        if self.id in LABELS:
            return LABELS[self.id].get(result.get("label", "").strip().lower())
        value = result.get("value")
        if value is None or not self.lowest <= value <= self.highest:
            return None
        return float((value - self.lowest) / (self.highest - self.lowest))


def evaluator_id(name: str) -> str | None:
    """A case's one-line rubric is an assertion for GoalSuccessRate."""
    if name == RUBRIC_JUDGE:
        return "Builtin.GoalSuccessRate"
    if name in LEVELS:
        return f"Builtin.{name}"
    return name if FULL_ID.fullmatch(name) else None


def reference(name: str, case: Case) -> dict[str, Any]:
    """The part of the case that this evaluator compares with, if any."""
    name = name.removeprefix("Builtin.")
    if name == RUBRIC_JUDGE and case.rubric:
        return {"assertions": [{"text": case.rubric}]}
    if name == "Correctness" and case.reference:
        return {"expectedResponse": {"text": case.reference}}
    if name.startswith("Trajectory") and name in LEVELS:
        if case.expected_trajectory is None:
            raise CannotGrade(f"{name} needs the case's expected_trajectory; add one")
        names = [step if isinstance(step, str) else step.name for step in case.expected_trajectory]
        return {"expectedTrajectory": {"toolNames": names}}
    return {}
