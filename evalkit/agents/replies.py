"""What an agent returned or printed, as a trace. A reply that cannot be read fails its draw, saying why."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from evalkit.agents.plain import OPAQUE, plain
from evalkit.agents.process import with_tail
from evalkit.agents.values import decoded, first
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.store.parsing import convert, parse_json

# The other fields of a trace are evalkit's to set.
REPLY_FIELDS = frozenset(Trace.__struct_fields__) - {"case_id", "draw", "round", "command", "prompt"}
WAY_OUT = 'return a string, a dict of trace fields such as "output" and "tool_calls", or a list of chat messages'

# Reads JSON documents in any format of another tool that it knows, and gives None for the rest.
DocumentReader = Callable[[list[Any]], Trace | None]


def trace_from_value(reply: object, read: DocumentReader) -> Trace:
    """The return value of a Python agent, as it is or as `plain` gave it."""
    value = plain(reply)
    if isinstance(value, str):
        return Trace(output=value)
    if not isinstance(value, dict | list):
        return Trace(error=f"the agent returned {'None' if value is None else type(value).__name__}; {WAY_OUT}")
    if isinstance(value, dict) and value.keys() == {OPAQUE}:
        return Trace(error=f"the agent returned {value[OPAQUE]}; {WAY_OUT}")
    if trace := _trace_in(value, read):
        return trace
    if isinstance(value, dict) and value.keys() & REPLY_FIELDS:
        return trace_from_fields(value)
    what = f"a dict with the keys {list(value)}" if isinstance(value, dict) else "a list that is not chat messages"
    return Trace(error=f"the agent returned {what}; {WAY_OUT}")


def trace_from_text(text: str, read: DocumentReader) -> Trace:
    """What a command printed. Text that is JSON, but no trace of any kind we read, is the answer as it stands."""
    text = text.strip()
    if (whole := _container(text)) is not None:
        return _trace_in(whole, read) or Trace(output=text)
    # Among log lines only a full trace counts, because an answer, too, may hold a line of JSON.
    documents = json_documents(text)
    indented_ending = _container("{" + text.rpartition("\n{")[2])
    for document in (indented_ending, *reversed(documents)):
        if is_own_trace(document) and {"output", "tool_calls"} <= document.keys():
            return trace_from_fields(document)
    if len(documents) > 1 and _container(text.rpartition("\n")[2]) is not None:
        return foreign_trace(documents, read) or Trace(output=text)
    return Trace(output=text)


def trace_from_fields(fields: Mapping[str, Any]) -> Trace:
    known = {name: value for name, value in fields.items() if name in REPLY_FIELDS and value is not None}
    if "output" in known:
        known["output"] = written(known["output"])
    if isinstance(known.get("tool_calls"), list):
        known["tool_calls"] = [_call_fields(call) for call in known["tool_calls"]]
    if not known.get("error"):
        known.pop("error", None)
    try:
        return convert(known, Trace)
    except InputError as error:
        return unreadable(error)


def foreign_trace(documents: list[Any], read: DocumentReader) -> Trace | None:
    try:
        return read(documents)
    except InputError as error:
        return unreadable(error)


def is_own_trace(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    if isinstance(value.get("output"), str) or isinstance(value.get("tool_calls"), list):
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
    stated = {name: value for name, value in asdict(reply).items() if value is not None}
    if reply.output:
        stated["error"] = None
    elif observed.output or observed.error:
        stated |= {"output": observed.output, "unavailable": observed.unavailable}
    return replace(observed, **stated)


def timed_out(timeout_s: float, last_words: str = "") -> Trace:
    return Trace(error=with_tail(f"timed out: no answer within timeout_s = {timeout_s:g}", last_words))


def unreadable(error: Exception) -> Trace:
    return Trace(error=f"the agent's reply is not a valid trace: {error}")


def _trace_in(value: Any, read: DocumentReader) -> Trace | None:
    """Tool calls that are stated win over those in a conversation that comes with them."""
    if not is_own_trace(value):
        return foreign_trace([value], read)
    return (None if "tool_calls" in value else foreign_trace([value], read)) or trace_from_fields(value)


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
