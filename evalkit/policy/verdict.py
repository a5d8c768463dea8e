"""A run, a baseline and a policy become a verdict: the status, its reasons in words, and the figures behind it."""

from collections.abc import Collection, Iterator
from itertools import compress

import numpy as np
from msgspec.structs import replace

from evalkit.policy.explain import explain
from evalkit.policy.explain_case import case_summary
from evalkit.policy.means import Means
from evalkit.policy.reasons import Analysis, Reason, decide_status, known_errors
from evalkit.policy.rules import misses, rules_of_run
from evalkit.policy.score_table import Outcomes, RunScores, low_scores, outcomes_of, violations
from evalkit.records.baseline import Baseline
from evalkit.records.case import named_judges
from evalkit.records.policy import USAGE, Policy
from evalkit.records.run import Finding, Run
from evalkit.records.score import FORBIDDEN_TOOLS
from evalkit.records.verdict import EXIT_CODES, CaseResult, DrawOutcome, RuleOutcome, RuleResult, Verdict
from evalkit.stats.estimates import Counts, Flags, Floats, Sums, mean_interval, pass_k, ratio, score_interval

_DIGITS = 12  # reported figures keep these, so that ten scores of 0.94 have a mean of 0.94
_UNLIKELY_IN_BASELINE = 0.05


def decide(run: Run, baseline: Baseline | None, policy: Policy) -> Verdict:
    """The verdict on a finished run. It is a pure function, and the order of draws and scores does not matter.

    Args:
        run: The draws and scores, with any findings that were made outside the policy.
        baseline: How the cases did on main, or None if that was never recorded.
        policy: The rules to apply.
    """
    decision = decide_status(run, baseline, policy)
    analysis, regressed = decision.analysis, decision.regressed
    verdict = Verdict(status=decision.status, exit_code=EXIT_CODES[decision.status], cost=run.cost)
    verdict = verdict.with_findings(*run.findings, *_findings(decision.reasons, run, baseline, analysis))
    if analysis is None:
        return verdict

    def ids(cases: Flags) -> list[str]:
        return list(compress(analysis.rules.ids, cases))

    k, score, baseline_score = _scores(analysis)
    fixed = _fixed(analysis) & ~regressed
    return replace(
        verdict,
        score=score,
        baseline_score=baseline_score,
        k=k,
        regressed=ids(regressed),
        fixed=ids(fixed),
        flaky=ids((analysis.totals.passes > 0) & (analysis.totals.fails > 0)),
        failing_on_main=ids(analysis.failing_on_main),
        untouched=ids(~analysis.rules.live),
        rules=list(_rule_results(analysis, decision.reasons)),
        cases=list(_case_results(analysis, regressed, fixed)),
    )


def preflight(run: Run, baseline: Baseline | None, policy: Policy) -> list[Finding]:
    """The errors that are known before any call is paid for."""
    return _findings(known_errors(run, baseline, policy), run, baseline, None)


def draw_outcomes(run: Run, policy: Policy, baseline: Baseline | None = None) -> dict[str, dict[int, DrawOutcome]]:
    """How each draw of each case went. Given the baseline, a judge that changed since is left out."""
    rules = rules_of_run(run, baseline, policy)
    drawn = RunScores(run, rules)
    return _outcomes(drawn, outcomes_of(drawn.table, rules))


def _findings(reasons: list[Reason], run: Run, baseline: Baseline | None, analysis: Analysis | None) -> list[Finding]:
    return [
        Finding(
            code=reason.code,
            level=reason.level,
            message=text.message,
            remedy=text.remedy,
            case_ids=[run.cases[case].id for case in (reason.cases if text.cases is None else text.cases)],
        )
        for reason in reasons
        for text in explain(reason, run, baseline, analysis)
    ]


def _scores(analysis: Analysis) -> tuple[int | None, float | None, float | None]:
    """k, and pass^k here and on main. A run with an unknown draw has no score, since the others are no fair sample."""
    drawn, baseline, has_entry = analysis.drawn, analysis.reference.totals, analysis.reference.has_entry
    # Later rounds go to the cases that looked bad in the first, so only the first is a fair sample.
    first_round = drawn.rounds == 1
    passes, draws = drawn.count(first_round & analysis.outcomes.passed), drawn.count(first_round)
    undrawn = ~analysis.rules.live & (draws == 0)
    passes, draws = np.where(undrawn, baseline.passes, passes), np.where(undrawn, baseline.known, draws)
    k = 1 if drawn.adaptive else int(baseline.known[has_entry].min(initial=max(draws.min(), 1)))

    def weighted(passes: Counts, draws: Counts, cases: Flags) -> float | None:
        if not cases.any():
            return None
        return float(np.average(pass_k(passes[cases], draws[cases], k), weights=analysis.rules.weights[cases]))

    score = None if analysis.totals.unknown.any() else weighted(passes, draws, draws > 0)
    return k, score, weighted(baseline.passes, baseline.known, has_entry)


def _fixed(analysis: Analysis) -> Flags:
    """Cases that pass every draw here, which their baseline says they would hardly have done on main."""
    baseline, totals = analysis.reference.totals, analysis.totals
    if analysis.policy.ratchet == "strict":
        unlikely = baseline.passes < np.minimum(totals.draws, baseline.known)
    else:
        unlikely = ratio(baseline.passes, baseline.known) ** totals.draws <= _UNLIKELY_IN_BASELINE
    fixed: Flags = analysis.reference.compared & (totals.passes == totals.draws) & unlikely
    return fixed


def _outcomes(drawn: RunScores, outcomes: Outcomes) -> dict[str, dict[int, DrawOutcome]]:
    kinds: list[DrawOutcome] = ["fail", "crash", "fail", "error", "pass"]
    first_true = np.select(
        [outcomes.violated, drawn.table.crashed, outcomes.failed, outcomes.unknown], range(4), default=4
    )
    by_case: dict[str, dict[int, DrawOutcome]] = {case_id: {} for case_id in drawn.rules.ids}
    for draw, kind in zip(drawn.draws, first_true.tolist(), strict=False):
        by_case[draw.case_id][draw.draw] = kinds[kind]
    return by_case


def _case_results(analysis: Analysis, regressed: Flags, fixed: Flags) -> Iterator[CaseResult]:
    baseline, totals, has_entry = analysis.reference.totals, analysis.totals, analysis.reference.has_entry
    changes = np.select(
        [regressed, totals.unknown > 0, ~has_entry, fixed, analysis.dipped],
        ["regressed", "error", "new", "fixed", "dipped"],
        default="same",
    ).tolist()
    outcomes = _outcomes(analysis.drawn, analysis.outcomes)
    passes, draws = totals.passes.tolist(), totals.known.tolist()
    baseline_passes, baseline_draws = baseline.passes.tolist(), baseline.known.tolist()
    main = analysis.main
    control_passes, control_draws = (main.passes.tolist(), main.known.tolist()) if main else ([0] * len(draws),) * 2
    for case, case_id in enumerate(analysis.rules.ids):
        yield CaseResult(
            case_id=case_id,
            change=changes[case],
            outcomes=outcomes[case_id],
            passes=passes[case],
            draws=draws[case],
            baseline_passes=baseline_passes[case] if baseline_draws[case] else None,
            baseline_draws=baseline_draws[case] or None,
            control_passes=control_passes[case] if control_draws[case] else None,
            control_draws=control_draws[case] or None,
            hard=bool(analysis.rules.under_hard_rule[case]),
            summary=case_summary(analysis, case),
        )


def _rule_results(analysis: Analysis, reasons: list[Reason]) -> Iterator[RuleResult]:
    for name, means in analysis.means.items():
        about_its_mean = (
            each for each in reasons if each.evaluator == name and (each.comparison or each.level == "blocked")
        )
        yield _rule_result(
            analysis, name, means, _rule_outcome(analysis, name, {each.level for each in about_its_mean})
        )
    for name in sorted(named_judges(analysis.run.cases) - analysis.rules.uses.keys()):
        yield _left_out_result(analysis, name)


def _rule_outcome(analysis: Analysis, name: str, levels: Collection[str]) -> RuleOutcome:
    rules, means = analysis.rules, analysis.means[name]
    if "blocked" in levels or _behind_a_blocked_case(analysis, name):
        return "missed"
    if analysis.table.missing[name].any() and (name not in USAGE or name in analysis.policy.rules):
        return "warned" if name not in rules.pass_thresholds and rules.warns_only(name) else "error"
    only_a_delta = analysis.policy.rule(name).delta is not None and rules.bound(name) is None
    if np.isnan(means.paired.mean if only_a_delta and name not in rules.hard_thresholds else means.overall.mean):
        return "not compared"
    return "warned" if levels else "held"


def _behind_a_blocked_case(analysis: Analysis, name: str) -> bool:
    table, rules, assessment = analysis.drawn.table, analysis.rules, analysis.assessment
    if name in rules.hard_thresholds and violations(table, rules, name).any():
        return True
    blamed = (assessment.ratchet.blame | assessment.failed_new)[table.case]
    if name in analysis.marks and low_scores(table, analysis.marks, name)[blamed].any():
        return True
    return bool(misses(name, table.values[name][blamed], rules.pass_thresholds.get(name, np.nan)).any())


def _rule_result(analysis: Analysis, name: str, means: Means, outcome: RuleOutcome) -> RuleResult:
    rule, table = analysis.policy.rule(name), analysis.table
    planned = int(analysis.rules.uses[name][table.case].sum())
    scored, errored = int((~np.isnan(table.values[name])).sum()), int(table.missing[name].sum())
    mean, interval = _known(means.overall.mean), None
    if mean is not None and name not in USAGE:
        interval = score_interval(mean, float(means.overall.error), round(analysis.totals.sums[name].count.sum()) or 1)
    elif mean is not None and scored > 1:
        interval = mean_interval(mean, float(means.overall.error))
    return RuleResult(
        evaluator=name,
        outcome=outcome,
        mean=mean,
        interval=interval,
        paired_mean=_known(means.paired.mean),
        baseline_mean=_known(means.baseline.mean),
        paired_cases=int(means.paired_cases.sum()),
        floor=rule.floor,
        ceiling=rule.ceiling,
        delta=rule.delta,
        margin=rule.margin,
        on_miss="hard" if analysis.policy.is_hard(name) or name == FORBIDDEN_TOOLS else rule.on_miss,
        planned=planned,
        scored=scored,
        errored=errored,
        skipped=planned - scored - errored,
        case_means=_case_means(analysis.totals.sums[name]),
        baseline_case_means=_case_means(analysis.reference.totals.sums[name]),
    )


def _left_out_result(analysis: Analysis, name: str) -> RuleResult:
    rule, cases = analysis.policy.rule(name), analysis.run.cases
    planned = sum(
        int(draws) for case, draws in zip(cases, analysis.drawn.made, strict=True) if name in case.judge_names
    )
    return RuleResult(
        evaluator=name,
        outcome="not compared",
        floor=rule.floor,
        delta=rule.delta,
        margin=rule.margin,
        on_miss="hard" if analysis.policy.is_hard(name) else rule.on_miss,
        planned=planned,
        skipped=planned,
    )


def _case_means(sums: Sums) -> list[float]:
    means: list[float] = sums.means[sums.count > 0].round(_DIGITS).tolist()
    return means


def _known(value: Floats) -> float | None:
    return None if np.isnan(value) else round(float(value), _DIGITS)
