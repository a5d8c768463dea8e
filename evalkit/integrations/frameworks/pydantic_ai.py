"""The adapter for pydantic-ai."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolDenied, capture_run_messages
from pydantic_ai import messages as theirs
from pydantic_ai.agent import AbstractAgent

from evalkit.agents.chat import ChatMessage, Part, Request, ToolOutcome, Unread, cut_off
from evalkit.agents.plain import plain
from evalkit.agents.values import Json, decoded
from evalkit.integrations.frameworks.turns import UNSEEN_CALLS, AgentTurn, Step, dependencies, history, turn_function
from evalkit.records.base import written
from evalkit.records.trace import ModelCall

OUTPUT_TOOL = "final_result"
OUTPUT_TAKEN = "Final result processed."
SILENT_PARTS = ("thinking", "file", "compaction")


def as_function(agent: Any) -> Callable[..., Any] | None:
    return turn_function(partial(_Conversation, agent)) if isinstance(agent, AbstractAgent) else None


def as_reply(value: Any) -> Json | None:
    if isinstance(value, list):
        is_messages = all(isinstance(each, theirs.ModelRequest | theirs.ModelResponse) for each in value)
        return _read(value).reply() if is_messages else None
    return _turn(value).reply() if hasattr(value, "new_messages") and hasattr(value, "output") else None


class _Conversation:
    """One draw, with its dependencies and its messages so far."""

    def __init__(self, agent: Any, session: Any) -> None:
        self.agent, self.deps = agent, dependencies(session)
        kind = agent.deps_type
        if session.fixture is None and session.context and isinstance(kind, type):
            is_record = is_dataclass(kind) or issubclass(kind, BaseModel)
            self.deps = TypeAdapter(kind).validate_python(session.context) if is_record else session.context
        self.messages = [_message(role, part) for role, part in history(session)]
        self.result: Any = None
        self.captured: list[Any] = []

    async def say(self, prompt: Any) -> AgentTurn:
        # pydantic-ai adds the agent's system prompt only to a conversation that has no messages yet.
        if self.messages and self.result is None and (system := await self.agent.system_prompt_parts(deps=self.deps)):
            self.messages.insert(0, theirs.ModelRequest(system))
        return await self._run(written(prompt))

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        waiting = self.result.output
        answers = DeferredToolResults(
            approvals={call.tool_call_id: is_approved or ToolDenied(reason) for call in waiting.approvals},
            calls={call.tool_call_id: reason for call in waiting.calls},
        )
        return await self._run(None, deferred_tool_results=answers)

    def so_far(self) -> list[Step]:
        return _read([each for each in self.captured if each.kind == "response" and each not in self.messages]).steps

    async def _run(self, prompt: str | None, **options: Any) -> AgentTurn:
        with capture_run_messages() as self.captured:
            self.result = await self.agent.run(prompt, message_history=self.messages, deps=self.deps, **options)
        self.messages = self.result.all_messages()
        return _turn(self.result)


def _turn(result: Any) -> AgentTurn:
    turn = _read(result.new_messages())
    if isinstance(result.output, DeferredToolRequests):
        turn.paused = [_request(call) for call in (*result.output.approvals, *result.output.calls)]
    elif turn.output is not None or result.output != result.response.text:
        turn.output = result.output
    # A tool that hands its usage on to another agent leaves totals that the messages do not add up to.
    usage = result.usage if hasattr(result.usage, "input_tokens") else result.usage()
    calls = [step for step in turn.steps if isinstance(step, ModelCall)]
    read = usage.input_tokens - sum(call.input_tokens or 0 for call in calls)
    if read > 0:
        wrote = usage.output_tokens - sum(call.output_tokens or 0 for call in calls)
        turn.steps.insert(0, ModelCall(input_tokens=read, output_tokens=max(wrote, 0)))
    outcomes = [each for step in turn.steps if isinstance(step, ChatMessage) for each in step.outcomes]
    if usage.tool_calls > sum(outcome.name not in turn.not_calls for outcome in outcomes):
        turn.steps.insert(0, UNSEEN_CALLS)
    return turn


def _read(messages: list[Any]) -> AgentTurn:
    turn = AgentTurn()
    requests: dict[str | None, Request] = {}
    for message in messages:
        if message.kind == "response":
            parts = [part for each in message.parts for part in _said(each)]
            reply = ChatMessage("assistant", parts, cut_off=cut_off({"finish_reason": message.finish_reason}))
            turn.steps += [_usage(message), reply]
            turn.not_calls |= {each.name for each in reply.requests if each.name.startswith(OUTPUT_TOOL)}
            turn.output, requests = None, {request.id: request for request in reply.requests}
            continue
        for part in message.parts:
            if part.part_kind == "user-prompt":
                texts = [part.content] if isinstance(part.content, str) else part.content
                turn.steps.append(ChatMessage("user", [text for text in texts if isinstance(text, str)]))
            elif getattr(part, "tool_name", None):
                turn.steps.append(ChatMessage("tool", [_outcome(part)]))
                if getattr(part, "outcome", None) in ("denied", "skipped"):
                    turn.not_calls.add(part.tool_call_id)
                elif _outcome(part).result == OUTPUT_TAKEN and part.tool_call_id in requests:
                    turn.not_calls.add(part.tool_name)
                    turn.output = requests[part.tool_call_id].arguments
    if turn.unanswered():
        turn.paused = turn.unanswered()
    return turn


def _said(part: Any) -> list[Part]:
    if part.part_kind == "text":
        return [part.content]
    if part.part_kind.endswith("tool-call"):
        return [_request(part)]
    if part.part_kind.endswith("tool-return"):
        return [_outcome(part)]
    return [] if part.part_kind in SILENT_PARTS else [Unread(part.part_kind, may_be_reply=True)]


def _request(part: Any) -> Request:
    return Request(part.tool_call_id, part.tool_name, decoded(plain(part.args or {})))


def _outcome(part: Any) -> ToolOutcome:
    has_failed = getattr(part, "outcome", "failed") != "success"
    return ToolOutcome(part.tool_call_id, part.tool_name, plain([part.content])[0], has_failed or None)


def _usage(response: Any) -> ModelCall:
    usage = response.usage
    if not usage.total_tokens:
        return ModelCall(model=response.model_name)
    return ModelCall(
        model=response.model_name,
        input_tokens=usage.input_tokens,
        cached_tokens=usage.cache_read_tokens,
        output_tokens=usage.output_tokens,
    )


def _message(role: str, part: str | Request | ToolOutcome) -> theirs.ModelMessage:
    if isinstance(part, Request):
        return theirs.ModelResponse([theirs.ToolCallPart(part.name, part.arguments, str(part.id))])
    if isinstance(part, ToolOutcome):
        return theirs.ModelRequest([theirs.ToolReturnPart(str(part.name), part.result, str(part.id))])
    if role == "assistant":
        return theirs.ModelResponse([theirs.TextPart(part)])
    return theirs.ModelRequest([theirs.SystemPromptPart(part) if role == "system" else theirs.UserPromptPart(part)])
