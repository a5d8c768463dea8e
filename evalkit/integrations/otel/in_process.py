"""A worker's side of collecting the spans of a Python agent that uses the OpenTelemetry SDK."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from evalkit.agents.worker_main import notify


def forward_spans() -> None:
    """Call this after importing the agent, so that a tracer provider of its own is the one we listen to."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    if add_span_processor := getattr(trace.get_tracer_provider(), "add_span_processor", None):
        add_span_processor(_Forwarder())


@contextmanager
def under_our_span(headers: Mapping[str, str], session_id: str) -> Iterator[None]:
    parent = TraceContextTextMapPropagator().extract(headers)
    token = context.attach(baggage.set_baggage("session.id", session_id, parent))
    try:
        yield
    finally:
        context.detach(token)


class _Forwarder(SpanProcessor):
    """A span processor that sends each finished span to the run that owns this worker."""

    def on_end(self, span: ReadableSpan) -> None:
        scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
        notify({**json.loads(span.to_json(indent=None)), "scope": {"name": scope}})
