"""Checks on single tools: whether, how often and with what they were called."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse
from typing import Any

from msgspec import UNSET

from evalkit.records.case import Assertion, Asserts, CallCount
from evalkit.records.trace import Trace
from evalkit.scoring.checks.arguments import Difference, arguments_of, difference, value_at
from evalkit.scoring.checks.check import Check, Fault, quote
from evalkit.scoring.checks.pairing import count_paired
from evalkit.scoring.checks.text import is_code_path
from evalkit.scoring.checks.trajectory import list_calls, tool_calls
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
