"""One draw: a fixture is set up, the user and the agent take turns, and the end state is read."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace as replaced
from typing import Any

from msgspec.structs import replace

from evalkit.agents import turns
from evalkit.agents.agent import Agent
from evalkit.agents.calls import Rejected
from evalkit.agents.history import spoken, this_turn
from evalkit.agents.plain import OPAQUE
from evalkit.agents.prices import priced
from evalkit.agents.session import Invoker, Session
from evalkit.agents.user_code import Outcome, Task
from evalkit.agents.workers import TEARDOWN_LIMIT_S, TimedOut, WorkerDied
from evalkit.records.base import total, written
from evalkit.records.case import Case, Input
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.trace import Event, Message, Missing, ModelCall, ToolCall, Trace, TurnEnd

# Gives the user's next message after these, if there is one, and whether the user has then finished.
NextMessage = Callable[[Case, list[Message]], Awaitable[tuple[str | None, bool]]]

FIXTURE_LIMIT_S = 600.0
_USED = ("input_tokens", "output_tokens", "cost_usd", "latency_s")


@asynccontextmanager
async def drawn(
    agent: Agent, invoke: Invoker, session: Session, user: NextMessage | None = None
) -> AsyncIterator[Trace]:
    """Gives the trace while its fixture is still there, so that checks can look at it.

    A crash or a timeout of the agent is a trace with `error`. Any other fault raises `Unavailable`.
    """
    case = session.case
    async with session.cleanup:
        if agent.is_remote:
            for turn in range(len(case.inputs)):
                session.count_call(turn)
            trace = await invoke(session)
            session.spend(trace.cost_usd)
            yield trace
            return
        if agent.proxy:
            session.cleanup.enter_context(agent.proxy.watching(session))
        if agent.fixture or agent.takes_session():
            session.cleanup.push_async_callback(_tear_down, session)
        if agent.fixture:
            value = await _in_fixture(session, "set up", turns.set_up, agent.fixture, agent.function, session.id, case)
            session = replaced(session, fixture=value)
        if case.is_conversation:
            trace = await _converse(agent, invoke, session, user)
        else:
            trace = await _turn(invoke, session)
        yield replace(trace, case_id=case.id, draw=session.draw, prompt=None, state=await _state(agent, session, trace))


async def _converse(agent: Agent, invoke: Invoker, session: Session, user: NextMessage | None) -> Trace:
    case = session.case
    replies: list[Trace] = []
    ends: list[TurnEnd] = []
    events: list[Event] = []
    is_last = False
    while not is_last:
        message, is_last = await _next_input(case, len(replies), events, user)
        if message is None:
            break
        earlier = [*case.history, *(each for each in Trace(events=events).messages if each["role"] != "system")]
        reply = await _turn(invoke, replaced(session, input=message, messages=earlier, turn=len(replies)))
        replies.append(reply)
        ends.append(await _end_of_turn(agent, session, reply, len(replies)))
        events += [Message(role="user", content=written(message)), *_numbered_after(events, reply.timeline)]
        if reply.output is None and not reply.missing("reply"):
            # Or an earlier turn's reply would be taken for this one's.
            events.append(Missing(part="reply", reason="the turn ended without one"))
        is_last |= reply.error is not None
    return _joined(replies, ends, events)


async def _next_input(
    case: Case, turn: int, events: list[Event], user: NextMessage | None
) -> tuple[Input | None, bool]:
    if turn < len(case.inputs):
        return case.inputs[turn], False
    if not user or turn >= case.max_turns:
        return None, True
    heard = [event for event in events if isinstance(event, Message) and event.role != "system" and event.content]
    message, is_last = await user(case, [*spoken(case.history), *heard])
    if message is None and not turn:
        raise Rejected("the simulated user ended the conversation before it began")
    return message, is_last


async def _turn(invoke: Invoker, session: Session) -> Trace:
    session.count_call(session.turn)
    started = time.perf_counter()
    trace = await invoke(session)
    if trace.unavailable:
        raise Unavailable(trace.error or "")
    if trace.latency_s is None:
        trace = replace(trace, latency_s=time.perf_counter() - started)
    trace = priced(this_turn(trace, session.prompt, session.messages) if session.case.is_conversation else trace)
    session.spend(trace.cost_usd)
    return trace


async def _end_of_turn(agent: Agent, session: Session, reply: Trace, number: int) -> TurnEnd:
    end = TurnEnd(**{name: getattr(reply, name) for name in _USED})
    turn = session.case.parts.get(number)
    if turn and turn.asserts and (turn.asserts.state or turn.asserts.python):
        return replace(end, state=await _state(agent, session, reply), retrieved=reply.retrieved)
    return end


def _numbered_after(before: list[Event], events: list[Event]) -> Iterator[Event]:
    """Calls of two turns must not share a step, which would make their order mean nothing."""
    steps = [event.step for event in before if isinstance(event, ToolCall) and event.step is not None]
    offset = max(steps, default=-1) + 1
    for event in events:
        if isinstance(event, ToolCall) and event.step is not None:
            event = replace(event, step=event.step + offset)
        yield event


def _joined(replies: list[Trace], ends: list[TurnEnd], events: list[Event]) -> Trace:
    """The turns as one trace. What they used is unknown unless each of them reported it."""
    last = replies[-1]
    answered = [reply for reply in replies if reply.error is None]
    used: dict[str, Any] = {name: total([getattr(each, name) for each in answered]) for name in (*_USED, "span_count")}
    documents = [reply.retrieved for reply in replies if reply.retrieved is not None]
    # Or a total that is unknown would be filled in from the calls of the other turns.
    unknown: dict[str, Any] = {name: None for name in ModelCall.__struct_fields__ if used.get(name, 0) is None}
    return Trace(
        events=[replace(event, **unknown) if isinstance(event, ModelCall) else event for event in events],
        output=last.output,
        state=last.state,
        retrieved=[document for each in documents for document in each] if documents else None,
        turn_ends=ends,
        unread_keys=sorted({key for reply in replies for key in reply.unread_keys}),
        error=last.error,
        traceback=last.traceback,
        session_id=last.session_id,
        model=last.model,
        **used,
    )


async def _state(agent: Agent, session: Session, reply: Trace) -> Any:
    """The fixture's state, which outranks what the agent says of itself."""
    if not agent.fixture or reply.error is not None:
        return reply.state
    state = await _in_fixture(session, "give its state", turns.end_state, session.id)
    if isinstance(state, dict) and state.keys() == {OPAQUE}:
        raise Rejected(f"the fixture's state() returned a {state[OPAQUE]}; return a dict of plain values")
    return reply.state if state is None else state


async def _in_fixture(session: Session, doing: str, task: Callable[..., Task[Outcome]], *arguments: object) -> Any:
    """A fixture is not under test, so its faults are missing evidence."""
    try:
        outcome = await _run_to_its_end(session, task, *arguments)
    except (TimedOut, WorkerDied) as fault:
        raise Rejected(f"the fixture could not {doing}: {fault}") from None
    if outcome.error:
        raise outcome.outage or Rejected(f"the fixture could not {doing}: {outcome.error}")
    return outcome.value


async def _tear_down(session: Session) -> None:
    """A worker that was stopped has torn its fixture down by itself."""
    with suppress(Unavailable, TimedOut, WorkerDied):
        outcome = await _run_to_its_end(session, turns.tear_down, session.id)
        if outcome.error:
            message = f"A fixture could not be torn down: {outcome.error}"
            session.warnings.append(Finding(code="fixture_not_torn_down", level="warning", message=message))


async def _run_to_its_end(session: Session, task: Callable[..., Task[Outcome]], *arguments: object) -> Outcome:
    """Ctrl-C waits a while for it, since a fixture that is cut off halfway leaves things behind."""
    running = asyncio.ensure_future(session.host.run(task, *arguments, timeout_s=FIXTURE_LIMIT_S))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(running, TEARDOWN_LIMIT_S)
        raise
