"""Claude Code: `--output-format stream-json`, the lone result of `--output-format json`, and saved transcripts."""

from msgspec.structs import replace

from evalkit.agents.messages import CallLog, Message, read_message, user_texts
from evalkit.agents.values import Json, as_amount, as_count, as_list, as_name, as_text, at, first
from evalkit.integrations.coding.edits import CUT_SHORT
from evalkit.records.base import written
from evalkit.records.trace import Trace


def is_own(event: Json) -> bool:
    if event.get("type") in ("assistant", "user"):
        return isinstance(event.get("message"), dict)
    return event.get("type") in ("system", "result") and "subtype" in event


def read(events: list[Json]) -> Trace:
    log = CallLog()
    conversation: list[Message] = []
    for number, event in enumerate(events):
        message = read_message(event.get("message")) if event.get("type") in ("assistant", "user") else None
        if message is None:
            continue
        for request in message.requests:
            log.request(request, as_name(at(event, "message", "id")) or number)
        for outcome in message.outcomes:
            log.answer(outcome)
        if not (event.get("parent_tool_use_id") or event.get("isSidechain") or event.get("isMeta")):
            conversation.append(message)
    start = next((event for event in events if event.get("subtype") == "init"), {})
    trace = Trace(
        prompt=next(iter(user_texts(conversation[:1])), None),
        tool_calls=log.calls if start or conversation else None,
        model=as_name(start.get("model")),
    )
    if result := next((event for event in reversed(events) if event.get("type") == "result"), None):
        return _with_result(trace, result)
    # A saved transcript has neither a start nor a result event.
    if not start and conversation and conversation[-1].role == "assistant" and conversation[-1].text:
        return replace(trace, output=conversation[-1].text)
    return replace(trace, error=CUT_SHORT)


def _with_result(trace: Trace, result: Json) -> Trace:
    milliseconds = as_amount(result.get("duration_ms"))
    trace = replace(
        trace,
        input_tokens=as_count(at(result, "usage", "input_tokens")),
        output_tokens=as_count(at(result, "usage", "output_tokens")),
        cost_usd=as_amount(first(result, "total_cost_usd", "cost_usd")),
        latency_s=None if milliseconds is None else milliseconds / 1000,
    )
    text = as_text(result.get("result"))
    subtype = as_text(result.get("subtype")) or "success"
    if subtype == "success" and not result.get("is_error"):
        structured = result.get("structured_output")
        output = text if structured is None else written(structured)
        return replace(trace, output=output, error=None if output is not None else "the result holds no answer")
    reasons = "; ".join(map(written, as_list(result.get("errors"))))
    from_api = result.get("api_error_status") is not None or result.get("terminal_reason") == "api_error"
    # Older versions name no cause: an error under "success" is the API's unless a permission was denied.
    unexplained = subtype == "success" and not result.get("permission_denials")
    return replace(trace, error=text or reasons or subtype, unavailable=from_api or unexplained)
