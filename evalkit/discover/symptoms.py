"""A symptom is something that looks wrong in a trace without a case to check it against."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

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


class Symptom(NamedTuple):
    """This is one symptom in one trace. `cause` tells it from others of its kind, such as by the tool that failed."""

    kind: str
    cause: object
    reason: str


class Examiner:
    """An examiner finds a trace's symptoms. `routes` are the tool sequences that the suite expects or has frozen."""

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
            yield Symptom("error", cause, self._quoting("It ended in an error", trace.error))
        elif trace.output is not None and not trace.output.strip() and not trace.files:
            yield Symptom("empty answer", None, "Its answer is empty.")
        if len(calls) >= _SAME_CALLS:
            yield from self._loops(calls)
        for score in scores:
            if score.value is not None and not reaches(score.value, self._policy.rule(score.evaluator).pass_at):
                reason = self._quoting(f"{score.evaluator} scored it {score.value:.2f}", score.reason)
                yield Symptom("low score", score.evaluator, reason)
        for call in {call.name: call for call in calls}.values():
            if call.error:
                detail = call.error if isinstance(call.error, str) else ""
                yield Symptom("tool error", call.name, self._quoting(f"Its last call of {call.name} failed", detail))
        if trace.tool_calls is not None and self.routes:
            yield from self._novelty(_route(calls), is_whole=trace.error is None)

    def _loops(self, calls: Sequence[ToolCall]) -> Iterator[Symptom]:
        # A call that gets another result each time is polling, or tests that are run again after an edit.
        same = Counter(
            (call.name, msgspec.json.encode([call.arguments, call.result], order="sorted")) for call in calls
        )
        (tool, _), times = same.most_common(1)[0]
        streak, streak_tool = _longest_streak(calls)
        if times >= _SAME_CALLS:
            yield Symptom("loop", tool, f"It looped: {times} identical calls of {tool}.")
        elif streak >= max(_LONG_STREAK, 2 * self._usual_streak):
            yield Symptom("loop", streak_tool, f"It may have looped: {streak} calls of {streak_tool} in a row.")

    def _novelty(self, route: Route, *, is_whole: bool) -> Iterator[Symptom]:
        if new := [tool for tool in dict.fromkeys(route) if tool not in self._tools]:
            yield Symptom("new tool", new[0], f"It called {listed(new, _NAMED_TOOLS)}, which the suite never sees.")
        elif is_whole and route not in self.routes:
            yield Symptom("new sequence", route, f"The suite never sees this sequence: {_spelled(route)}.")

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
    return by_route[rare][0], Symptom("disagreement", (usual, rare), f"Draws of one prompt disagree: {sides}.")


def _unlike_answers(draws: list[Trace]) -> tuple[Trace, Symptom] | None:
    answers = Counter(trace.output for trace in draws if trace.output)
    vocabularies = [(answer, set(words(answer))) for answer, _ in answers.most_common()]
    for answer, its_words in vocabularies[1:]:
        usual = vocabularies[0][1]
        if len(usual & its_words) < _UNLIKE_ANSWERS * len(usual | its_words):
            odd = next(trace for trace in draws if trace.output == answer)
            return odd, Symptom("disagreement", None, "Draws of one prompt disagree: the answers share few words.")
    return None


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
