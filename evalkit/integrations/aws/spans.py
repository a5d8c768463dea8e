"""Waiting until CloudWatch has all of a draw's spans, which come minutes late and in any order."""

from collections import defaultdict

from evalkit.agents.calls import Rejected
from evalkit.agents.replies import merged
from evalkit.agents.session import Clock, Session
from evalkit.integrations.aws.logs import SessionLogs
from evalkit.integrations.otel.activity import activities_in
from evalkit.integrations.otel.assembly import trace_from_spans
from evalkit.integrations.otel.spans import Span, joined
from evalkit.records.errors import Unavailable
from evalkit.records.trace import Trace


class SpanWaiter:
    def __init__(self, logs: SessionLogs, clock: Clock, wait_s: float) -> None:
        self._logs, self._clock, self._wait_s = logs, clock, wait_s
        self._has_worked = False

    async def completed(self, reply: Trace, session: Session, started: float) -> Trace:
        """The reply, with what only its spans can tell."""
        arrivals = _Arrivals(self._logs, session, reply)
        with self._logs.watching(session.id, started):
            await self._clock.poll(arrivals.settled, cap_s=self._wait_s, every_s=0)
        # A whole trace that lacks content or is short of min_spans goes on to the checks, which report that.
        if not _is_whole(arrivals.spans):
            message = f"{self._shortfall(arrivals)} (session {session.id}, span_wait_s = {self._wait_s:g})"
            # Another try would pay for the agent again. If no draw has ever had its spans, none is likely to.
            raise Rejected(message) if self._has_worked else Unavailable(message, retry=False)
        self._has_worked = True
        return merged(reply, trace_from_spans(arrivals.spans))

    def _shortfall(self, arrivals: "_Arrivals") -> str:
        if arrivals.fault:
            return f"the spans could not be read: {arrivals.fault}"
        if arrivals.spans:
            return "only part of the trace reached CloudWatch; check that the agent's framework is instrumented"
        return (
            f"no spans reached {' or '.join(self._logs.groups)}; "
            "turn on CloudWatch Transaction Search, and instrument the agent with ADOT"
        )


class _Arrivals:
    def __init__(self, logs: SessionLogs, session: Session, reply: Trace) -> None:
        self._logs, self._session, self._reply = logs, session, reply
        self.spans: list[Span] = []
        self.fault: Unavailable | None = None

    async def settled(self) -> bool | None:
        before = len(self.spans)
        try:
            self.spans, self.fault = await self._logs.next_read(self._session.id), None
        except Unavailable as fault:
            if not fault.retry:
                raise
            self.fault = fault
            return None
        return (len(self.spans) == before and _is_whole(self.spans) and self._has_all_content()) or None

    def _has_all_content(self) -> bool:
        trace = trace_from_spans(self.spans)
        has_answer = bool(self._reply.output or trace.error) or trace.output is not None
        has_arguments = all(call.arguments is not None for call in trace.tool_calls or ())
        return has_answer and has_arguments and (trace.span_count or 0) >= (self._session.case.min_spans or 0)


def _is_whole(records: list[Span]) -> bool:
    """The agent's spans form one tree, under a span that ends only when the agent does.

    The top span's own parent is AgentCore's and may never be there, so a missing parent alone proves nothing.
    """
    spans = joined(records)
    activities = activities_in(spans)
    traces = {activity.span.trace_id for activity in activities}
    known = {(span.trace_id, span.span_id) for span in spans}
    tops = defaultdict(list)
    for span in spans:
        if span.trace_id in traces and (span.trace_id, span.parent_id) not in known:
            tops[span.trace_id].append(span)
    if not activities or any(len(top) > 1 or top[0].is_log for top in tops.values()):
        return False
    if any(activity.kind == "agent" and activity.parent is None for activity in activities):
        return True
    return any(span.trace_id in traces and (span.name.endswith("/invocations") or not span.parent_id) for span in spans)
