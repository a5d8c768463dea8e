"""The checks on what an agent did: which tools it called, how often, in what order, with what, and at what cost."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeGuard

import msgspec
from msgspec import UNSET

from evalkit.records.base import as_json
from evalkit.records.case import Assertion, Asserts, CallCount, Case, ExpectedCall, Limits, TrajectoryMatch, Turn
from evalkit.records.run import Finding
from evalkit.records.score import FORBIDDEN_TOOLS, Miss
from evalkit.records.trace import ToolCall, Trace
from evalkit.records.wording import listed
from evalkit.scoring.checks.check import (
    Check,
    Mismatch,
    ValueIndex,
    count_paired,
    difference,
    escape_invisible,
    look_alikes,
    normalized,
    quote,
    recorded,
)
from evalkit.scoring.checks.text import is_code_path, lacks_code, uses_code
from evalkit.store.parsing import is_typo
from evalkit.store.patterns import search

Step = str | ExpectedCall

MAX_NAMES = 20

_FLAT_MCP_NAME = re.compile(r"mcp_([^_]+)_(.+)")
_SEPARATOR = re.compile(r"(?<=[^_])_{2,3}(?=[^_])|[./:]+")
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_ORDERS = {"exact": "exactly {}", "in_order": "{} in that order", "any_order": "{} in any order"}
_MEASURES: dict[str, Callable[[Trace], float]] = {
    "cost_usd": lambda trace: recorded(trace.cost_usd, "cost_usd"),
    "latency_s": lambda trace: recorded(trace.latency_s, "latency_s"),
    "tokens": lambda trace: (
        recorded(trace.input_tokens, "input_tokens") + recorded(trace.output_tokens, "output_tokens")
    ),
    "steps": lambda trace: len(list(steps(_all_calls(trace)))),
}


def tool_checks(case: Case | Turn) -> Iterator[Check]:
    """A case's or a turn's checks on tool calls, apart from `forbidden_tools`."""
    if case.expected_trajectory is not None:
        yield _trajectory_check(case.expected_trajectory, case.trajectory_match)
    yield from map(_assertion_check, case.assertions)
    asserts = case.asserts or Asserts()
    for tool in asserts.must_call:
        if is_code_path(tool):
            yield Check("must_call", f"code that uses {tool}", partial(_path_unused, tool))
        else:
            yield _count_check(case, "must_call", tool, CallCount(min=1))
    for tool in asserts.must_not_call:
        check = _count_check(case, "must_not_call", tool, CallCount(max=0))
        if is_code_path(tool):
            check = Check(check.name, f"no code that uses {tool}", partial(_path_used, tool, check))
        yield check
    for tool, count in asserts.call_counts.items():
        bounds = CallCount(min=count, max=count) if isinstance(count, int) else count
        yield _count_check(case, "call_counts", tool, bounds)


def forbidden_checks(case: Case | Turn) -> list[Check]:
    return [_count_check(case, FORBIDDEN_TOOLS, tool, CallCount(max=0)) for tool in case.forbidden_tools]


def limit_checks(limits: Limits) -> Iterator[Check]:
    for name, measure in _MEASURES.items():
        if (limit := getattr(limits, name)) is not None:
            yield Check("limits", f"{name} of at most {limit:.10g}", partial(_excess, measure, limit))


def near_miss_findings(cases: Iterable[Case], called: set[str]) -> list[Finding]:
    """Warn of each forbidden tool that no trace has called, but whose name is nearly that of one in `called`."""
    banning = defaultdict(list)
    for case in cases:
        for tool in dict.fromkeys(tool for part in case.parts.values() for tool in _banned_tools(part)):
            banning[tool].append(case)
    findings = []
    for tool, its_cases in banning.items():
        if any(is_tool(name, tool) for name in called):
            continue
        near = {name for name in called if _nearly(name, tool)}
        near -= set.intersection(*map(expected_tools, its_cases))
        if near:
            names = listed([quote(name) for name in sorted(near)])
            finding = Finding(
                code="forbidden_tool_near_miss",
                level="warning",
                message=f"No trace has called the forbidden tool {quote(tool)}, but the agent did call {names}.",
                remedy="If that is the same tool, write its name in the case as the agent does.",
                case_ids=[case.id for case in its_cases],
            )
            findings.append(finding)
    return findings


@lru_cache(maxsize=10_000)
def is_tool(called: str, named: str) -> bool:
    """Whether a call is of the tool that a case names, whichever way a client prefixes it with its server.

    A name without a server stands for the tool on any server, and one with a server for that server's alone.
    Some clients record no server, so `mcp__shop__refund`, which can only be an MCP tool, also stands for `refund`.
    """
    call, name = _name_parts(called), _name_parts(named)
    return call[-len(name) :] == name or (named.startswith("mcp__") and call == name[-1:])


def arguments_of(call: ToolCall) -> Any:
    """The arguments, normalized. If recorded as text that is not JSON, the model's own mistake, they stay text."""
    arguments = recorded(call.arguments, f"the arguments of {call.name}")
    try:
        return normalized(msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return normalized(arguments)


def steps(calls: list[ToolCall]) -> Iterator[list[ToolCall]]:
    """The calls, grouped by those issued together."""
    start = 0
    for index, call in enumerate(calls, 1):
        if index == len(calls) or call.step is None or call.step != calls[index].step:
            yield calls[start:index]
            start = index


def _name_parts(name: str) -> list[str]:
    """`mcp__shop__refund`, `mcp_shop_refund`, `shop/refund`, `shop.refund` and `shop:refund` all give two parts."""
    parts = _SEPARATOR.split(normalized(name))
    if len(parts) == 1 and (flat := _FLAT_MCP_NAME.fullmatch(parts[0])):
        return [flat[1], flat[2]]
    return parts[1:] if parts[0] == "mcp" and len(parts) > 1 else parts


def _nearly(called: str, named: str) -> bool:
    """Alike but for case, punctuation, a typo, look-alike characters, or words put in front of one of them."""
    call, name = ("_".join(filter(None, _WORD_BREAK.split(each))).lower() for each in (called, named))
    bare = _name_parts(called)[-1]
    has_prefix = call.endswith(f"_{name}") or name.endswith(f"_{call}")
    return has_prefix or is_typo(named, called) or is_typo(named, bare) or bool(look_alikes(named, bare))


def expected_tools(case: Case | Turn) -> set[str]:
    named = [*map(_name, case.expected_trajectory or ()), *(assertion.tool for assertion in case.assertions)]
    return {*named, *(case.asserts.must_call if case.asserts else ())}


def _banned_tools(case: Case | Turn) -> list[str]:
    asserts = case.asserts or Asserts()
    capped = [tool for tool, count in asserts.call_counts.items() if getattr(count, "max", count) == 0]
    return [*case.forbidden_tools, *asserts.must_not_call, *capped]


def _all_calls(trace: Trace) -> list[ToolCall]:
    why_missing = trace.missing("tool_calls") if trace.tool_calls is None else None
    return recorded(trace.tool_calls, "its tool calls", why_missing)


def _it_called(calls: list[ToolCall], wanted: str = "") -> str:
    names = escape_invisible(", ".join(call.name for call in calls[:MAX_NAMES])) or "no tool"
    more = f" and {len(calls) - MAX_NAMES} more" if len(calls) > MAX_NAMES else ""
    remarks = (look_alikes(wanted, call.name) for call in calls if wanted and call.name != wanted)
    return f"it called {names}{more}{next(filter(None, remarks), '')}"


def _count_check(case: Case | Turn, name: str, tool: str, count: CallCount) -> Check:
    def calls(number: int) -> str:
        return {0: "no call", 1: "1 call"}.get(number, f"{number} calls")

    if count.max is None:
        expected = f"at least {calls(count.min)}"
    else:
        expected = calls(count.max) if count.min == count.max else f"{count.min} to {calls(count.max)}"
    # A case that expects docs.search and forbids search means two tools.
    others = expected_tools(case) - {tool} if count.max == 0 else set()
    return Check(name, f"{expected} of {tool}", partial(_wrong_count, tool, others, count))


def _wrong_count(tool: str, others: Collection[str], count: CallCount, trace: Trace) -> Miss | None:
    """One call too many is a miss even when the record of the other calls is incomplete."""
    calls = trace.known_calls
    indexes = [index for index, call in enumerate(calls) if is_tool(call.name, tool) and call.name not in others]
    if count.max is not None and len(indexes) > count.max:
        return Miss(actual=_it_called(calls), call=indexes[count.max])
    calls = _all_calls(trace)
    return Miss(actual=_it_called(calls, tool)) if len(indexes) < count.min else None


def _path_unused(path: str, trace: Trace) -> Miss | None:
    if any(is_tool(call.name, path) for call in trace.known_calls):
        return None
    miss = lacks_code(path, trace)
    if miss and trace.missing("tool_calls"):
        _all_calls(trace)
    return miss


def _path_used(path: str, as_tool: Check, trace: Trace) -> Miss | None:
    """A name with a slash may be a tool's. An agent that reports no calls at all is checked on its code alone."""
    if any(is_tool(call.name, path) for call in trace.known_calls) and (miss := as_tool.find_miss(trace)):
        return miss
    return uses_code(path, trace) or (as_tool.find_miss(trace) if trace.missing("tool_calls") else None)


def _assertion_check(assertion: Assertion) -> Check:
    conditions = [
        *([f"matching /{escape_invisible(assertion.regex)}/"] if assertion.regex else []),
        *([f"equal to {quote(assertion.equals)}"] if assertion.equals is not UNSET else []),
        *([f"holding {quote(assertion.subset)}"] if assertion.subset is not UNSET else []),
    ]
    expected = f"{assertion.tool} with {assertion.param or 'arguments'} {' and '.join(conditions)}"
    return Check("assertions", expected, partial(_wrong_argument, assertion))


def _wrong_argument(assertion: Assertion, trace: Trace) -> Miss | None:
    calls = _all_calls(trace)
    indexes = [index for index, call in enumerate(calls) if is_tool(call.name, assertion.tool)]
    path = normalized(assertion.param or "")
    for index in indexes:
        value = _value_at(arguments_of(calls[index]), path)
        if value is not UNSET and assertion.regex and (remark := _unmatched(assertion.regex, value)) is not None:
            actual = f"call {index + 1} had {Mismatch(path, UNSET, value)}{remark}"
            return Miss(actual=actual, call=index, param=path or None)
        if found := _wrong_value(assertion, value, path):
            return Miss(actual=f"call {index + 1} had {found}", call=index, param=found.path or None)
    return None if indexes else Miss(actual=_it_called(calls, assertion.tool))


def _unmatched(pattern: str, value: Any) -> str | None:
    """None if the pattern matches, and else a remark on look-alikes. 25.0 is also read as 25."""
    text = value if isinstance(value, str) else as_json(value)
    spellings = [text, str(int(value))] if isinstance(value, float) and value.is_integer() else [text]
    if any(search(pattern, each, by_line=False) is not None for each in spellings):
        return None
    return look_alikes(pattern, text, lambda _, plain: search(pattern, plain, by_line=False))


def _wrong_value(assertion: Assertion, value: Any, path: str) -> Mismatch | None:
    equals, subset = normalized(assertion.equals), normalized(assertion.subset)
    if value is UNSET:
        return Mismatch(path, UNSET, value)
    if equals is not UNSET and (found := difference(equals, value, subset=False, path=path)):
        return found
    if isinstance(subset, list) and isinstance(value, list):
        items = ValueIndex(dict(enumerate(value)))
        paired = count_paired([items.matching(item, subset=True) for item in subset])
        return Mismatch(path, UNSET, value) if paired < len(subset) else None
    return None if subset is UNSET else difference(subset, value, subset=True, path=path)


def _value_at(value: Any, path: str) -> Any:
    """Follow `items.0.sku` or `items[0].sku`, giving UNSET if it leads nowhere."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for key in re.findall(r"[^.\[\]]+", path):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key, UNSET) if isinstance(value, dict) else UNSET
    return value


def _trajectory_check(expected: list[Step], match: TrajectoryMatch) -> Check:
    wording = _ORDERS[match] if len(expected) > 1 or match == "exact" else "a call of {}"
    wanted = wording.format(", ".join(map(_name, expected))) if expected else "no tool calls"
    return Check("expected_trajectory", wanted, partial(_wrong_trajectory, expected, match if expected else "exact"))


def _wrong_trajectory(expected: list[Step], match: TrajectoryMatch, trace: Trace) -> Miss | None:
    calls = _all_calls(trace)
    names: Iterator[Step] = iter([call.name for call in calls])
    if match != "exact" and all(step in names for step in expected):  # the usual pass needs no pairing
        return None
    done = 0
    for together in [calls] if match == "any_order" else steps(calls):
        paired = _count_met(expected[done : done + len(together)], together)
        done += paired
        if match == "exact" and paired < len(together):
            break
    if done < len(expected):
        return _unmet_step(expected, done, calls)
    if match == "exact" and done < len(calls):
        return Miss(actual=_it_called(calls), call=done)
    return None


def _count_met(expected: Sequence[Step], calls: Sequence[ToolCall]) -> int:
    """How many steps, from the first on, are each met by a call of their own."""
    if len(expected) == len(calls) == 1 and isinstance(expected[0], str):
        return is_tool(calls[0].name, expected[0])
    return count_paired(_candidates(expected, calls))


def _candidates(expected: Sequence[Step], calls: Sequence[ToolCall]) -> list[Sequence[int]]:
    """For each step, the indexes of the calls that meet it. Arguments are read only where a step pins them."""
    by_last_part = defaultdict(list)
    for index, call in enumerate(calls):
        by_last_part[_name_parts(call.name)[-1]].append(index)

    @cache
    def calls_of(tool: str) -> list[int]:
        return [index for index in by_last_part[_name_parts(tool)[-1]] if is_tool(calls[index].name, tool)]

    @cache
    def arguments_to(tool: str) -> ValueIndex:
        return ValueIndex({index: arguments_of(calls[index]) for index in calls_of(tool)})

    return [
        arguments_to(step.name).matching(normalized(step.arguments), subset=step.match == "subset")
        if _pins_arguments(step)
        else calls_of(_name(step))
        for step in expected
    ]


def _unmet_step(expected: list[Step], unmet: int, calls: list[ToolCall]) -> Miss:
    """Blame an argument if the right tool was called by a call that nothing else expects."""
    step, name = expected[unmet], _name(expected[unmet])
    if _pins_arguments(step):
        pinned = [each for each in expected if not isinstance(each, str) and each.name == name]
        meeting = {id(indexes): indexes for indexes in _candidates(pinned, calls)}
        taken = {index for indexes in meeting.values() for index in indexes}
        for index, call in enumerate(calls):
            if is_tool(call.name, name) and index not in taken:
                found = difference(normalized(step.arguments), arguments_of(call), subset=step.match == "subset")
                param = found.path if found else None
                return Miss(actual=f"call {index + 1}, {name}, had {found}", call=index, param=param or None)
    arguments = "" if isinstance(step, str) else f" {quote(step.arguments)}"
    return Miss(actual=f"{_it_called(calls, name)}, which leaves step {unmet + 1}, {name}{arguments}, unmet")


def _pins_arguments(step: Step) -> TypeGuard[ExpectedCall]:
    return not isinstance(step, str) and (step.match == "equals" or bool(step.arguments))


def _name(step: Step) -> str:
    return step if isinstance(step, str) else step.name


def _excess(measure: Callable[[Trace], float], limit: float, trace: Trace) -> Miss | None:
    used = float(f"{measure(trace):.10g}")  # a cost summed to 0.30000000000000004 is within 0.3
    return Miss(actual=f"it was {used:.10g}") if used > limit else None
