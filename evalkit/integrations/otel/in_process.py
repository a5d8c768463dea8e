"""Spans of a Python agent that runs in our own process and uses the OpenTelemetry SDK."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from evalkit.agents.session import Invoker, Session
from evalkit.integrations.otel.inbox import Inbox
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.trace import Trace


@contextmanager
def capturing(invoke: Invoker, inbox: Inbox) -> Iterator[Invoker]:
    """Call this after importing the agent, so that a tracer provider of its own is the one we listen to."""
    loop = asyncio.get_running_loop()

    def deliver(span: ReadableSpan) -> None:
        scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
        document = {**json.loads(span.to_json(indent=None)), "scope": {"name": scope}}
        loop.call_soon_threadsafe(inbox.deliver, spans_from(document))

    async def invoke_under_our_span(session: Session) -> Trace:
        parent = TraceContextTextMapPropagator().extract(session.headers)
        token = context.attach(baggage.set_baggage("session.id", session.id, parent))
        try:
            return await invoke(session)
        finally:
            context.detach(token)

    listeners = _tap().listeners
    listeners.append(deliver)
    try:
        yield invoke_under_our_span
    finally:
        listeners.remove(deliver)


class _Tap(SpanProcessor):
    def __init__(self) -> None:
        self.listeners: list[Callable[[ReadableSpan], None]] = []

    def on_end(self, span: ReadableSpan) -> None:
        for listener in list(self.listeners):
            listener(span)


@cache
def _tap() -> _Tap:
    """One for the life of the process: the global provider is set once, and cannot drop a processor."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    tap = _Tap()
    if add_span_processor := getattr(trace.get_tracer_provider(), "add_span_processor", None):
        add_span_processor(tap)
    return tap
