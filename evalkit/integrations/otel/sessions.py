"""Sorts the spans of a whole export into draws."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.activity import activities_in
from evalkit.integrations.otel.assembly import assemble, named
from evalkit.integrations.otel.span import Span, joined
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace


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
