"""Spans sorted into draws, and the spans of one draw read as a trace."""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, read_messages
from evalkit.agents.messages import Transcript, cut_off_reason
from evalkit.agents.outages import is_outage
from evalkit.agents.values import as_count, as_name, as_text, decoded, first
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.activity import Activity, activities_in, measure, tool_arguments, tool_outcome
from evalkit.integrations.otel.spans import Span, joined
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace

PROMPT_KEYS = ("messages", "new_message", "task", "prompt", "query", "question", "input", "inputs", "args", "kwargs")
ANSWER_KEYS = ("messages", "final_output", "answer", "response", "output", "outputs", "result", "raw", "content")
# Some instrumentations record a Python object's repr, or JSON that was cut short.
NOT_PROSE = re.compile(r"""\s*(\w+\(\w+=|<\w+(\.\w+)* object|\[*\{["']|None$|null$)""")
MAX_UNWRAPPING = 4
NO_CONTENT = (
    f"the spans hold no content; set {dialects.CAPTURE_CONTENT} to SPAN_ONLY, or to true for an older instrumentation"
)


def trace_from_spans(spans: Iterable[Span]) -> Trace:
    """The caller vouches that the spans are complete: no tool spans among them means no tool calls."""
    ordered = joined(spans)
    return _assemble(ordered, activities_in(ordered))


def traces_from_spans(spans: Iterable[Span]) -> Iterator[Trace]:
    """One trace for each session, else each trace id, in which an agent ran. Health checks are left out."""
    by_trace_id = defaultdict(list)
    for span in joined(spans):
        by_trace_id[span.trace_id].append(span)
    draws: defaultdict[Hashable, list[Span]] = defaultdict(list)
    for members in by_trace_id.values():
        draws[_draw_key(members)] += members
    for members in draws.values():
        activities = activities_in(members)
        if activities or named(members, dialects.CASE_ID):
            yield _assemble(members, activities)


def _draw_key(spans: list[Span]) -> Hashable:
    case_ids = sorted({case_id for span in spans if (case_id := named([span], dialects.CASE_ID))})
    if len(case_ids) > 1:
        raise InputError(
            f'trace {spans[0].trace_id} names the cases "{case_ids[0]}" and "{case_ids[1]}"; '
            "start a new trace for each case"
        )
    draw = named(spans, dialects.DRAW)
    if case_ids and draw:
        return (*case_ids, draw, None)
    return (*case_ids, draw, named(spans, dialects.SESSION) or spans[0].trace_id)


def _assemble(spans: list[Span], activities: list[Activity]) -> Trace:
    models = _model_calls(activities)
    own_models = [model for model in models if model.within_tool is None] or models
    last_model = _last(own_models)
    wrappers = [activity for activity in activities if _speaks_for_the_run(activity)]
    transcript = Transcript()
    transcript.hear(prompt := _prompt(wrappers, own_models))
    _Steps(transcript, activities, models, _between_turns(wrappers, own_models)).add_all()
    if reason := _why_calls_are_unknown(spans, activities, models):
        transcript.miss("tool_calls", reason)
    output = _answer(wrappers, last_model)
    error = _error(wrappers, last_model) if output is None else None
    _add_ending(transcript, output, last_model, has_failed=bool(error))
    failed_call = last_model.error if last_model else None
    return transcript.trace(
        case_id=named(spans, dialects.CASE_ID) or "",
        draw=as_count(named(spans, dialects.DRAW)) or 0,
        session_id=named(spans, dialects.SESSION),
        prompt=prompt,
        input_tokens=measure(activities, lambda activity: activity.usage.input_tokens),
        output_tokens=measure(activities, lambda activity: activity.usage.output_tokens),
        cost_usd=measure(activities, lambda activity: activity.usage.cost_usd),
        latency_s=_latency([activity.span for activity in activities if activity.parent is None]),
        span_count=_count(spans),
        model=last_model.usage.model if last_model else None,
        error=error,
        unavailable=bool(error and is_outage(failed_call or error, of_a_model_call=bool(failed_call))),
    )


def _add_ending(transcript: Transcript, output: str | None, last_model: Activity | None, *, has_failed: bool) -> None:
    if output is not None:
        transcript.close(output)
    # An agent that noticed the cut and answered in other words has given a whole reply.
    if last_model and last_model.cut_off and not has_failed and _reply(last_model) in (None, output):
        transcript.miss("reply", cut_off_reason(last_model.cut_off))
    elif output is None:
        has_no_content = last_model and not last_model.outputs and not has_failed
        transcript.miss("reply", NO_CONTENT if has_no_content else "the spans hold no final reply")


def _between_turns(wrappers: list[Activity], models: list[Activity]) -> list[tuple[int, ChatMessage]]:
    """The reply that ends each earlier turn of a session and the message that opens the next, with their times."""
    turns: defaultdict[str, tuple[list[Activity], list[Activity]]] = defaultdict(lambda: ([], []))
    for activity in sorted(wrappers + models, key=lambda activity: activity.span.start_ns):
        turns[activity.span.trace_id][activity.kind == "model"].append(activity)
    history = {message.text for model in models[-1:] for message in model.inputs if message.role == "assistant"}
    said = []
    for (agents, calls), following in pairwise(turns.values()):
        reply = _answer(agents, _last(calls))
        # A model call with a trace of its own may be only a step, such as a router's, that the user never saw.
        if reply is not None and (agents or reply in history):
            start = min(activity.span.start_ns for activity in chain(*following))
            said.append((start, ChatMessage("assistant", [reply])))
            said.append((start, ChatMessage("user", [_prompt(*following) or ""])))
    return said


def _why_calls_are_unknown(spans: list[Span], activities: list[Activity], models: list[Activity]) -> str | None:
    if not (activities or _count(spans)):
        return "no span was recorded"
    tools = {activity.tool_name for activity in activities if activity.kind == "tool"}
    known = tools or {request.name for model in models for request in model.requests}
    read = {activity.span.span_id for activity in activities}
    for span in spans:
        name = as_name(first(span.attributes, *dialects.TOOL_HINTS))
        if name and name not in known and span.span_id not in read and not dialects.NOT_A_TOOL.fullmatch(name):
            return f'the span "{span.name}" names the tool {name} in a dialect that evalkit cannot read'
    for model in [] if tools else models:
        if unread := [part for message in model.outputs for part in message.unread]:
            return unread[0].reason
        if _stopped_for_tools(model) and not model.requests:
            return NO_CONTENT
    is_only_the_client = not tools and all(activity.kind == "model" for activity in activities)
    is_silent = any(
        _said(model) is None and not (model.outputs or model.get(dialects.FINISH_REASON) or model.error)
        for model in models
    )
    return NO_CONTENT if is_only_the_client and is_silent else None


def _last(models: list[Activity]) -> Activity | None:
    return max(reversed(models), key=lambda model: model.span.end_ns, default=None)


def named(spans: list[Span], names: tuple[str, ...]) -> str | None:
    """The value of the first of these attributes that any span, or its resource, has."""
    for name in names:
        for span in spans:
            if value := as_name(span.attributes.get(name, span.resource.get(name))):
                return value
    return None


def _count(spans: list[Span]) -> int:
    return sum(not span.is_log for span in spans)


def _model_calls(activities: list[Activity]) -> list[Activity]:
    """One activity for each model call, in start order: of nested records, the innermost that has the reply."""
    best: dict[Activity, list[Activity]] = {}
    for activity in reversed(activities):
        if activity.kind == "model":
            inner = [call for child in activity.children if child.repeats for call in best.pop(child)]
            keep_inner = len(inner) > 1 or (inner and (inner[0].outputs or not activity.outputs))
            best[activity] = inner if keep_inner else [activity]
    calls = [call for calls in reversed(best.values()) for call in calls]
    return sorted(calls, key=lambda call: call.span.start_ns)


def _speaks_for_the_run(activity: Activity) -> bool:
    if activity.kind == "agent":
        return activity.within_tool is None
    return activity.kind == "chain" and activity.parent is None


def _error(wrappers: list[Activity], last_model: Activity | None) -> str | None:
    last = max(wrappers, key=lambda wrapper: wrapper.span.end_ns, default=None)
    reasons = [activity.error for activity in (last, last_model) if activity and activity.error]
    return min(reasons, key=lambda reason: reason == "error", default=None)


def _latency(outermost: list[Span]) -> float | None:
    """The time that the agent worked, without the pauses between a session's turns."""
    turns: dict[str, tuple[int, int]] = {}
    for span in outermost:
        if not span.is_log and 0 < span.start_ns <= span.end_ns:
            start, end = turns.get(span.trace_id, (span.start_ns, span.end_ns))
            turns[span.trace_id] = (min(start, span.start_ns), max(end, span.end_ns))
    elapsed = reached = 0
    for start, end in sorted(turns.values()):
        elapsed += max(0, end - max(start, reached))
        reached = max(reached, end)
    return elapsed / 1e9 if turns else None


def _prompt(wrappers: list[Activity], models: list[Activity]) -> str | None:
    """What the first turn was asked. A model sees it inside a template, so an agent span's version is better."""
    seen = next(filter(None, (_last_said(model.inputs, "user") for model in models)), None)
    for wrapper in wrappers:
        if models and wrapper.span.start_ns > models[0].span.start_ns:
            break
        value = decoded(_last_said(wrapper.inputs, "user") or wrapper.get(dialects.INPUT))
        if text := _prose(value):
            return text
        text = _unwrapped(value, PROMPT_KEYS, "user")
        if text and (seen is None or (text in seen and decoded(seen) != value)):
            return text
    return seen


def _answer(wrappers: list[Activity], last_model: Activity | None) -> str | None:
    """What the last turn answered: an agent span's text, else the last model call's, else an agent span's data."""
    ended = last_model.span.end_ns if last_model else 0
    closing = [wrapper for wrapper in wrappers if wrapper.span.end_ns >= ended]
    closing.sort(key=lambda wrapper: wrapper.span.end_ns, reverse=True)
    for wrapper in closing:
        if text := _prose(decoded(_said(wrapper))):
            return text
    if closing and closing[0].error and not _said(closing[0]):
        return None  # The run crashed, and whatever the model said before that never reached the user.
    if last_model and (text := _reply(last_model)) is not None:
        return text
    for wrapper in closing:
        if not (said := _said(wrapper)):
            continue
        if wrapper.outputs or "final_result" in wrapper.attributes:
            return written(said)
        is_all_there_is = not last_model and isinstance(decoded(said), dict | list)
        return _unwrapped(decoded(said), ANSWER_KEYS, "assistant") or (written(said) if is_all_there_is else None)
    return None


def _said(activity: Activity) -> Any:
    return _last_said(activity.outputs, "assistant") if activity.outputs else activity.get(dialects.OUTPUT)


def _reply(model: Activity) -> str | None:
    # `output.value` on a model span may be a provider's whole response; the other names hold only the reply.
    is_raw = not model.outputs and "output.value" in model.attributes
    return _prose(_said(model)) if is_raw else as_text(_said(model))


def _last_said(messages: list[ChatMessage], role: str) -> str | None:
    if role == "user":
        return next((message.text for message in reversed(messages) if message.role == role and message.text), None)
    return next((message.text for message in reversed(messages) if message.role == role), None)


def _prose(value: Any) -> str | None:
    return value if isinstance(value, str) and not NOT_PROSE.match(value) else None


def _unwrapped(value: Any, keys: tuple[str, ...], role: str, depth: int = MAX_UNWRAPPING) -> str | None:
    """The text inside a function's arguments or a graph's state."""
    if isinstance(value, str) or depth == 0:
        return _prose(value)
    if messages := read_messages(value if isinstance(value, list) else [value]):
        return _last_said(messages, role)
    if isinstance(value, dict):
        inner = [value[key] for key in keys if key in value] or (list(value.values()) if len(value) == 1 else [])
    else:
        inner = value[-1:] if isinstance(value, list) else []
    return next((text for item in inner if (text := _unwrapped(item, keys, role, depth - 1))), None)


class _Steps:
    """A draw's model calls and tool calls, added to a transcript in the order in which they started.

    The tool calls are those of the tool spans. Where tools are not instrumented, they are what the models asked for.
    """

    def __init__(
        self,
        transcript: Transcript,
        activities: list[Activity],
        models: list[Activity],
        said: list[tuple[int, ChatMessage]],
    ) -> None:
        tools = [activity for activity in activities if activity.kind == "tool" and not activity.repeats]
        steps = {*models, *tools}
        self._steps = [activity for activity in activities if activity in steps] if tools else models
        self._transcript = transcript
        self._said = deque(said)
        self._has_tool_spans = bool(tools)
        self._never_run = dialects.NEVER_RUN if any(activity.kind == "agent" for activity in activities) else ()
        self._asked: set[str | None] = set()
        self._not_yet_run: defaultdict[str | None, deque[tuple[Activity, Request]]] = defaultdict(deque)
        self._latest_model: dict[Activity | None, Activity] = {}
        self._latest_sibling: dict[str, tuple[Activity, Hashable]] = {}

    def add_all(self) -> None:
        for step in sorted(self._steps, key=lambda activity: activity.span.start_ns):
            while self._said and self._said[0][0] <= step.span.start_ns:
                self._transcript.add(self._said.popleft()[1])
            (self._add_model if step.kind == "model" else self._add_tool)(step)
        for _, message in self._said:
            self._transcript.add(message)

    def _add_model(self, model: Activity) -> None:
        _answer_from(model.inputs, self._transcript)
        self._transcript.use(model.usage)
        self._latest_model[model.within_tool] = model
        # With only log records, the spans around a model call look like model calls and repeat its requests.
        fresh = [request for request in model.requests if not (model.span.is_log and request.id in self._asked)]
        self._asked.update(request.id for request in model.requests if request.id)
        if fresh and model.within_tool is None:
            asking = [part for message in model.outputs for part in message.parts]
            self._transcript.say("".join(part for part in asking if isinstance(part, str)))
        if not self._has_tool_spans:
            for request in fresh:
                if not request.name.startswith(self._never_run):
                    self._transcript.request(request, model)
            _answer_from(model.outputs, self._transcript)
        for request in model.requests:
            for key in (request.id, request.name):
                waiting = self._not_yet_run[key]
                if waiting and waiting[-1][0] is not model:
                    waiting.clear()
                waiting.append((model, request))

    def _add_tool(self, tool: Activity) -> None:
        waiting = self._not_yet_run[tool.call_id or tool.tool_name] or self._not_yet_run[tool.tool_name]
        model, request = waiting.popleft() if waiting else (None, None)
        group: Hashable = model or _likely_issuer(tool, self._latest_model.get(tool.within_tool))
        if group is None:
            sibling, sibling_group = self._latest_sibling.get(tool.span.parent_id, (None, None))
            group = sibling_group if sibling and tool.span.start_ns < sibling.span.end_ns else tool
        self._latest_sibling[tool.span.parent_id] = (tool, group)
        call = Request(request.id if request else tool.call_id, tool.tool_name, _arguments(tool, request))
        self._transcript.request(call, group, _outcome(tool))


def _likely_issuer(tool: Activity, model: Activity | None) -> Activity | None:
    """With no content captured, a call that came from a model came from the latest one."""
    return model if model and not model.outputs and (tool.call_id or _stopped_for_tools(model)) else None


def _stopped_for_tools(model: Activity) -> bool:
    return "tool" in written(model.get(dialects.FINISH_REASON)).lower()


def _records(tool: Activity) -> list[Activity]:
    return [tool, *(child for child in tool.children if child.repeats)]


def _arguments(tool: Activity, request: Request | None) -> Any:
    """The span's own record, unless that is missing or only a bare value and the model's request is known."""
    recorded = (tool_arguments(record.attributes, record.events) for record in _records(tool))
    arguments = next((value for value in recorded if value is not None), None)
    if request and request.arguments is not None and not isinstance(arguments, dict):
        return request.arguments
    return arguments


def _outcome(tool: Activity) -> ToolOutcome | None:
    known = [tool_outcome(record.attributes, record.events) for record in _records(tool)]
    outcome = next((outcome for outcome in known if outcome.result is not None), known[0])
    error = tool.error or outcome.error or tool.get(dialects.TOOL_STATUS) == "error" or None
    return ToolOutcome(None, None, outcome.result, error) if error or outcome.result is not None else None


def _answer_from(messages: list[ChatMessage], transcript: Transcript) -> None:
    """A model is shown the results of its latest calls, which fills in those that no span recorded."""
    latest = max((index for index, message in enumerate(messages) if message.requests), default=0)
    for message in messages[latest:]:
        for outcome in message.outcomes:
            if outcome.id or outcome.name:
                transcript.answer(outcome)
