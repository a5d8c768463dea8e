"""The Python check that cases made from finds name. Its import path must therefore stay."""

from evalkit.records.trace import Trace
from evalkit.records.wording import listed


def last_calls_succeed(trace: Trace) -> bool | str:
    """Holds unless the last call of some tool failed. An error that the agent recovered from is no fault."""
    if trace.tool_calls is None:
        raise ValueError("the trace does not record its tool calls")
    failed = [name for name, call in {call.name: call for call in trace.tool_calls}.items() if call.error]
    return f"its last call of {listed(failed)} failed" if failed else True
