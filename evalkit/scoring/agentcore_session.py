"""A trace as the span documents that AgentCore's Evaluate API reads under its generic GenAI convention.

Live, recorded and frozen traces all go this way, so the canary measures the judge on what a live draw would send it.
"""

import time
import uuid
from typing import Any

from evalkit.formats.values import written
from evalkit.records.case import Case
from evalkit.records.trace import ToolCall, Trace

# The service reads a span only if its scope starts like this.
SCOPE = "opentelemetry.instrumentation.evalkit"
TICK_NS = 1_000_000


class SpanSession:
    """One agent span, and under it one span for each tool call. The ids are new each time, so nothing is cached."""

    def __init__(self, case: Case, trace: Trace) -> None:
        calls = trace.tool_calls or []
        self.id = str(uuid.uuid4())
        self.trace_id = uuid.uuid4().hex
        self._agent_id, *self.tool_ids = (f"{number + 1:016x}" for number in range(len(calls) + 1))
        ticks = 2 * len(calls) + 1
        self._start_ns = time.time_ns() - ticks * TICK_NS
        task = {"gen_ai.task.input": case.prompt, "gen_ai.task.output": _answer(trace)}
        self.documents = [self._span(self._agent_id, "invoke_agent", task, range(ticks))]
        self.documents += [self._tool_span(index, call) for index, call in enumerate(calls)]

    def _tool_span(self, index: int, call: ToolCall) -> dict[str, Any]:
        outcome = call.error if isinstance(call.error, str) and call.result is None else call.result
        content = {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": outcome}
        attributes = {name: written(value) for name, value in content.items() if value is not None}
        attributes |= {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": self.tool_ids[index]}
        span = self._span(self.tool_ids[index], "execute_tool", attributes, range(2 * index + 1, 2 * index + 2))
        return span | {"parentSpanId": self._agent_id} | ({"status": {"code": "ERROR"}} if call.error else {})

    def _span(self, span_id: str, operation: str, attributes: dict[str, str], ticks: range) -> dict[str, Any]:
        return {
            "resource": {"attributes": {"service.name": "evalkit"}},
            "scope": {"name": SCOPE, "version": "1"},
            "traceId": self.trace_id,
            "spanId": span_id,
            "name": f"{operation} {attributes.get('gen_ai.tool.name', 'agent')}",
            "kind": "INTERNAL",
            "startTimeUnixNano": self._start_ns + ticks.start * TICK_NS,
            "endTimeUnixNano": self._start_ns + ticks.stop * TICK_NS,
            "durationNano": len(ticks) * TICK_NS,
            "attributes": {"session.id": self.id, "gen_ai.operation.name": operation, **attributes},
            "status": {"code": "OK"},
        }


def _answer(trace: Trace) -> str:
    files = [f"Lines added to {path}:\n{written(lines)}" for path, lines in (trace.files or {}).items()]
    return "\n\n".join([trace.output or "", *files])
