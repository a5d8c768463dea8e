"""The adapter for LangGraph's graphs, and for LangChain's agents, chains and chat models."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableWithMessageHistory

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, read_messages
from evalkit.agents.messages import model_call
from evalkit.agents.plain import plain
from evalkit.agents.values import Json, at, first
from evalkit.integrations.frameworks.turns import AgentTurn, Step, dependencies, dependencies_by_name, turn_function
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import ModelCall

PROMPT_KEYS = ("input", "question", "query")
HISTORY_KEYS = ("chat_history", "history")
# What a function may add to the state that it returns.
STATED_KEYS = ("state", "retrieved", "input_tokens", "output_tokens", "cost_usd")


def as_function(agent: Any) -> Callable[..., Any] | None:
    agent = agent.compile() if hasattr(agent, "add_node") else agent
    if not isinstance(agent, Runnable):
        return None
    return turn_function(partial(_Graph if hasattr(agent, "channels") else _Chain, agent))


def as_reply(value: Any) -> Json | None:
    """Only a graph's state needs reading here. Bare messages are read like those of any provider."""
    if hasattr(value, "interrupts"):
        value = {**_fields(value.value), "__interrupt__": value.interrupts}
    if not (isinstance(value, dict) and value.get("messages")):
        return None
    messages = convert_to_messages(value["messages"])
    turn = AgentTurn([step for message in messages for step in (*_usage(message), *read_messages([plain(message)]))])
    _finish(turn, value.get("structured_response"), value.get("__interrupt__"))
    return turn.reply() | {key: value[key] for key in STATED_KEYS if key in value}


class _Chain:
    """One draw of a chain. It keeps no state, so it is given the messages so far on each turn."""

    def __init__(self, runnable: Any, session: Any) -> None:
        self.runnable = runnable
        self.messages = convert_to_messages(session.messages)
        unique = dict.fromkeys(("thread_id", "session_id"), str(uuid4()))
        self.configurable = dependencies_by_name(session, "fixture") | unique
        self.recorder = _Recorder()

    async def say(self, prompt: Any) -> AgentTurn:
        recorder = self.recorder = _Recorder()
        value = await self.runnable.ainvoke(self.input(prompt), recorder.config(self.configurable))
        if isinstance(value, dict):
            value = first(value, "structured_response", "output", "answer") or value.get("messages", [value])[-1]
        is_message = isinstance(value, BaseMessage)
        turn = AgentTurn(
            recorder.steps([value] if is_message else []), None if is_message else value, errors=recorder.errors
        )
        self.messages += [HumanMessage(written(prompt)), value if is_message else AIMessage(written(plain(value)))]
        return turn

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        return await self.say(reason)

    def so_far(self) -> list[Step]:
        return self.recorder.steps([])

    def input(self, prompt: Any) -> Any:
        messages = [*self.messages, HumanMessage(written(prompt))]
        keys = self.keys()
        if keys is None or (isinstance(prompt, str) and "messages" in keys):
            return messages if keys is None else {"messages": messages}
        # AgentExecutor names only "input", though its prompt may have a place for the history.
        earlier = {key: list(self.messages) for key in HISTORY_KEYS if key in keys or "input" in keys}
        if self.messages and not (earlier or isinstance(self.runnable, RunnableWithMessageHistory)):
            raise InputError('the agent cannot be given earlier messages; give it a "messages" or "history" input')
        if not isinstance(prompt, str):
            return earlier | deepcopy(prompt)
        named = [key for key in keys if key in PROMPT_KEYS] or [key for key in keys if key not in HISTORY_KEYS]
        if len(named) > 1:
            raise InputError(f'the agent takes the keys {keys}; write the case\'s "input" as an object with them')
        return earlier | {named[0]: prompt} if named else prompt

    def keys(self) -> list[str] | None:
        """The keys of its input, or None if it takes a list of messages, as a chat model does."""
        schema = self.runnable.get_input_jsonschema()
        takes_a_list = any(each.get("type") == "array" for each in schema.get("anyOf", [schema]))
        return None if takes_a_list else list(schema.get("properties", {}))


class _Graph(_Chain):
    """One draw of a graph. It runs as a copy with its own checkpointer, which no other draw or database sees."""

    def __init__(self, graph: Any, session: Any) -> None:
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.store.memory import InMemoryStore

        store = graph.store
        if isinstance(store, InMemoryStore):
            store = copy(store)
            store._data, store._vectors = deepcopy((store._data, store._vectors))
        own = {"checkpointer": InMemorySaver(serde=_ByReference()), "store": store, "cache": None}
        super().__init__(graph.copy(own), session)
        self.context = dependencies(session)
        self.is_sync = False
        self.interrupts: Any = None
        self.turn = AgentTurn()
        self.reported: set[str | None] = set()

    async def say(self, prompt: Any) -> AgentTurn:
        from langgraph.types import Command

        if self.interrupts:
            return await self._run(Command(resume={each.id: prompt for each in self.interrupts}))
        return await self._run(self.input(prompt) if self.interrupts is None else None)

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        from langgraph.types import Command

        if self.interrupts:
            decision = {"type": "approve"} if is_approved else {"type": "reject", "message": reason}
            answers = {each.id: {"decisions": [decision] * len(_actions(each))} for each in self.interrupts}
            return await self._run(Command(resume=answers))
        self.messages += [ToolMessage("Not approved.", tool_call_id=each.id) for each in self.turn.paused or []]
        return await self._run(None if is_approved else self.input(reason))

    def input(self, prompt: Any) -> Any:
        if "messages" not in self.runnable.channels:
            return super().input(prompt)
        if isinstance(prompt, str) or not prompt.keys() & self.runnable.channels.keys():
            prompt = {"messages": [HumanMessage(written(prompt))]}
        return deepcopy(prompt) | {"messages": self.messages + convert_to_messages(prompt.get("messages", []))}

    def keys(self) -> list[str]:
        builder = getattr(self.runnable, "builder", None)
        return list(builder.schemas[builder.input_schema]) if builder else []

    async def _run(self, given: Any) -> AgentTurn:
        recorder = self.recorder = _Recorder()
        chunks = await self._stream(given, recorder.config(self.configurable))
        values = [chunk for mode, chunk in chunks if mode == "values"]
        updates = [chunk for mode, chunk in chunks if mode == "updates"]
        pauses = [update["__interrupt__"] for update in updates if "__interrupt__" in update]
        self.interrupts = [each for pause in pauses for each in pause] if pauses else None
        state = _fields(values[-1]) if values else {}
        messages = _new_messages(values)
        turn = self.turn = AgentTurn(recorder.steps(messages), not_calls=set(self.reported), errors=recorder.errors)
        # A subgraph that pauses hands over its messages only when it ends, after their calls were seen to run.
        self.reported = self.reported | recorder.call_ids() if pauses else set()
        # The state also holds the answers of earlier turns.
        changed = {key: state[key] for key in state if key != "messages" and _is_written(key, updates)}
        if not (messages or pauses or "structured_response" in changed):
            answer = changed or values[-1]
            turn.output = first(changed, "output", "answer") or answer
        held = [request for request in _requests(state) if pauses]
        _finish(turn, changed.get("structured_response"), self.interrupts, held)
        has_reducer = type(self.runnable.channels.get("messages")).__name__ != "LastValue"
        self.messages = [] if has_reducer else list(state["messages"])
        return turn

    async def _stream(self, given: Any, config: Json) -> list[tuple[str, Any]]:
        from evalkit.agents.event_loop import in_thread

        options = {"context": self.context, "stream_mode": ["values", "updates"]}
        chunks: list[tuple[str, Any]] = []
        try:
            if not self.is_sync:
                async for chunk in self.runnable.astream(given, config, **options):
                    chunks.append(chunk)
                return chunks
        except NotImplementedError as error:
            # Middleware may be written for sync runs alone. The checkpoint lets one go on from the step that failed.
            if "Asynchronous implementation" not in str(error):
                raise
            self.is_sync, given = True, None
        return chunks + await in_thread(lambda: list(self.runnable.stream(given, config, **options)))


class _ByReference:
    """A serialiser that keeps values as they are, since a graph that had no checkpointer may hold anything."""

    def dumps_typed(self, value: Any) -> tuple[str, Any]:
        return "object", value

    def loads_typed(self, data: tuple[str, Any]) -> Any:
        return copy(data[1]) if isinstance(data[1], dict | list) else data[1]


class _Recorder(BaseCallbackHandler):  # type: ignore[misc]
    """A callback that sees every model and tool run, also those of routers and sub-agents that leave no message."""

    run_inline = True

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._runs: dict[object, Any] = {}
        self._outcomes: dict[object, ToolOutcome] = {}

    def config(self, configurable: Json) -> Json:
        return {"callbacks": [self], "configurable": configurable}

    def call_ids(self) -> set[str | None]:
        return {outcome.id for outcome in self._outcomes.values()}

    def on_llm_end(self, response: Any, *, run_id: object, **_: Any) -> None:
        self._runs[run_id] = getattr(response.generations[0][0], "message", None) or AIMessage("")

    def on_tool_start(self, serialized: Json, input_str: str, *, run_id: object, **details: Any) -> None:
        arguments = input_str if details.get("inputs") is None else plain(details["inputs"])
        self._runs[run_id] = Request(details.get("tool_call_id") or str(run_id), serialized["name"], arguments)

    def on_tool_end(self, output: Any, *, run_id: object, **_: Any) -> None:
        result = plain([output.content if isinstance(output, BaseMessage) else output])[0]
        self._outcomes[run_id] = ToolOutcome(
            self._runs[run_id].id, None, result, getattr(output, "status", "") == "error" or None
        )

    def on_tool_error(self, error: BaseException, *, run_id: object, **_: Any) -> None:
        kind = type(error).__name__
        if kind == "GraphInterrupt":
            del self._runs[run_id]
        elif kind != "ParentCommand":  # A handoff leaves its tool by this exception.
            self.errors.append(error)
            self._outcomes[run_id] = ToolOutcome(self._runs[run_id].id, None, None, f"{kind}: {error}")

    def steps(self, messages: list[Any]) -> list[Step]:
        """The messages, with each model call and each call that they leave out in its place among them."""
        read = [(message, read_messages([plain(message)])) for message in messages]
        requests = [request for _, steps in read for step in steps for request in step.requests]
        answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
        runs = list(self._runs.items())
        steps: list[Step] = []
        for message, its_steps in [*read, (None, [])]:
            is_last = message is None or (message is messages[-1] and not isinstance(message, ToolMessage))
            ends = (n for n, (_, run) in enumerate(runs, 1) if message and run.id == message.id)
            for _ in range(len(runs) if is_last else next(ends, 0)):
                run_id, run = runs.pop(0)
                if not isinstance(run, Request):
                    steps += _usage(run) or [ModelCall()]
                elif run.id not in answered and not any(_is_same(run, request) for request in requests):
                    outcome = self._outcomes.get(run_id) or ToolOutcome(run.id, None, None)
                    steps.append(ChatMessage("assistant", [run, outcome]))
            steps += its_steps
        return steps


def _finish(turn: AgentTurn, structured: Any, interrupts: Any, held: list[Request] | None = None) -> None:
    """Add the structured answer or the pause that the turn ended with."""
    for step in turn.steps:
        for outcome in step.outcomes if isinstance(step, ChatMessage) else ():
            if (
                str(outcome.result).startswith("Returning structured response")
                or outcome.name == type(structured).__name__
            ):
                turn.not_calls.add(outcome.name)
    if structured is not None:
        turn.output = structured
    if interrupts is None:
        return
    waiting = turn.unanswered() or held or []
    actions = [Request(None, action["name"], action["args"]) for each in interrupts for action in _actions(each)]
    turn.paused = [next((each for each in waiting if _is_same(each, action)), action) for action in actions]
    if not interrupts:
        turn.paused = waiting
    elif not actions:
        turn.output = interrupts[-1].value


def _new_messages(values: list[Any]) -> list[Any]:
    """The messages that the steps added. A graph may trim its messages, and may withdraw a draft of its answer."""
    lists = [convert_to_messages(_fields(value).get("messages", [])) for value in values]
    states = [{message.id or place: message for place, message in enumerate(messages)} for messages in lists]
    added = {key: message for state in states[1:] for key, message in state.items() if states[0].get(key) != message}
    return [
        message
        for key, message in added.items()
        if not (isinstance(key, str) and key in states[0])
        and (key in states[-1] or isinstance(message, ToolMessage) or getattr(message, "tool_calls", None))
    ]


def _requests(state: Json) -> list[Request]:
    return AgentTurn([*read_messages(plain(state.get("messages", [])))]).unanswered()


def _is_written(key: str, updates: list[Json]) -> bool:
    writes = [write for update in updates for write in update.values()]
    return any(key in _fields(each) for write in writes for each in (write if isinstance(write, list) else [write]))


def _usage(message: Any) -> list[Step]:
    if not isinstance(message, AIMessage):
        return []
    call = model_call(message.usage_metadata, first(message.response_metadata, "model_name", "model", "model_id"))
    return [call] if call else []


def _actions(interrupt: Any) -> list[Json]:
    return at(interrupt.value, "action_requests") or []


def _is_same(one: Request, other: Request) -> bool:
    return (one.name, one.arguments) == (other.name, other.arguments)


def _fields(state: Any) -> Json:
    return state if isinstance(state, dict) else getattr(state, "__dict__", {})
