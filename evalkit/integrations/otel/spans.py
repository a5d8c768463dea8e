"""Our one model of a span or a log record, and how to find them in any exporter's output."""

import base64
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalkit.agents.values import Json, as_list, as_name, as_object, as_text, at, decoded, first, objects_in
from evalkit.integrations.otel.dialects import KINDS

LATEST_SECOND = 1e10
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class SpanEvent(Struct, frozen=True):
    """A named set of attributes on a span."""

    name: str
    attributes: Json


class Span(Struct, frozen=True, kw_only=True):
    """One timed step of a program. Ids are lower-case hex, and `parent_id` is empty on a root.

    With `is_log` it is a log record: it has the ids of the span it adds content to, and is no span itself.
    """

    trace_id: str
    span_id: str
    parent_id: str = ""
    name: str = ""
    start_ns: int = 0
    end_ns: int = 0
    attributes: Json = {}
    resource: Json = {}
    scope: str = ""
    events: list[SpanEvent] = []
    error: str | None = None
    is_log: bool = False


def joined(spans: Iterable[Span]) -> list[Span]:
    """Each span once, with its log records' content, in start order. Logs whose span is missing stand in for it."""
    found: dict[tuple[str, str], Span] = {}
    logs: dict[tuple[str, str], list[Span]] = {}
    for span in spans:
        if span.is_log:
            logs.setdefault((span.trace_id, span.span_id), []).append(span)
        else:
            found[span.trace_id, span.span_id] = span
    for key, records in logs.items():
        records.sort(key=lambda record: record.start_ns)
        span = found.get(key) or replace(records[0], events=[])
        attributes = {name: value for record in records for name, value in record.attributes.items()}
        events = [event for record in records for event in record.events]
        found[key] = replace(span, attributes=attributes | span.attributes, events=span.events + events)
    return sorted(found.values(), key=lambda span: span.start_ns)


TRACE_ID_DIGITS = 32
SPAN_ID_DIGITS = 16
MAX_WRAPPING = 12
HEX = re.compile(r"(?:0x)?([0-9a-f]+)", re.IGNORECASE)

TRACE_ID = ("traceId", "trace_id", "traceID", "TraceId", "context.trace_id")
SPAN_ID = ("spanId", "span_id", "spanID", "SpanId", "context.span_id")
PARENT_ID = ("parentSpanId", "parent_span_id", "parentSpanID", "ParentSpanId", "parent_id", "parentId")
NAME = ("name", "operationName", "SpanName", "span_name")
START = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "Timestamp")
END = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
LOG_TIME = ("timeUnixNano", "time_unix_nano", "observedTimeUnixNano", "observed_time_unix_nano")
SCOPE = ("scope", "instrumentationScope", "instrumentation_scope", "instrumentationLibrary")
CLOUDWATCH_TEXT = ("@message", "message", "value")
ERROR_CODES = (2, "2", "error", "status_code_error", "statuscode.error")


def spans_from(document: Any) -> list[Span]:
    """The spans and log records in OTLP JSON, a Tempo or Jaeger export, CloudWatch documents or flat lists.

    Anything else gives an empty list.
    """
    return list(_search(document, {}, "", MAX_WRAPPING))


def _search(value: Any, resource: Json, scope: str, depth: int) -> Iterator[Span]:
    """Every envelope is lists and objects around the spans, with a resource and a scope named on the way down."""
    children = as_list(value)
    if isinstance(value, dict):
        resource = _resource(value) or resource
        scope = as_text(at(first(value, *SCOPE), "name")) or as_text(value.get("ScopeName")) or scope
        if span := _record(value, resource, scope):
            yield span
            return
        if "processes" in value:
            yield from _jaeger_spans(value)
            return
        children = [decoded(child) if key in CLOUDWATCH_TEXT else child for key, child in value.items()]
    for child in children:
        if depth and isinstance(child, list | dict):
            yield from _search(child, resource, scope, depth - 1)


def _record(fields: Json, resource: Json, scope: str) -> Span | None:
    ids = as_object(first(fields, "context", "spanContext")) | fields
    span_id = _hex_id(first(ids, *SPAN_ID), SPAN_ID_DIGITS)
    if not span_id:
        return None
    trace_id = _hex_id(first(ids, *TRACE_ID), TRACE_ID_DIGITS)
    attributes = _attributes(first(fields, "attributes", "SpanAttributes", "tags"))
    if "span_kind" in fields:
        attributes = _phoenix_attributes(fields, attributes)
    name = as_text(first(fields, *NAME))
    if name is None and ("body" in fields or first(fields, *LOG_TIME) is not None):
        time = as_nanoseconds(first(fields, *LOG_TIME)) or as_nanoseconds(first(fields, *LOG_TIME[2:], "timestamp"))
        return Span(
            trace_id=trace_id,
            span_id=span_id,
            start_ns=time,
            end_ns=time,
            attributes=attributes,
            resource=resource,
            scope=scope,
            events=_log_events(fields, attributes),
            is_log=True,
        )
    if name is None and not attributes and first(fields, *START) is None:
        return None
    parent = first(fields, *PARENT_ID) or first(as_object(first(fields, "parent", "parentSpanContext")), *SPAN_ID)
    start, end = (as_nanoseconds(first(fields, *names)) for names in (START, END))
    if "context.span_id" in fields and 0 < start < LATEST_SECOND * 1000:  # pandas writes milliseconds
        start, end = start * 10**6, end * 10**6
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=_hex_id(parent, SPAN_ID_DIGITS),
        name=name or "",
        start_ns=start,
        end_ns=end or start + as_nanoseconds(first(fields, "durationNano", "Duration")),
        attributes=attributes,
        resource=resource,
        scope=scope,
        events=_span_events(fields),
        error=_error(fields),
    )


def _phoenix_attributes(fields: Json, attributes: Json) -> Json:
    """Phoenix takes the kind out of the attributes, and nests the rest or gives each a column."""
    columns = {name.removeprefix("attributes."): fields[name] for name in fields if name.startswith("attributes.")}
    kind = fields["span_kind"] if str(fields["span_kind"]).lower() in KINDS["openinference.span.kind"] else None
    return dict(_dotted({"openinference.span.kind": kind} | attributes | columns, ""))


def _dotted(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_whole = path.endswith((".value", ".arguments", ".parameters", ".messages", ".result"))
    if is_whole or not (isinstance(value, dict) or objects_in(value)):
        yield from [] if value is None else [(path, value)]
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _dotted(item, f"{path}.{key}" if path else str(key))


def _jaeger_spans(trace: Json) -> Iterator[Span]:
    for fields in objects_in(trace.get("spans")):
        tags = _attributes(fields.get("tags"))
        start = as_nanoseconds(fields.get("startTime")) * 1000
        parents = [link.get("spanID") for link in objects_in(fields.get("references"))]
        logs = [_attributes(log.get("fields")) for log in objects_in(fields.get("logs"))]
        failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
        yield Span(
            trace_id=_hex_id(fields.get("traceID"), TRACE_ID_DIGITS),
            span_id=_hex_id(fields.get("spanID"), SPAN_ID_DIGITS),
            parent_id=_hex_id(parents[0] if parents else fields.get("parentSpanID"), SPAN_ID_DIGITS),
            name=as_text(fields.get("operationName")) or "",
            start_ns=start,
            end_ns=start + as_nanoseconds(fields.get("duration")) * 1000,
            attributes=tags,
            resource=_attributes(at(trace, "processes", as_text(fields.get("processID")) or "", "tags")),
            scope=as_text(first(tags, "otel.scope.name", "otel.library.name")) or "",
            events=[SpanEvent(as_text(log.get("event")) or "", log) for log in logs],
            error=(as_text(tags.get("otel.status_description")) or "error") if failed else None,
        )


def _hex_id(value: Any, digits: int) -> str:
    """Hex, base64 and integer ids as hex; all zeros as no id; anything else as it is."""
    text = format(value, "x") if type(value) is int else as_text(value) or ""
    if match := HEX.fullmatch(text):
        return match[1].lower().zfill(digits) if match[1].strip("0") else ""
    try:
        raw = base64.b64decode(text, altchars=b"-_", validate=True)
    except ValueError:
        return text
    return _hex_id(raw.hex(), digits) if len(raw) * 2 == digits else text


def _resource(fields: Json) -> Json:
    resource = as_object(first(fields, "resource", "ResourceAttributes"))
    return _attributes(resource.get("attributes", resource))


def _attributes(value: Any) -> Json:
    """A plain map from either a map or a list of keys and values."""
    if isinstance(value, list):
        return {str(pair.get("key")): _any_value(pair.get("value")) for pair in objects_in(value)}
    return as_object(decoded(value))


def _any_value(value: Any) -> Any:
    if not isinstance(value, dict) or len(value) > 1:
        return value
    if "stringValue" in value:  # by far the most common
        return value["stringValue"]
    for kind, content in value.items():
        match kind.replace("_v", "V"):
            case "arrayValue":
                return [_any_value(item) for item in as_list(at(content, "values"))]
            case "kvlistValue":
                return _attributes(at(content, "values"))
            case "intValue" if isinstance(content, str) and re.fullmatch(r"-?[0-9]{1,20}", content):
                return int(content)
            case "stringValue" | "boolValue" | "intValue" | "doubleValue" | "bytesValue":
                return content
    return value or None


def _error(fields: Json) -> str | None:
    status = as_object(fields.get("status")) or fields
    code = first(status, "code", "status_code", "StatusCode", "status")
    if (code.lower() if isinstance(code, str) else code) not in ERROR_CODES:
        return None
    return as_text(first(status, "message", "description", "status_message", "StatusMessage")) or "error"


def _span_events(fields: Json) -> list[SpanEvent]:
    columns = zip(as_list(fields.get("EventsName")), as_list(fields.get("EventsAttributes")), strict=False)
    events = [SpanEvent(str(name), _attributes(attributes)) for name, attributes in columns]
    for event in objects_in(first(fields, "events", "span_events")):
        attributes = _attributes(event.get("attributes"))
        name = as_text(first(event, "name", "event_name")) or ""
        events += _log_events(event, attributes) if event.get("body") else [SpanEvent(name, attributes)]
    return events


def _log_events(fields: Json, attributes: Json) -> list[SpanEvent]:
    """A log record's content as the span events that it stands for."""
    body = as_object(decoded(_any_value(fields.get("body"))))
    inputs, outputs = (objects_in(at(body, side, "messages")) for side in ("input", "output"))
    if not inputs and not outputs:
        name = as_name(first(fields, "eventName", "event_name")) or as_name(attributes.get("event.name"))
        return [SpanEvent(name, body)] if name else []
    events = [SpanEvent(f"gen_ai.{message.get('role')}.message", _content(message, "content")) for message in inputs]
    for message in outputs:
        content = _content(message, "message")
        # AgentCore lists the assistant's earlier messages among the outputs; only a new one is under `message`.
        events.append(SpanEvent("gen_ai.choice" if "message" in content else "gen_ai.assistant.message", content))
    return events


def _content(message: Json, key: str) -> Json:
    content = message.get("content")
    return as_object(content) if as_object(content).keys() & {"content", "message"} else {key: content}


def as_nanoseconds(value: Any) -> int:
    """A time written as whole nanoseconds or fractional seconds since 1970, or in ISO 8601; otherwise 0."""
    try:
        if isinstance(value, float) and value < LATEST_SECOND:
            value *= 1e9
        if isinstance(value, str) and not value.isdigit():
            moment = datetime.fromisoformat(value)
            value = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000
        nanoseconds = int(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return nanoseconds if 0 < nanoseconds < 2**64 else 0
