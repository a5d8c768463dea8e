"""The adapter for the OpenAI Agents SDK."""

from collections.abc import Callable
from functools import partial
from typing import Any

from agents import Agent, RunConfig, RunHooks, Runner, default_tool_error_function
from agents.models import get_default_model
from agents.result import RunResultBase
from msgspec.structs import replace

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, read_message, read_messages, unread
from evalkit.agents.messages import model_call
from evalkit.agents.plain import plain
from evalkit.agents.values import Json, decoded
from evalkit.integrations.frameworks.turns import (
    UNSEEN_CALLS,
    AgentTurn,
    Step,
    dependencies,
    history,
    turn_function,
    without_words,
)
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import ModelCall

TOOL_FAILED = "An error occurred while running the tool"


def as_function(agent: Any) -> Callable[..., Any] | None:
    return turn_function(partial(_Conversation, agent)) if isinstance(agent, Agent) else None


def as_reply(result: Any) -> Json | None:
    if not isinstance(result, RunResultBase):
        return None
    if not getattr(result, "is_complete", True):
        raise InputError("the streamed run has not ended; read its stream_events() to the end before you return it")
    given = [{"role": "user", "content": result.input}] if isinstance(result.input, str) else plain(result.input)
    turn = _turn(result)
    turn.steps[:0] = read_messages(given)
    if _has_sub_agents(result):
        turn.steps.insert(-1, UNSEEN_CALLS)
    return turn.reply()


class _Conversation:
    """One draw, which goes on with whichever agent the last turn was handed to."""

    def __init__(self, agent: Any, session: Any) -> None:
        self.agent, self.context = agent, dependencies(session)
        self.items = [_item(role, part) for role, part in history(session)]
        self.result: Any = None
        self.recorder = _Recorder()

    async def say(self, prompt: Any) -> AgentTurn:
        self.result = None
        return await self._run(self.agent, [*self.items, _item("user", written(prompt))], context=self.context)

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        state = self.result.to_state()
        for request in self.result.interruptions:
            state.approve(request) if is_approved else state.reject(request, rejection_message=reason)
        return await self._run(self.first_agent, state)

    def so_far(self) -> list[Step]:
        return self.recorder.steps

    async def _run(self, agent: Any, given: Any, **options: Any) -> AgentTurn:
        errors: dict[str | None, BaseException] = {}
        sent: list[tuple[Any, list[Any]]] = []

        def note_error(failure: Any) -> None:
            if error := getattr(failure, "error", None):
                errors[failure.call_id] = error

        def note_input(data: Any) -> Any:
            sent.append((data.agent, data.model_data.input))
            for tool in data.agent.tools:
                # A sub-agent names the default handler, which keeps its exception from `note_error`.
                if getattr(tool, "_failure_error_function", None) is default_tool_error_function:
                    tool._use_default_failure_error_function = True
            return data.model_data

        # A sub-agent inherits the run's config, but not its hooks.
        config = RunConfig(tool_error_formatter=note_error, call_model_input_filter=note_input)
        before, self.first_agent, self.recorder = self.result, agent, _Recorder()
        result = self.result = await Runner.run(agent, given, run_config=config, hooks=self.recorder, **options)
        self.agent, self.items = result.last_agent, result.to_input_list(mode="normalized")
        turn = _turn(result, before, errors)
        last_outcome = max((n for n, step in enumerate(turn.steps) if getattr(step, "role", "") == "tool"), default=0)
        turn.steps[last_outcome:last_outcome] = _sub_agents(result, sent, errors)
        return turn


class _Recorder(RunHooks):  # type: ignore[misc]
    """A recorder keeps the model's replies, since a run that raises has no result."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    async def on_llm_end(self, _context: Any, agent: Any, response: Any) -> None:
        self.steps += [_usage(response.usage, agent), *(step for item in response.output for step in _read(item, {}))]


def _turn(result: Any, before: Any = None, errors: dict[str | None, BaseException] | None = None) -> AgentTurn:
    """A resumed run repeats the items and the model calls of the run `before` it."""
    turn = AgentTurn(errors=list((errors or {}).values()))
    responses = result.raw_responses[len(before.raw_responses) if before else 0 :]
    old = [item.raw_item for item in before.new_items] if before else []
    for item in result.new_items:
        if item.type == "tool_approval_item" or item.raw_item in old:
            continue
        if responses and item.raw_item in responses[0].output:
            turn.steps.append(_usage(responses.pop(0).usage, item.agent))
        turn.steps += _read(item.raw_item, errors or {})
    turn.steps += [_usage(response.usage, result.last_agent) for response in responses]
    if result.interruptions:
        turn.paused = [Request(each.call_id, each.name, decoded(each.arguments)) for each in result.interruptions]
    last = next((step for step in reversed(turn.steps) if isinstance(step, ChatMessage)), None)
    if not (last and last.role == "assistant" and isinstance(result.final_output, str)):
        turn.output = result.final_output
    return turn


def _sub_agents(result: Any, sent: list[tuple[Any, list[Any]]], errors: dict[str | None, BaseException]) -> list[Step]:
    """What agents that ran as tools did. Their calls are those that reached a model but are not in the result."""
    own = {id(item.agent) for item in result.new_items} | {id(result.last_agent)}
    nested = [(agent, items) for agent, items in sent if id(agent) not in own]
    if not nested:  # A sub-agent with a config of its own is out of sight.
        return [UNSEEN_CALLS] if _has_sub_agents(result) else []
    known = {item.get("call_id") for item in result.to_input_list()} | {None}
    items = {
        (item["call_id"], item["type"]): item for _, each in nested for item in each if item.get("call_id") not in known
    }
    steps = list(without_words(step for item in items.values() for step in _read(item, errors)))
    if any(agent.tool_use_behavior != "run_llm_again" for agent, _ in nested):
        steps.append(UNSEEN_CALLS)
    usages = list(result.context_wrapper.usage.request_usage_entries)
    for response in result.raw_responses:
        tokens = (response.usage.input_tokens, response.usage.output_tokens)
        if twin := next((each for each in usages if (each.input_tokens, each.output_tokens) == tokens), None):
            usages.remove(twin)
    return steps + [_usage(usage, agent) for usage, (agent, _) in zip(usages[-len(nested) :], nested, strict=False)]


def _has_sub_agents(result: Any) -> bool:
    origins = (getattr(item, "tool_origin", None) for item in result.new_items if item.type == "tool_call_output_item")
    return any(origin and origin.type == "agent_as_tool" for origin in origins)


def _read(raw_item: Any, errors: dict[str | None, BaseException]) -> list[Step]:
    fields = plain(raw_item)
    message = read_message(fields) or ChatMessage("assistant", [*unread(fields)])
    for place, part in enumerate(message.parts):
        if isinstance(part, ToolOutcome) and (part.id in errors or str(part.result).startswith(TOOL_FAILED)):
            error = errors.get(part.id)
            message.parts[place] = replace(part, error=f"{type(error).__name__}: {error}" if error else True)
    return [message] if message.parts else []


def _usage(usage: Any, agent: Any) -> ModelCall:
    model = getattr(agent.model, "model", agent.model) or get_default_model()
    # The SDK counts zeros where the provider told it nothing.
    return model_call(plain(usage) if usage.total_tokens else None, model) or ModelCall()


def _item(role: str, part: str | Request | ToolOutcome) -> Json:
    if isinstance(part, Request):
        return {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": written(part.arguments)}
    if isinstance(part, ToolOutcome):
        return {"type": "function_call_output", "call_id": part.id, "output": written(part.result)}
    return {"role": role, "content": part}
