"""Telemetry tells an agent where to send its spans, and waits until all of a draw's have arrived."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.calls import Rejected
from evalkit.agents.chat import read_messages
from evalkit.agents.replies import merged
from evalkit.agents.session import Clock, Invoker, Session
from evalkit.integrations.otel.activity import has_agent_spans
from evalkit.integrations.otel.assembly import NO_CONTENT, trace_from_spans
from evalkit.integrations.otel.dialects import CAPTURE_CONTENT
from evalkit.integrations.otel.inbox import SESSION_RESOURCE, Arrivals, Inbox, SpanFile
from evalkit.integrations.otel.spans import Span
from evalkit.integrations.traces import NO_AGENT_SPANS
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.settings import SpanSettings
from evalkit.records.trace import Trace
from evalkit.records.wording import counted
from evalkit.scoring.checks.tools import expected_tools

POLL_EVERY_S = 0.2
# A late tool span must not fail a draw. With the default quiet_s, this outlasts the SDK's default 5 s between batches.
PATIENCE_BEFORE_FAILING = 3
SDK_SETTINGS = {
    "OTEL_SDK_DISABLED": "false",
    "OTEL_TRACES_SAMPLER": "always_on",
    "OTEL_BSP_SCHEDULE_DELAY": "200",
    "OTEL_BLRP_SCHEDULE_DELAY": "200",
    "OTEL_ATTRIBUTE_COUNT_LIMIT": "4096",
}
HOW_TO_TIE = "continue the traceparent that evalkit sends, or record the session id in an attribute"


class Telemetry:
    """A run's source of spans, which completes each draw's reply with what they show."""

    def __init__(self, settings: SpanSettings, clock: Clock, inbox: Inbox, source: str | SpanFile) -> None:
        """`source` is our receiver's URL, or the collector's file."""
        self.inbox = inbox
        self._settings = settings
        self._clock = clock
        self._source = source
        self._has_seen_an_agent = False
        self._lacks_content = False

    def exporter_env(self) -> dict[str, str]:
        """For any process of the agent's. A content setting of the user's own stays, as its values vary by library."""
        is_latest = "gen_ai_latest_experimental" in os.environ.get("OTEL_SEMCONV_STABILITY_OPT_IN", "")
        capture = os.environ.get(CAPTURE_CONTENT, "SPAN_ONLY" if is_latest else "true")
        return SDK_SETTINGS | {CAPTURE_CONTENT: capture} | self._endpoints("")

    async def draw(self, invoke: Invoker, session: Session) -> Trace:
        session.added_env.update(self._session_env(session))
        with self.inbox.expecting(session) as arrivals:
            started, unreadable = time.monotonic(), self.inbox.unreadable
            reply = await invoke(session)
            latency_s = time.monotonic() - started if reply.latency_s is None else reply.latency_s
            if reply.error:
                return reply
            observed = trace_from_spans(await self._wait_for(arrivals))
        if reply.tool_calls is None and self.inbox.unreadable > unreadable and _lacks_tools(session, observed):
            raise Rejected("a batch of spans could not be read, and may have held the missing calls; export OTLP")
        trace = merged(replace(reply, latency_s=latency_s, session_id=reply.session_id or session.id), observed)
        self._lacks_content |= reply.tool_calls is None and _lacks_content(session.case, trace)
        return trace

    def warnings(self) -> list[Finding]:
        """What may be missing from a trace that looked complete."""
        found = []
        if self.inbox.unreadable:
            message = f"{self.inbox.unreadable} batches of spans could not be read."
            found.append(
                Finding(code="spans_unreadable", level="warning", message=message, remedy="Export them as OTLP.")
            )
        strays = sum(has_agent_spans(spans) for spans in self.inbox.unclaimed.values())
        # A collector's file may well hold other people's traffic.
        if strays and self._has_seen_an_agent and isinstance(self._source, str):
            message = f"Model or tool calls in {counted(strays, 'trace')} belonged to no draw."
            remedy = "Carry the OpenTelemetry context into the agent's threads and services."
            found.append(Finding(code="spans_unclaimed", level="warning", message=message, remedy=remedy))
        if self._lacks_content:
            message = "The spans hold no content, so tool calls or their arguments are unknown."
            remedy = f"In [agent] env, set {CAPTURE_CONTENT} to SPAN_ONLY, or to true for an older instrumentation."
            found.append(Finding(code="spans_without_content", level="warning", message=message, remedy=remedy))
        return found

    async def _wait_for(self, arrivals: Arrivals) -> list[Span]:
        async def settled() -> bool | None:
            if isinstance(self._source, SpanFile):
                self._source.deliver_new_lines()
            quiet_for_s = time.monotonic() - max(arrivals.changed_at, answered_at)
            return arrivals.tangled or self._is_complete(arrivals, quiet_for_s) or None

        answered_at = time.monotonic()
        await self._clock.poll(settled, cap_s=self._settings.wait_s, every_s=POLL_EVERY_S)
        # A whole trace that is still short of min_spans goes on to the checks, which report that.
        if fault := self._fault(arrivals):
            # Another try would pay for the agent again. If no draw has ever had its spans, none is likely to.
            raise Rejected(fault) if self._has_seen_an_agent else Unavailable(fault, retry=False)
        return arrivals.spans

    def _is_complete(self, arrivals: Arrivals, quiet_for_s: float) -> bool:
        case, spans = arrivals.session.case, arrivals.spans
        if quiet_for_s < self._settings.quiet_s or self._fault(arrivals):
            return False
        # In a conversation, min_spans is for all the turns together.
        if not case.is_conversation and sum(not span.is_log for span in spans) < (case.min_spans or 0):
            return False
        is_patience_over = quiet_for_s >= self._settings.quiet_s * PATIENCE_BEFORE_FAILING
        return is_patience_over or not _lacks_tools(arrivals.session, trace_from_spans(spans))

    def _fault(self, arrivals: Arrivals) -> str | None:
        waited = f"within wait_s = {self._settings.wait_s:g}"
        if arrivals.tangled:
            return "one trace holds the spans of several draws; start a new trace for each request"
        if not arrivals.records and self.inbox.unclaimed:
            return f"spans arrived, but none with this draw's ids {waited}; {HOW_TO_TIE}"
        if not arrivals.records:
            place = self._settings.file or f"{self._source}, which is in OTEL_EXPORTER_OTLP_ENDPOINT"
            return f"no spans arrived {waited}; have the agent export them, and flush before it exits, to {place}"
        if not arrivals.is_whole:
            return f"the trace was not complete {waited}: a parent span never arrived; flush the agent's exporter"
        # Until one draw proves that model and tool calls are recorded, their absence from another means nothing.
        self._has_seen_an_agent = self._has_seen_an_agent or has_agent_spans(arrivals.spans)
        return None if self._has_seen_an_agent else NO_AGENT_SPANS

    def _session_env(self, session: Session) -> dict[str, str]:
        resource = filter(None, [os.environ.get("OTEL_RESOURCE_ATTRIBUTES"), f"{SESSION_RESOURCE}={session.id}"])
        ids = {"TRACEPARENT": session.traceparent, "OTEL_RESOURCE_ATTRIBUTES": ",".join(resource)}
        return ids | self._endpoints(f"/{session.id}")

    def _endpoints(self, path: str) -> dict[str, str]:
        """An inherited variable for one signal would win over the general one, so each is set."""
        if isinstance(self._source, SpanFile):
            return {}
        url = self._source + path
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        for signal in ("TRACES", "LOGS"):
            env[f"OTEL_{signal}_EXPORTER"] = "otlp"
            env[f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"] = f"{url}/v1/{signal.lower()}"
            env[f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"] = "http/protobuf"
        return env | {"TRACELOOP_BASE_URL": url}


@asynccontextmanager
async def open_telemetry(
    settings: SpanSettings, folder: Path, clock: Clock, findings: list[Finding]
) -> AsyncIterator[Telemetry]:
    inbox = Inbox()
    async with AsyncExitStack() as stack:
        if settings.file:
            telemetry = Telemetry(settings, clock, inbox, SpanFile(folder / settings.file, inbox))
        else:
            from evalkit.integrations.otel.receiver import open_receiver

            url = await stack.enter_async_context(open_receiver(inbox, settings.port))
            telemetry = Telemetry(settings, clock, inbox, url)
        yield telemetry
        findings += telemetry.warnings()


def _lacks_tools(session: Session, trace: Trace) -> bool:
    """Whether the trace is without a tool that this turn must call, or that the case still waits for."""
    case = session.case
    earlier = read_messages(session.messages[len(case.history) :])
    names = expected_tools(case) - {request.name for message in earlier for request in message.requests}
    if turn := case.parts.get(session.turn + 1):
        names |= expected_tools(turn)
    return bool({name for name in names if "/" not in name} - {call.name for call in trace.tool_calls or ()})


def _lacks_content(case: Case, trace: Trace) -> bool:
    """Whether the case needs what an instrumentation records only when it is told to."""
    parts = case.parts.values()
    steps = [step for part in parts for step in part.expected_trajectory or () if not isinstance(step, str)]
    needs_arguments = bool(steps) or any(part.assertions for part in parts)
    has_no_arguments = bool(trace.known_calls) and all(call.arguments is None for call in trace.known_calls)
    return (has_no_arguments and needs_arguments) or trace.missing("tool_calls") == NO_CONTENT
