"""A run, a baseline and a policy become a verdict."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from evalkit.policy.analysis import Hearing
from evalkit.policy.explain_cases import baseline_findings, blind_spot, case_blocks, case_warnings, dipped
from evalkit.policy.explain_missing import judges_left_out, missing_evidence
from evalkit.policy.explain_rules import rule_results
from evalkit.policy.rules import rules_of_run
from evalkit.policy.score_table import Grades, Observed, grade
from evalkit.records.baseline import Baseline
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.records.verdict import EXIT_CODES, CaseResult, DrawOutcome, Status, Verdict
from evalkit.stats.estimates import Counts, Flags, pass_k, ratio

_PRECEDENCE: tuple[Status, ...] = ("blocked", "error", "inconclusive")
_LEVELS = (*_PRECEDENCE, "warning", "note")
_UNLIKELY_ON_MAIN = 0.05


def decide(run: Run, baseline: Baseline | None, policy: Policy) -> Verdict:
    """The verdict on a finished run. It is a pure function, and the order of draws and scores does not matter."""
    findings = [*run.findings, *judges_left_out(run, baseline, policy)]
    stopped = any(finding.level in ("blocked", "error") for finding in run.findings)
    if stopped and not run.draws:
        return _verdict(run, findings)
    if not run.cases:
        nothing = Finding(level="error", message="There are no cases to decide on.", remedy="Add at least one case.")
        return _verdict(run, [*findings, nothing])

    hearing = Hearing(run, baseline, policy)
    rules, about_means = rule_results(hearing)
    own = [*case_blocks(hearing), *about_means]
    to_blame = {case_id for finding in own if finding.level == "blocked" for case_id in finding.case_ids}
    regressed = np.array([case.id in to_blame for case in run.cases])
    findings += [*own, *missing_evidence(hearing), *case_warnings(hearing, regressed), *baseline_findings(hearing)]
    if _status(findings) == "pass":
        findings += blind_spot(hearing)

    k, score, baseline_score = _scores(hearing)
    fixed = _fixed(hearing) & ~regressed
    return replace(
        _verdict(run, findings),
        score=score,
        baseline_score=baseline_score,
        k=k,
        regressed=hearing.ids(regressed),
        fixed=hearing.ids(fixed),
        flaky=hearing.ids((hearing.totals.passes > 0) & (hearing.totals.fails > 0)),
        rules=rules,
        cases=list(_case_results(hearing, regressed, fixed)),
    )


def draw_outcomes(run: Run, policy: Policy, baseline: Baseline | None = None) -> dict[str, dict[int, DrawOutcome]]:
    """How each draw of each case went. Given the baseline, a judge that changed since is left out."""
    rules = rules_of_run(run, baseline, policy)
    seen = Observed(run, rules)
    return _outcomes(seen, grade(seen.sheet, rules))


def _status(findings: list[Finding]) -> Status:
    levels = {finding.level for finding in findings}
    return next((status for status in _PRECEDENCE if status in levels), "pass")


def _verdict(run: Run, findings: list[Finding]) -> Verdict:
    findings = sorted(findings, key=lambda finding: _LEVELS.index(finding.level))
    status = _status(findings)
    return Verdict(
        status=status,
        exit_code=EXIT_CODES[status],
        reasons=[finding.text for finding in findings if finding.level in _PRECEDENCE],
        warnings=[finding.text for finding in findings if finding.level == "warning"],
        cost=run.cost,
        findings=findings,
    )


def _scores(hearing: Hearing) -> tuple[int | None, float | None, float | None]:
    """k, and pass^k here and on main. A run with an unknown draw has no score, since the others are no fair sample."""
    seen, main, has_entry = hearing.seen, hearing.terms.main, hearing.terms.has_entry
    # Later rounds go to the cases that looked bad in the first, so only the first is a fair sample.
    first_round = seen.rounds == 1
    passes, draws = seen.count(first_round & hearing.grades.passed), seen.count(first_round)
    k = 1 if seen.adaptive else int(main.known[has_entry].min(initial=draws.min()))

    def weighted(passes: Counts, draws: Counts, cases: Flags) -> float | None:
        if not cases.any():
            return None
        return float(np.average(pass_k(passes[cases], draws[cases], k), weights=hearing.rules.weights[cases]))

    score = None if hearing.totals.unknown.any() else weighted(passes, draws, draws > 0)
    return k, score, weighted(main.passes, main.known, has_entry)


def _fixed(hearing: Hearing) -> Flags:
    """Cases that pass every draw here, which their baseline says they would hardly have done on main."""
    main, totals = hearing.terms.main, hearing.totals
    if hearing.policy.ratchet == "strict":
        unlikely = main.passes < np.minimum(totals.draws, main.known)
    else:
        unlikely = ratio(main.passes, main.known) ** totals.draws <= _UNLIKELY_ON_MAIN
    fixed: Flags = hearing.terms.has_entry & (totals.passes == totals.draws) & unlikely
    return fixed


def _outcomes(seen: Observed, grades: Grades) -> dict[str, dict[int, DrawOutcome]]:
    kinds: list[DrawOutcome] = ["fail", "crash", "fail", "error", "pass"]
    first_true = np.select([grades.violated, seen.sheet.crashed, grades.failed, grades.unknown], range(4), default=4)
    outcomes: dict[str, dict[int, DrawOutcome]] = {case_id: {} for case_id in seen.rules.ids}
    for draw, kind in zip(seen.draws, first_true.tolist(), strict=False):
        outcomes[draw.case_id][draw.draw] = kinds[kind]
    return outcomes


def _case_results(hearing: Hearing, regressed: Flags, fixed: Flags) -> Iterator[CaseResult]:
    main, totals, has_entry = hearing.terms.main, hearing.totals, hearing.terms.has_entry
    changes = np.select(
        [regressed, totals.unknown > 0, ~has_entry, fixed, dipped(hearing)],
        ["regressed", "error", "new", "fixed", "dipped"],
        default="same",
    ).tolist()
    outcomes = _outcomes(hearing.seen, hearing.grades)
    passes, draws = totals.passes.tolist(), totals.known.tolist()
    main_passes, main_draws = main.passes.tolist(), main.known.tolist()
    for case, case_id in enumerate(hearing.rules.ids):
        yield CaseResult(
            case_id=case_id,
            change=changes[case],
            outcomes=outcomes[case_id],
            passes=passes[case],
            draws=draws[case],
            baseline_passes=main_passes[case] if main_draws[case] else None,
            baseline_draws=main_draws[case] or None,
            hard=bool(hearing.rules.under_hard_rule[case]),
            summary=hearing.record(case),
        )
