"""Checks on what a draw used."""

from collections.abc import Callable, Iterator
from functools import partial

from evalkit.records.case import Limits
from evalkit.records.trace import Trace
from evalkit.scoring.checks.check import Check, Fault, recorded
from evalkit.scoring.checks.trajectory import steps, tool_calls

Measure = Callable[[Trace], float]

_MEASURES: dict[str, Measure] = {
    "cost_usd": lambda trace: recorded(trace.cost_usd, "cost_usd"),
    "latency_s": lambda trace: recorded(trace.latency_s, "latency_s"),
    "tokens": lambda trace: (
        recorded(trace.input_tokens, "input_tokens") + recorded(trace.output_tokens, "output_tokens")
    ),
    "steps": lambda trace: len(list(steps(tool_calls(trace)))),
}


def limit_checks(limits: Limits) -> Iterator[Check]:
    for name, measure in _MEASURES.items():
        if (limit := getattr(limits, name)) is not None:
            yield Check("limits", f"{name} of at most {limit:.10g}", partial(_excess, measure, limit))


def _excess(measure: Measure, limit: float, trace: Trace) -> Fault | None:
    used = float(f"{measure(trace):.10g}")  # a cost summed to 0.30000000000000004 is within 0.3
    return Fault(f"it was {used:.10g}") if used > limit else None
