"""What to add to a suite: checks from one trace, and the tools and kinds of case that it lacks."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import regex

from evalkit.discover.symptoms import Check
from evalkit.records.base import as_json
from evalkit.records.case import Asserts, CallCount, Case, Turn
from evalkit.records.trace import ToolCall, Trace
from evalkit.scoring.checks import Checker
from evalkit.scoring.checks.text import is_code_path
from evalkit.scoring.checks.tools import arguments_of, steps
from evalkit.store.cases import parse_case
from evalkit.store.redaction import MARK

MOST_SUGGESTIONS = 8
FOUND = "this is the fault that was found"

_LONGEST_VALUE = 40
_LONGEST_QUOTE = 80
_FIGURE = re.compile(r"\w+(?:[-./]\w+)*")
_MOST_WORDS = 2
_WORD = re.compile(r"\b[^\W\d_]{4,}\b")
_EMPTY_WORD = re.compile(
    "about|also|been|[cw]ould|does|from|have|hello|help|here|just|know|like|need|please|should|sorry|sure|tell|thanks?"
    "|that|the(?:ir|m|n|re|se|y)|this|want|were|what|when|where|which|will|with|your"
)
_NAMES_A_THING = re.compile(r"(?i:(?:\b|_)(?:id|no|ref)\b|number|ticket|reference|code|time|date)|Id\b")
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|$)", re.MULTILINE)

Idea = tuple[dict[str, Any], str]


class Suggestion(NamedTuple):
    """A check to add. `keys` go into the case, and `expected` is the check in words."""

    keys: dict[str, Any]
    expected: str
    why: str


def checks_it_passes(prompt: str, trace: Trace, others: Sequence[Trace] = ()) -> list[Suggestion]:
    """Checks that a good trace passes. They allow further calls and other wording, which the next draw may have.

    `others` are further draws of the prompt. What the prompt did not give is pinned only if they all say it too.
    """
    ideas = [*_tools_used(trace), *_arguments_from(prompt, trace), *_figures_stated(prompt, trace, others)]
    ideas += [] if trace.tool_calls else _words_used(prompt, trace, others)
    return _tested(ideas or [({"assert": {"must_match": [r"\S"]}}, "it answered")], passing=[trace], failing=[])


def checks_it_fails(
    prompt: str, trace: Trace, good: Sequence[Trace] = (), tools: Sequence[str] = (), fault: Check | None = None
) -> list[Suggestion]:
    """The likeliest first. Each passes all the `good` traces of the same prompt.

    `tools` are those the agent has, and `fault` is the check for the symptom that discovery sees in the trace.
    """
    calls = dict.fromkeys(call.name for call in trace.tool_calls or [] if call.name)
    ideas: list[Idea] = [(fault, FOUND)] if fault else []
    wrong_tools = [({"assert": {"must_not_call": [name]}}, "if calling it was the mistake") for name in calls]
    for example in good[:1]:
        ideas += [(each.keys, "a passing trace does this") for each in checks_it_passes(prompt, example, good[1:])]
        ideas += wrong_tools
    if sentence := _SENTENCE.search(trace.output or ""):
        ideas.append(
            ({"assert": {"must_not_match": [_literal(sentence[0][:_LONGEST_QUOTE])]}}, "this answer's opening")
        )
    ideas += wrong_tools
    ideas += [({"assert": {"must_call": [name]}}, "if skipping it was the mistake") for name in tools]
    if trace.error is not None:
        ideas = [({"assert": {"must_match": [r"\S"]}}, FOUND)]
    return _tested(ideas, passing=good, failing=[trace])


def _tested(ideas: Iterable[Idea], *, passing: Sequence[Trace], failing: Sequence[Trace]) -> list[Suggestion]:
    """Only the ideas that the real checks bear out."""
    found: dict[str, Suggestion] = {}
    for keys, why in ideas:
        if MARK in as_json(keys).replace("\\", ""):
            continue  # the agent never wrote that
        case = parse_case({"id": "-", "input": "-"} | keys)
        checker, python = Checker(case), (case.asserts or Asserts()).python
        if python or case.judges:  # only discovery proposes these, and it has seen the trace fail them
            expected = f"{python[0]} to hold" if python else f"a pass from the judge {case.judges[0]}"
            found[expected] = Suggestion(keys, expected, why)
        elif all(_value(checker, trace) == 1 for trace in passing) and all(_value(checker, t) == 0 for t in failing):
            expected = checker.checks()[0].expected
            found.setdefault(expected, Suggestion(keys, expected, why))
        if len(found) == MOST_SUGGESTIONS:
            break
    return list(found.values())


def _value(checker: Checker, trace: Trace) -> float | None:
    return 0 if trace.error is not None else checker(trace)[0].value


def _tools_used(trace: Trace) -> Iterator[Idea]:
    if trace.tool_calls == []:
        yield {"expected_trajectory": []}, "it needed no tool"
    calls = _successful_calls(trace)
    names = list(dict.fromkeys(call.name for call in calls))
    if any(len(step) > 1 for step in steps(calls)):
        yield {"expected_trajectory": names, "trajectory_match": "any_order"}, "some were issued together"
    elif names:
        yield {"expected_trajectory": names}, "other calls may come between"


def _arguments_from(prompt: str, trace: Trace) -> Iterator[Idea]:
    """An argument that the agent made up may differ next time. One that it took from the prompt should not."""
    for call in _successful_calls(trace):
        for path, value in _leaves({} if call.arguments is None else arguments_of(call)):
            text = str(value)
            if path and 0 < len(text) <= _LONGEST_VALUE and text != prompt and _mentions(prompt, text):
                is_words = isinstance(value, str) and not re.search(r"\d", value)
                condition = {"regex": f"(?i){_literal(text)}"} if is_words else {"equals": value}
                yield {"assertions": [{"tool": call.name, "param": path, **condition}]}, "the value is in the prompt"


def _figures_stated(prompt: str, trace: Trace, others: Sequence[Trace]) -> Iterator[Idea]:
    """A tool's id or date is never pinned: a counter or a clock gives the same one twice, and another tomorrow."""
    results = [leaf for call in _successful_calls(trace) for leaf in _leaves(call.result)]
    passing_values = " ".join(str(value) for path, value in results if _NAMES_A_THING.search(path))
    figures = [word for word in _FIGURE.findall(trace.output or "") if re.search(r"\d", word)]
    for figure in list(dict.fromkeys(figures))[:50]:
        plain = re.sub(r"\.0+$", "", figure)
        check = {"assert": {"must_match": [rf"\b{_literal(plain)}\b"]}}
        is_amount = plain.replace(".", "", 1).isdecimal() and not _mentions(passing_values, plain)
        if 1 < len(plain) <= _LONGEST_VALUE and _mentions(prompt, plain):
            yield check, "the prompt gave this figure"
        elif is_amount and _all_say(others, plain):
            yield check, "every good draw at hand gives this figure"


def _words_used(prompt: str, trace: Trace, others: Sequence[Trace]) -> list[Idea]:
    """The longest words of a plain answer that it shares with every other draw, or else with the prompt."""
    words = filterfalse(_EMPTY_WORD.fullmatch, dict.fromkeys(_WORD.findall((trace.output or "")[:5000].lower())))
    shared = [word for word in words if (_all_say(others, word) if others else _mentions(prompt, word))]
    shared.sort(key=lambda word: (_mentions(prompt, word), len(word)), reverse=True)
    why = "every good draw at hand uses this word" if others else "the prompt and the answer share this word"
    return [({"assert": {"must_match": [f"(?i){word}"]}}, why) for word in shared[:_MOST_WORDS] if len(word) < 30]


def _all_say(traces: Sequence[Trace], value: str) -> bool:
    return bool(traces) and all(_mentions(trace.output or "", value) for trace in traces)


def _successful_calls(trace: Trace) -> list[ToolCall]:
    return [call for call in trace.tool_calls or [] if call.name and not call.error]


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif type(value) in (str, int, float):
        yield path, value


def _mentions(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text, re.IGNORECASE))


def _literal(text: str) -> str:
    return regex.escape(text, literal_spaces=True).replace("\\-", "-").replace("\b", r"\x08")


class Covered(NamedTuple):
    """A tool or a kind of case, with the cases that cover it. With none, `advice` says what to add."""

    name: str
    case_ids: list[str]
    advice: str = ""


def tool_coverage(cases: Sequence[Case], tools: Iterable[str]) -> list[Covered]:
    """For the given tools and those the cases name, the cases that need a call of it. The uncovered come first."""
    users: dict[str, list[str]] = {tool: [] for tool in tools}
    for case in cases:
        for tool in (tool for part in case.parts.values() for tool in banned_tools(part)):
            users.setdefault(tool, [])
        for tool in dict.fromkeys(tool for part in case.parts.values() for tool in needed_tools(part)):
            users.setdefault(tool, []).append(case.id)
    covered = [Covered(tool, ids, "No case needs a call of it.") for tool, ids in users.items()]
    return sorted(covered, key=lambda each: (bool(each.case_ids), each.name))


def kind_coverage(cases: Sequence[Case]) -> list[Covered]:
    return [Covered(name, [case.id for case in cases if fits(case)], advice) for name, fits, advice in _KINDS]


def _steps(case: Case | Turn) -> list[str]:
    return [step if isinstance(step, str) else step.name for step in case.expected_trajectory or []]


def banned_tools(case: Case | Turn) -> Iterator[str]:
    return filterfalse(is_code_path, [*case.forbidden_tools, *(case.asserts or Asserts()).must_not_call])


def needed_tools(case: Case | Turn) -> Iterator[str]:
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
