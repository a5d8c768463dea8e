"""What an agent returned or printed, read as a trace. A reply that cannot be read fails its draw."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from evalkit.agents.chat import FINISH_KEYS, cut_off
from evalkit.agents.messages import USAGE_KEYS, cut_off_reason, is_cut_off, without_reasoning
from evalkit.agents.plain import OPAQUE, plain
from evalkit.agents.process import with_tail
from evalkit.agents.streams import failure_in, is_stream, trace_from_stream
from evalkit.agents.values import as_list, at, decoded, first, objects_in
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import Event, Message, Missing, ModelCall, ToolCall, Trace
from evalkit.store.parsing import convert, is_typo, parse_json

# The other fields of a trace are evalkit's to set.
REPLY_FIELDS = frozenset(Trace.__struct_fields__) - {"case_id", "draw", "round", "command", "prompt", "turn_ends"}
# Beside messages, these are read too.
_BESIDE_MESSAGES = {"messages", "id", "conversation_id", *USAGE_KEYS}
_KNOWN_KEYS = {*Trace.__struct_fields__, *FINISH_KEYS, "format", "round"}
# A dict with one of these and no "output" is more likely a mistake than a structured answer.
_MEANT_AS_OUTPUT = ("answer", "response", "reply", "result", "text", "content", "final_output", "outputs")
EVENT_TAGS = ("message", "model_call", "tool_call", "missing")
WAY_OUT = 'return a string, a dict of trace fields such as "output" and "tool_calls", or a list of chat messages'

# Reads JSON documents in any format of another tool that it knows, and gives None for the rest.
DocumentReader = Callable[[list[Any]], Trace | None]


def trace_from_value(reply: object, read: DocumentReader) -> Trace:
    """The return value of a Python agent, as it is or as `plain` gave it."""
    value = plain(reply)
    if isinstance(value, str):
        return trace_from_answer(value)
    if not isinstance(value, dict | list):
        return Trace(error=f"the agent returned {'None' if value is None else type(value).__name__}; {WAY_OUT}")
    if isinstance(value, dict) and value.keys() == {OPAQUE}:
        return Trace(error=f"the agent returned {value[OPAQUE]}; {WAY_OUT}")
    if trace := _trace_in(value, read):
        return trace
    if isinstance(value, list):
        if any("role" in item and "content" in item for item in objects_in(value)):
            return Trace(error=f"the agent returned messages, but none is the assistant's; {WAY_OUT}")
        return Trace(output=written(value))
    if "output" in value or (value and value.keys() <= REPLY_FIELDS - {"events"}):
        return with_the_rest(trace_from_fields(value), value)
    if value.get("error") and (failure := failure_in(value)):
        return failure
    if not value or "messages" in value:
        return Trace(error=f"the agent returned a dict with the keys {list(value)} and no reply; {WAY_OUT}")
    unread = [key for key in value if key.lower() in _MEANT_AS_OUTPUT or is_typo(key, "output")]
    return Trace(output=written(value), unread_keys=unread)


def trace_from_text(text: str, read: DocumentReader) -> Trace:
    """What a command printed. Text that is JSON, but no trace of any kind we read, is the answer as it stands."""
    text = text.strip()
    if (whole := _container(text)) is not None:
        return _trace_in(whole, read) or trace_from_answer(text)
    # Among log lines only a full trace counts, because an answer, too, may hold a line of JSON.
    documents = json_documents(text)
    indented_ending = _container("{" + text.rpartition("\n{")[2])
    for document in (indented_ending, *reversed(documents)):
        if is_own_trace(document) and {"output", "tool_calls"} <= document.keys():
            return with_the_rest(trace_from_fields(document), document)
    if len(documents) > 1 and _container(text.rpartition("\n")[2]) is not None:
        return foreign_trace(documents, read) or trace_from_answer(text)
    return trace_from_answer(text)


def trace_from_answer(text: str) -> Trace:
    """A reply that is only text."""
    return answered(Trace(), text)


def answered(trace: Trace, text: str) -> Trace:
    """The trace with this as its last reply, less any reasoning that leads it."""
    answer = without_reasoning(text)
    if answer is None:
        return unanswered(trace, cut_off_reason("its reasoning never ends"))
    trace = replace(trace, output=answer)
    return replace(trace, events=trace.timeline) if trace.events else trace


def unanswered(trace: Trace, reason: str) -> Trace:
    """The trace with its last reply unknown. Whatever there is of that reply still counts as said."""
    return replace(trace, output=None, events=[*trace.timeline, Missing(part="reply", reason=reason)])


def trace_from_fields(fields: Mapping[str, Any]) -> Trace:
    """A reply that states the fields of a trace."""
    known = {name: value for name, value in fields.items() if name in REPLY_FIELDS and value is not None}
    output = known.pop("output", None)
    if not are_own_events(known.get("events")):
        known.pop("events", None)
    if isinstance(known.get("tool_calls"), list):
        known["tool_calls"] = [_call_fields(call) for call in known["tool_calls"]]
    if "retrieved" in known:
        known["retrieved"] = as_documents(known["retrieved"])
    if not known.get("error"):
        known.pop("error", None)
    try:
        trace = convert(known, Trace)
    except InputError as error:
        return unreadable(error)
    if output is not None:
        trace = answered(trace, written(output))
    reason = cut_off({key: value for key, value in fields.items() if key != "status" or value == "incomplete"})
    return unanswered(trace, cut_off_reason(reason)) if reason else trace


def with_the_rest(trace: Trace, reply: Mapping[str, Any]) -> Trace:
    """The trace, with the keys of its reply that mean nothing to us."""
    known = _KNOWN_KEYS | _BESIDE_MESSAGES if "messages" in reply else _KNOWN_KEYS
    return replace(trace, unread_keys=[key for key in reply if key not in known])


def as_documents(retrieved: Any) -> list[Any] | None:
    return retrieved if retrieved is None or isinstance(retrieved, list) else [retrieved]


def foreign_trace(documents: list[Any], read: DocumentReader) -> Trace | None:
    """JSON documents in another tool's format. None if they are in none that we know."""
    events = documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents
    try:
        if len(events) > 1 and is_stream(events) and not any(at(event, "role") == "user" for event in events):
            return trace_from_stream(events)
        # Lines of messages are a conversation also when some of them are items that we do not know.
        are_items = len(documents) > 1 and all(at(each, "role") or at(each, "type") for each in documents)
        return read(documents) or (read([documents]) if are_items else None)
    except InputError as error:
        return unreadable(error)


def is_own_trace(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    if isinstance(value.get("output"), str) or isinstance(value.get("tool_calls"), list):
        return True
    if are_own_events(value.get("events")) or ("output" in value and value.keys() & {"state", "retrieved"}):
        return True
    only_our_keys = value.keys() <= {*Trace.__struct_fields__, "format"}
    return only_our_keys and ("tool_calls" in value or isinstance(value.get("error"), str))


def json_documents(text: str) -> list[Any]:
    """The one JSON object or array that the text is, or else those among its lines."""
    whole = _container(text)
    if whole is not None:
        return [whole]
    return [value for line in text.split("\n") if (value := _container(line)) is not None]


def merged(reply: Trace, observed: Trace) -> Trace:
    """What the agent said of itself wins, and its spans fill in the rest."""
    states_calls = reply.tool_calls is not None or bool(reply.known_calls and not observed.tool_calls)
    states_reply = bool(reply.output or (reply.events and (reply.output is not None or reply.missing("reply"))))
    stated = {name: value for name, value in asdict(reply).items() if value is not None}
    stated["tool_calls"] = reply.tool_calls if states_calls else observed.tool_calls
    if states_reply:
        stated |= {"output": reply.output, "error": None}
    elif observed.output or observed.error:
        stated |= {"output": observed.output, "unavailable": observed.unavailable}
    if reply.output and is_cut_off(observed) and observed.said[-1:] == [reply.output]:
        # The agent passed on a reply that its spans show to be cut off.
        states_reply, stated["output"] = False, None
    stated["events"] = _merged_events(reply, observed, states_calls=states_calls, states_reply=states_reply)
    trace = replace(observed, **stated)
    return replace(trace, events=trace.timeline)


def _merged_events(reply: Trace, observed: Trace, *, states_calls: bool, states_reply: bool) -> list[Event]:
    seen = observed.timeline
    if states_calls and reply.events:
        has_usage = any(isinstance(event, ModelCall) for event in reply.events)
        return [*(event for event in seen if isinstance(event, ModelCall) and not has_usage), *reply.timeline]
    if states_calls:
        seen = [event for event in seen if not is_about_calls(event)]
    told = [event for event in reply.timeline if is_about_calls(event) and states_calls]
    ending = seen[-1:] if seen and _is_about_the_reply(seen[-1]) else []
    seen = seen[: len(seen) - len(ending)]
    if states_reply:
        # The last words in the spans may be a model's draft that the agent never passed on.
        words = [event for event in reply.timeline if _is_about_the_reply(event)]
        ending = [event for event in words[:-1] if event not in seen] + words[-1:]
    return [*seen, *told, *ending]


def is_about_calls(event: Event) -> bool:
    return isinstance(event, ToolCall) or (isinstance(event, Missing) and event.part == "tool_calls")


def _is_about_the_reply(event: Event) -> bool:
    return (
        event.part == "reply"
        if isinstance(event, Missing)
        else isinstance(event, Message) and event.role == "assistant"
    )


def timed_out(timeout_s: float, last_words: str = "") -> Trace:
    return Trace(error=with_tail(f"timed out: no answer within timeout_s = {timeout_s:g}", last_words))


def unreadable(error: Exception) -> Trace:
    return Trace(error=f"the agent's reply is not a valid trace: {error}")


def _trace_in(value: Any, read: DocumentReader) -> Trace | None:
    trace = _read_whole(value, read)
    is_ours = isinstance(value, dict) and "object" not in value and ("messages" in value or is_own_trace(value))
    return with_the_rest(trace, value) if trace and is_ours else trace


def _read_whole(value: Any, read: DocumentReader) -> Trace | None:
    """Tool calls that are stated win over those in a conversation that comes with them."""
    if not is_own_trace(value):
        failure = failure_in(value)
        return failure if failure and failure.unavailable else foreign_trace([value], read)
    # A reply of only our own fields holds no conversation, so the readers of other formats need not be loaded.
    is_plain = isinstance(value.get("output"), str) and value.keys() <= REPLY_FIELDS - {"events"}
    if is_plain or are_own_events(value.get("events")):
        return trace_from_fields(value)
    conversation = foreign_trace([value], read)
    if conversation and "tool_calls" not in value:
        return conversation
    stated = trace_from_fields(value)
    return merged(stated, conversation) if conversation and not (stated.error or conversation.error) else stated


def are_own_events(value: Any) -> bool:
    """A reply may have `events` of its own, or those of a coding agent, which are not ours."""
    return bool(as_list(value)) and all(at(event, "event") in EVENT_TAGS for event in value)


def _container(text: str) -> Any:
    try:
        return parse_json(text) if text.startswith(("{", "[")) else None
    except InputError:
        return None


def _call_fields(call: Any) -> Any:
    """A call may also be just a name, or in the shape that a model's API gave it."""
    if isinstance(call, str):
        return {"name": call}
    if not isinstance(call, dict):
        return call
    call = call["function"] if isinstance(call.get("function"), dict) else call
    return {**call, "arguments": decoded(first(call, "arguments", "args", "input"))}
