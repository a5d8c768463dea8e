"""OpenTelemetry spans: any export -> Span -> Activity, by a table of dialects -> Trace."""

from evalkit.formats.spans.activity import has_agent_spans
from evalkit.formats.spans.assembly import trace_from_spans
from evalkit.formats.spans.exports import spans_from
from evalkit.formats.spans.sessions import traces_from_spans
from evalkit.formats.spans.span import Event, Span

__all__ = ["Event", "Span", "has_agent_spans", "spans_from", "trace_from_spans", "traces_from_spans"]
