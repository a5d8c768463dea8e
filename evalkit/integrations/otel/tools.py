"""The tool calls in a tree of activities, and which of them were issued together."""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from evalkit.agents.messages import CallLog, Message, Outcome, Request
from evalkit.integrations.otel import content, dialects
from evalkit.integrations.otel.activity import Activity
from evalkit.records.base import written
from evalkit.records.trace import ToolCall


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
    recorded = (content.tool_arguments(record.attributes, record.events) for record in _records(tool))
    arguments = next((value for value in recorded if value is not None), None)
    if request and request.arguments is not None and not isinstance(arguments, dict):
        return request.arguments
    return arguments


def _outcome(tool: Activity) -> Outcome | None:
    known = [content.tool_outcome(record.attributes, record.events) for record in _records(tool)]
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
