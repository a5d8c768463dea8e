"""Codex: `codex exec --json`. A call is named after its item type, and an MCP call after its tool."""

from evalkit.agents.messages import CallLog, Outcome, Request, plain_result
from evalkit.agents.values import Json, as_count, as_name, as_object, as_text, at, decoded, first, known_sum
from evalkit.integrations.coding.edits import CUT_SHORT
from evalkit.records.trace import ToolCall, Trace

ARGUMENTS = {
    "command_execution": ("command",),
    "file_change": ("changes",),
    "web_search": ("query",),
    "mcp_tool_call": (),
    "collab_tool_call": ("prompt",),
}


def is_own(event: Json) -> bool:
    return event.get("type") in ("thread.started", "turn.started", "turn.completed", "turn.failed", "item.completed")


def read(events: list[Json]) -> Trace:
    messages = [event["item"].get("text") for event in events if at(event, "item", "type") == "agent_message"]
    usages = [event.get("usage") for event in events if event.get("type") == "turn.completed"]
    # An `error` event may be only a retry notice, so the last word on the turn decides.
    marks = [event for event in events if str(event.get("type")).startswith(("turn.", "error"))]
    last = marks[-1] if marks else {}
    completed = last.get("type") == "turn.completed"
    failed = last.get("type") == "turn.failed" or (last.get("type") == "error" and last is events[-1])
    reason = as_text(at(last, "error", "message") or last.get("message")) or "the turn failed"
    return Trace(
        output=(as_text(messages[-1]) if messages else "") if completed else None,
        tool_calls=_calls(events),
        input_tokens=known_sum(as_count(at(usage, "input_tokens")) for usage in usages),
        output_tokens=known_sum(as_count(at(usage, "output_tokens")) for usage in usages),
        error=None if completed else reason if failed else CUT_SHORT,
        unavailable=failed,
    )


def _calls(events: list[Json]) -> list[ToolCall]:
    """Each item once, in its last state. Items that start with nothing else between them were issued together."""
    items: dict[tuple[int, str], tuple[int, Json]] = {}
    turn = group = 0
    for number, event in enumerate(events):
        item = as_object(event.get("item"))
        turn += event.get("type") == "turn.started"
        starting = event.get("type") == "item.started"
        group += not starting
        if str(item.get("type")) in ARGUMENTS:
            key = (turn, as_name(item.get("id")) or str(number))
            items[key] = (items.get(key, (group, item))[0], item)
        group += not starting
    log = CallLog()
    for group, item in items.values():
        named = {name: item[name] for name in ARGUMENTS[item["type"]] if name in item}
        name = as_name(item.get("tool")) or item["type"]
        log.request(Request(None, name, decoded(item.get("arguments", named))), group, _outcome(item))
    return log.calls


def _outcome(item: Json) -> Outcome:
    result = plain_result(at(item, "result", "content")) or first(item, "aggregated_output", "result")
    exit_code = item.get("exit_code")
    error = as_text(at(item, "error", "message")) or (f"exit code {exit_code}" if exit_code else None)
    return Outcome(None, None, result, error or item.get("status") in ("failed", "declined") or None)
