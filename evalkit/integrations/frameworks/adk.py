"""The adapter for Google's Agent Development Kit."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session
from google.adk.workflow import Workflow
from google.genai.types import Content

from evalkit.agents.chat import ChatMessage, Part, Request, ToolOutcome, cut_off, read_parts
from evalkit.agents.messages import model_call
from evalkit.agents.plain import plain
from evalkit.agents.values import Json
from evalkit.integrations.frameworks.turns import (
    AgentTurn,
    Step,
    dependencies_by_name,
    history,
    turn_function,
    without_words,
)
from evalkit.records.base import written
from evalkit.records.trace import Missing, ModelCall

CONFIRMATION = "adk_request_confirmation"
NOT_TOOLS = (CONFIRMATION, "set_model_response")


def as_function(agent: Any) -> Callable[..., Any] | None:
    if isinstance(agent, BaseAgent | Workflow):
        agent = App(name="evalkit", root_agent=agent)
    app = agent.app if isinstance(agent, Runner) else agent
    return turn_function(partial(_Conversation, app)) if isinstance(app, App) else None


def as_reply(value: Any) -> Json | None:
    events = value.events if isinstance(value, Session) else value if isinstance(value, list) else [value]
    if not all(isinstance(event, Event) for event in events):
        return None
    turn = _turn(events, {event.id for event in events})
    if isinstance(value, Event):
        turn.steps.insert(0, Missing(part="tool_calls", reason="the agent returned only the last of its events"))
    return turn.reply()


class _Conversation:
    """One draw, with a runner and services of its own."""

    def __init__(self, app: Any, session: Any) -> None:
        # ADK hands a key that starts with "temp:" to a sub-agent as it is, and copies any other.
        state = dependencies_by_name(session, "temp:fixture")
        user = str(session.context.get("user_id", "user"))
        self.session = Session(id=session.id, app_name=app.name, user_id=user, state=state)
        for role, run in groupby(history(session), lambda each: each[0]):
            content = Content(role="model" if role == "assistant" else "user", parts=[_part(part) for _, part in run])
            author = app.root_agent.name if role in ("assistant", "tool") else "user"
            self.session.events.append(Event(author=author, content=content, invocation_id="history"))
        self.recorder = _Recorder()
        self.runner = Runner(
            app=app.model_copy(update={"plugins": [self.recorder, *app.plugins]}),
            session_service=_OneSession(self.session),
            artifact_service=InMemoryArtifactService(),
            memory_service=InMemoryMemoryService(),
        )
        self.confirmations: list[str] = []

    async def say(self, prompt: Any) -> AgentTurn:
        return await self._run([_part(written(prompt))])

    async def decide(self, is_approved: bool, reason: str) -> AgentTurn:
        answer = {"confirmed": is_approved}
        return await self._run([_part(ToolOutcome(each, CONFIRMATION, answer)) for each in self.confirmations])

    def so_far(self) -> list[Step]:
        return _turn(list(self.recorder.events.values()), set()).steps

    async def _run(self, parts: list[Json]) -> AgentTurn:
        self.recorder.events, self.recorder.errors = {}, []
        message = Content(role="user", parts=parts)
        run = self.runner.run_async(user_id=self.session.user_id, session_id=self.session.id, new_message=message)
        own = {event.id: event async for event in run}
        events = list((self.recorder.events | own).values())
        calls = [call for event in own.values() for call in event.get_function_calls()]
        self.confirmations = [call.id for call in calls if call.name == CONFIRMATION]
        turn = _turn(events, set(own))
        turn.errors = self.recorder.errors
        return turn


class _OneSession(InMemorySessionService):  # type: ignore[misc]
    """A session service that never copies its session, so that tools act on the fixture itself."""

    def __init__(self, session: Any) -> None:
        super().__init__()
        self._session = session

    async def get_session(self, **_: Any) -> Any:
        return self._session

    async def append_event(self, session: Any, event: Any) -> Any:
        return await BaseSessionService.append_event(self, session, event)


class _Recorder(BasePlugin):  # type: ignore[misc]
    """A plugin that also sees the events and failures of agents that run as tools."""

    def __init__(self) -> None:
        super().__init__(name="evalkit")
        self.events: dict[str, Any] = {}
        self.errors: list[BaseException] = []

    async def on_event_callback(self, *, event: Any, **_: Any) -> None:
        self.events[event.id] = event

    async def on_model_error_callback(self, *, error: Exception, **_: Any) -> None:
        self.errors.append(error)


def _turn(events: list[Any], own: set[str]) -> AgentTurn:
    turn = AgentTurn(not_calls={*NOT_TOOLS})
    paused: dict[str, Request] = {}
    for event in (event for event in events if not event.partial):
        steps = _steps(event)
        turn.steps += steps if event.id in own else without_words(steps)
        for call in event.get_function_calls():
            if call.name == CONFIRMATION:
                asked = call.args["originalFunctionCall"]
                paused[call.id] = Request(asked["id"], asked["name"], plain(asked.get("args", {})))
        for response in event.get_function_responses():
            paused.pop(response.id, None)
        if event.id in own and (event.content or event.output is not None):
            turn.output = _answer(event)
    turn.paused = list(paused.values()) or None
    return turn


def _steps(event: Any) -> list[Step]:
    parts: list[Part] = []
    for part in (event.content and event.content.parts) or []:
        if not (response := part.function_response):
            parts += read_parts([plain(part.model_dump(exclude_none=True))])
        elif response.id not in event.actions.requested_tool_confirmations:
            result = plain(response.response or {})
            has_failed = bool(result.get("error")) or result.get("status") == "error"
            parts.append(ToolOutcome(response.id, response.name, _unwrapped(result), has_failed or None))
    role = "tool" if event.get_function_responses() else "user" if event.author == "user" else "assistant"
    # ADK calls an empty reply an error, though the model did get to its end.
    error = None if event.error_code == "MODEL_RETURNED_NO_CONTENT" else plain(event.error_code)
    stop = error or cut_off({"finish_reason": plain(event.finish_reason)})
    steps: list[Step] = []
    if event.usage_metadata or event.model_version:
        usage = plain(event.usage_metadata) or {}
        usage["cached_tokens"] = usage.get("cached_content_token_count")
        steps.append(model_call(usage, event.model_version) or ModelCall())
    return [*steps, ChatMessage(role, parts, cut_off=stop)] if parts or stop or steps else []


def _answer(event: Any) -> Any:
    """What a workflow's node gave, or a tool that answers the user itself. Otherwise the last words are the answer."""
    responses = event.get_function_responses()
    if responses and event.actions.skip_summarization:
        return _unwrapped(responses[-1].response)
    text = "".join(part.text or "" for part in (event.content and event.content.parts) or [] if not part.thought)
    return None if text else event.output


def _unwrapped(response: Json) -> Any:
    return response["result"] if response.keys() == {"result"} else response


def _part(part: str | Request | ToolOutcome) -> Json:
    if isinstance(part, Request):
        return {"function_call": {"id": part.id, "name": part.name, "args": part.arguments}}
    if isinstance(part, ToolOutcome):
        response = part.result if isinstance(part.result, dict) else {"result": part.result}
        return {"function_response": {"id": part.id, "name": part.name, "response": response}}
    return {"text": part}
