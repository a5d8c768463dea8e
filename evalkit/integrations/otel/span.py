"""The one span model that every export is read into."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from evalkit.agents.values import Json


class Event(Struct, frozen=True):
    name: str
    attributes: Json


class Span(Struct, frozen=True, kw_only=True):
    """Ids are lower-case hex, and `parent_id` is empty on a root.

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
    events: list[Event] = []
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
