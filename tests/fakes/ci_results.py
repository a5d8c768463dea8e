"""Results built by hand, for the Markdown and JUnit views."""

from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.records.verdict import EXIT_CODES, CaseResult, Result, RuleResult, Verdict


def result_of(status, *, run=None, **verdict):
    reasons = [finding.message for finding in verdict.get("findings", []) if finding.level == status]
    decided = Verdict(status=status, exit_code=EXIT_CODES[status], reasons=reasons, **verdict)
    return Result(run=run or Run(), baseline=None, policy=Policy(), verdict=decided)


def case_result(case_id, change, summary="passed 10 of 10 on main and 0 of 2 here"):
    return CaseResult(
        case_id=case_id, change=change, outcomes={0: "fail", 1: "fail"}, passes=0, draws=2, summary=summary
    )


def rule_result(evaluator, case_means):
    return RuleResult(
        evaluator=evaluator,
        outcome="missed",
        mean=0.7,
        interval=(0.6, 0.8),
        paired_mean=0.7,
        baseline_mean=0.9,
        paired_cases=4,
        floor=0.8,
        ceiling=None,
        delta=0.1,
        margin=0.05,
        on_miss="fail",
        planned=12,
        scored=10,
        errored=0,
        skipped=2,
        case_means=case_means,
        baseline_case_means=[0.9] * 4,
    )
