"""evalkit fails a pull request when an LLM agent got worse, and only then."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalkit.integrations.traces import read_traces
    from evalkit.noise.measure import measure_noise
    from evalkit.pipeline.api import record_baseline, run_gate
    from evalkit.pipeline.gate import gate
    from evalkit.pipeline.importing import import_cases
    from evalkit.pipeline.result import GateResult, open_result
    from evalkit.records.case import Case
    from evalkit.records.errors import EvalkitError, Unavailable
    from evalkit.records.trace import ToolCall, Trace
    from evalkit.store.cases import read_cases

__all__ = [
    "Case",
    "EvalkitError",
    "GateResult",
    "ToolCall",
    "Trace",
    "Unavailable",
    "gate",
    "import_cases",
    "measure_noise",
    "open_result",
    "read_cases",
    "read_traces",
    "record_baseline",
    "run_gate",
]

# Loaded on first use, so that each command, and an agent that only wants `Unavailable`, pays for no more than it needs.
_HOMES = {
    "Case": "records.case",
    "EvalkitError": "records.errors",
    "GateResult": "pipeline.result",
    "ToolCall": "records.trace",
    "Trace": "records.trace",
    "Unavailable": "records.errors",
    "gate": "pipeline.gate",
    "import_cases": "pipeline.importing",
    "measure_noise": "noise.measure",
    "open_result": "pipeline.result",
    "read_cases": "store.cases",
    "read_traces": "integrations.traces",
    "record_baseline": "pipeline.api",
    "run_gate": "pipeline.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
    return getattr(import_module(f"evalkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
