"""The messages, arguments and results that a span holds, freed from each dialect's wrapping."""

from typing import Any

from evalkit.agents.messages import CHAT_ROLES, Message, Outcome, plain_result, read_message, read_messages, read_parts
from evalkit.agents.values import Json, as_list, as_object, at, decoded, first, objects_in
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.span import Event

CHOICE = "gen_ai.choice"
MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in CHAT_ROLES}
MAX_FLAT_DEPTH = 12


def input_messages(attributes: Json, events: list[Event]) -> list[Message]:
    messages = _listed(first(attributes, *dialects.INPUT_MESSAGES), "user")
    messages = messages or _flattened(attributes, dialects.FLAT_INPUT_MESSAGES, "user")
    for event in [] if messages else events:
        if event.name in MESSAGE_EVENTS:
            messages += _event_messages(event.attributes, MESSAGE_EVENTS[event.name])
    return messages or _inside(decoded(first(attributes, *dialects.INPUT))) or []


def output_messages(attributes: Json, events: list[Event]) -> list[Message]:
    messages = _listed(first(attributes, *dialects.OUTPUT_MESSAGES), "assistant")
    messages = messages or _flattened(attributes, dialects.FLAT_OUTPUT_MESSAGES, "assistant")
    for event in [] if messages else events:
        if event.name == CHOICE:
            reply = first(event.attributes, "message", "content")
            messages += _event_messages(as_object(reply) or {"content": reply}, "assistant")
    return messages or _inside(decoded(first(attributes, *dialects.OUTPUT))) or []


def tool_arguments(attributes: Json, events: list[Event]) -> Any:
    value = first(attributes, *dialects.TOOL_ARGUMENTS)
    if value is None:
        for message in _listed(first(attributes, *dialects.INPUT_MESSAGES), "tool"):
            if message.requests:
                return message.requests[0].arguments
        value = next((event.attributes.get("content") for event in events if event.name in MESSAGE_EVENTS), None)
    arguments = decoded(value)
    fields = as_object(arguments)
    if "input_str" in fields and fields.keys() & {"tags", "metadata", "kwargs"}:
        return decoded(first(fields, "inputs", "input_str") or at(fields, "kwargs", "inputs"))
    if isinstance(fields.get("args"), list) and isinstance(fields.get("kwargs"), dict):
        return _python_arguments(fields["args"], fields["kwargs"], attributes)
    return arguments


def tool_outcome(attributes: Json, events: list[Event]) -> Outcome:
    value = first(attributes, *dialects.TOOL_RESULT)
    if value is None:
        for message in _listed(first(attributes, *dialects.OUTPUT_MESSAGES), "tool"):
            if message.outcomes:
                return message.outcomes[0]
        value = next((event.attributes.get("message") for event in events if event.name == CHOICE), None)
    result = decoded(value)
    if as_object(result).keys() == {"output", "kwargs"}:
        value = result = result["output"]
    if (wrapped := read_message(result)) and wrapped.outcomes:
        return wrapped.outcomes[0]
    text = plain_result(result)
    return Outcome(None, None, text if isinstance(text, str) else value, at(result, "isError") is True or None)


def _python_arguments(positional: list[Any], named: Json, attributes: Json) -> Any:
    """A decorator records `args` and `kwargs`. The tool's schema, if it was recorded, names the positional ones."""
    if not positional:
        return named
    schema = as_object(decoded(attributes.get("tool.parameters")))
    names = list(as_object(schema.get("properties", schema)))
    if len(positional) == 1 and isinstance(positional[0], dict) and len(names) != 1:
        return positional[0] | named
    if len(names) >= len(positional):
        return dict(zip(names, positional, strict=False)) | named
    return {"args": positional} | named


def _listed(value: Any, role: str) -> list[Message]:
    content = decoded(value)
    if isinstance(content, dict) and "messages" not in content:
        content = content.get("contents") or [content.get("content")]
    return _event_messages({"content": content}, role) if isinstance(content, str) else _inside(content) or []


def _event_messages(fields: Json, role: str) -> list[Message]:
    """An event's content may be text, or JSON text of content blocks or of whole messages."""
    content = decoded(fields.get("content"))
    if content in dialects.NOT_CAPTURED:
        fields = fields | {"content": None}
    elif (messages := _inside(content)) is not None:
        return messages
    elif read_parts(objects_in(content)) and all("type" in block or len(block) == 1 for block in objects_in(content)):
        fields = fields | {"content": content}
    return [message for message in read_messages([fields | {"role": role}]) if message.parts]


def _inside(value: Any) -> list[Message] | None:
    """The messages in a list, a graph's state or a provider's response; None if it is none of those."""
    if not isinstance(value, list | dict):
        return None
    fields = as_object(value)
    if "kwargs" in fields and fields.keys() & dialects.WRAPPED_VALUE:
        return _inside(first(fields, *dialects.WRAPPED_VALUE)) or []
    if "generations" in fields or any("message" in choice for choice in objects_in(fields.get("choices"))):
        replies = [_reply(choice) for choice in objects_in(_flat(first(fields, "choices", "generations")))[:1]]
        return read_messages(replies) or None
    listed = fields.get("output") if fields.get("object") == "response" else fields.get("messages", value)
    messages = read_messages(_flat(listed) if isinstance(listed, list) else [listed])
    is_chat = any(message.role in CHAT_ROLES for message in messages)
    return [message for message in messages if message.parts] if is_chat else None


def _reply(choice: Json) -> Any:
    message = as_object(choice.get("message"))
    return message if read_message(message) else {"role": "assistant", "content": choice.get("text")} | message


def _flat(items: Any) -> list[Any]:
    """LangChain makes a batch of every call."""
    return [item for batch in as_list(items) for item in (batch if isinstance(batch, list) else [batch])]


def _flattened(attributes: Json, prefixes: tuple[str, ...], role: str) -> list[Message]:
    """Rebuild messages from keys such as `gen_ai.prompt.0.tool_calls.1.name`."""
    tree: Json = {}
    for key, value in attributes.items():
        if key.startswith(prefixes):
            *path, leaf = key.split(".", MAX_FLAT_DEPTH)[2:]
            branch = tree
            for name in path:
                if name not in dialects.FLAT_FILLERS:
                    branch = as_object(branch.setdefault(name, {}))
            branch[leaf] = value
    rebuilt = objects_in(_with_lists(tree))
    return [message for fields in rebuilt for message in _event_messages(fields, str(fields.get("role") or role))]


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if indices := sorted((key for key in tree if key.isdecimal()), key=lambda key: (len(key), key)):
        return [_with_lists(tree[index]) for index in indices]
    return {key: _with_lists(value) for key, value in tree.items()}


def listed_events(attributes: Json) -> list[Event]:
    """Older pydantic-ai keeps a span's events in an attribute."""
    events = as_list(decoded(first(attributes, "events", "all_messages_events")))
    return [Event(str(event.get("event.name")), event) for event in objects_in(events)]
