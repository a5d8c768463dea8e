"""Signs that the suite has leaked into the agent. They only warn: a leak makes a pass mean less, not a change worse."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from evalkit.leakage.copied_cases import copied_case_findings
from evalkit.leakage.held_out import held_out_findings
from evalkit.leakage.stats import Misses, chance_of_so_few
from evalkit.policy import untrusted_judges
from evalkit.records.baseline import Baseline
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.settings import Suite
from evalkit.records.wording import counted, listed

_PERFECT = 0.99
_STRAY_MISSES = 0.02  # the share of draws that may still fall short
_LEAST_CASES = 3  # mending one or two cases is ordinary work
_UNLIKELY = 0.005


def leakage_findings(suite: Suite, run: Run, policy: Policy) -> list[Finding]:
    jump = _jump_findings(run, suite.baseline) if suite.baseline else ()
    return [*copied_case_findings(suite), *jump, *held_out_findings(suite, run, policy)]


def _jump_findings(run: Run, baseline: Baseline) -> Iterator[Finding]:
    jumped: dict[str, list[str]] = {}
    for name, values in _perfect_evaluators(run, baseline).items():
        cases = dict(_misses(run, baseline, name, values))
        risen = [case_id for case_id, misses in cases.items() if misses.before and not misses.now]
        if len(risen) >= _LEAST_CASES and _is_jump(list(cases.values())):
            jumped[name] = risen
    if jumped:
        case_ids = list(dict.fromkeys(case_id for risen in jumped.values() for case_id in risen))
        message = (
            f"Scores jumped to 1.00 across the board on {listed(list(jumped))}, beyond what the baseline's noise "
            f"explains. On main, {counted(len(case_ids), 'case')} fell short of that: {listed(case_ids)}."
        )
        remedy = "Unless this change earned that, the suite may have leaked into the agent's prompt or memory."
        yield Finding(level="warning", message=message, remedy=remedy)


def _is_jump(cases: list[Misses]) -> bool:
    """Nine in ten of the misses that main's rates predict are gone, and not by luck."""
    predicted = sum(case.before / case.draws_before * case.draws_now for case in cases)
    return sum(case.now for case in cases) <= predicted / 10 and chance_of_so_few(cases) <= _UNLIKELY


def _perfect_evaluators(run: Run, baseline: Baseline) -> dict[str, dict[str, list[float]]]:
    """The scores, by case, of each evaluator that gave all but a stray few a perfect one. A crash fails the checks."""
    ignored = {FORBIDDEN_TOOLS, *untrusted_judges(run, baseline)}
    scored = [(CHECKS, draw.case_id, 0.0) for draw in run.draws if draw.error is not None]
    scored += [
        (score.evaluator, score.case_id, score.value)
        for score in run.scores
        if score.value is not None and not score.repeat and score.evaluator not in ignored
    ]
    given = Counter(name for name, _, _ in scored)
    short = Counter(name for name, _, value in scored if value < _PERFECT)
    perfect: dict[str, dict[str, list[float]]] = {
        name: defaultdict(list) for name, count in given.items() if short[name] <= _STRAY_MISSES * count
    }
    for name, case_id, value in scored if perfect else ():
        if name in perfect:
            perfect[name][case_id].append(value)
    return perfect


def _misses(run: Run, baseline: Baseline, name: str, values: dict[str, list[float]]) -> Iterator[tuple[str, Misses]]:
    for case in run.cases:
        entry, now = baseline.cases.get(case.id), values.get(case.id)
        if now and entry and entry.fingerprint == run.fingerprint(case):
            stored = entry.checks if name == CHECKS else entry.judges.get(name, [])
            if before := [value for value in stored if value is not None]:
                yield case.id, Misses(_short(before), len(before), _short(now), len(now))


def _short(values: list[float]) -> int:
    return sum(value < _PERFECT for value in values) if min(values) < _PERFECT else 0
