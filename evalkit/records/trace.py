"""A trace is the record of what the agent said and did on one draw. `None` means unknown, never empty or zero."""

from itertools import chain, pairwise, repeat
from typing import Any, Literal, NamedTuple

from msgspec import field
from msgspec.structs import asdict, force_setattr, replace

from evalkit.records.base import Amount, Count, Record, Share, written
from evalkit.records.score import Score


class Message(Record, frozen=True, kw_only=True, tag_field="event", tag="message", gc=False):
    """Something that was said. A model's reasoning is not a message."""

    role: Literal["system", "user", "assistant"]
    content: str


class ModelCall(Record, frozen=True, kw_only=True, tag_field="event", tag="model_call", gc=False):
    """One call to a model, and what it used.

    Attributes:
        input_tokens: All that the model read, the cached tokens included.
        output_tokens: All that the model wrote, its reasoning included.
    """

    model: str | None = None
    input_tokens: Count | None = None
    cached_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None


class ToolCall(
    Record, frozen=True, kw_only=True, forbid_unknown_fields=False, tag_field="event", tag="tool_call", gc=False
):
    """One call to a tool, with its outcome.

    Attributes:
        name: The tool's name.
        arguments: What it was called with, as JSON values.
        result: What it gave back.
        error: Why it failed, or true if it failed for no stated reason.
        step: Calls that share a step were issued together, so their order means nothing.
    """

    name: str
    arguments: Any = None
    result: Any = None
    error: str | bool | dict[str, Any] | None = None
    step: int | None = None


class Missing(Record, frozen=True, kw_only=True, tag_field="event", tag="missing", gc=False):
    """A place where the record is incomplete, so that it cannot be mistaken for nothing having happened.

    Attributes:
        part: `tool_calls` if the agent may have called a tool here, or `reply` if what it said is cut off or unread.
        reason: Why, in words that can follow "because".
    """

    part: Literal["tool_calls", "reply"]
    reason: str


Event = Message | ModelCall | ToolCall | Missing


class CommandResult(Record, frozen=True, kw_only=True):
    """How the case's `assert.command` ended in the draw's copy of the repository."""

    exit_code: int
    output: str = ""


class TurnEnd(Record, frozen=True, kw_only=True, gc=False):
    """What one turn of a conversation used and left. Its state and documents are kept only if a check reads them."""

    state: Any = None
    retrieved: list[Any] | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None
    latency_s: Amount | None = None


class Trace(Record, frozen=True, kw_only=True, forbid_unknown_fields=False, omit_defaults=True, gc=False):
    """What the agent said and did on one draw, in order, and the state that it left.

    `events` is the record, and `output`, `tool_calls` and the usage are views that are filled in from it. An agent
    may instead state those and nothing else. `None` always means unknown, never empty or zero.

    Attributes:
        case_id: The case. It is empty until another tool's trace has been matched to one.
        draw: Which of the case's draws this is, from 0.
        output: The agent's last reply.
        tool_calls: Every call to a tool, in order.
        events: The messages, model calls and tool calls, in order. `timeline` also covers a trace that has none.
        state: The end state of whatever the agent acts on, as JSON values.
        retrieved: The documents that it looked up.
        turn_ends: What each turn used and left, in a conversation that evalkit held.
        unread_keys: The keys of its reply that mean nothing to evalkit.
        files: The lines that a coding agent added to each file.
        command: How the case's `assert.command` ended.
        error: Why the draw gave no answer.
        traceback: Where a Python agent crashed.
        unavailable: Whether `error` was the infrastructure's fault, and not the agent's.
        prompt: The user's first message, by which another tool's trace is matched to a case.
    """

    case_id: str = ""
    draw: Count = field(default_factory=int)  # unlike a plain default, a factory's 0 is written out
    output: str | None = None
    tool_calls: list[ToolCall] | None = None
    events: list[Event] = []
    state: Any = None
    retrieved: list[Any] | None = None
    turn_ends: list[TurnEnd] = []
    files: dict[str, str | list[str]] | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None
    latency_s: Amount | None = None
    span_count: Count | None = None
    session_id: str | None = None
    error: str | None = None
    traceback: str | None = None
    unavailable: bool = False
    prompt: str | None = None
    model: str | None = None
    command: CommandResult | None = None
    unread_keys: list[str] = []

    def __post_init__(self) -> None:
        if not self.events:
            return
        if self.output is None:
            force_setattr(self, "output", _last_reply(self.events))
        if self.tool_calls is None and not self.missing("tool_calls"):
            force_setattr(self, "tool_calls", self.known_calls)
        if used := [event for event in self.events if isinstance(event, ModelCall)]:
            for name in ("input_tokens", "output_tokens", "cost_usd", "model"):
                if getattr(self, name) is None:
                    known = [value for call in used if (value := getattr(call, name)) is not None]
                    force_setattr(self, name, None if not known else known[-1] if name == "model" else sum(known))

    @property
    def timeline(self) -> list[Event]:
        """The events, with the `tool_calls` and the `output` that were stated beside them or in their place."""
        events = self.events
        if self.tool_calls is None and not events:
            events = [Missing(part="tool_calls", reason="the agent did not report them")]
        if self.output is not None and self.output != _last_reply(events):
            events = [*events, Message(role="assistant", content=self.output)]
        if self.tool_calls and not any(isinstance(event, ToolCall) for event in events):
            place = len(events) - bool(events and _last_reply(events[-1:]) is not None)
            events = [*events[:place], *self.tool_calls, *events[place:]]
        return events

    @property
    def turns(self) -> "list[Trace]":
        """A trace for each turn, from a message of the user's to the next. One with no such message is one turn."""
        events = self.timeline
        starts = [at for at, event in enumerate(events) if isinstance(event, Message) and event.role == "user"]
        if len(starts) < 2:
            return [self]
        unplaced = [event for event in events[: starts[0]] if isinstance(event, Missing)]
        if self.tool_calls and not any(isinstance(event, ToolCall) for event in self.events):
            events = [event for event in events if not isinstance(event, ToolCall)]
            unplaced.append(Missing(part="tool_calls", reason="it does not say in which turn each was made"))
        ends = chain(self.turn_ends, repeat(TurnEnd()))
        return [
            Trace(case_id=self.case_id, draw=self.draw, events=[*unplaced, *events[start:stop]], **asdict(end))
            for (start, stop), end in zip(pairwise([0, *starts[1:], len(events)]), ends, strict=False)
        ]

    @property
    def known_calls(self) -> list[ToolCall]:
        """The calls that were certainly made, even if there may have been others."""
        if self.tool_calls is not None:
            return self.tool_calls
        return [event for event in self.events if isinstance(event, ToolCall)]

    @property
    def said(self) -> list[str]:
        """Everything that the agent said, also beside a tool call or in an earlier turn."""
        texts = [event.content for event in self.events if isinstance(event, Message) and event.role == "assistant"]
        return texts if self.output is None or self.output in texts else [*texts, self.output]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation as OpenAI chat messages. Calls that share a step share a message with the words before."""
        messages: list[dict[str, Any]] = []
        asking: dict[str, Any] = {}
        previous: Event | None = None
        for number, event in enumerate(self.timeline):
            if isinstance(event, Message):
                messages.append(asking := {"role": event.role, "content": event.content})
            elif isinstance(event, ToolCall):
                if not _joins(event, previous):
                    messages.append(asking := {"role": "assistant", "content": ""})
                call, result = _as_chat(event, f"call_{number}")
                asking.setdefault("tool_calls", []).append(call)
                messages.append(result)
            if not isinstance(event, Missing):
                previous = event
        return messages

    def without_calls(self, reason: str) -> "Trace":
        """This trace, with its tool calls unknown for the reason given."""
        return replace(self, tool_calls=None, events=[Missing(part="tool_calls", reason=reason), *self.events])

    def missing(self, part: Literal["tool_calls", "reply"]) -> str | None:
        """Why the events do not hold all of this part, or None if they do."""
        return next((event.reason for event in self.events if isinstance(event, Missing) and event.part == part), None)


class OriginalChecks(Record, frozen=True, kw_only=True):
    """How a trace did on its code checks, kept where checking it again could not give the same answer.

    Attributes:
        fingerprint: That of the case and the code of its checks.
        is_redacted: Whether the checks saw a secret that is now gone. If not, they saw the agent's live state.
        read: A hash of each file that the checks opened, by its path from the suite's folder.
    """

    fingerprint: str
    scores: list[Score]
    is_redacted: bool = True
    read: dict[str, str] = {}


class Bookkeeping(Record, frozen=True, kw_only=True, forbid_unknown_fields=False, gc=False):
    """What evalkit notes about a draw. It is stored on the trace's line, and is no part of the trace.

    Attributes:
        round: From 1, the round of `draws = "auto"` that chose the draw.
        shard: Which part of a sharded run made it, such as "2/4".
        retries: How often an outage made it start again.
        extra_calls: The calls to the agent after the first, for further turns and for retries.
        user_calls: Each call to the simulated user.
    """

    round: Count | None = None
    shard: str | None = None
    retries: Count = 0
    extra_calls: Count = 0
    user_calls: list[ModelCall] = []
    original_checks: OriginalChecks | None = None


NO_BOOKKEEPING = Bookkeeping()


class SavedTrace(NamedTuple):
    """A line of `traces.jsonl`."""

    trace: Trace
    bookkeeping: Bookkeeping = NO_BOOKKEEPING


class FrozenTrace(Trace, frozen=True, kw_only=True):
    """A line of the canary: a trace from the baseline, whether it passed, and each judge's repeated scores."""

    passed: bool
    case_fingerprint: str | None = None
    scores: dict[str, list[Share]] = {}
    original_checks: OriginalChecks | None = None


class Draw(Record, frozen=True, kw_only=True, gc=False):
    """A trace without its text: all that a verdict needs, and small enough to keep for every draw."""

    case_id: str
    draw: int
    round: int | None = None
    retries: int = 0
    error: str | None = None
    unavailable: bool = False
    tool_call_count: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    latency_s: float | None = None

    @classmethod
    def of(cls, trace: Trace, bookkeeping: Bookkeeping = NO_BOOKKEEPING) -> "Draw":
        return cls(
            case_id=trace.case_id,
            draw=trace.draw,
            round=bookkeeping.round,
            retries=bookkeeping.retries,
            error=trace.error,
            unavailable=trace.unavailable,
            tool_call_count=None if trace.tool_calls is None else len(trace.tool_calls),
            input_tokens=trace.input_tokens,
            output_tokens=trace.output_tokens,
            cost_usd=trace.cost_usd,
            latency_s=trace.latency_s,
        )


def _last_reply(events: list[Event]) -> str | None:
    """The assistant's last words, unless they are incomplete."""
    for event in reversed(events):
        if isinstance(event, Message) and event.role == "assistant":
            return event.content
        if isinstance(event, Missing) and event.part == "reply":
            return None
    return None


def _joins(call: ToolCall, previous: Event | None) -> bool:
    if isinstance(previous, ToolCall):
        return call.step is not None and call.step == previous.step
    return isinstance(previous, Message) and previous.role == "assistant"


def _as_chat(call: ToolCall, call_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entry in an assistant message's `tool_calls`, and the tool's message that answers it."""
    function = {"name": call.name, "arguments": written({} if call.arguments is None else call.arguments)}
    failure = "error" if call.error is True else call.error or ""
    outcome = written(failure if call.result is None else call.result)
    return (
        {"id": call_id, "type": "function", "function": function},
        {"role": "tool", "tool_call_id": call_id, "content": outcome},
    )
