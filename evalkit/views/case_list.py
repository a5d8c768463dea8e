"""Every case as a row of draws that opens to show what happened, within a size that a browser opens at once."""

from collections import Counter
from collections.abc import Sequence

from evalkit.records.case import Case
from evalkit.records.verdict import CaseResult, Result
from evalkit.views import tool_calls
from evalkit.views.examples import CaseExamples, examples_for
from evalkit.views.html import render, section, static

MOST_ROWS = 2_000
MOST_DETAILED = 300
MOST_GRID_CELLS = 20_000
MOST_CELLS_IN_A_ROW = 100
DETAIL_BYTES = 4_000_000

# The characters of each text and the items of each list that a case may show, from generous to mean.
_LIMITS = ((100_000, 200), (5_000, 50), (400, 10))
# A case may take this many times its even share of the bytes that are left, because most need far less.
_GREED = 10
_ORDER = ("regressed", "error", "dipped", "fixed", "new", "same")


def case_list_html(result: Result) -> str:
    blamed = {name for finding in result.verdict.findings if finding.level == "blocked" for name in finding.case_ids}
    ordered = sorted(result.verdict.cases, key=lambda case: _rank(case, blamed))
    rows = ordered[:MOST_ROWS]
    cases = {case.id: case for case in result.run.cases}
    return section(
        "case_list.html",
        rows=[(row, _groups(row)) for row in rows],
        cases=cases,
        total=len(ordered),
        total_draws=sum(len(case.outcomes) for case in ordered),
        filters=Counter(group for row in rows for group in _groups(row)),
        details=_details(result, rows[:MOST_DETAILED], cases),
        cells=min(MOST_CELLS_IN_A_ROW, MOST_GRID_CELLS // max(1, len(rows))),
        is_blocked=result.verdict.status == "blocked",
        script=static("case_list.js"),
    )


def _rank(case: CaseResult, blamed: set[str]) -> tuple[bool, int, bool]:
    return not (case.case_id in blamed and _fails(case)), _ORDER.index(case.change), not _fails(case)


def _fails(case: CaseResult) -> bool:
    return case.passes < case.draws


def _groups(case: CaseResult) -> list[str]:
    """The filters that show it."""
    applies = {
        "changed": case.change != "same",
        "failing": _fails(case),
        "flaky": 0 < case.passes < case.draws,
        "passing": 0 < case.passes == case.draws,
    }
    return [group for group, does in applies.items() if does]


def _details(result: Result, rows: Sequence[CaseResult], cases: dict[str, Case]) -> dict[str, str]:
    details = {}
    room = DETAIL_BYTES
    for place, (case_id, found) in enumerate(examples_for(result, rows).items()):
        share = room * min(0.5, _GREED / (len(rows) - place))
        for characters, items in _LIMITS:
            html = _detail(result, cases[case_id], found, characters, items)
            if (size := len(html.encode())) <= share:
                break
        if size <= room:
            details[case_id] = html
            room -= size
    return details


def _detail(result: Result, case: Case, found: CaseExamples, characters: int, items: int) -> str:
    return render(
        "case_detail.html",
        case=case,
        found=found,
        policy=result.policy,
        tool_calls=tool_calls,
        characters=characters,
        items=items,
    )
