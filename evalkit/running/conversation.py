"""One draw: a fixture is set up, the user and the agent take turns, and the end state is read."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace as replaced
from typing import Any

from msgspec.structs import asdict, replace

from evalkit.agents import turns
from evalkit.agents.agent import Agent
from evalkit.agents.calls import Rejected
from evalkit.agents.prices import priced
from evalkit.agents.session import Invoker, Session
from evalkit.agents.user_code import Outcome, Task
from evalkit.agents.workers import TimedOut, WorkerDied
from evalkit.records.base import total, written
from evalkit.records.case import Case, Input
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.trace import Event, Message, Missing, ToolCall, Trace

# Gives the user's next message after these, or None when the user has finished.
NextMessage = Callable[[Case, list[Message]], Awaitable[str | None]]

FIXTURE_LIMIT_S = 600.0
_VIEWS = ("output", "tool_calls", "input_tokens", "output_tokens", "cost_usd")
_SUMMED = ("input_tokens", "output_tokens", "cost_usd", "latency_s", "span_count")


@asynccontextmanager
async def drawn(
    agent: Agent, invoke: Invoker, session: Session, user: NextMessage | None = None
) -> AsyncIterator[Trace]:
    """Gives the trace while its fixture is still there, so that checks can look at it.

    A crash or a timeout of the agent is a trace with `error`. Any other fault raises `Unavailable`.
    """
    async with session.cleanup:
        if agent.is_remote:
            session.count_call(0)
            trace = await invoke(session)
            session.spend(trace.cost_usd)
            yield trace
            return
        if agent.proxy:
            session.cleanup.enter_context(agent.proxy.watching(session))
        if agent.fixture or agent.takes_session():
            session.cleanup.push_async_callback(_tear_down, session)
        if agent.fixture:
            value = await _in_fixture(session, "set up", turns.set_up, agent.fixture, session.id, session.case)
            session = replaced(session, fixture=value)
        trace = await _converse(invoke, session, user)
        if agent.fixture and trace.error is None:
            state = await _in_fixture(session, "give its state", turns.end_state, session.id)
            trace = trace if state is None else replace(trace, state=state)
        yield replace(trace, case_id=session.case.id, draw=session.draw, prompt=None)


async def _converse(invoke: Invoker, session: Session, user: NextMessage | None) -> Trace:
    case = session.case
    if not case.is_conversation:
        return await _turn(invoke, session)
    replies: list[Trace] = []
    events: list[Event] = []
    while (message := await _next_input(case, len(replies), events, user)) is not None:
        earlier = [*case.history, *Trace(events=events).messages]
        reply = await _turn(invoke, replaced(session, input=message, messages=earlier, turn=len(replies)))
        replies.append(reply)
        asked = Message(role="user", content=written(message))
        events += [asked, *_numbered_after(events, reply.timeline)]
        if reply.error is not None or reply.output is None:
            # Or an earlier turn's reply would be taken for this one's.
            events += [] if reply.missing("reply") else [Missing(part="reply", reason="the turn ended without one")]
            break
    return _joined(replies, events)


async def _next_input(case: Case, turn: int, events: list[Event], user: NextMessage | None) -> Input | None:
    scripted = case.inputs
    if turn < len(scripted):
        return scripted[turn]
    if not (case.user and user) or turn >= case.max_turns:
        return None
    before = [Message(role=each["role"], content=each["content"]) for each in case.history if _is_spoken(each)]
    heard = [event for event in events if isinstance(event, Message) and event.role != "system" and event.content]
    message = await user(case, [*before, *heard])
    if message is None and not turn:
        raise Rejected("the simulated user ended the conversation before it began")
    return message


async def _turn(invoke: Invoker, session: Session) -> Trace:
    session.count_call(session.turn)
    started = time.perf_counter()
    trace = await invoke(session)
    if trace.unavailable:
        raise Unavailable(trace.error or "")
    if trace.latency_s is None:
        trace = replace(trace, latency_s=time.perf_counter() - started)
    trace = priced(_this_turn(trace, session) if session.case.is_conversation else trace)
    session.spend(trace.cost_usd)
    return trace


def _is_spoken(message: dict[str, Any]) -> bool:
    return message["role"] in ("user", "assistant") and isinstance(message.get("content") or None, str)


def _this_turn(trace: Trace, session: Session) -> Trace:
    """What belongs to this turn, in a reply that may repeat the history and the turns before it."""
    events = trace.timeline
    said_before = {written(message.get("content")) for message in session.messages if message["role"] == "user"}
    texts = {at: each.content for at, each in enumerate(events) if isinstance(each, Message) and each.role == "user"}
    exact = [place for place, text in texts.items() if text == session.prompt]
    # An agent may have added to the message, which is then the first that it was not given before.
    start = exact[-1:] or [place for place, text in texts.items() if text not in said_before][:1] or [-1]
    own = events[start[0] + 1 :]
    # Only the user opens a turn. What the agent tells its model in the user's name is its own instruction.
    own = [replace(each, role="system") if isinstance(each, Message) and each.role == "user" else each for each in own]
    # The views were filled in from all the events. Those that the agent did not state itself are filled in again.
    whole = Trace(events=trace.events)
    derived: dict[str, Any] = {name: None for name in _VIEWS if getattr(trace, name) == getattr(whole, name)}
    fields: dict[str, Any] = asdict(trace) | derived | {"events": own}
    return Trace(**fields)


def _numbered_after(before: list[Event], events: list[Event]) -> Iterator[Event]:
    """Calls of two turns must not share a step, which would make their order mean nothing."""
    steps = [event.step for event in before if isinstance(event, ToolCall) and event.step is not None]
    offset = max(steps, default=-1) + 1
    for event in events:
        if isinstance(event, ToolCall) and event.step is not None:
            event = replace(event, step=event.step + offset)
        yield event


def _joined(replies: list[Trace], events: list[Event]) -> Trace:
    """The turns as one trace. What they used is unknown unless each of them reported it."""
    last = replies[-1]
    answered = [reply for reply in replies if reply.error is None]
    used: dict[str, Any] = {name: total([getattr(reply, name) for reply in answered]) for name in _SUMMED}
    documents = [reply.retrieved for reply in replies if reply.retrieved is not None]
    return Trace(
        events=events,
        output=last.output,
        state=next((reply.state for reply in reversed(replies) if reply.state is not None), None),
        retrieved=[document for each in documents for document in each] if documents else None,
        unread_keys=sorted({key for reply in replies for key in reply.unread_keys}),
        error=last.error,
        traceback=last.traceback,
        session_id=last.session_id,
        model=last.model,
        **used,
    )


async def _in_fixture(session: Session, doing: str, task: Callable[..., Task[Outcome]], *arguments: object) -> Any:
    """A fixture is not under test, so its faults are missing evidence."""
    try:
        outcome = await session.host.run(task, *arguments, timeout_s=FIXTURE_LIMIT_S)
    except (TimedOut, WorkerDied) as fault:
        raise Rejected(f"the fixture could not {doing}: {fault}") from None
    if outcome.error:
        raise outcome.outage or Rejected(f"the fixture could not {doing}: {outcome.error}")
    return outcome.value


async def _tear_down(session: Session) -> None:
    """A worker that was stopped has torn its fixture down by itself."""
    with suppress(Unavailable, TimedOut, WorkerDied):
        outcome = await session.host.run(turns.tear_down, session.id, timeout_s=FIXTURE_LIMIT_S)
        if outcome.error:
            message = f"A fixture could not be torn down: {outcome.error}"
            session.warnings.append(Finding(code="fixture_not_torn_down", level="warning", message=message))
