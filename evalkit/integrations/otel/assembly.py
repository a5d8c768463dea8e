"""The tool calls in a tree of activities, and which of them were issued together."""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from evalkit.agents.messages import CallLog, Message, Outcome, Request, read_messages, user_texts
from evalkit.agents.outages import is_outage
from evalkit.agents.values import as_amount, as_count, as_name, as_text, decoded, known_sum
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.activity import Activity, activities_in, measure, tool_arguments, tool_outcome
from evalkit.integrations.otel.spans import Span, joined
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.trace import ToolCall, Trace


def trace_from_spans(spans: Iterable[Span]) -> Trace:
    """The caller vouches that the spans are complete: no tool spans among them means no tool calls."""
    ordered = joined(spans)
    return assemble(ordered, activities_in(ordered))


def assemble(spans: list[Span], activities: list[Activity]) -> Trace:
    models = _model_calls(activities)
    own_models = [model for model in models if model.within_tool is None] or models
    last_model = max(reversed(own_models), key=lambda model: model.span.end_ns, default=None)
    wrappers = [activity for activity in activities if _speaks_for_the_run(activity)]
    output = answer_of(wrappers, last_model)
    error = _error(wrappers, last_model) if output is None else None
    failed_call = last_model.error if last_model else None
    return Trace(
        case_id=named(spans, dialects.CASE_ID) or "",
        draw=as_count(named(spans, dialects.DRAW)) or 0,
        session_id=named(spans, dialects.SESSION),
        prompt=prompt_of(wrappers, own_models),
        output=output,
        tool_calls=tool_calls(activities, models) if activities or _count(spans) else None,
        input_tokens=measure(activities, lambda activity: as_count(activity.get(dialects.INPUT_TOKENS))),
        output_tokens=measure(activities, lambda activity: as_count(activity.get(dialects.OUTPUT_TOKENS))),
        cost_usd=measure(activities, _cost),
        latency_s=_latency([activity.span for activity in activities if activity.parent is None]),
        span_count=_count(spans),
        model=as_name(last_model.get(dialects.MODEL)) if last_model else None,
        error=error,
        unavailable=bool(error and is_outage(failed_call or error, of_a_model_call=bool(failed_call))),
    )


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


def _cost(activity: Activity) -> float | None:
    whole = as_amount(activity.get(dialects.COST))
    return (
        known_sum(as_amount(activity.attributes.get(name)) for name in dialects.COST_PARTS) if whole is None else whole
    )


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
            yield assemble(members, activities)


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


PROMPT_KEYS = ("messages", "new_message", "task", "prompt", "query", "question", "input", "inputs", "args", "kwargs")
ANSWER_KEYS = ("messages", "final_output", "answer", "response", "output", "outputs", "result", "raw", "content")
# Some instrumentations record a Python object's repr, or JSON that was cut short.
NOT_PROSE = re.compile(r"""\s*(\w+\(\w+=|<\w+(\.\w+)* object|\[*\{["']|None$|null$)""")
MAX_UNWRAPPING = 4


def prompt_of(wrappers: list[Activity], models: list[Activity]) -> str | None:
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


def answer_of(wrappers: list[Activity], last_model: Activity | None) -> str | None:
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


def _last_said(messages: list[Message], role: str) -> str | None:
    if role == "user":
        return next(reversed(user_texts(messages)), None)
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


def tool_calls(activities: list[Activity], models: list[Activity]) -> list[ToolCall] | None:
    """From the tool spans. Where tools are not instrumented, from what the model calls asked for."""
    tools = [activity for activity in activities if activity.kind == "tool" and not activity.repeats]
    if tools:
        calls = {*models, *tools}
        return _from_tool_spans([activity for activity in activities if activity in calls])
    if any(_stopped_for_tools(model) and not model.requests for model in models):
        return None
    in_framework = any(activity.kind == "agent" for activity in activities)
    return _from_requests(models, never_run=dialects.NEVER_RUN if in_framework else ())


class _Requests:
    """The calls that models have asked for and no tool span has run yet."""

    def __init__(self) -> None:
        self._open: defaultdict[str | None, deque[tuple[Activity, Request]]] = defaultdict(deque)

    def add(self, model: Activity) -> None:
        for request in model.requests:
            for key in (request.id, request.name):
                waiting = self._open[key]
                if waiting and waiting[-1][0] is not model:
                    waiting.clear()
                waiting.append((model, request))

    def claim(self, tool: Activity) -> tuple[Activity, Request] | None:
        waiting = self._open[tool.call_id or tool.tool_name] or self._open[tool.tool_name]
        return waiting.popleft() if waiting else None


def _from_tool_spans(models_and_tools: list[Activity]) -> list[ToolCall]:
    log = CallLog()
    requests = _Requests()
    latest_model: dict[Activity | None, Activity] = {}
    latest_sibling: dict[str, tuple[Activity, Hashable]] = {}
    for activity in sorted(models_and_tools, key=lambda activity: activity.span.start_ns):
        if activity.kind == "model":
            _answer_from(activity.inputs, log)
            requests.add(activity)
            latest_model[activity.within_tool] = activity
            continue
        model, request = requests.claim(activity) or (None, None)
        group: Hashable = model or _likely_issuer(activity, latest_model.get(activity.within_tool))
        if group is None:
            sibling, sibling_group = latest_sibling.get(activity.span.parent_id, (None, None))
            group = sibling_group if sibling and activity.span.start_ns < sibling.span.end_ns else activity
        latest_sibling[activity.span.parent_id] = (activity, group)
        call_id = request.id if request else activity.call_id
        log.request(Request(call_id, activity.tool_name, _arguments(activity, request)), group, _outcome(activity))
    return log.calls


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


def _outcome(tool: Activity) -> Outcome | None:
    known = [tool_outcome(record.attributes, record.events) for record in _records(tool)]
    outcome = next((outcome for outcome in known if outcome.result is not None), known[0])
    error = tool.error or outcome.error or tool.get(dialects.TOOL_STATUS) == "error" or None
    return Outcome(None, None, outcome.result, error) if error or outcome.result is not None else None


def _answer_from(messages: list[Message], log: CallLog) -> None:
    """A model is shown the results of its latest calls, which fills in those that no span recorded."""
    latest = max((index for index, message in enumerate(messages) if message.requests), default=0)
    for message in messages[latest:]:
        for outcome in message.outcomes:
            if outcome.id or outcome.name:
                log.answer(outcome)


def _from_requests(models: list[Activity], never_run: tuple[str, ...]) -> list[ToolCall]:
    log = CallLog()
    logged: set[str | None] = set()
    for model in models:
        _answer_from(model.inputs, log)
        for request in model.requests:
            # With only log records, the spans around a model call look like model calls and repeat its requests.
            if not request.name.startswith(never_run) and not (model.span.is_log and request.id in logged):
                log.request(request, model)
        logged.update(request.id for request in model.requests if request.id)
        _answer_from(model.outputs, log)
    return log.calls
