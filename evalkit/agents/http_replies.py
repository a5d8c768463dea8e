"""The body of an HTTP reply, whole or streamed, as a trace."""

import json
import re
from collections.abc import Iterator
from email.message import Message
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult

from evalkit.agents.outages import is_outage
from evalkit.agents.process import MAX_OUTPUT_BYTES, with_tail
from evalkit.agents.replies import (
    DocumentReader,
    foreign_trace,
    is_own_trace,
    json_documents,
    trace_from_fields,
    trace_from_text,
    unreadable,
)
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace
from evalkit.store.parsing import parse_json

TOO_LARGE = Trace(error=f"the reply is larger than {MAX_OUTPUT_BYTES // 2**20} MiB")
# The text in a streamed chunk of OpenAI's chat, of its Responses, and of Anthropic.
CHUNK_TEXT = (
    "choices[0].delta.content || (type == 'response.output_text.delta' && delta)"
    " || (type == 'content_block_delta' && delta.text)"
)


def trace_from_body(body: bytes, content_type: str, settings: AgentSettings, read: DocumentReader) -> Trace:
    """Read it by the settings' `answer` and `tool_calls` paths, or without them as a command's output is read."""
    header = Message()
    header["Content-Type"] = content_type
    try:
        text = body.decode(header.get_content_charset("utf-8"), errors="replace").removeprefix("\ufeff")
        if header.get_content_type() == "text/event-stream":
            return _from_stream(_decoded(list(_event_data(text))), settings)
        if settings.answer or settings.tool_calls:
            documents = json_documents(text.strip())
            return (
                _from_stream(documents, settings) if len(documents) > 1 else _from_json(documents, text, settings, read)
            )
        answer = _parsed(text) if "json" in content_type else None
        return Trace(output=answer) if isinstance(answer, str) else trace_from_text(text, read)
    except (JMESPathError, LookupError) as error:
        return unreadable(error)


def compile_path(path: str) -> ParsedResult:
    """JMESPath, but an index may also follow a dot, as it does in a case's `param`."""
    return jmespath.compile(re.sub(r"(?:^|\.)(-?\d+)(?=\.|$)", r"[\1]", path.removeprefix("$.")))


def _from_json(documents: list[Any], text: str, settings: AgentSettings, read: DocumentReader) -> Trace:
    path = settings.answer or "output"
    document = documents[0] if documents else None
    answer = compile_path(path).search(document)
    if answer is None:
        return Trace(error=with_tail(f'the reply has nothing at answer = "{path}"', text))
    if isinstance(answer, list) and (conversation := foreign_trace([answer], read)):
        return conversation
    known = documents[0] if is_own_trace(document) else {}
    calls = {"tool_calls": compile_path(settings.tool_calls).search(document)} if settings.tool_calls else {}
    return trace_from_fields({**known, "output": answer, **calls})


def _from_stream(events: list[Any], settings: AgentSettings) -> Trace:
    objects = [event for event in events if isinstance(event, dict)]
    if failure := next((event for event in objects if _is_failure(event)), None):
        reason = written(failure)
        return Trace(error=with_tail("the stream reported an error", reason), unavailable=is_outage(reason))
    if settings.answer:
        pieces = _found(objects, settings.answer)
    elif objects and is_own_trace(objects[-1]) and ("tool_calls" in objects[-1] or len(events) == 1):
        return trace_from_fields(objects[-1])
    else:
        pieces = [event for event in events if isinstance(event, str)] or _found(objects, CHUNK_TEXT)
    if not pieces:
        message = "no event of the stream holds an answer; set [agent] answer to its path in an event"
        return Trace(error=with_tail(message, "\n".join(map(written, events[-3:]))))
    calls = _calls(objects, settings.tool_calls) if settings.tool_calls else None
    return trace_from_fields({"output": "".join(map(written, pieces)), "tool_calls": calls})


def _is_failure(event: dict[str, Any]) -> bool:
    """An error that a tool reported along the way is no failure of the draw."""
    is_bare = event.keys() <= {"error", "error_type", "message", "code", "detail"}
    return event.get("type") == "error" or (is_bare and bool(event.get("error")))


def _found(documents: list[Any], path: str) -> list[Any]:
    """False is what a filter such as `type == 'text' && delta` gives on the other events."""
    values = map(compile_path(path).search, documents)
    return [value for value in values if value is not None and value is not False]


def _calls(documents: list[Any], path: str) -> list[Any]:
    return [call for found in _found(documents, path) for call in (found if isinstance(found, list) else [found])]


def _event_data(text: str) -> Iterator[str]:
    for block in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        fields = re.findall(r"^(\w+)(?:: ?(.*))?$", block, re.MULTILINE)
        lines = [value for name, value in fields if name == "data"]
        data = "\n".join(lines)
        if ("event", "error") in fields:
            yield json.dumps({"error": data or "no reason given"})
        elif lines and data != "[DONE]":
            yield data


def _decoded(events: list[str]) -> list[Any]:
    """In a stream of plain text, a chunk such as 42 or "yes" only happens to be JSON."""
    values = [_parsed(data) for data in events]
    if all(isinstance(value, str | dict | list) for value in values):
        return values
    return [value if isinstance(value, dict) else data for data, value in zip(events, values, strict=True)]


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except InputError:
        return None
