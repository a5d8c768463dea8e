"""Gemini CLI: `--output-format stream-json`, and the one summary object of `--output-format json`."""

from msgspec.structs import replace

from evalkit.agents.messages import CallLog, Outcome, Request
from evalkit.agents.values import Json, as_amount, as_count, as_name, as_object, as_text, at, first, known_sum
from evalkit.integrations.coding.edits import CUT_SHORT
from evalkit.records.trace import Trace

OWN_FAULTS = ("FatalTurnLimitedError", "FatalToolExecutionError", "FatalCancellationError")


def is_own(event: Json) -> bool:
    if event.get("type") == "result":
        return "status" in event and ("stats" in event or "timestamp" in event) and "subtype" not in event
    return (
        (event.get("type") == "init" and "session_id" in event)
        or {"tool_id", "timestamp"} <= event.keys()
        or is_summary(event)
    )


def is_summary(event: Json) -> bool:
    failed = at(event, "error", "type") is not None and event.keys() == {"session_id", "error"}
    return "type" not in event and (failed or isinstance(at(event, "stats", "models"), dict))


def read(events: list[Json]) -> Trace:
    if is_summary(events[-1]):
        return _from_summary(events[-1])
    log = CallLog()
    step = 0
    said: list[str] = []
    prompt = model = None
    result: Json = {}
    for event in events:
        call_id = as_name(event.get("tool_id"))
        match event.get("type"):
            case "init":
                model = as_name(event.get("model"))
            case "message" if event.get("role") == "user":
                prompt = prompt or as_text(event.get("content"))
            case "message":
                said.append(as_text(event.get("content")) or "")
            case "tool_use":
                log.request(Request(call_id, as_name(event.get("tool_name")) or "tool", event.get("parameters")), step)
            case "tool_result":
                error = as_text(at(event, "error", "message")) or event.get("status") == "error" or None
                log.answer(Outcome(call_id, None, event.get("output"), error))
                step, said = step + 1, []
            case "result":
                result = event
    milliseconds = as_amount(at(result, "stats", "duration_ms"))
    trace = Trace(
        prompt=prompt,
        model=model,
        tool_calls=log.calls,
        input_tokens=as_count(at(result, "stats", "input_tokens")),
        output_tokens=as_count(at(result, "stats", "output_tokens")),
        latency_s=milliseconds / 1000 if milliseconds else None,
    )
    if not result:
        return replace(trace, error=CUT_SHORT)
    return replace(trace, output="".join(said)) if result.get("status") == "success" else _failed(trace, result)


def _from_summary(summary: Json) -> Trace:
    """It counts the calls but gives neither their order nor their arguments, so only "none" is known."""
    tokens = [as_object(at(model, "tokens")) for model in as_object(at(summary, "stats", "models")).values()]
    trace = Trace(
        tool_calls=[] if at(summary, "stats", "tools", "totalCalls") == 0 else None,
        input_tokens=known_sum(as_count(first(counts, "prompt", "input")) for counts in tokens),
        output_tokens=known_sum(as_count(counts.get("candidates")) for counts in tokens),
    )
    response = as_text(summary.get("response"))
    return _failed(trace, summary) if summary.get("error") or response is None else replace(trace, output=response)


def _failed(trace: Trace, result: Json) -> Trace:
    reason = as_text(at(result, "error", "message")) or "the run failed"
    return replace(trace, error=reason, unavailable=at(result, "error", "type") not in OWN_FAULTS)
