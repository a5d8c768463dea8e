"""An agent behind a URL, sent one POST for each turn, and how its reply is read, whole or streamed."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from email.message import Message
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult
from msgspec.structs import replace

from evalkit.agents.chat import cut_off
from evalkit.agents.http_client import connection_faults, open_client
from evalkit.agents.messages import cut_off_reason, is_cut_off
from evalkit.agents.outages import http_fault, is_outage
from evalkit.agents.process import MAX_OUTPUT_BYTES, with_tail
from evalkit.agents.replies import (
    DocumentReader,
    answered,
    as_documents,
    foreign_trace,
    is_own_trace,
    json_documents,
    merged,
    timed_out,
    trace_from_answer,
    trace_from_fields,
    trace_from_text,
    unanswered,
    unreadable,
)
from evalkit.agents.session import Invoker, Session, fill, request_body
from evalkit.agents.streams import failure_in, is_stream, trace_from_stream
from evalkit.agents.values import as_object, at, objects_in
from evalkit.records.base import written
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace
from evalkit.store.parsing import parse_json

if TYPE_CHECKING:
    import aiohttp
DONE = "[DONE]"
TOO_LARGE = Trace(error=f"the reply is larger than {MAX_OUTPUT_BYTES // 2**20} MiB")
# Version 4 of the Vercel AI SDK streams lines of a code and a JSON value.
VERCEL_LINE = re.compile(r'([0-9a-k]):(["\[{].*)')
VERCEL_CODES = {
    "0": "text-delta",
    "3": "error",
    "9": "tool-call",
    "a": "tool-result",
    "b": "tool-input-start",
    "c": "tool-input-delta",
    "d": "finish",
    "e": "finish-step",
    "f": "start-step",
}


def trace_from_body(body: bytes, content_type: str, settings: AgentSettings, read: DocumentReader) -> Trace:
    """Read it by the settings' `answer` and `tool_calls` paths, or without them as a command's output is read."""
    header = Message()
    header["Content-Type"] = content_type
    try:
        text = body.decode(header.get_content_charset("utf-8"), errors="replace").removeprefix("\ufeff")
        if header.get_content_type() == "text/event-stream" or re.match(r"(?:event: ?\S+\s+)?data: ?\{", text):
            data = list(event_data(text)) or ([text] if failure_in(_parsed(text)) else [])
            return _from_stream(_decoded([each for each in data if each != DONE]), settings, has_ended=DONE in data)
        if events := _vercel_events(text):
            return trace_from_stream(events)
        documents = json_documents(text.strip())
        if len(documents) > 1 and (settings.answer or settings.tool_calls or is_stream(documents)):
            return _from_stream(documents, settings)
        return _from_whole(documents, text, "json" in content_type, settings, read)
    except (JMESPathError, LookupError, InputError) as error:
        return unreadable(error)


def compile_path(path: str) -> ParsedResult:
    """JMESPath, but an index may also follow a dot, as it does in a case's `param`."""
    return jmespath.compile(re.sub(r"(?:^|\.)(-?\d+)(?=\.|$)", r"[\1]", path.removeprefix("$.")))


def _from_whole(documents: list[Any], text: str, is_json: bool, settings: AgentSettings, read: DocumentReader) -> Trace:
    whole = _parsed(text)
    if is_own_trace(whole) and isinstance(whole.get("error"), str) and whole["error"]:
        return trace_from_fields({"unavailable": is_outage(whole["error"]), **whole})
    has_paths = bool(settings.answer or settings.tool_calls)
    if failure := failure_in(whole, is_envelope=has_paths or is_own_trace(whole)):
        return failure
    if has_paths:
        return _by_paths(documents[0] if documents else None, text, settings, read)
    if is_json and isinstance(whole, str):
        return trace_from_answer(whole)
    if len(documents) > 1 and (failure := failure_in(documents[-1])) and _parsed(text.strip().rpartition("\n")[2]):
        return failure
    return trace_from_text(text, read)


def _by_paths(document: Any, text: str, settings: AgentSettings, read: DocumentReader) -> Trace:
    path = settings.answer or "output"
    answer = compile_path(path).search(document)
    if answer is None:
        return Trace(error=with_tail(f'the reply has nothing at answer = "{path}"', text))
    beside = {key: at(document, key) for key in ("state", "retrieved")}
    if isinstance(answer, list) and (conversation := foreign_trace([answer], read)):
        return replace(conversation, state=beside["state"], retrieved=as_documents(beside["retrieved"]))
    known = document if is_own_trace(document) else beside
    calls = {"tool_calls": compile_path(settings.tool_calls).search(document)} if settings.tool_calls else {}
    trace = trace_from_fields({**known, "output": answer, **calls})
    choices = objects_in(at(document, "choices") or at(document, "candidates"))
    reason = cut_off(choices[0] if choices else as_object(document) | {"status": _status(document)})
    return unanswered(trace, cut_off_reason(reason)) if reason and trace.output is not None else trace


def _status(document: Any) -> Any:
    """A server's own `status` may be about anything, such as an order."""
    return at(document, "status") if at(document, "object") == "response" else None


def _from_stream(events: list[Any], settings: AgentSettings, *, has_ended: bool = False) -> Trace:
    objects = objects_in(events)
    if failure := next(filter(None, map(failure_in, objects)), None):
        return failure
    last = objects[-1] if objects else {}
    if not settings.answer and is_own_trace(last) and ("tool_calls" in last or len(events) == 1):
        return trace_from_fields(last)
    pieces = _found(objects, settings.answer) if settings.answer else []
    calls = _calls(objects, settings.tool_calls) if settings.tool_calls else None
    if not is_stream(objects):
        if pieces := pieces if settings.answer else [event for event in events if isinstance(event, str)]:
            return trace_from_fields({"output": "".join(map(written, pieces)), "tool_calls": calls})
        message = "no event of the stream holds an answer; set [agent] answer to its path in an event"
        return Trace(error=with_tail(message, "\n".join(map(written, events[-3:]))))
    # The events that a path picks are understood, whatever their shape.
    paths = [path for path in (settings.answer, settings.tool_calls) if path]
    rest = [event for event in events if is_stream([event]) or not any(_found([event], path) for path in paths)]
    trace = trace_from_stream(rest, has_ended=has_ended)
    if pieces and not is_cut_off(trace):
        trace = answered(trace, "".join(map(written, pieces)))
    # A path into a known stream's own calls finds only their pieces.
    if calls is not None and (not trace.known_calls or (len(rest) < len(events) and calls)):
        trace = merged(trace_from_fields({"tool_calls": calls}), trace)
    return trace


def _vercel_events(text: str) -> list[Any]:
    """The lines of a version 4 data stream as the events of later versions. Any other text gives none."""
    if not VERCEL_LINE.match(text):
        return []
    events = []
    for line in text.strip().split("\n"):
        if not (match := VERCEL_LINE.fullmatch(line)):
            break
        if kind := VERCEL_CODES.get(match[1]):
            value = _parsed(match[2])
            events.append((value if isinstance(value, dict) else {"text": value}) | {"type": kind})
    return events if is_stream(events) or any(map(failure_in, events)) else []


def _found(documents: list[Any], path: str) -> list[Any]:
    """False is what a filter such as `type == 'text' && delta` gives on the other events."""
    values = map(compile_path(path).search, documents)
    return [value for value in values if value is not None and value is not False]


def _calls(documents: list[Any], path: str) -> list[Any]:
    return [call for found in _found(documents, path) for call in (found if isinstance(found, list) else [found])]


def event_data(text: str) -> Iterator[str]:
    for block in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        fields = re.findall(r"^(\w+)(?:: ?(.*))?$", block, re.MULTILINE)
        lines = [value for name, value in fields if name == "data"]
        data = "\n".join(lines)
        if ("event", "error") in fields:
            yield json.dumps({"error": data or "no reason given"})
        elif lines:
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


@asynccontextmanager
async def open_http_agent(url: str, settings: AgentSettings, read: DocumentReader) -> AsyncIterator[Invoker]:
    async with open_client(url, has_key=bool(settings.headers)) as client:
        yield partial(_invoke, client, url, settings, read)


async def _invoke(
    client: "aiohttp.ClientSession", url: str, settings: AgentSettings, read: DocumentReader, session: Session
) -> Trace:
    try:
        with connection_faults("the connection to the agent failed"):
            async with asyncio.timeout(settings.timeout_s):
                trace = await _post(client, url, settings, read, session)
    except TimeoutError:
        trace = timed_out(settings.timeout_s)
    return replace(trace, session_id=trace.session_id or session.id)


async def _post(
    client: "aiohttp.ClientSession", url: str, settings: AgentSettings, read: DocumentReader, session: Session
) -> Trace:
    url = fill(url, {name: quote(value, safe="") for name, value in session.placeholders.items()})
    headers = session.headers | fill(settings.headers, {"session_id": session.id})
    body = request_body(settings, session)
    async with client.post(url, json=body, headers=headers, allow_redirects=False) as response:
        reply = bytearray()
        async for chunk in response.content.iter_any():
            reply += chunk
            if len(reply) > MAX_OUTPUT_BYTES:
                return TOO_LARGE
    if response.status < 300:
        return trace_from_body(bytes(reply), response.headers.get("Content-Type", ""), settings, read)
    if response.status < 400:
        place = response.headers.get("Location")
        raise Unavailable(f"the agent's URL redirects to {place}; set [agent] http to the final address", retry=False)
    message = with_tail(f"the agent answered HTTP {response.status}", reply.decode(errors="replace"))
    if fault := http_fault(response.status, message, response.headers):
        raise fault
    return Trace(error=message)
