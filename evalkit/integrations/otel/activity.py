"""Spans as a tree of what the agent did, without the plumbing between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from evalkit.agents.messages import Message, Request
from evalkit.agents.values import Json, Number, as_count, as_name, as_text, first, known_sum
from evalkit.integrations.otel import content, dialects
from evalkit.integrations.otel.dialects import Kind
from evalkit.integrations.otel.span import Span, joined


class Activity:
    """An agent run, a chain, a model call or a tool call.

    Two instrumentations often record one call twice, one span inside the other. The inner one then `repeats`.
    """

    def __init__(self, span: Span, attributes: Json, kind: Kind, parent: "Activity | None") -> None:
        self.span = span
        self.attributes = attributes
        self.events = span.events or content.listed_events(attributes)
        self.kind = kind
        self.parent = parent
        self.children: list[Activity] = []
        self.within_tool: Activity | None = parent and (parent if parent.kind == "tool" else parent.within_tool)
        self.repeats: bool = parent is not None and self._is_same_call(parent)

    def get(self, names: tuple[str, ...]) -> Any:
        return first(self.attributes, *names)

    @cached_property
    def inputs(self) -> list[Message]:
        return content.input_messages(self.attributes, self.events)

    @cached_property
    def outputs(self) -> list[Message]:
        return content.output_messages(self.attributes, self.events)

    @property
    def requests(self) -> list[Request]:
        return [request for message in self.outputs for request in message.requests if request.name]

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
    if any(event.name == content.CHOICE and "id" in event.attributes for event in span.events):
        return "other"
    return "model" if content.output_messages(attributes, span.events) else "other"


def _tool_name(span: Span, attributes: Json) -> str:
    from_span = span.name.removeprefix("execute_tool ").removesuffix(".tool")
    return as_name(first(attributes, *dialects.TOOL_NAME)) or from_span
