"""Earlier messages that a reply or a recording repeats, and how they are left out of its trace."""

from collections import Counter
from typing import Any

from msgspec.structs import asdict, replace

from evalkit.agents.chat import read_messages
from evalkit.agents.replies import is_about_calls
from evalkit.records.case import Case
from evalkit.records.trace import Event, Message, ModelCall, ToolCall, Trace

Chat = list[dict[str, Any]]

_VIEWS = ("output", "tool_calls", "input_tokens", "output_tokens", "cost_usd")


def spoken(chat: Chat) -> list[Message]:
    """What the user and the assistant said in these chat messages."""
    return [
        Message(role="user" if message.role == "user" else "assistant", content=text)
        for message in read_messages(chat)
        if message.role in ("user", "assistant")
        and (text := "\n".join(part for part in message.parts if isinstance(part, str)))
    ]


def this_turn(reply: Trace, prompt: str, earlier: Chat) -> Trace:
    """The reply to `prompt`, without that and without the earlier messages."""
    events = reply.timeline
    asked = _user_messages(events)
    if not asked:
        return reply
    # An agent may add to the user's words, or not repeat them at all.
    exact = [at for at, text in asked.items() if text.strip() == prompt.strip()]
    opening = exact or [at for at, text in asked.items() if prompt.strip() in text]
    start = opening[-1] if opening else _end_of_echo(events, max(asked), earlier)
    # Only the user opens a turn. What the agent tells its model in the user's name is its own instruction.
    own = [replace(event, role="system") if at in asked else event for at, event in enumerate(events) if at > start]
    return _with_events(reply, [*_new_among(events[: start + 1], earlier), *own])


def without_history(trace: Trace, case: Case) -> Trace:
    """A recorded conversation from the case's first turn on."""
    if not case.history or trace.turn_ends:
        return trace
    asked = _user_messages(trace.events)
    before = [message.content for message in spoken(case.history) if message.role == "user"]
    leading = list(asked)[: len(before) + 1]
    opening = [at for at in leading if asked[at].strip() == case.prompt.strip()]
    if [asked[at] for at in leading[:-1]] == before:
        opening = leading
    if not opening:
        return trace
    return _with_events(trace, [*_new_among(trace.events[: opening[-1]], case.history), *trace.events[opening[-1] :]])


def _user_messages(events: list[Event]) -> dict[int, str]:
    return {at: event.content for at, event in enumerate(events) if isinstance(event, Message) and event.role == "user"}


def _end_of_echo(events: list[Event], start: int, earlier: Chat) -> int:
    """If the user's message at `start` is the previous turn's, the place where the answer to it ends."""
    *_, asked, answered = [None, None, *spoken(earlier)]
    return (
        events.index(answered, start) if answered and events[start] == asked and answered in events[start:] else start
    )


def _new_among(events: list[Event], earlier: Chat) -> list[Event]:
    """What the agent did before it passed the user's message on, such as a look-up, still counts."""
    old_calls = Counter(request.name for message in read_messages(earlier) for request in message.requests)
    is_echo = any(isinstance(event, Message) and event.role == "assistant" for event in events)
    is_echo |= len(_user_messages(events)) > 1
    new: list[Event] = []
    has_begun = False
    for event in events:
        has_begun |= isinstance(event, Message) and event.role != "system"
        if isinstance(event, ToolCall) and old_calls[event.name] and (has_begun or not spoken(earlier)):
            old_calls[event.name] -= 1
        elif is_about_calls(event) or (isinstance(event, ModelCall) and not is_echo):
            new.append(event)
    return new


def _with_events(trace: Trace, events: list[Event]) -> Trace:
    """The views that were filled in from all the events are filled in again. What the agent stated itself stays."""
    whole = Trace(events=trace.events)
    derived: dict[str, Any] = {name: None for name in _VIEWS if getattr(trace, name) == getattr(whole, name)}
    fields: dict[str, Any] = asdict(trace) | derived | {"events": events}
    return Trace(**fields)
