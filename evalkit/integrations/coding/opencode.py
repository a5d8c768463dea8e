"""opencode: `opencode run --format json`. It prints no result, so the steps are summed."""

from evalkit.agents.messages import CallLog, Outcome, Request
from evalkit.agents.values import Json, as_amount, as_count, as_name, as_object, as_text, at, known_sum
from evalkit.integrations.coding.edits import CUT_SHORT
from evalkit.records.trace import Trace

OWN_FAULTS = ("MessageAbortedError", "MessageOutputLengthError", "ContextOverflowError", "StructuredOutputError")


def is_own(event: Json) -> bool:
    return "sessionID" in event and "type" in event


def read(events: list[Json]) -> Trace:
    log = CallLog()
    step = 0
    said: list[str] = []
    finished = False
    failure: Json = {}
    for event in events:
        part = as_object(event.get("part"))
        match event.get("type"):
            case "step_start":
                step, said, finished = step + 1, [], False
            case "text":
                # The last step_finish is sometimes missing, and an error may be followed by a retry that works.
                said.append(as_text(part.get("text")) or "")
                finished, failure = True, {}
            case "tool_use":
                _log_call(log, part, step)
                finished = False
            case "step_finish":
                finished = part.get("reason") != "tool-calls"
            case "error":
                failure = as_object(event.get("error")) or {"name": "error"}
    steps = [event.get("part") for event in events if event.get("type") == "step_finish"]
    times = [time for event in events if (time := as_amount(event.get("timestamp")))]
    reason = as_text(at(failure, "data", "message")) or as_text(failure.get("name")) or "the run failed"
    error = reason if failure else None if finished else CUT_SHORT
    return Trace(
        output=None if error else "\n".join(said),
        tool_calls=log.calls,
        input_tokens=known_sum(as_count(at(part, "tokens", "input")) for part in steps),
        output_tokens=known_sum(as_count(at(part, "tokens", "output")) for part in steps),
        cost_usd=known_sum(as_amount(at(part, "cost")) for part in steps),
        latency_s=(max(times) - min(times)) / 1000 if len(times) > 1 else None,
        error=error,
        unavailable=bool(failure) and failure.get("name") not in OWN_FAULTS,
    )


def _log_call(log: CallLog, part: Json, step: int) -> None:
    state = as_object(part.get("state"))
    error = as_text(state.get("error")) or state.get("status") == "error" or None
    request = Request(None, as_name(part.get("tool")) or "tool", state.get("input"))
    log.request(request, step, Outcome(None, None, state.get("output"), error))
