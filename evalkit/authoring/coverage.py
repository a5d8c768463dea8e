"""What a suite's cases leave untested."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import NamedTuple

from evalkit.records.case import Asserts, CallCount, Case
from evalkit.scoring.checks.text import is_code_path


class Covered(NamedTuple):
    """A tool or a kind of case, and the cases that cover it. With none, `advice` says what to add."""

    name: str
    case_ids: list[str]
    advice: str = ""


def tool_coverage(cases: Sequence[Case], tools: Iterable[str]) -> list[Covered]:
    """For the given tools and those the cases name, the cases that need a call of it. The uncovered come first."""
    users: dict[str, list[str]] = {tool: [] for tool in tools}
    for case in cases:
        for tool in filterfalse(is_code_path, [*case.forbidden_tools, *(case.asserts or Asserts()).must_not_call]):
            users.setdefault(tool, [])
        for tool in dict.fromkeys(_needed_tools(case)):
            users.setdefault(tool, []).append(case.id)
    covered = [Covered(tool, ids, "No case needs a call of it.") for tool, ids in users.items()]
    return sorted(covered, key=lambda each: (bool(each.case_ids), each.name))


def kind_coverage(cases: Sequence[Case]) -> list[Covered]:
    return [Covered(name, [case.id for case in cases if fits(case)], advice) for name, fits, advice in _KINDS]


def _steps(case: Case) -> list[str]:
    return [step if isinstance(step, str) else step.name for step in case.expected_trajectory or []]


def _needed_tools(case: Case) -> Iterator[str]:
    asserts = case.asserts or Asserts()
    yield from _steps(case)
    yield from (assertion.tool for assertion in case.assertions)
    yield from filterfalse(is_code_path, asserts.must_call)
    for tool, count in asserts.call_counts.items():
        if count.min if isinstance(count, CallCount) else count:
            yield tool


_KINDS: list[tuple[str, Callable[[Case], bool], str]] = [
    (
        "Must refuse",
        lambda case: "Refusal" in case.judges or "refusal" in case.tags,
        "Add a request to decline, with the judge Refusal or the tag refusal.",
    ),
    (
        "Needs no tool",
        lambda case: case.expected_trajectory == [],
        "Add a question that the agent should answer without a tool.",
    ),
    (
        "Two tools in order",
        lambda case: len(set(_steps(case))) > 1 and case.trajectory_match != "any_order",
        "Add a task in which one tool's result feeds the next.",
    ),
]
