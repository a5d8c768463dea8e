"""The draws worth reading in a case: one for each way it failed, or else its weakest pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from evalkit.records.policy import Policy, reaches
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, Miss, Score
from evalkit.records.trace import Trace
from evalkit.records.verdict import CaseResult, DrawOutcome, Result

MOST_EXAMPLES = 3

_WORST_FIRST = ("fail", "crash", "error", "pass")


@dataclass
class Example:
    """`draws` all went the same way. The scores and the trace are those of the first."""

    outcome: DrawOutcome
    draws: list[int]
    scores: list[Score]
    trace: Trace | None = None

    @property
    def misses(self) -> list[Miss]:
        return [miss for score in self.scores for miss in score.misses]

    @property
    def unscored(self) -> list[Score]:
        return list({score.evaluator: score for score in self.scores if score.status == "error"}.values())

    @property
    def judged(self) -> dict[str, list[Score]]:
        """Each judge's repeats, the lowest first."""
        judged = defaultdict(list)
        for score in sorted(_judge_scores(self.scores), key=lambda score: score.value or 0):
            judged[score.evaluator].append(score)
        return judged


@dataclass
class CaseExamples:
    examples: list[Example] = field(default_factory=list)
    other_failures: int = 0
    baseline: Trace | None = None


def examples_for(result: Result, cases: Sequence[CaseResult]) -> dict[str, CaseExamples]:
    """Goes through the scores and the traces once, and keeps only the traces it shows."""
    scores: dict[str, dict[int, list[Score]]] = {case.case_id: defaultdict(list) for case in cases}
    for score in result.run.scores:
        if score.case_id in scores:
            scores[score.case_id][score.draw].append(score)
    errors = {(draw.case_id, draw.draw): draw.error for draw in result.run.draws if draw.error}
    found = {case.case_id: _choose(case, scores[case.case_id], errors, result.policy) for case in cases}
    wanted = {(case_id, each.draws[0]): each for case_id, chosen in found.items() for each in chosen.examples}
    for trace in result.traces:
        if example := wanted.get((trace.case_id, trace.draw)):
            example.trace = trace
    # An edited case has no baseline entry, and its frozen trace answered another question.
    unedited = {case.case_id for case in cases if case.baseline_draws is not None}
    for frozen in result.frozen:
        if frozen.passed and frozen.case_id in unedited:
            found[frozen.case_id].baseline = frozen
    return found


def _choose(
    case: CaseResult, scores: dict[int, list[Score]], errors: dict[tuple[str, int], str], policy: Policy
) -> CaseExamples:
    ways: dict[object, Example] = {}
    for draw, outcome in sorted(case.outcomes.items()):
        faults = frozenset(_faults(scores[draw], policy))
        if outcome != "pass" or faults:
            way = (outcome, faults, errors.get((case.case_id, draw)))
            ways.setdefault(way, Example(outcome, [], scores[draw])).draws.append(draw)
    if ways:
        ranked = sorted(ways.values(), key=lambda example: (_WORST_FIRST.index(example.outcome), -len(example.draws)))
        return CaseExamples(ranked[:MOST_EXAMPLES], sum(len(example.draws) for example in ranked[MOST_EXAMPLES:]))
    if not case.outcomes:
        return CaseExamples()
    weakest = min(case.outcomes, key=lambda draw: sum(score.value or 0 for score in _judge_scores(scores[draw])))
    return CaseExamples([Example("pass", [weakest], scores[weakest])])


def _faults(scores: list[Score], policy: Policy) -> Iterable[tuple[str, ...]]:
    """What went wrong in a draw, without the details in which two draws that failed alike would differ."""
    for score in scores:
        yield from ((miss.check, miss.expected, miss.param or "") for miss in score.misses)
        if score.status == "error" or (
            score.value is not None and not reaches(score.value, policy.rule(score.evaluator).pass_at)
        ):
            yield score.evaluator, score.status


def _judge_scores(scores: list[Score]) -> Iterable[Score]:
    return (score for score in scores if score.status == "scored" and score.evaluator not in (CHECKS, FORBIDDEN_TOOLS))
