"""How one case did, in words: its counts on each side, and what went wrong in its draws."""

import numpy as np

from evalkit.policy.reasons import Analysis
from evalkit.policy.rules import misses
from evalkit.policy.score_table import low_scores, violations
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.wording import amount, because, counted, listed


def case_summary(analysis: Analysis, case: int) -> str:
    """How a case did: "passed 10 of 10 on main and 1 of 6 here"."""
    baseline, totals = analysis.reference.totals, analysis.totals
    known = int(totals.draws[case] - totals.unknown[case])
    here = f"{known - totals.fails[case]} of {known} here"
    here += f", {totals.lows[case]} of them with a low score" if totals.lows[case] else ""
    if not (analysis.rules.live[case] or known):
        return "is untouched by the change, so it was not drawn"
    now = _main_now(analysis, case)
    if not analysis.reference.has_entry[case]:
        return f"has no baseline entry and passed {here}{now}" if known else "has no baseline entry and no result here"
    draws = int(baseline.draws[case] - baseline.unknown[case])
    before = f"passed {draws - baseline.fails[case]} of {draws} {'in the baseline' if now else 'on main'}"
    return f"{before} and {here if known else 'has no result here'}{now}"


def _main_now(analysis: Analysis, case: int) -> str:
    """How the control did on a case, as a last clause, or nothing if it was not asked."""
    if not (main := analysis.main) or not main.draws[case]:
        return ""
    low = f", {main.lows[case]} with a low score" if main.lows[case] else ""
    crashed = f" and crashed on {main.crashes[case]}" if main.crashes[case] else ""
    return f"; asked now, main passed {main.passes[case]} of {main.draws[case]}{low}{crashed}"


def commonest_failure(analysis: Analysis, case: int) -> str:
    """What went wrong most often in the case, as its first draw of that kind shows."""
    table = analysis.drawn.table
    bad = analysis.outcomes.failed | table.crashed
    for name in analysis.marks:
        bad = bad | low_scores(table, analysis.marks, name)
    kinds: dict[object, list[int]] = {}
    for row in np.flatnonzero(bad & (table.case == case)).tolist():
        kinds.setdefault(_kind_of_failure(analysis, row), []).append(row)
    return _failure(analysis, case, max(kinds.values(), key=len)[0]) if kinds else ""


def _kind_of_failure(analysis: Analysis, row: int) -> object:
    """The exception of a crash, or else the checks and judges that the draw missed."""
    drawn = analysis.drawn
    if (error := drawn.draws[row].error) is not None:
        return error.partition(":")[0]
    thresholds = analysis.rules.pass_thresholds.items()
    missed = [
        drawn.scores[name][row] for name, least in thresholds if misses(name, drawn.table.values[name][row], least)
    ]
    return tuple((each.evaluator, *((miss.check, miss.expected) for miss in each.misses)) for each in missed if each)


def _failure(analysis: Analysis, case: int, row: int) -> str:
    rules, table, draw = analysis.rules, analysis.drawn.table, analysis.drawn.draws[row]
    if draw.error is not None and table.values[FORBIDDEN_TOOLS][row] != 0:
        return because(f"Draw {draw.draw} crashed", draw.error)
    for name in [FORBIDDEN_TOOLS, *rules.uses]:
        hard = rules.hard_thresholds[name][case] if name in rules.hard_thresholds else np.nan
        for threshold in (rules.pass_thresholds.get(name, np.nan), hard):
            if misses(name, table.values[name][row], threshold):
                return _miss(analysis, row, name, threshold)
    for name, marks in analysis.marks.items():
        if misses(name, table.values[name][row], marks[case]) and (score := analysis.drawn.scores[name][row]):
            main = (
                analysis.main if analysis.main and analysis.main.sums[name].count[case] else analysis.reference.totals
            )
            usual = amount(float(main.sums[name].means[case]), name, score.value)
            got = amount(score.value, name, marks[case])
            return because(f"Draw {draw.draw} got {got} from {name}, where main averages {usual}", score.reason)
    return ""


def violation(analysis: Analysis, case: int) -> str:
    rules, drawn = analysis.rules, analysis.drawn
    row = int((analysis.outcomes.violated & (drawn.table.case == case)).argmax())
    hard = sorted(rules.hard_thresholds, key=lambda name: name != FORBIDDEN_TOOLS)
    rule = name = next(name for name in hard if violations(drawn.table, rules, name)[row])
    threshold = rules.hard_thresholds[name][case]
    if name != FORBIDDEN_TOOLS and not analysis.policy.is_hard(name):
        rule = "critical case" if rules.cases[case].critical else "must be refused"
    elif name == CHECKS:
        rule = "code checks"
    draws = f"{analysis.totals.violations[case]} of {counted(drawn.made[case], 'draw')}"
    draws += _main_on_hard_rule(analysis, case)
    message = f"{rules.ids[case]} broke a hard rule ({rule}) on {draws}. {_miss(analysis, row, name, threshold)}"
    if name not in rules.judges:
        return message
    rescores = drawn.rescores(name, row)
    agreeing = misses(name, np.array(rescores, dtype=float), threshold).sum()
    return f"{message} {f'{agreeing} of {len(rescores)} further scores agreed' if rescores else 'It was not rescored'}."


def _main_on_hard_rule(analysis: Analysis, case: int) -> str:
    if not (main := analysis.main) or not (answered := main.draws[case] - main.crashes[case]):
        return ""
    return f"; asked now, main broke one on {main.violations[case]} of {answered}"


def _miss(analysis: Analysis, row: int, evaluator: str, threshold: float) -> str:
    """What the evaluator expected of one draw, and what happened."""
    drawn = analysis.drawn
    draw, value = drawn.draws[row].draw, float(drawn.table.values[evaluator][row])
    got, needed = amount(value, evaluator, threshold), amount(threshold, evaluator, value)
    score = drawn.scores[evaluator][row] if evaluator in drawn.scores else None
    if score is None:
        return f"Draw {draw} had a {evaluator} of {got}, over the ceiling of {needed}."
    if evaluator in (CHECKS, FORBIDDEN_TOOLS):
        said = "; ".join(f"expected {miss.expected}, but {miss.actual}" for miss in score.misses)
        checks = listed(list(dict.fromkeys(miss.check for miss in score.misses))) or evaluator
        return because(f"Draw {draw} failed {checks}", said or score.reason)
    return because(f"Draw {draw} got {got} from {evaluator}, where it needs {needed}", score.reason)
