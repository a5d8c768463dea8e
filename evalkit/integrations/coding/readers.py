"""A reader for the events of each headless coding agent.

They are Claude Code (`stream-json`, `json` and saved transcripts), Codex (`exec --json`), opencode
(`run --format json`) and Gemini CLI (`stream-json` and `json`).
"""

from collections.abc import Collection
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, cut_off, plain_result, read_message, unread
from evalkit.agents.messages import Transcript, cut_off_reason, model_call
from evalkit.agents.values import (
    Json,
    as_amount,
    as_count,
    as_list,
    as_name,
    as_object,
    as_text,
    at,
    decoded,
    first,
    known_sum,
)
from evalkit.records.base import written
from evalkit.records.trace import Trace

CUT_SHORT = "the output ends before the run does; the agent was stopped or crashed"
ONLY_A_SUMMARY = "this output format does not list them; use stream-json"

CLAUDE_NOTICES = (
    *("system", "result", "rate_limit_event", "stream_event", "tool_progress", "tool_use_summary", "auth_status"),
    *("summary", "file-history-snapshot", "progress", "attachment", "queue-operation", "prompt_suggestion"),
    *("last-prompt", "custom-title", "ai-title", "permission-mode", "control_request", "control_response"),
)
CODEX_MARKS = ("thread.started", "turn.started", "turn.completed", "turn.failed")
CODEX_ARGUMENTS = {
    "command_execution": ("command",),
    "file_change": ("changes",),
    "web_search": ("query",),
    "mcp_tool_call": (),
    "collab_tool_call": ("prompt",),
}
OPENCODE_OWN_FAULTS = (
    "MessageAbortedError",
    "MessageOutputLengthError",
    "ContextOverflowError",
    "StructuredOutputError",
)
GEMINI_OWN_FAULTS = ("FatalTurnLimitedError", "FatalToolExecutionError", "FatalCancellationError")


def is_claude(event: Json) -> bool:
    if event.get("type") in ("assistant", "user"):
        return isinstance(event.get("message"), dict)
    return event.get("type") in ("system", "result") and "subtype" in event


def read_claude(events: list[Json]) -> Trace:
    transcript = Transcript()
    conversation: list[ChatMessage] = []
    for number, event in enumerate(events):
        message = read_message(event.get("message")) if event.get("type") in ("assistant", "user") else None
        if message is None:
            _skip(transcript, event, CLAUDE_NOTICES)
            continue
        if event.get("parent_tool_use_id") or event.get("isSidechain") or event.get("isMeta"):
            # A sub-agent's calls are the agent's, but its words never reach the user.
            message = replace(
                message, parts=[part for part in message.parts if not isinstance(part, str)], cut_off=None
            )
        else:
            conversation.append(message)
        if message.parts:
            transcript.add(message, group=as_name(at(event, "message", "id")) or number)
    start = next((event for event in events if event.get("subtype") == "init"), {})
    result = next((event for event in reversed(events) if event.get("type") == "result"), None)
    if not (start or conversation):
        transcript.miss("tool_calls", ONLY_A_SUMMARY)
    opening = conversation[0].text if conversation and conversation[0].role == "user" else None
    fields = {"prompt": opening or None, "model": as_name(start.get("model"))}
    if result:
        return _claude_result(transcript, result, fields)
    # A saved transcript has neither a start nor a result event, and repeats a message's usage with each block.
    for message_fields in {as_name(at(event, "message", "id")): event.get("message") for event in events}.values():
        transcript.use(None if start else model_call(at(message_fields, "usage"), at(message_fields, "model")))
    if not start and conversation and conversation[-1].role == "assistant" and conversation[-1].text:
        return transcript.trace(**fields)
    return _failed(transcript, CUT_SHORT, **fields)


def _claude_result(transcript: Transcript, result: Json, fields: Json) -> Trace:
    usage = as_object(result.get("usage")) | {"cost": first(result, "total_cost_usd", "cost_usd")}
    transcript.use(model_call(usage, fields["model"]))
    fields = fields | {"latency_s": _seconds(result.get("duration_ms"))}
    text = as_text(result.get("result"))
    subtype = as_text(result.get("subtype")) or "success"
    if subtype == "success" and not result.get("is_error"):
        structured = result.get("structured_output")
        if (output := text if structured is None else written(structured)) is None:
            return _failed(transcript, "the result holds no answer", **fields)
        transcript.close(output)
        if reason := cut_off(result):
            transcript.miss("reply", cut_off_reason(reason))
        return transcript.trace(**fields)
    reasons = "; ".join(map(written, as_list(result.get("errors"))))
    from_api = result.get("api_error_status") is not None or result.get("terminal_reason") == "api_error"
    # Older versions name no cause: an error under "success" is the API's unless a permission was denied.
    unexplained = subtype == "success" and not result.get("permission_denials")
    return _failed(transcript, text or reasons or subtype, unavailable=from_api or unexplained, **fields)


def is_codex(event: Json) -> bool:
    return event.get("type") in (*CODEX_MARKS, "item.completed")


def read_codex(events: list[Json]) -> Trace:
    """A call is named after its item's type, and an MCP call after its tool."""
    transcript = Transcript()
    reply = ""
    for group, item in _codex_items(events):
        kind = as_text(item.get("type"))
        if kind in CODEX_ARGUMENTS:
            named = {name: item[name] for name in CODEX_ARGUMENTS[kind] if name in item}
            request = Request(None, as_name(item.get("tool")) or kind, decoded(item.get("arguments", named)))
            transcript.request(request, group, _codex_outcome(item))
        elif kind == "agent_message":
            transcript.say(reply := as_text(item.get("text")) or "")
        elif kind == "turn.completed":
            transcript.use(model_call(item.get("usage")))
        elif kind == "turn.started":
            reply = ""
        else:
            _skip(transcript, item, (*CODEX_MARKS, "error", "todo_list"))
    # An `error` event may be only a retry notice, so the last word on the turn decides.
    marks = [event for event in events if str(event.get("type")).startswith(("turn.", "error"))]
    last = marks[-1] if marks else {}
    if last.get("type") == "turn.completed":
        transcript.close(reply)
        return transcript.trace()
    if last.get("type") == "turn.failed" or (last.get("type") == "error" and last is events[-1]):
        reason = as_text(at(last, "error", "message") or last.get("message")) or "the turn failed"
        return _failed(transcript, reason, unavailable=True)
    return _failed(transcript, CUT_SHORT)


def _codex_items(events: list[Json]) -> list[tuple[int, Json]]:
    """Each item once, in its last state, and each other event. Items that start back to back share a group."""
    items: dict[tuple[int, object], tuple[int, Json]] = {}
    turn = group = 0
    for number, event in enumerate(events):
        turn += event.get("type") == "turn.started"
        starting = event.get("type") == "item.started"
        group += not starting
        key = (turn, as_name(at(event, "item", "id")) or number)
        items[key] = (items.get(key, (group, event))[0], as_object(event.get("item")) or event)
        group += not starting
    return list(items.values())


def _codex_outcome(item: Json) -> ToolOutcome:
    result = plain_result(at(item, "result", "content")) or first(item, "aggregated_output", "result")
    exit_code = item.get("exit_code")
    error = as_text(at(item, "error", "message")) or (f"exit code {exit_code}" if exit_code else None)
    return ToolOutcome(None, None, result, error or item.get("status") in ("failed", "declined") or None)


def is_opencode(event: Json) -> bool:
    return "sessionID" in event and "type" in event


def read_opencode(events: list[Json]) -> Trace:
    """It prints no result, so the steps are summed."""
    transcript = Transcript()
    step = 0
    said: list[str] = []
    finished, ended_early = False, None
    failure: Json = {}
    for event in events:
        part = as_object(event.get("part"))
        match event.get("type"):
            case "step_start":
                step, said, finished, ended_early = step + 1, [], False, None
            case "text":
                # The last step_finish is sometimes missing, and an error may be followed by a retry that works.
                said.append(as_text(part.get("text")) or "")
                transcript.say(said[-1])
                finished, failure = True, {}
            case "tool_use":
                state = as_object(part.get("state"))
                error = as_text(state.get("error")) or state.get("status") == "error" or None
                request = Request(None, as_name(part.get("tool")) or "tool", state.get("input"))
                transcript.request(request, step, ToolOutcome(None, None, state.get("output"), error))
                finished = False
            case "step_finish":
                transcript.use(model_call(_opencode_usage(part)))
                finished, ended_early = part.get("reason") != "tool-calls", cut_off({"status": part.get("reason")})
            case "error":
                failure = as_object(event.get("error")) or {"name": "error"}
            case _:
                _skip(transcript, event)
    times = [time for event in events if (time := as_amount(event.get("timestamp")))]
    latency_s = _seconds(max(times) - min(times)) if len(times) > 1 else None
    if failure:
        reason = as_text(at(failure, "data", "message")) or as_text(failure.get("name")) or "the run failed"
        return _failed(
            transcript, reason, unavailable=failure.get("name") not in OPENCODE_OWN_FAULTS, latency_s=latency_s
        )
    if not finished:
        return _failed(transcript, CUT_SHORT, latency_s=latency_s)
    transcript.close("\n".join(said))
    if ended_early:
        transcript.miss("reply", cut_off_reason(ended_early))
    return transcript.trace(latency_s=latency_s)


def _opencode_usage(step: Json) -> Json:
    """Whether `output` has the reasoning in it depends on the version and the provider, which a total settles."""
    tokens = as_object(step.get("tokens"))
    reasoning = tokens.get("reasoning") if tokens.get("total") is None else None
    cache = [at(tokens, "cache", "read"), at(tokens, "cache", "write")]
    return {
        "input_tokens": known_sum(map(as_count, [tokens.get("input"), *cache])),
        "cached_tokens": cache[0],
        "output_tokens": known_sum(map(as_count, [tokens.get("output"), reasoning])),
        "total_tokens": tokens.get("total"),
        "cost": step.get("cost"),
    }


def is_gemini(event: Json) -> bool:
    if event.get("type") == "result":
        return "status" in event and ("stats" in event or "timestamp" in event) and "subtype" not in event
    is_start = event.get("type") == "init" and "session_id" in event
    return is_start or {"tool_id", "timestamp"} <= event.keys() or is_gemini_summary(event)


def is_gemini_summary(event: Json) -> bool:
    failed = at(event, "error", "type") is not None and event.keys() == {"session_id", "error"}
    return "type" not in event and (failed or isinstance(at(event, "stats", "models"), dict))


def read_gemini(events: list[Json]) -> Trace:
    if is_gemini_summary(events[-1]):
        return _gemini_summary(events[-1])
    transcript = Transcript()
    step, reply = 0, ""
    for is_said, run in groupby(events, lambda event: event.get("type") == "message" and event.get("role") != "user"):
        if is_said:
            transcript.say(words := "".join(as_text(event.get("content")) or "" for event in run))
            reply += words
            continue
        for event in run:
            call_id = as_name(event.get("tool_id"))
            match event.get("type"):
                case "message":
                    transcript.hear(as_text(event.get("content")))
                case "tool_use":
                    name = as_name(event.get("tool_name")) or "tool"
                    transcript.request(Request(call_id, name, event.get("parameters")), step)
                case "tool_result":
                    error = as_text(at(event, "error", "message")) or event.get("status") == "error" or None
                    transcript.answer(ToolOutcome(call_id, None, event.get("output"), error))
                    step, reply = step + 1, ""
                case _:
                    _skip(transcript, event, ("init", "result", "error"))
    last = {as_text(event.get("type")): event for event in events}
    result = last.get("result", {})
    stats = as_object(result.get("stats"))
    transcript.use(model_call(stats | {"cached_tokens": stats.get("cached")}, at(last.get("init"), "model")))
    latency_s = _seconds(stats.get("duration_ms")) or None
    if not result:
        return _failed(transcript, CUT_SHORT)
    return _gemini_ending(transcript, result, reply if result.get("status") == "success" else None, latency_s)


def _gemini_summary(summary: Json) -> Trace:
    """It counts the calls but gives neither their order nor their arguments, so only "none" is known."""
    transcript = Transcript()
    if at(summary, "stats", "tools", "totalCalls") != 0:
        transcript.miss("tool_calls", ONLY_A_SUMMARY)
    for model in as_object(at(summary, "stats", "models")).values():
        tokens = as_object(at(model, "tokens"))
        wrote = known_sum(as_count(tokens.get(name)) for name in ("candidates", "thoughts"))
        usage = {"input_tokens": first(tokens, "prompt", "input"), "cached_tokens": tokens.get("cached")}
        transcript.use(model_call(usage | {"output_tokens": wrote}))
    return _gemini_ending(transcript, summary, None if summary.get("error") else as_text(summary.get("response")), None)


def _gemini_ending(transcript: Transcript, result: Json, reply: str | None, latency_s: float | None) -> Trace:
    if reply is None:
        reason = as_text(at(result, "error", "message")) or "the run failed"
        is_own_fault = at(result, "error", "type") in GEMINI_OWN_FAULTS
        return _failed(transcript, reason, unavailable=not is_own_fault, latency_s=latency_s)
    transcript.close(reply)
    return transcript.trace(latency_s=latency_s)


def _skip(transcript: Transcript, event: Json, harmless: Collection[str] = ()) -> None:
    """A JSON line with no type is a log line of some other program's."""
    if (kind := as_text(event.get("type"))) and kind not in harmless:
        transcript.skip(unread(event))


def _failed(transcript: Transcript, error: str, **fields: Any) -> Trace:
    transcript.miss("reply", "the run failed")
    return transcript.trace(error=error, **fields)


def _seconds(milliseconds: Any) -> float | None:
    amount = as_amount(milliseconds)
    return None if amount is None else amount / 1000
