"""Checks on what a draw used."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any

from msgspec import UNSET

from evalkit.records.case import Assertion, Asserts, CallCount, ExpectedCall, Limits, TrajectoryMatch
from evalkit.records.trace import ToolCall, Trace
from evalkit.scoring.checks.check import Check, Fault, quote, recorded
from evalkit.scoring.checks.matching import Difference, arguments_of, count_paired, difference, value_at
from evalkit.scoring.checks.text import is_code_path
from evalkit.store.patterns import search


def count_checks(asserts: Asserts) -> Iterator[Check]:
    for tool in filterfalse(is_code_path, asserts.must_call):
        yield count_check("must_call", tool, CallCount(min=1))
    for tool in filterfalse(is_code_path, asserts.must_not_call):
        yield count_check("must_not_call", tool, CallCount(max=0))
    for tool, count in asserts.call_counts.items():
        yield count_check("call_counts", tool, CallCount(min=count, max=count) if isinstance(count, int) else count)


def count_check(name: str, tool: str, count: CallCount) -> Check:
    if count.max is None:
        expected = f"at least {_calls(count.min)}"
    elif count.min == count.max:
        expected = _calls(count.max)
    else:
        expected = f"{count.min} to {_calls(count.max)}"
    return Check(name, f"{expected} of {tool}", partial(_miscount, tool, count))


def assertion_check(assertion: Assertion) -> Check:
    conditions = [
        *([f"matching /{assertion.regex}/"] if assertion.regex else []),
        *([f"equal to {quote(assertion.equals)}"] if assertion.equals is not UNSET else []),
        *([f"holding {quote(assertion.subset)}"] if assertion.subset is not UNSET else []),
    ]
    expected = f"{assertion.tool} with {assertion.param or 'arguments'} {' and '.join(conditions)}"
    return Check("assertions", expected, partial(_wrong_argument, assertion))


def _calls(count: int) -> str:
    return {0: "no call", 1: "1 call"}.get(count, f"{count} calls")


def _miscount(tool: str, count: CallCount, trace: Trace) -> Fault | None:
    calls = tool_calls(trace)
    indexes = [index for index, call in enumerate(calls) if call.name == tool]
    if count.max is not None and len(indexes) > count.max:
        return Fault(list_calls(calls), call=indexes[count.max])
    return Fault(list_calls(calls)) if len(indexes) < count.min else None


def _wrong_argument(assertion: Assertion, trace: Trace) -> Fault | None:
    calls = tool_calls(trace)
    for index, call in enumerate(calls):
        if call.name == assertion.tool and (found := _difference(assertion, arguments_of(call))):
            return Fault(f"call {index + 1} had {found}", call=index, param=found.path or None)
    return None if any(call.name == assertion.tool for call in calls) else Fault(list_calls(calls))


def _difference(assertion: Assertion, arguments: Any) -> Difference | None:
    path = assertion.param or ""
    value = value_at(arguments, path)
    if value is UNSET or (assertion.regex and not search(assertion.regex, _as_text(value), by_line=False)):
        return Difference(path, UNSET, value)
    if assertion.equals is not UNSET and (found := difference(assertion.equals, value, subset=False, path=path)):
        return found
    if isinstance(assertion.subset, list) and isinstance(value, list):
        paired = count_paired(assertion.subset, value, lambda one, other: not difference(one, other, subset=True))
        return Difference(path, UNSET, value) if paired < len(assertion.subset) else None
    return None if assertion.subset is UNSET else difference(assertion.subset, value, subset=True, path=path)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)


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
        if is_spare and (found := _difference_trajectory(expected[unmet], call)):
            return Fault(f"call {index + 1}, {name}, had {found}", call=index, param=found.path or None)
    pinned = "" if isinstance(step := expected[unmet], str) else f" {quote(step.arguments)}"
    return Fault(f"{list_calls(calls)}, which leaves step {unmet + 1}, {name}{pinned}, unmet")


def _fits(expected: Expected, call: ToolCall) -> bool:
    if isinstance(expected, str):
        return expected == call.name
    return expected.name == call.name and _difference_trajectory(expected, call) is None


def _difference_trajectory(expected: Expected, call: ToolCall) -> Difference | None:
    if isinstance(expected, str) or (expected.match == "subset" and not expected.arguments):
        return None
    return difference(expected.arguments, arguments_of(call), subset=expected.match == "subset")


def _name(expected: Expected) -> str:
    return expected if isinstance(expected, str) else expected.name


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
