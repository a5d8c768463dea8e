"""Reading and awaiting a draw's spans, which reach CloudWatch Logs minutes late and in any order."""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from evalkit.agents.calls import Rejected
from evalkit.agents.replies import merged
from evalkit.agents.session import Clock, Session
from evalkit.integrations.aws.client import AwsError, call_aws
from evalkit.integrations.otel.activity import activities_in
from evalkit.integrations.otel.assembly import trace_from_spans
from evalkit.integrations.otel.spans import Span, joined, spans_from
from evalkit.records.errors import Unavailable
from evalkit.records.trace import Trace

SHARED_GROUP = "aws/spans"
CLOCK_SKEW_S = 300
SESSIONS_A_QUERY = 50
MAX_ROWS = 100_000


class SessionLogs:
    """The reader of sessions' spans. Draws that wait together share queries, which AWS bills for and limits."""

    def __init__(self, client: Any, runtime_group: str, poll_s: float) -> None:
        self.groups = (SHARED_GROUP, runtime_group)
        self._client = client
        self._poll_s = poll_s
        self._started: dict[str, float] = {}
        self._turn = asyncio.Lock()
        self._read_at = -math.inf
        self._found: dict[str, list[Span]] | Unavailable = {}

    @contextmanager
    def watching(self, session_id: str, started: float) -> Iterator[None]:
        self._started[session_id] = started
        try:
            yield
        finally:
            del self._started[session_id]

    async def next_read(self, session_id: str) -> list[Span]:
        """All that has arrived for a watched session. Two calls never get the same reading."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._read_at < asked_at:
                await asyncio.sleep(max(0, self._read_at + self._poll_s - time.monotonic()))
                try:
                    self._found = await self._read(dict(self._started))
                except Unavailable as fault:
                    self._found = fault
                self._read_at = time.monotonic()
        if isinstance(self._found, Unavailable):
            raise self._found
        return self._found.get(session_id, [])

    async def check_access(self) -> None:
        """Find out that the logs may not be read before any draw is paid for."""
        try:
            await self._read({"none": time.time()})
        except Unavailable as fault:
            if not fault.retry:
                raise

    async def _read(self, started: dict[str, float]) -> dict[str, list[Span]]:
        found = defaultdict(list)
        sessions = list(started)
        for first in range(0, len(sessions), SESSIONS_A_QUERY):
            for group in self.groups:
                rows = await self._query(group, sessions[first : first + SESSIONS_A_QUERY], min(started.values()))
                for span in spans_from(rows):
                    found[str(span.attributes.get("session.id"))].append(span)
        return found

    async def _query(self, group: str, sessions: list[str], since: float) -> list[Any]:
        query = (
            f"fields @message | filter attributes.session.id in {json.dumps(sessions)}"
            " and ispresent(scope.name) and ispresent(traceId) and ispresent(spanId)"
        )
        window = {"startTime": int(since - CLOCK_SKEW_S), "endTime": int(time.time() + CLOCK_SKEW_S)}
        try:
            started = await call_aws(
                self._client.start_query, logGroupName=group, queryString=query, limit=MAX_ROWS, **window
            )
        except AwsError as error:
            # Which of the two groups exists depends on how the runtime delivers its spans.
            if error.is_not_found:
                return []
            raise
        rows = await self._results(started["queryId"])
        if len(rows) >= MAX_ROWS:
            raise Unavailable(f"the sessions have more than {MAX_ROWS:,} records; lower [run] concurrency", retry=False)
        return rows

    async def _results(self, query_id: str) -> list[Any]:
        while True:
            page = await call_aws(self._client.get_query_results, queryId=query_id)
            if page["status"] not in ("Scheduled", "Running"):
                break
            await asyncio.sleep(self._poll_s / 10)
        if page["status"] != "Complete":
            raise Unavailable(f"the CloudWatch query ended as {page['status']}")
        rows: list[Any] = page["results"]
        while token := page.get("nextToken"):
            page = await call_aws(self._client.get_query_results, queryId=query_id, nextToken=token)
            rows += page["results"]
        return rows


class SpanWaiter:
    """What holds each draw until all of its spans have arrived."""

    def __init__(self, logs: SessionLogs, clock: Clock, wait_s: float) -> None:
        self._logs, self._clock, self._wait_s = logs, clock, wait_s
        self._has_worked = False
        # By session id, the spans of its earlier turns, which each reading of the session has again.
        self._earlier: dict[str, set[tuple[str, str]]] = {}

    async def completed(self, reply: Trace, session: Session, started: float) -> Trace:
        """The reply, with what only its spans can tell."""
        return merged(reply, await self._observed(reply, session, started))

    async def explained(self, crash: Trace, session: Session, started: float) -> Trace:
        """The crash, with its cause. A container answers alike for a bug and for a throttled model."""
        observed = await self._observed(crash, session, started)
        error = f"{crash.error} Its spans say: {observed.error}" if observed.error else crash.error
        return replace(crash, error=error, unavailable=observed.unavailable)

    async def _observed(self, reply: Trace, session: Session, started: float) -> Trace:
        if not session.turn:
            self._earlier[session.id] = set()
            session.cleanup.callback(self._earlier.pop, session.id)
        arrivals = _Arrivals(self._logs, session, reply, self._earlier[session.id])
        with self._logs.watching(session.id, started):
            await self._clock.poll(arrivals.settled, cap_s=self._wait_s, every_s=0)
        # A whole trace that lacks content or is short of min_spans goes on to the checks, which report that.
        if not arrivals.is_whole:
            shortfall = f"{self._shortfall(arrivals)} (session {session.id}, span_wait_s = {self._wait_s:g})"
            message = f"{reply.error} The cause is unknown: {shortfall}" if reply.error else shortfall
            # Another try would pay for the agent again. If no draw has ever had its spans, none is likely to.
            raise Rejected(message) if self._has_worked else Unavailable(message, retry=False)
        self._has_worked = True
        self._earlier[session.id] |= {(span.trace_id, span.span_id) for span in arrivals.spans}
        return trace_from_spans(arrivals.spans)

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
    """Those of one turn's spans that CloudWatch has so far."""

    def __init__(self, logs: SessionLogs, session: Session, reply: Trace, earlier: set[tuple[str, str]]) -> None:
        self._logs, self._session, self._reply, self._earlier = logs, session, reply, earlier
        self.spans: list[Span] = []
        self.fault: Unavailable | None = None

    async def settled(self) -> bool | None:
        before = len(self.spans)
        try:
            found = await self._logs.next_read(self._session.id)
        except Unavailable as fault:
            if not fault.retry:
                raise
            self.fault = fault
            return None
        self.spans, self.fault = [span for span in found if (span.trace_id, span.span_id) not in self._earlier], None
        return (len(self.spans) == before and self.is_whole and self._has_all_content()) or None

    @property
    def is_whole(self) -> bool:
        """An agent that crashed at once leaves only the span of the request."""
        if self._reply.error and not activities_in(joined(self.spans)):
            return any(span.name.endswith("/invocations") for span in self.spans)
        return _is_whole(self.spans)

    def _has_all_content(self) -> bool:
        if self._reply.error:
            return True
        trace = trace_from_spans(self.spans)
        has_answer = bool(self._reply.output or trace.error) or trace.output is not None
        has_arguments = all(call.arguments is not None for call in trace.tool_calls or ())
        case = self._session.case
        return (
            has_answer and has_arguments and (case.is_conversation or (trace.span_count or 0) >= (case.min_spans or 0))
        )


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
