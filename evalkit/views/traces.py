"""Tool calls laid out for reading, with the argument at fault marked."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from evalkit.records.case import Case, ExpectedCall
from evalkit.records.score import Miss
from evalkit.records.trace import ToolCall, Trace


class Argument(NamedTuple):
    path: str
    value: str
    marked: bool


class ShownCall(NamedTuple):
    name: str
    arguments: list[Argument]
    at_fault: bool = False
    result: str = ""
    failed: bool = False


def actual_calls(trace: Trace, misses: Sequence[Miss]) -> list[ShownCall]:
    """The trace's calls. A miss marks the call, and the argument, that it names."""
    shown = []
    for index, call in enumerate(trace.tool_calls or []):
        own = [miss for miss in misses if miss.call == index]
        shown.append(_shown(call, {_dotted(miss.param) for miss in own if miss.param}, at_fault=bool(own)))
    return shown


def disputed_arguments(calls: Sequence[ShownCall]) -> dict[str, set[str]]:
    """For each tool called, the arguments that were marked, so that the calls set beside these can mark them too."""
    disputed: dict[str, set[str]] = {}
    for call in calls:
        disputed.setdefault(call.name, set()).update(each.path for each in call.arguments if each.marked)
    return disputed


def baseline_calls(trace: Trace, disputed: dict[str, set[str]]) -> list[ShownCall]:
    return [_shown(call, disputed.get(call.name, set())) for call in trace.tool_calls or []]


def expected_calls(case: Case, disputed: dict[str, set[str]]) -> list[ShownCall]:
    """A step is at fault if its tool was never called."""
    steps = [ExpectedCall(name=step) if isinstance(step, str) else step for step in case.expected_trajectory or []]
    return [
        ShownCall(
            step.name, list(_arguments(step.arguments, disputed.get(step.name, set()))), step.name not in disputed
        )
        for step in steps
    ]


def _shown(call: ToolCall, marked: set[str], *, at_fault: bool = False) -> ShownCall:
    parsed = call.arguments
    if isinstance(parsed, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(parsed)
    arguments = [] if parsed is None else list(_arguments(parsed, marked))
    if at_fault:
        arguments += [Argument(path, "(missing)", True) for path in sorted(marked - {each.path for each in arguments})]
    result = call.error if call.error and call.error is not True else call.result
    if not isinstance(result, str):
        result = "" if result is None else _as_json(result)
    return ShownCall(call.name, arguments, at_fault, result, bool(call.error))


def _arguments(value: Any, marked: set[str], path: str = "") -> Iterator[Argument]:
    """One row an argument. A nested value is opened only on the way to a marked path."""
    leads_to_mark = not path or any(each.startswith(f"{path}.") for each in marked)
    if leads_to_mark and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arguments(item, marked, f"{path}.{key}" if path else str(key))
    else:
        yield Argument(path, _as_json(value), path in marked)


def _dotted(param: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", param).removeprefix(".")


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
