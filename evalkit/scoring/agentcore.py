"""Amazon Bedrock AgentCore's Evaluate API as the judge."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from evalkit.aws import AwsError, aws_client, aws_problems, call_aws
from evalkit.formats.values import at, known_sum
from evalkit.records.case import Case
from evalkit.records.judge_settings import JudgeSettings
from evalkit.records.trace import Trace
from evalkit.scoring.agentcore_evaluators import LEVELS, Evaluator, evaluator_id, reference
from evalkit.scoring.agentcore_session import SpanSession
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader
from evalkit.scoring.judges.service import quoted
from evalkit.store.redaction import redacted
from evalkit.store.strict import did_you_mean

# A call returns at most this many results, and drops the rest without a word.
TARGETS_A_CALL = 10

Result = dict[str, Any]


class AgentCoreProvider:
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
    def __init__(self, data_plane: Any, control_plane: Any) -> None:
        self._data_plane, self._control_plane = data_plane, control_plane
        self._evaluators = {f"Builtin.{name}": Evaluator(f"Builtin.{name}", level) for name, level in LEVELS.items()}

    async def grade(self, name: str, case: Case, trace: Trace) -> Grade:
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
    tokens = {
        "input_tokens": known_sum(at(result, "tokenUsage", "inputTokens") for result in results),
        "output_tokens": known_sum(at(result, "tokenUsage", "outputTokens") for result in results),
    }
    scored = []
    for result in results or [{"errorMessage": "no result"}]:
        value = evaluator.score(result)
        if value is None:
            return Grade(value=None, reason=f"{evaluator.id} gave no score: {_why_not(result)}", **tokens)
        scored.append((value, result.get("explanation") or result.get("label", "")))
    value, reason = min(scored)
    return Grade(value=value, reason=reason, **tokens)


def _why_not(result: Result) -> str:
    if error := [result[key] for key in ("errorCode", "errorMessage") if key in result]:
        return quoted(": ".join(error))
    return quoted(f"the label {result.get('label')!r} with the value {result.get('value')} is not on its scale")
