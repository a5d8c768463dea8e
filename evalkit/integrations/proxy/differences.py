"""How a replayed request or trace differs from its recording, part by part."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import unified_diff
from itertools import islice, takewhile
from operator import eq
from typing import Any

from evalkit.agents.chat import read_messages, read_parts
from evalkit.agents.values import Json, as_list, as_object, first, objects_in
from evalkit.integrations.proxy.calls import Call
from evalkit.integrations.proxy.credentials import CONVERSATION_KEYS
from evalkit.records.wording import shorten

# By what a message calls the part, such as "the system prompt": its text, or the diff of its two texts.
Parts = dict[str, str]

MOST_LINES = 12
LONGEST_LINE = 160

_SYSTEM_KEYS = ("system", "instructions", "systemInstruction")
_TRACE_PARTS = {
    "error": "the agent's error",
    "output": "the agent's answer",
    "tool_calls": "the list of tool calls",
    "state": "the end state",
}


def request_differences(request: Json, unplayed: Iterable[Json], recorded: Sequence[Call]) -> Parts:
    """Against the nearest of the requests that were still to come."""
    asked = (each for call in recorded for message in read_messages(call.answer()) for each in message.requests)
    names = {each.id: each.name for each in asked}
    now = _request_parts(request, names)
    found = [
        _differences(_request_parts(each, names), now) or {"a request": _diff(_text(each), _text(request))}
        for each in unplayed
    ]
    return min(found, key=len, default={"the number of model calls": ""})


def trace_differences(before: Json, now: Json) -> Parts:
    """The first part that differs, since the later ones mostly follow from it."""
    key = next((key for key in _TRACE_PARTS if before.get(key) != now.get(key)), None)
    if key is None:
        return {"the trace": _diff(_text(before), _text(now))}
    return {_TRACE_PARTS[key]: _diff(_text(before.get(key)), _text(now.get(key)))}


def _request_parts(request: Json, tool_names: Mapping[str | None, str]) -> Parts:
    body, parts = as_object(request["body"]), defaultdict[str, list[Any]](list)
    parts["the model's address"].append(request["address"])
    parts["a header"] += request["headers"]
    for key, value in body.items():
        if key in _SYSTEM_KEYS:
            parts["the system prompt"] += read_parts(as_object(value).get("parts", value))
        elif key not in (*CONVERSATION_KEYS, "tools"):
            parts["the model's name" if key == "model" else f'the setting "{key}"'].append(value)
    for group in objects_in(body.get("tools")):
        for tool in objects_in(group.get("functionDeclarations")) or [as_object(group.get("function")) or group]:
            name = first(tool, "name", "type")
            parts[f'the description of the tool "{name}"'].append(tool.get("description"))
            parts[f'the definition of the tool "{name}"'].append(tool | {"description": None})
    conversation = first(body, *CONVERSATION_KEYS)
    for message in read_messages(as_list(conversation) or [{"role": "user", "content": conversation}]):
        words = [part for part in message.parts if isinstance(part, str)]
        parts["the system prompt" if message.role == "system" else "the conversation"] += words
        for outcome in message.outcomes:
            name = outcome.name or tool_names.get(outcome.id)
            parts[f'the result of the tool "{name}"' if name else "the result of a tool"].append(outcome.result)
    return {name: "\n".join(map(_text, values)) for name, values in parts.items()}


def _differences(before: Parts, now: Parts) -> Parts:
    texts = {name: (before.get(name, ""), now.get(name, "")) for name in before | now}
    return {name: _diff(*pair) for name, pair in texts.items() if pair[0] != pair[1]}


def _diff(before: str, now: str) -> str:
    """A long line starts shortly before the first difference, so that clipping it hides none."""
    same = before[: sum(takewhile(bool, map(eq, before, now)))]
    if len(same.rpartition("\n")[2]) > LONGEST_LINE / 2:
        before, now = ("..." + text[len(same) - LONGEST_LINE // 4 :] for text in (before, now))
    lines = islice(unified_diff(before.split("\n"), now.split("\n"), n=1, lineterm=""), 3, 3 + MOST_LINES)
    return "\n".join(" ..." if line.startswith("@@") else shorten(line, LONGEST_LINE) for line in lines)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, indent=1, ensure_ascii=False, default=str)
