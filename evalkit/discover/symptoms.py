"""A symptom is something that looks wrong in a trace without a case to check it against."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from evalkit.discover.checks import last_calls_succeed
from evalkit.leakage.copied_cases import words
from evalkit.records.policy import reaches
from evalkit.records.score import Score
from evalkit.records.settings import Suite
from evalkit.records.trace import ToolCall, Trace
from evalkit.records.wording import because, listed, shorten
from evalkit.store.redaction import current_redactor

SEVERITY = {
    "error": 10,
    "loop": 9,
    "low score": 8,
    "empty answer": 7,
    "tool error": 6,
    "new tool": 5,
    "disagreement": 4,
    "new sequence": 3,
}

_SAME_CALLS = 3
_LONG_STREAK = 6
_UNLIKE_ANSWERS = 0.2  # the share of their words that two answers have in common
_NAMED_TOOLS = 8
_ROUTE_CHARACTERS = 200

Route = tuple[str, ...]
Check = dict[str, Any]

_ANSWERS: Check = {"assert": {"must_match": [r"\S"]}}
_TOOLS_SUCCEED: Check = {"assert": {"python": [f"{last_calls_succeed.__module__}:{last_calls_succeed.__name__}"]}}


class Symptom(NamedTuple):
    """One thing that looks wrong in one trace.

    Attributes:
        cause: What tells it from others of its kind, such as the tool that failed.
        check: The keys of a case that fails a trace with this symptom, and passes one in which only that is put right.
    """

    kind: str
    cause: object
    reason: str
    check: Check | None = None


def gravest_check(symptoms: Iterable[Symptom]) -> Check | None:
    """The lesser symptoms of a trace often follow from the gravest, or are no fault at all."""
    checked = [symptom for symptom in symptoms if symptom.check]
    return max(checked, key=lambda symptom: SEVERITY[symptom.kind]).check if checked else None


class Examiner:
    """The finder of a trace's symptoms. `routes` are the tool sequences that the suite expects or has frozen."""

    def __init__(self, suite: Suite) -> None:
        frozen = [trace.tool_calls for trace in suite.frozen if trace.tool_calls is not None]
        expected = (case.expected_trajectory for case in suite.cases if case.expected_trajectory is not None)
        self.routes = set(map(_route, frozen))
        self.routes |= {_collapsed(step if isinstance(step, str) else step.name for step in each) for each in expected}
        self._tools = {tool for route in self.routes for tool in route}
        self._usual_streak = max((_longest_streak(calls)[0] for calls in frozen if calls), default=0)
        self._policy = suite.settings.policy
        self._redactor = current_redactor()

    def symptoms(self, trace: Trace, scores: Iterable[Score]) -> Iterator[Symptom]:
        calls = trace.tool_calls or []
        if trace.error is not None:
            cause = "".join(filter(str.isalpha, trace.error[:80]))
            yield Symptom("error", cause, self._quoting("It ended in an error", trace.error), _ANSWERS)
        elif trace.output is not None and not trace.output.strip() and not trace.files:
            yield Symptom("empty answer", None, "Its answer is empty.", _ANSWERS)
        if len(calls) >= _SAME_CALLS:
            yield from self._loops(calls)
        for score in scores:
            if score.value is not None and not reaches(score.value, self._policy.rule(score.evaluator).pass_at):
                reason = self._quoting(f"{score.evaluator} scored it {score.value:.2f}", score.reason)
                yield Symptom("low score", score.evaluator, reason, {"judges": [score.evaluator]})
        for call in {call.name: call for call in calls}.values():
            if call.error:
                detail = call.error if isinstance(call.error, str) else ""
                reason = self._quoting(f"Its last call of {call.name} failed", detail)
                yield Symptom("tool error", call.name, reason, _TOOLS_SUCCEED)
        if trace.tool_calls is not None and self.routes:
            yield from self._novelty(_route(calls), is_whole=trace.error is None)

    def _loops(self, calls: Sequence[ToolCall]) -> Iterator[Symptom]:
        # A call that gets another result each time is polling, or tests that are run again after an edit.
        same = Counter(
            (call.name, msgspec.json.encode([call.arguments, call.result], order="sorted")) for call in calls
        )
        (tool, _), times = same.most_common(1)[0]
        streak, streak_tool = _longest_streak(calls)
        made = Counter(call.name for call in calls)
        if times >= _SAME_CALLS:
            distinct_and_a_retry = sum(name == tool for name, _ in same) + 1
            reason = f"It looped: {times} identical calls of {tool}."
            yield Symptom("loop", tool, reason, _at_most(tool, distinct_and_a_retry))
        elif streak >= max(_LONG_STREAK, 2 * self._usual_streak):
            most = made[streak_tool] - streak + max(_SAME_CALLS, self._usual_streak)
            reason = f"It may have looped: {streak} calls of {streak_tool} in a row."
            yield Symptom("loop", streak_tool, reason, _at_most(streak_tool, most))

    def _novelty(self, route: Route, *, is_whole: bool) -> Iterator[Symptom]:
        if new := [tool for tool in dict.fromkeys(route) if tool not in self._tools]:
            reason = f"It called {listed(new, _NAMED_TOOLS)}, which the suite never sees."
            # An agent looks things up before it acts, so of several new tools the last is the likeliest to do harm.
            yield Symptom("new tool", new[0], reason, {"assert": {"must_not_call": new[-1:]}})
        elif is_whole and route not in self.routes:
            likeness, nearest = max((_likeness(route, known), known) for known in self.routes)
            reason = f"The suite never sees this sequence: {_spelled(route)}."
            yield Symptom("new sequence", route, reason, _back_to(nearest, route) if likeness[1] else None)

    def _quoting(self, opening: str, text: str) -> str:
        """Redacted before it is cut, because half a secret cannot be recognised."""
        return because(opening, self._redactor.text(text))


def disagreement(traces: Sequence[Trace]) -> tuple[Trace, Symptom] | None:
    """Only the very same prompt is expected to go the same way. Gives the trace that is the odd one out."""
    by_prompt = defaultdict(list)
    for trace in traces:
        if trace.prompt and trace.error is None:
            by_prompt[trace.prompt].append(trace)
    found = (_unlike_routes(draws) or _unlike_answers(draws) for draws in by_prompt.values() if len(draws) > 1)
    return next(filter(None, found), None)


def _unlike_routes(draws: list[Trace]) -> tuple[Trace, Symptom] | None:
    by_route = defaultdict(list)
    for trace in draws:
        if trace.tool_calls is not None:
            by_route[_route(trace.tool_calls)].append(trace)
    if len(by_route) < 2:
        return None
    rare, *_, usual = sorted(by_route, key=lambda route: len(by_route[route]))
    sides = "; ".join(f"{len(by_route[route]):,} used {_spelled(route)}" for route in (usual, rare))
    reason = f"Draws of one prompt disagree: {sides}."
    return by_route[rare][0], Symptom("disagreement", (usual, rare), reason, _back_to(usual, rare))


def _unlike_answers(draws: list[Trace]) -> tuple[Trace, Symptom] | None:
    answers = Counter(trace.output for trace in draws if trace.output)
    vocabularies = [(answer, set(words(answer))) for answer, _ in answers.most_common()]
    for answer, its_words in vocabularies[1:]:
        usual = vocabularies[0][1]
        if len(usual & its_words) < _UNLIKE_ANSWERS * len(usual | its_words):
            odd = next(trace for trace in draws if trace.output == answer)
            return odd, Symptom("disagreement", None, "Draws of one prompt disagree: the answers share few words.")
    return None


def _at_most(tool: str, calls: int) -> Check:
    return {"assert": {"call_counts": {tool: {"max": calls}}}}


def _likeness(route: Route, known: Route) -> tuple[bool, float]:
    """A known route that has all of this one's tools comes first, since a skipped step is the commonest fault."""
    return set(route) <= set(known), SequenceMatcher(None, route, known).ratio()


def _back_to(usual: Route, odd: Route) -> Check:
    """A check on the one way in which the odd route differs: a step that it lacks, one that it adds, or the order."""
    if skipped := [tool for tool in dict.fromkeys(usual) if tool not in odd]:
        return {"assert": {"must_call": skipped}}
    if added := [tool for tool in dict.fromkeys(odd) if tool not in usual]:
        return {"assert": {"must_not_call": added}}
    return {"expected_trajectory": list(usual)} | ({"trajectory_match": "exact"} if len(odd) > len(usual) else {})


def _route(calls: Sequence[ToolCall]) -> Route:
    """The tools in order. Calls issued together have no order, and a tool called twice running counts once."""
    steps = groupby(calls, lambda call: object() if call.step is None else call.step)
    return _collapsed(name for _, together in steps for name in sorted(call.name for call in together))


def _longest_streak(calls: Sequence[ToolCall]) -> tuple[int, str]:
    """Calls issued together count once."""
    streaks = groupby(enumerate(calls), lambda pair: pair[1].name)
    return max((len({(call.step, call.step is None and at) for at, call in run}), name) for name, run in streaks)


def _collapsed(names: Iterable[str]) -> Route:
    return tuple(name for name, _ in groupby(names))


def _spelled(route: Route) -> str:
    return shorten(" > ".join(route), _ROUTE_CHARACTERS) or "no tool"
