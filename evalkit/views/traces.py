"""A trace is laid out for reading as the messages and tool calls in order, with the argument at fault marked."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from evalkit.records.base import as_json
from evalkit.records.case import Case, ExpectedCall
from evalkit.records.score import Miss
from evalkit.records.trace import Message, Missing, ModelCall, ToolCall, Trace


class Argument(NamedTuple):
    """One argument of a call, by its dotted path. It is `marked` if a miss names it."""

    path: str
    value: str
    marked: bool


class ShownCall(NamedTuple):
    """A tool call as text. `number` counts the trace's calls from 1."""

    number: int
    name: str
    arguments: list[Argument]
    at_fault: bool = False
    result: str = ""
    failed: bool = False


class Part(NamedTuple):
    """A part of a trace on the page is a message, a run of tool calls, or a place where something is missing.

    Attributes:
        kind: A message's role, `answer` for an only reply, `calls`, `missing_tool_calls` or `missing_reply`.
        text: The message, or why something is missing.
    """

    kind: str
    text: str = ""
    calls: Sequence[ShownCall] = ()


def parts_of(trace: Trace, calls: Sequence[ShownCall]) -> list[Part]:
    """All that was said and done, in order. Unless it is a conversation, the prompt is left to the page around it."""
    events = _whole_timeline(trace)
    roles = [event.role for event in events if isinstance(event, Message)]
    is_conversation = roles.count("assistant") > 1 or roles.count("user") > 1
    unplaced = iter(calls)
    parts = []
    for are_calls, group in groupby(events, lambda event: isinstance(event, ToolCall)):
        if are_calls:
            parts.append(Part("calls", calls=[next(unplaced) for _ in group]))
            continue
        for event in group:
            if isinstance(event, Missing):
                parts.append(Part(f"missing_{event.part}", event.reason))
            elif isinstance(event, Message) and (is_conversation or event.role == "system"):
                parts.append(Part(event.role, event.content))
            elif isinstance(event, Message) and event.role == "assistant":
                parts.append(Part("answer", event.content))
    return parts


def _whole_timeline(trace: Trace) -> list[Message | ToolCall | Missing]:
    """An agent may state `tool_calls` or `output` beside its events. The checks read those, so they are shown."""
    if trace.error is not None and not trace.events and trace.tool_calls is None and trace.output is None:
        return []
    events = [event for event in trace.timeline if not isinstance(event, ModelCall)]
    if trace.output is not None and (reply := Message(role="assistant", content=trace.output)) not in events:
        events.append(reply)
    if sum(isinstance(event, ToolCall) for event in events) != len(trace.known_calls):
        others = [event for event in events if not isinstance(event, ToolCall)]
        return [*others[:-1], *trace.known_calls, *others[-1:]]
    return events


def chat_text(message: dict[str, Any]) -> str:
    """A chat message's words, or all of it as JSON if it has more than words."""
    content = message.get("content")
    return content if isinstance(content, str) and not message.get("tool_calls") else as_json(message)


def state_text(trace: Trace) -> str:
    return json.dumps(trace.state, indent=2, ensure_ascii=False, default=repr)


def actual_calls(trace: Trace, misses: Sequence[Miss] = ()) -> list[ShownCall]:
    """The trace's calls. A miss marks the call, and the argument, that it names."""
    shown = []
    for index, call in enumerate(trace.known_calls):
        own = [miss for miss in misses if miss.call == index]
        shown.append(_shown(index + 1, call, {_dotted(miss.param) for miss in own if miss.param}, at_fault=bool(own)))
    return shown


def disputed_arguments(calls: Sequence[ShownCall]) -> dict[str, set[str]]:
    """For each tool called, the arguments that were marked, so that the calls set beside these can mark them too."""
    disputed: dict[str, set[str]] = {}
    for call in calls:
        disputed.setdefault(call.name, set()).update(each.path for each in call.arguments if each.marked)
    return disputed


def baseline_calls(trace: Trace, disputed: dict[str, set[str]]) -> list[ShownCall]:
    return [_shown(number, call, disputed.get(call.name, set())) for number, call in enumerate(trace.known_calls, 1)]


def expected_calls(case: Case, disputed: dict[str, set[str]]) -> list[ShownCall]:
    """A step is at fault if its tool was never called."""
    steps = [ExpectedCall(name=step) if isinstance(step, str) else step for step in case.expected_trajectory or []]
    return [
        ShownCall(
            number,
            step.name,
            list(_arguments(step.arguments, disputed.get(step.name, set()))),
            step.name not in disputed,
        )
        for number, step in enumerate(steps, 1)
    ]


def _shown(number: int, call: ToolCall, marked: set[str], *, at_fault: bool = False) -> ShownCall:
    parsed = call.arguments
    if isinstance(parsed, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(parsed)
    arguments = [] if parsed is None else list(_arguments(parsed, marked))
    if at_fault:
        arguments += [Argument(path, "(missing)", True) for path in sorted(marked - {each.path for each in arguments})]
    result = call.error if call.error and call.error is not True else call.result
    if not isinstance(result, str):
        result = "" if result is None else as_json(result)
    return ShownCall(number, call.name, arguments, at_fault, result, bool(call.error))


def _arguments(value: Any, marked: set[str], path: str = "") -> Iterator[Argument]:
    """One row an argument. A nested value is opened only on the way to a marked path."""
    leads_to_mark = not path or any(each.startswith(f"{path}.") for each in marked)
    if leads_to_mark and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arguments(item, marked, f"{path}.{key}" if path else str(key))
    else:
        yield Argument(path, as_json(value), path in marked)


def _dotted(param: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", param).removeprefix(".")
