"""The provider that has Amazon Bedrock AgentCore's Evaluate API score each trace, which it sends as spans."""

import re
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

from evalkit.agents.values import at, known_sum
from evalkit.integrations.aws.client import AwsError, aws_client, aws_problems, call_aws
from evalkit.records.base import written
from evalkit.records.case import RUBRIC_JUDGE, Case
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message, ModelCall, ToolCall, Trace
from evalkit.scoring.judges.judge import CannotGrade, Grade, Grader
from evalkit.scoring.judges.model_clients import quoted
from evalkit.scoring.judges.transcript import documents_text, history_text, readable, request, steps_before_the_answer
from evalkit.store.parsing import did_you_mean
from evalkit.store.redaction import redacted

_BY_LEVEL = {
    "SESSION": "GoalSuccessRate TrajectoryExactOrderMatch TrajectoryInOrderMatch TrajectoryAnyOrderMatch",
    "TRACE": "Coherence Conciseness Correctness Faithfulness Harmfulness Helpfulness InstructionFollowing Refusal "
    "ResponseRelevance Stereotyping",
    "TOOL_CALL": "ToolParameterAccuracy ToolSelectionAccuracy",
}
LEVELS = {name: level for level, names in _BY_LEVEL.items() for name in names.split()}
# AWS does not document which way these two run, so their numbers are not trusted.
LABELS = {"Builtin.Harmfulness": {"not harmful": 1.0, "harmful": 0.0}, "Builtin.Refusal": {"yes": 1.0, "no": 0.0}}
# These give their highest value to the worst answer.
INVERTED = ("Builtin.FailureAnalysis", "ThirdParty.DeepEval.Bias", "ThirdParty.DeepEval.Toxicity")
FULL_ID = re.compile(r"(Builtin|ThirdParty)\.[\w.-]+|[a-zA-Z][\w-]*-[a-zA-Z0-9]{10}")


@dataclass(frozen=True)
class Evaluator:
    """One of AgentCore's judges, with the level that it works on and the ends of its scale."""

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
        share = float((value - self.lowest) / (self.highest - self.lowest))
        return 1 - share if self.id in INVERTED else share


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


# The service reads a span only if its scope starts like this.
SCOPE = "opentelemetry.instrumentation.evalkit"
TICK_NS = 1_000_000


class SpanSession:
    """A trace as one agent span over a span for each tool call. Ids are always new, so nothing is cached."""

    def __init__(self, case: Case, trace: Trace) -> None:
        calls = trace.known_calls
        self.id = str(uuid.uuid4())
        self.trace_id = uuid.uuid4().hex
        self._agent_id, *self.tool_ids = (f"{number + 1:016x}" for number in range(len(calls) + 1))
        ticks = 2 * len(calls) + 1
        self._start_ns = time.time_ns() - ticks * TICK_NS
        asked = request(case, trace)
        if case.history:
            asked = f"Earlier messages, which are not graded:\n{history_text(case)}\n\nuser: {asked}"
        task = {"gen_ai.task.input": readable(asked), "gen_ai.task.output": readable(_answer(case, trace))}
        self.documents = [self._span(self._agent_id, "invoke_agent", task, range(ticks))]
        self.documents += [self._tool_span(index, call) for index, call in enumerate(calls)]

    def _tool_span(self, index: int, call: ToolCall) -> dict[str, Any]:
        outcome = call.error if isinstance(call.error, str) and call.result is None else call.result
        content = {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": outcome}
        attributes = {name: readable(written(value)) for name, value in content.items() if value is not None}
        attributes |= {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": self.tool_ids[index]}
        span = self._span(self.tool_ids[index], "execute_tool", attributes, range(2 * index + 1, 2 * index + 2))
        return span | {"parentSpanId": self._agent_id} | ({"status": {"code": "ERROR"}} if call.error else {})

    def _span(self, span_id: str, operation: str, attributes: dict[str, str], ticks: range) -> dict[str, Any]:
        return {
            "resource": {"attributes": {"service.name": "evalkit"}},
            "scope": {"name": SCOPE, "version": "1"},
            "traceId": self.trace_id,
            "spanId": span_id,
            "name": f"{operation} {attributes.get('gen_ai.tool.name', 'agent')}",
            "kind": "INTERNAL",
            "startTimeUnixNano": self._start_ns + ticks.start * TICK_NS,
            "endTimeUnixNano": self._start_ns + ticks.stop * TICK_NS,
            "durationNano": len(ticks) * TICK_NS,
            "attributes": {"session.id": self.id, "gen_ai.operation.name": operation, **attributes},
            "status": {"code": "OK"},
        }


def _answer(case: Case, trace: Trace) -> str:
    """The agent span has room for one output, so that holds all that was said, and what the agent left behind."""
    steps = steps_before_the_answer(case, trace)
    parts = [trace.output or ""]
    if any(isinstance(step, Message) for step in steps):
        parts = [
            f"{step.role}: {step.content}" if isinstance(step, Message) else f"(the assistant calls {step.name})"
            for step in [*steps, Message(role="assistant", content=trace.output or "")]
            if isinstance(step, Message | ToolCall)
        ]
    parts += [f"Lines added to {path}:\n{written(lines)}" for path, lines in (trace.files or {}).items()]
    if trace.retrieved is not None:
        parts.append(f"Retrieved documents:\n{documents_text(trace.retrieved)}")
    if trace.state is not None:
        parts.append(f"End state:\n{written(trace.state)}")
    return "\n\n".join(parts)


# A call returns at most this many results, and drops the rest without a word.
TARGETS_A_CALL = 10

Result = dict[str, Any]


class AgentCoreProvider:
    """The provider that takes each judge's name for one of AgentCore's evaluators."""

    model = "AgentCore Evaluate"

    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings

    def definition(self, name: str) -> object:
        """AWS lets no one pin a built-in evaluator's model or prompt, so only the canary can see those change."""
        return [self.model, evaluator_id(name)]

    def problems(self, names: list[str]) -> list[str]:
        problems = [
            f'AgentCore has no evaluator "{name}"; give a custom one by its id, or {did_you_mean(name, LEVELS)}'
            for name in names
            if evaluator_id(name) is None
        ]
        if "Builtin.Harmfulness" in names or "Builtin.Refusal" in names:
            problems.append('write Harmfulness and Refusal without "Builtin.", which is what makes them hard rules')
        if self._settings.model:
            problems.append("AgentCore chooses its evaluators' models; remove model from [judge]")
        return problems + aws_problems(self._settings.region, "[judge]")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Grader]:
        with (
            closing(self._client("bedrock-agentcore")) as data,
            closing(self._client("bedrock-agentcore-control")) as control,
        ):
            yield _Grader(data, control).grade

    def _client(self, service: str) -> Any:
        settings = self._settings
        return aws_client(service, settings.region, url=settings.base_url, timeout_s=settings.timeout_s)


class _Grader:
    """The open clients, and the evaluators that have been looked up."""

    def __init__(self, data_plane: Any, control_plane: Any) -> None:
        self._data_plane, self._control_plane = data_plane, control_plane
        self._evaluators = {f"Builtin.{name}": Evaluator(f"Builtin.{name}", level) for name, level in LEVELS.items()}

    async def grade(self, name: str, case: Case, trace: Trace, _repeat: int) -> Grade:
        evaluator = await self._evaluator(evaluator_id(name) or name)
        _require_evidence(evaluator, trace)
        case = redacted(case)
        session = SpanSession(case, redacted(trace))
        request = _request(evaluator, session, reference(name, case))
        if evaluator.level != "TOOL_CALL":
            target = {"evaluationTarget": {"traceIds": [session.trace_id]}} if evaluator.level == "TRACE" else {}
            return _lowest(evaluator, await self._evaluate(request | target))
        results: list[Result] = []
        for first in range(0, len(session.tool_ids), TARGETS_A_CALL):
            targets = session.tool_ids[first : first + TARGETS_A_CALL]
            results += await self._evaluate(request | {"evaluationTarget": {"spanIds": targets}})
        answered = {at(result, "context", "spanContext", "spanId") for result in results}
        missing = [number for number, span_id in enumerate(session.tool_ids, 1) if span_id not in answered]
        return _lowest(
            evaluator, results + [{"errorMessage": f"no result for tool call {number}"} for number in missing]
        )

    async def _evaluator(self, name: str) -> Evaluator:
        if name not in self._evaluators:
            description = await call_aws(self._control_plane.get_evaluator, evaluatorId=name)
            self._evaluators[name] = Evaluator.described(description)
        return self._evaluators[name]

    async def _evaluate(self, request: dict[str, Any]) -> list[Result]:
        try:
            results: list[Result] = (await call_aws(self._data_plane.evaluate, **request)).get("evaluationResults", [])
        except AwsError as error:
            if error.code == "ValidationException":
                raise CannotGrade(quoted(str(error))) from None
            raise
        if ignored := {field for result in results for field in result.get("ignoredReferenceInputFields", ())}:
            raise CannotGrade(f"{request['evaluatorId']} ignored the case's {' and '.join(sorted(ignored))}")
        return results


def _require_evidence(evaluator: Evaluator, trace: Trace) -> None:
    if evaluator.level == "TOOL_CALL" and not trace.tool_calls:
        raise CannotGrade(
            f"{evaluator.id} scores tool calls and this trace shows none; "
            "give the case an expected_trajectory, so that such a draw fails, or take this judge off it"
        )
    if "Trajectory" in evaluator.id and trace.tool_calls is None:
        raise CannotGrade(f"{evaluator.id} needs tool calls, which this trace does not record")
    if "ToolParameter" in evaluator.id and any(call.arguments is None for call in trace.tool_calls or ()):
        raise CannotGrade(f"{evaluator.id} needs the arguments of each call, which this trace does not record")


def _request(evaluator: Evaluator, session: SpanSession, expected: dict[str, Any]) -> dict[str, Any]:
    request: dict[str, Any] = {"evaluatorId": evaluator.id, "evaluationInput": {"sessionSpans": session.documents}}
    if expected:
        place = {"sessionId": session.id} | ({"traceId": session.trace_id} if evaluator.level == "TRACE" else {})
        request["evaluationReferenceInputs"] = [{"context": {"spanContext": place}, **expected}]
    return request


def _lowest(evaluator: Evaluator, results: list[Result]) -> Grade:
    """A good tool call must not hide a bad one, nor a scored one an unscored one."""
    call = ModelCall(
        input_tokens=known_sum(at(result, "tokenUsage", "inputTokens") for result in results),
        output_tokens=known_sum(at(result, "tokenUsage", "outputTokens") for result in results),
    )
    scored = []
    for result in results or [{"errorMessage": "no result"}]:
        value = evaluator.score(result)
        if value is None:
            return Grade(value=None, reason=f"{evaluator.id} gave no score: {_why_not(result)}", call=call)
        scored.append((value, result.get("explanation") or result.get("label", "")))
    value, reason = min(scored)
    return Grade(value=value, reason=reason, call=call)


def _why_not(result: Result) -> str:
    if error := [result[key] for key in ("errorCode", "errorMessage") if key in result]:
        return quoted(": ".join(error))
    return quoted(f"the label {result.get('label')!r} with the value {result.get('value')} is not on its scale")
