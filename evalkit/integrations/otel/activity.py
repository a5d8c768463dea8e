"""The spans that show the agent at work, called activities, and the messages that they hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from evalkit.agents.chat import (
    CHAT_ROLES,
    ChatMessage,
    Request,
    ToolOutcome,
    Unread,
    cut_off,
    plain_result,
    read_message,
    read_messages,
    read_parts,
)
from evalkit.agents.messages import model_call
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
    objects_in,
)
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.dialects import Kind
from evalkit.integrations.otel.spans import Span, SpanEvent, joined
from evalkit.records.base import Number
from evalkit.records.trace import ModelCall

CHOICE = "gen_ai.choice"
MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in CHAT_ROLES}
MAX_FLAT_DEPTH = 12


def input_messages(attributes: Json, events: list[SpanEvent]) -> list[ChatMessage]:
    messages = _listed(first(attributes, *dialects.INPUT_MESSAGES), "user")
    messages = messages or _flattened(attributes, dialects.FLAT_INPUT_MESSAGES, "user")
    for event in [] if messages else events:
        if event.name in MESSAGE_EVENTS:
            messages += _event_messages(event.attributes, MESSAGE_EVENTS[event.name])
    return messages or _inside(decoded(first(attributes, *dialects.INPUT))) or []


def output_messages(attributes: Json, events: list[SpanEvent]) -> list[ChatMessage]:
    messages = _listed(first(attributes, *dialects.OUTPUT_MESSAGES), "assistant")
    messages = messages or _flattened(attributes, dialects.FLAT_OUTPUT_MESSAGES, "assistant")
    for event in [] if messages else events:
        if event.name == CHOICE:
            reply = first(event.attributes, "message", "content")
            ending = {"finish_reason": event.attributes.get("finish_reason")}
            messages += _event_messages(ending | (as_object(reply) or {"content": reply}), "assistant")
    return messages or _inside(decoded(first(attributes, *dialects.OUTPUT))) or []


def tool_arguments(attributes: Json, events: list[SpanEvent]) -> Any:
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


def tool_outcome(attributes: Json, events: list[SpanEvent]) -> ToolOutcome:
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
    return ToolOutcome(None, None, text if isinstance(text, str) else value, at(result, "isError") is True or None)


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


def _listed(value: Any, role: str) -> list[ChatMessage]:
    content = decoded(value)
    if isinstance(content, dict) and "messages" not in content:
        content = content.get("contents") or [content.get("content")]
    return _event_messages({"content": content}, role) if isinstance(content, str) else _inside(content) or []


def _event_messages(fields: Json, role: str) -> list[ChatMessage]:
    """An event's content may be text, or JSON text of content blocks or of whole messages."""
    content = decoded(fields.get("content"))
    if content in dialects.NOT_CAPTURED:
        fields = fields | {"content": None}
    elif (messages := _inside(content)) is not None:
        return messages
    elif _are_blocks(objects_in(content)):
        fields = fields | {"content": content}
    return [message for message in read_messages([fields | {"role": role}]) if message.parts]


def _are_blocks(values: list[Json]) -> bool:
    """Whether these are the blocks of a message, and not an answer that happens to be a list of objects."""
    is_known = any(not isinstance(part, Unread) for part in read_parts(values))
    return is_known and all("type" in value or len(value) == 1 for value in values)


def _inside(value: Any) -> list[ChatMessage] | None:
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
    whole = message if read_message(message) else {"role": "assistant", "content": choice.get("text")} | message
    return (
        {"finish_reason": choice["finish_reason"]} | whole if "role" in whole and "finish_reason" in choice else whole
    )


def _flat(items: Any) -> list[Any]:
    """LangChain makes a batch of every call."""
    return [item for batch in as_list(items) for item in (batch if isinstance(batch, list) else [batch])]


def _flattened(attributes: Json, prefixes: tuple[str, ...], role: str) -> list[ChatMessage]:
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


def listed_events(attributes: Json) -> list[SpanEvent]:
    """Older pydantic-ai keeps a span's events in an attribute."""
    events = as_list(decoded(first(attributes, "events", "all_messages_events")))
    return [SpanEvent(str(event.get("event.name")), event) for event in objects_in(events)]


class Activity:
    """An agent run, a chain, a model call or a tool call.

    Two instrumentations often record one call twice, one span inside the other. The inner one then `repeats`.
    """

    def __init__(self, span: Span, attributes: Json, kind: Kind, parent: "Activity | None") -> None:
        self.span = span
        self.attributes = attributes
        self.events = span.events or listed_events(attributes)
        self.kind = kind
        self.parent = parent
        self.children: list[Activity] = []
        self.within_tool: Activity | None = parent and (parent if parent.kind == "tool" else parent.within_tool)
        self.repeats: bool = parent is not None and self._is_same_call(parent)

    def get(self, names: tuple[str, ...]) -> Any:
        return first(self.attributes, *names)

    @cached_property
    def inputs(self) -> list[ChatMessage]:
        return input_messages(self.attributes, self.events)

    @cached_property
    def outputs(self) -> list[ChatMessage]:
        return output_messages(self.attributes, self.events)

    @property
    def requests(self) -> list[Request]:
        return [request for message in self.outputs for request in message.requests if request.name]

    @cached_property
    def usage(self) -> ModelCall:
        counts = {key: value for key, names in dialects.USAGE.items() if (value := self.get(names)) is not None}
        parts = known_sum(as_amount(self.attributes.get(name)) for name in dialects.COST_PARTS)
        return model_call({"cost": parts} | counts, self.get(dialects.MODEL)) or ModelCall()

    @property
    def cut_off(self) -> str | None:
        """The finish reason of a model call that did not get to the end of its reply."""
        stated = decoded(self.get(dialects.FINISH_REASON))
        reasons = [cut_off({"finish_reason": reason}) for reason in as_list(stated) or [stated]]
        return next(filter(None, reasons + [message.cut_off for message in self.outputs[-1:]]), None)

    @property
    def call_id(self) -> str | None:
        return as_name(self.get(dialects.TOOL_CALL_ID))

    @property
    def tool_name(self) -> str:
        return _tool_name(self.span, self.attributes)

    @property
    def error(self) -> str | None:
        """Why it failed: the span's status, or the exception behind a status that gives no reason."""
        kind = as_name(first(self.attributes, "exception.type", "error.type"))
        if self.span.error not in (None, "error"):
            return self.span.error
        if self.span.error is None and "error.type" not in self.attributes:
            return None
        return ": ".join(filter(None, [kind, as_text(self.attributes.get("exception.message"))])) or "error"

    def _is_same_call(self, parent: "Activity") -> bool:
        if self.kind != parent.kind:
            return False
        if self.kind == "tool":
            other_id = self.call_id and parent.call_id and self.call_id != parent.call_id
            return self.tool_name == parent.tool_name and not other_id
        return self.kind == "model"


def has_agent_spans(spans: Iterable[Span]) -> bool:
    """Whether any is an agent run, a model call or a tool call, rather than plumbing such as HTTP."""
    return any(not activity.span.is_log for activity in activities_in(joined(spans)))


def activities_in(spans: list[Span]) -> list[Activity]:
    """Parents before their children. `spans` must be joined."""
    spans = list(_twins_nested(spans))
    children = defaultdict(list)
    for span in spans:
        children[span.trace_id, span.parent_id].append(span)
    known = {(span.trace_id, span.span_id) for span in spans}
    roots = [span for span in spans if (span.trace_id, span.parent_id) not in known]
    # After the roots comes every span again, so that those in a cycle of parents are reached too.
    stack: list[tuple[Span, Activity | None]] = [(span, None) for span in reversed(roots + spans)]
    activities = []
    while stack:
        span, parent = stack.pop()
        key = (span.trace_id, span.span_id)
        if key not in known:
            continue
        known.remove(key)
        if activity := _activity(span, parent):
            activities.append(activity)
        stack += [(child, activity or parent) for child in reversed(children[key])]
    return activities


def measure(activities: list[Activity], amount: Callable[[Activity], Number | None]) -> Number | None:
    """Count each model call once. Usage repeats up the tree, so the deepest figure wins."""
    totals: dict[Activity, Number | None] = {}
    for activity in reversed(activities):
        # Some frameworks run tools, and so whole sub-agents, inside the span of the model call that asked for them.
        amounts = [totals[child] for child in activity.children]
        if all(totals[child] is None for child in activity.children if activity.kind != "model" or child.repeats):
            amounts.append(amount(activity))
        totals[activity] = known_sum(amounts)
    return known_sum(totals[activity] for activity in activities if activity.parent is None)


def _twins_nested(spans: list[Span]) -> Iterator[Span]:
    """Instrumentations that share no context record one model call side by side. Put the later inside the earlier."""
    latest: dict[tuple[str, int, int], Span] = {}
    for span in spans:
        read, wrote = (
            as_count(first(span.attributes, *names)) for names in (dialects.INPUT_TOKENS, dialects.OUTPUT_TOKENS)
        )
        if read and wrote and _kind(span, span.attributes) == "model":
            twin = latest.get((span.trace_id, read, wrote))
            if twin and twin.scope != span.scope and twin.start_ns < span.start_ns and span.end_ns <= twin.end_ns:
                span = replace(span, parent_id=twin.span_id)
            latest[span.trace_id, read, wrote] = span
        yield span


def _activity(span: Span, parent: Activity | None) -> Activity | None:
    attributes = _captured(span)
    kind = _kind(span, attributes)
    if kind == "other" or (kind == "tool" and dialects.NOT_A_TOOL.fullmatch(_tool_name(span, attributes))):
        return None
    activity = Activity(span, attributes, kind, parent)
    if parent:
        parent.children.append(activity)
    return activity


def _captured(span: Span) -> Json:
    """The span's attributes, with those that some dialects put on events, and without placeholders."""
    on_events = {
        name: value
        for event in span.events
        for name, value in event.attributes.items()
        if name.startswith(("gen_ai.", "exception."))
    }
    attributes = on_events | span.attributes
    if attributes.get("gcp.vertex.agent.tool_response") == attributes.get("gcp.vertex.agent.tool_call_args") == "{}":
        # ADK's placeholder for both when it captures no content.
        del attributes["gcp.vertex.agent.tool_response"], attributes["gcp.vertex.agent.tool_call_args"]
    return {name: value for name, value in attributes.items() if value not in dialects.NOT_CAPTURED}


def _kind(span: Span, attributes: Json) -> Kind:
    stated = [
        kinds.get(str(attributes[name]).lower(), "other")
        for name, kinds in dialects.KINDS.items()
        if name in attributes
    ]
    if stated:
        return next((kind for kind in stated if kind != "other"), "other")
    if span.is_log:
        return _logged_kind(span, attributes)
    if kind := dialects.KIND_BY_NAME.get(span.name.partition(" ")[0]):
        return kind
    return next((kind for name, kind in dialects.KIND_BY_ATTRIBUTE.items() if name in attributes), "other")


def _logged_kind(span: Span, attributes: Json) -> Kind:
    """Log records without their span: any that hold a reply are read as a model call. A tool's names its call."""
    if any(event.name == CHOICE and "id" in event.attributes for event in span.events):
        return "other"
    return "model" if output_messages(attributes, span.events) else "other"


def _tool_name(span: Span, attributes: Json) -> str:
    from_span = span.name.removeprefix("execute_tool ").removesuffix(".tool")
    return as_name(first(attributes, *dialects.TOOL_NAME)) or from_span
