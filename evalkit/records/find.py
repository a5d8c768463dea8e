"""A find: a production trace that discovery thinks should become a case."""

from evalkit.records.base import Count, Positive, Record
from evalkit.records.trace import Trace


class Find(Record, frozen=True, kw_only=True):
    """`trace` carries its `prompt`. It stands for `similar` traces, from which `weight` is proposed for the case."""

    trace: Trace
    reasons: list[str] = []
    similar: Count = 1
    weight: Positive = 1.0
