"""The report is made of sections, one for each cell of the gate notebook.

Each function that returns a `Section` takes the result of a gate, and can be a cell's last value in any notebook.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.records.case import Case
from evalkit.records.policy import Policy, reaches
from evalkit.records.run import Finding
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, Miss, Score
from evalkit.records.trace import Trace
from evalkit.records.verdict import CaseResult, DrawOutcome, Result, RuleResult, Verdict
from evalkit.views.figures import distribution_figure, figure_output
from evalkit.views.html import render, section, static
from evalkit.views.text import caveats, flaky, glossary, headline, pass_rate_scope, worth_reading

MOST_FIGURES = 16

_NEXT_STEP = {
    "pass": "",
    "blocked": "Read the failures under Cases.",
    "error": "Fix the cause and run the gate again.",
    "inconclusive": "Check the judge, then record a new baseline with `evalkit baseline`.",
}

MOST_ROWS = 2_000
MOST_DETAILED = 300
MOST_GRID_CELLS = 20_000
MOST_CELLS_IN_A_ROW = 100
DETAIL_BYTES = 4_000_000
BRIEF_CHARACTERS = 150  # of the prompt and of the answer, for a case that does not open to its traces

# The characters of each text and the items of each list that a case may show, from generous to mean.
_LIMITS = ((100_000, 200), (5_000, 50), (400, 10))
# A case may take this many times its even share of the bytes that are left, because most need far less.
_MOST_SHARES = 10
_ORDER = ("regressed", "error", "dipped", "fixed", "new", "same")

MOST_EXAMPLES = 3

_WORST_FIRST = ("fail", "crash", "error", "pass")


@dataclass(frozen=True)
class Section:
    """A list of notebook outputs. One with nothing to say has none."""

    outputs: list[dict[str, Any]]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        for output in self.outputs:
            display(output, raw=True)


def overview(result: Result) -> Section:
    """The first screen of the report on `result`: the status, why, and what to do next."""
    return _html(overview_html(result))


def cases(result: Result) -> Section:
    """Each case of `result` as a row of draws, which opens to show what happened."""
    return _html(case_list_html(result)) if result.verdict.cases else Section([])


def rules(result: Result) -> Section:
    """A table of each evaluator's mean in `result`, against its baseline and its thresholds."""
    if not result.verdict.rules:
        return Section([])
    return _html(section("rules.html", rules=result.verdict.rules, policy=result.policy))


def distributions(result: Result) -> Section:
    """A figure of each evaluator's case means in `result`, with the missed rules first."""
    drawn = sorted(filter(_is_worth_drawing, result.verdict.rules), key=lambda rule: rule.outcome == "held")
    if not drawn:
        return Section([])
    heading = _html(section("distributions.html", left_out=len(drawn) - MOST_FIGURES))
    return Section(heading.outputs + [figure_output(distribution_figure(rule)) for rule in drawn[:MOST_FIGURES]])


def provenance(result: Result) -> Section:
    """The canary of `result`, its cost, what ran against what, and the notes that leave nothing to do."""
    verdict = result.verdict
    notes = [each for each in verdict.findings if each.level == "note" and not (each.remedy or each.diff)]
    return _html(section("provenance.html", run=result.run, cost=verdict.cost, baseline=result.baseline, notes=notes))


def whole_report(result: Result) -> Section:
    parts = (overview, cases, rules, distributions, provenance)
    return Section([output for part in parts for output in part(result).outputs])


def shows_verdict(output: dict[str, Any]) -> bool:
    return '<header class="ek-verdict' in output.get("text/html", "")


def _is_worth_drawing(rule: RuleResult) -> bool:
    """A hard rule that every draw has always met would be one bar, with no line beside it."""
    is_one_bar = rule.on_miss == "hard" and {*rule.case_means, *rule.baseline_case_means} == {1}
    return bool(rule.case_means) and not is_one_bar


def _html(html: str) -> Section:
    return Section([{"text/html": html}])


def overview_html(result: Result) -> str:
    verdict = result.verdict
    findings = worth_reading(verdict)
    reasons = [finding for finding in findings if finding.level not in ("warning", "note")]
    scope, unsteady = pass_rate_scope(verdict), flaky(verdict)
    return section(
        "overview.html",
        verdict=verdict,
        run=result.run,
        headline=headline(verdict),
        caveats=caveats(result.run.info),
        reasons=reasons,
        next_steps=_next_steps(verdict, reasons),
        remarks=[finding for finding in findings if finding.level in ("warning", "note") and not finding.diff],
        scope=scope,
        flaky=unsteady,
        glossary=glossary(" ".join([scope, "flaky" * bool(verdict.cases), *(each.text for each in findings)])),
    )


def _next_steps(verdict: Verdict, reasons: list[Finding]) -> list[str]:
    remedies = [finding.remedy for finding in reasons if finding.remedy] or [_NEXT_STEP[verdict.status]]
    return [remedy for remedy in dict.fromkeys(remedies) if remedy]


@dataclass
class Example:
    """An example stands for the `draws` of a case that went the same way, with the first one's scores and trace."""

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
    """The draws worth reading in a case: one for each way it failed, or else its weakest pass."""

    examples: list[Example] = field(default_factory=list)
    other_failures: int = 0
    baseline: Trace | None = None


def case_list_html(result: Result) -> str:
    blamed = {name for finding in result.verdict.findings if finding.level == "blocked" for name in finding.case_ids}
    ordered = sorted(result.verdict.cases, key=lambda case: _rank(case, blamed))
    rows = ordered[:MOST_ROWS]
    cases = {case.id: case for case in result.run.cases}
    found, unsteady = examples_for(result, rows), set(flaky(result.verdict))
    groups = [_groups(row, unsteady) for row in rows]
    return section(
        "case_list.html",
        rows=list(zip(rows, groups, strict=True)),
        found=found,
        cases=cases,
        total=len(ordered),
        total_draws=sum(len(case.outcomes) for case in ordered),
        filters=Counter(group for each in groups for group in each),
        brief=BRIEF_CHARACTERS,
        details=_details(result, list(found.items())[:MOST_DETAILED], cases),
        cells=min(MOST_CELLS_IN_A_ROW, MOST_GRID_CELLS // max(1, len(rows))),
        is_blocked=result.verdict.status == "blocked",
        script=static("case_list.js"),
    )


def _rank(case: CaseResult, blamed: set[str]) -> tuple[bool, int, bool]:
    return not (case.case_id in blamed and _fails(case)), _ORDER.index(case.change), not _fails(case)


def _fails(case: CaseResult) -> bool:
    return case.passes < case.draws


def _groups(case: CaseResult, unsteady: set[str]) -> list[str]:
    """The filters that show it."""
    applies = {
        "changed": case.change != "same",
        "failing": _fails(case),
        "flaky": case.case_id in unsteady,
        "passing": 0 < case.passes == case.draws,
    }
    return [group for group, does in applies.items() if does]


def _details(result: Result, rows: list[tuple[str, CaseExamples]], cases: dict[str, Case]) -> dict[str, str]:
    """The HTML that each row opens to, within a size that a browser opens at once."""
    details = {}
    room = DETAIL_BYTES
    for place, (case_id, found) in enumerate(rows):
        share = room * min(0.5, _MOST_SHARES / (len(rows) - place))
        for characters, items in _LIMITS:
            html = _detail(result, cases[case_id], found, characters, items)
            if (size := len(html.encode())) <= share:
                break
        if size <= room:
            details[case_id] = html
            room -= size
    return details


def _detail(result: Result, case: Case, found: CaseExamples, characters: int, items: int) -> str:
    return render("case_detail.html", case=case, found=found, policy=result.policy, characters=characters, items=items)


def examples_for(result: Result, cases: Sequence[CaseResult]) -> dict[str, CaseExamples]:
    """The examples of each case. It reads the scores and the traces once, and keeps only the traces it shows."""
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
        failures = frozenset(_failures(scores[draw], policy))
        if outcome != "pass" or failures:
            way = (outcome, failures, errors.get((case.case_id, draw)))
            ways.setdefault(way, Example(outcome, [], scores[draw])).draws.append(draw)
    if ways:
        ranked = sorted(ways.values(), key=lambda example: (_WORST_FIRST.index(example.outcome), -len(example.draws)))
        return CaseExamples(ranked[:MOST_EXAMPLES], sum(len(example.draws) for example in ranked[MOST_EXAMPLES:]))
    if not case.outcomes:
        return CaseExamples()
    weakest = min(case.outcomes, key=lambda draw: sum(score.value or 0 for score in _judge_scores(scores[draw])))
    return CaseExamples([Example("pass", [weakest], scores[weakest])])


def _failures(scores: list[Score], policy: Policy) -> Iterable[tuple[str, ...]]:
    """What went wrong in a draw, without the details in which two draws that failed alike would differ."""
    for score in scores:
        yield from ((miss.check, miss.expected, miss.param or "") for miss in score.misses)
        if score.status == "error" or (
            score.value is not None and not reaches(score.value, policy.rule(score.evaluator).pass_at)
        ):
            yield score.evaluator, score.status


def _judge_scores(scores: list[Score]) -> Iterable[Score]:
    return (score for score in scores if score.status == "scored" and score.evaluator not in (CHECKS, FORBIDDEN_TOOLS))
