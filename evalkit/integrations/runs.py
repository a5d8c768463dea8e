"""One JSON value that holds a whole run: a list of messages or events, a model's reply, or a record around them."""

from typing import Any

from msgspec.structs import replace

from evalkit.agents.messages import CHAT_ROLES, NoReply, read_message, trace_from_messages
from evalkit.agents.values import Json, as_amount, as_count, as_list, as_name, as_object, as_text, at, first, objects_in
from evalkit.integrations.coding.events import reader_for, trace_from_events
from evalkit.integrations.otel.assembly import trace_from_spans
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.trace import Trace

CONTENT_KEYS = ("messages", "traj", "trajectory", "conversation", "history", "transcript", "items", "events", "output")
CASE_KEYS = ("case_id", "task_id", "test_id", "eval_id", "custom_id")
DRAW_KEYS = ("draw", "trial")
SESSION_KEYS = ("session_id", "conversation_id")


def is_message(value: Any) -> bool:
    message = read_message(value)
    return message is not None and message.role in CHAT_ROLES and reader_for(value) is None


def is_run(value: Any) -> bool:
    if isinstance(value, dict):
        return "role" not in value and bool(_content(_unwrapped(value)) or _named_spans(value))
    return any(is_message(item) or reader_for(item) for item in as_list(value))


def trace_from_run(value: Any) -> Trace:
    if isinstance(value, list):
        return trace_from_events(value) if any(map(reader_for, value)) else trace_from_messages(value)
    record = _unwrapped(as_object(value))
    error = as_text(record.get("error")) or as_text(at(record, "error", "message"))
    try:
        spans = spans_from(_named_spans(record))
        trace = trace_from_spans(spans) if spans else trace_from_run(_content(record))
    except NoReply:
        if not (error or isinstance(record.get("output"), str)):
            raise
        trace = Trace()
    return labelled(replace(trace, error=error or trace.error), record)


def labelled(trace: Trace, record: Json) -> Trace:
    """The trace, with whatever the record around it states about the run."""
    usage = as_object(record.get("usage")) | record
    is_reply = "choices" in record or "object" in record or "role" in record
    stated = {
        "case_id": as_name(first(record, *CASE_KEYS)) or (None if is_reply else as_name(record.get("id"))),
        "draw": as_count(first(record, *DRAW_KEYS)),
        "session_id": as_name(first(record, *SESSION_KEYS)),
        "prompt": trace.prompt or as_text(first(record, "prompt", "input")),
        "output": as_text(record.get("output")),
        "model": as_name(record.get("model")),
        "input_tokens": as_count(first(usage, "input_tokens", "prompt_tokens")),
        "output_tokens": as_count(first(usage, "output_tokens", "completion_tokens")),
        "cost_usd": as_amount(first(usage, "cost_usd", "cost")),
        "latency_s": as_amount(record.get("latency_s")),
    }
    return replace(trace, **{name: value for name, value in stated.items() if value is not None})


def _content(record: Json) -> list[Any]:
    """Its messages or events. A logged request has the messages so far, and its response has the rest."""
    lists = (as_list(record.get(key)) for key in CONTENT_KEYS)
    content = next(filter(is_run, lists), [])
    if content and content is record.get("output"):
        content = objects_in(record.get("input")) + content
    replies = [choice.get("message") for choice in objects_in(record.get("choices"))] or [record.get("response")]
    return content + list(filter(is_message, replies[:1]))


def _unwrapped(record: Json) -> Json:
    """A call that was logged as a `request` and a `response`, or a line of a batch's output, as one record."""
    request, response = (as_object(at(record, side, "body") or record.get(side)) for side in ("request", "response"))
    return request | ({} if "role" in response else response) | record


def _named_spans(record: Json) -> list[Any]:
    return as_list(at(record, "spans")) if first(record, *CASE_KEYS) is not None else []
