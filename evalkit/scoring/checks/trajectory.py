"""Matching the tools an agent called against the expected trajectory."""

from collections.abc import Iterator
from functools import partial

from evalkit.records.case import ExpectedCall, TrajectoryMatch
from evalkit.records.trace import ToolCall, Trace
from evalkit.scoring.checks.arguments import Difference, arguments_of, difference
from evalkit.scoring.checks.check import Check, Fault, quote, recorded
from evalkit.scoring.checks.pairing import count_paired

Expected = str | ExpectedCall

MAX_NAMES = 20
_WORDING = {"exact": "exactly {}", "in_order": "{} in that order", "any_order": "{} in any order"}


def trajectory_check(expected: list[Expected], match: TrajectoryMatch) -> Check:
    wording = _WORDING[match] if len(expected) > 1 or match == "exact" else "a call of {}"
    wanted = wording.format(", ".join(map(_name, expected))) if expected else "no tool calls"
    return Check("expected_trajectory", wanted, partial(_find_fault, expected, match if expected else "exact"))


def tool_calls(trace: Trace) -> list[ToolCall]:
    return recorded(trace.tool_calls, "its tool calls")


def list_calls(calls: list[ToolCall]) -> str:
    more = f" and {len(calls) - MAX_NAMES} more" if len(calls) > MAX_NAMES else ""
    return f"it called {', '.join(call.name for call in calls[:MAX_NAMES]) or 'no tool'}{more}"


def steps(calls: list[ToolCall]) -> Iterator[list[ToolCall]]:
    """The calls, grouped by those issued together."""
    start = 0
    for index, call in enumerate(calls, 1):
        if index == len(calls) or call.step is None or call.step != calls[index].step:
            yield calls[start:index]
            start = index


def _find_fault(expected: list[Expected], match: TrajectoryMatch, trace: Trace) -> Fault | None:
    calls = tool_calls(trace)
    names: Iterator[Expected] = iter([call.name for call in calls])
    if match != "exact" and all(step in names for step in expected):  # the usual pass needs no pairing
        return None
    done = 0
    for step in [calls] if match == "any_order" else steps(calls):
        paired = count_paired(expected[done : done + len(step)], step, _fits)
        done += paired
        if match == "exact" and paired < len(step):
            break
    if done < len(expected):
        return _explain(expected, done, calls)
    if match == "exact" and done < len(calls):
        return Fault(list_calls(calls), call=done)
    return None


def _explain(expected: list[Expected], unmet: int, calls: list[ToolCall]) -> Fault:
    """Blame an argument if the right tool was called by a call that nothing else expects."""
    name = _name(expected[unmet])
    for index, call in enumerate(calls):
        is_spare = call.name == name and not any(_fits(each, call) for each in expected if not isinstance(each, str))
        if is_spare and (found := _difference(expected[unmet], call)):
            return Fault(f"call {index + 1}, {name}, had {found}", call=index, param=found.path or None)
    pinned = "" if isinstance(step := expected[unmet], str) else f" {quote(step.arguments)}"
    return Fault(f"{list_calls(calls)}, which leaves step {unmet + 1}, {name}{pinned}, unmet")


def _fits(expected: Expected, call: ToolCall) -> bool:
    if isinstance(expected, str):
        return expected == call.name
    return expected.name == call.name and _difference(expected, call) is None


def _difference(expected: Expected, call: ToolCall) -> Difference | None:
    if isinstance(expected, str) or (expected.match == "subset" and not expected.arguments):
        return None
    return difference(expected.arguments, arguments_of(call), subset=expected.match == "subset")


def _name(expected: Expected) -> str:
    return expected if isinstance(expected, str) else expected.name
