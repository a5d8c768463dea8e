"""A run is one JSON value that holds a whole draw: a list of messages or events, a reply, or a record around them."""

from typing import Any

from msgspec.structs import replace

from evalkit.agents.chat import CHAT_ROLES, cut_off, lists_calls, read_message
from evalkit.agents.messages import USAGE_KEYS, NoReply, is_cut_off, model_call, trace_from_messages
from evalkit.agents.outages import is_outage
from evalkit.agents.replies import answered, as_documents
from evalkit.agents.values import (
    Json,
    as_amount,
    as_count,
    as_list,
    as_name,
    as_object,
    as_text,
    at,
    first,
    first_object,
    objects_in,
)
from evalkit.integrations.coding.events import reader_for, trace_from_events
from evalkit.integrations.otel.assembly import trace_from_spans
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.trace import ModelCall, Trace

CONTENT_KEYS = ("messages", "traj", "trajectory", "conversation", "history", "transcript", "items", "events", "output")
CASE_KEYS = ("case_id", "task_id", "test_id", "eval_id", "custom_id")
DRAW_KEYS = ("draw", "trial")
SESSION_KEYS = ("session_id", "conversation_id")


def is_message(value: Any) -> bool:
    message = read_message(value)
    return message is not None and message.role in CHAT_ROLES and reader_for(value) is None


def is_run(value: Any) -> bool:
    """Whether the value holds messages, events or spans, and is not one of them itself."""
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
    if error:
        # Only a model's own reply proves that the error is the provider's.
        trace = replace(trace, error=error, unavailable=trace.unavailable or (_is_reply(record) and is_outage(error)))
    if trace.tool_calls == [] and (key := next((key for key in record if lists_calls(key, record[key])), None)):
        trace = trace.without_calls(f'the record lists them under "{key}" and not in its messages')
    return labelled(trace, record)


def labelled(trace: Trace, record: Json) -> Trace:
    """The trace, with whatever the record around it states about the run."""
    usage = model_call(as_object(first(record, *USAGE_KEYS)) | record, record.get("model")) or ModelCall()
    if _is_reply(record) and usage != ModelCall() and not any(isinstance(event, ModelCall) for event in trace.events):
        trace = replace(trace, events=[*trace.timeline, usage])
    if (output := as_text(record.get("output"))) is not None and not (
        is_cut_off(trace) and trace.said[-1:] == [output]
    ):
        trace = answered(trace, output)
    stated = {
        "case_id": as_name(first(record, *CASE_KEYS)) or (None if _is_reply(record) else as_name(record.get("id"))),
        "draw": as_count(first(record, *DRAW_KEYS)),
        "session_id": as_name(first(record, *SESSION_KEYS)),
        "prompt": trace.prompt or as_text(first(record, "prompt", "input")),
        "state": record.get("state"),
        "retrieved": as_documents(record.get("retrieved")),
        "model": usage.model,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
        "latency_s": as_amount(record.get("latency_s")),
    }
    return replace(trace, **{name: value for name, value in stated.items() if value is not None})


def _content(record: Json) -> list[Any]:
    """Its messages or events. A logged request has the messages so far, and its response has the rest."""
    lists = (as_list(record.get(key)) for key in CONTENT_KEYS)
    content = next(filter(is_run, lists), [])
    if record.get("object") == "response":
        content = content or objects_in(record.get("output"))
    if content and content is record.get("output"):
        content = objects_in(record.get("input")) + content
    return content + _reply(record, has_items=bool(record.get("output")))


def _reply(record: Json, *, has_items: bool) -> list[Any]:
    """The message in a provider's response, with the reason why it ended."""
    if record.get("object") == "response":
        ending: Json = {"role": "assistant", "content": [], "status": record.get("status")}
        return [ending] if cut_off(record) or not has_items else []
    choice = first_object(first(record, "choices", "candidates"))
    places = (choice.get("message"), choice.get("content"), at(record, "output", "message"))
    message = next(filter(is_message, (*places, record.get("response"), record.get("message"))), None)
    if message is None:
        is_blocked = (
            str(record.get("object")).startswith("chat.completion")
            or "finishReason" in choice
            or "promptFeedback" in record
        )
        return [{"role": "assistant", "content": [], "status": "incomplete"}] if is_blocked else []
    reason = cut_off(choice) or cut_off(record | {"status": None})
    return [message | {"finish_reason": reason} if reason else message]


def _is_reply(record: Json) -> bool:
    return bool(record.keys() & {"choices", "candidates", "object", "role", "stopReason"})


def _unwrapped(record: Json) -> Json:
    """A call that was logged as a `request` and a `response`, or a line of a batch's output, as one record."""
    request, response = (as_object(at(record, side, "body") or record.get(side)) for side in ("request", "response"))
    return request | ({} if "role" in response else response) | record


def _named_spans(record: Json) -> list[Any]:
    return as_list(at(record, "spans")) if first(record, *CASE_KEYS) is not None else []
