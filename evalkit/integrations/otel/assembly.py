"""All the spans of one draw, read as one trace."""

from collections.abc import Iterable

from evalkit.agents.outages import is_outage
from evalkit.agents.values import as_amount, as_count, as_name, known_sum
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.activity import Activity, activities_in, measure
from evalkit.integrations.otel.span import Span, joined
from evalkit.integrations.otel.texts import answer_of, prompt_of
from evalkit.integrations.otel.tools import tool_calls
from evalkit.records.trace import Trace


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
