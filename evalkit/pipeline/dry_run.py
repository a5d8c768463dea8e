"""The calls that a gate or a baseline would make, without making any."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from evalkit.pipeline.baseline import unmeasured_cases
from evalkit.pipeline.gate import suite_job
from evalkit.policy import planned_calls, preflight
from evalkit.records.policy import COST
from evalkit.records.wording import amount, counted
from evalkit.running.canary import canary_calls
from evalkit.running.job import Job
from evalkit.running.run_log import Ledger
from evalkit.store.parsing import raise_problems
from evalkit.views.text import caveats


def describe_gate(suite: Path | str, **choices: Any) -> str:
    with suite_job(suite, **choices) as job:
        baseline, policy = job.suite.baseline, job.suite.settings.policy
        ledger = Ledger(job, None)
        if job.recording:
            ledger.check_recording()
            agent, judge = _span(0), _span(_first_judgements(job, Counter(draw.case_id for draw in ledger.draws)))
        else:
            raise_problems([each.text for each in preflight(ledger.run(), baseline, policy)])
            plan = planned_calls(job.cases, baseline, policy, no_judges=job.no_judges)
            agent = _span(plan.least_agent_calls, plan.most_agent_calls, plan.usual_agent_calls)
            judge = _span(plan.least_judge_calls, plan.most_judge_calls, plan.usual_judge_calls)
        canary = canary_calls(job.cases, job.suite.frozen, policy, job.judge_names)
        extra = [f"Canary:      {_span(*canary)} more judge calls"] if canary[1] else []
        return _describe(ledger, agent, judge, extra)


def describe_baseline(suite: Path | str, *, traces: Iterable[Path | str], draws: int, new: bool) -> str:
    with suite_job(suite, traces=traces) as whole:
        job = replace(whole, cases=unmeasured_cases(whole.suite)) if new else whole
        ledger = Ledger(job, None)
        if job.recording:
            ledger.check_recording()
        counts = Counter(draw.case_id for draw in ledger.draws) or Counter({case.id: draws for case in job.cases})
        agent, judge = 0 if job.recording else counts.total(), _first_judgements(job, counts)
        extra = ["Canary:      more judge calls to freeze it, as many as the judge's noise needs"] if judge else []
        return _describe(ledger, _span(agent), _span(judge), extra)


def _first_judgements(job: Job, draws: Counter[str]) -> int:
    return sum(draws[case.id] * len(case.judge_names) for case in job.cases) if job.judge_names else 0


def _describe(ledger: Ledger, agent: str, judge: str, extra: list[str]) -> str:
    entries = ledger.job.suite.baseline.cases.values() if ledger.job.suite.baseline else ()
    costs = [cost for entry in entries for cost in entry.cost_usd if cost is not None]
    price = f"; one cost {amount(fmean(costs), COST)} at the baseline" if costs and not ledger.job.recording else ""
    return "\n".join(
        [
            f"Dry run of {counted(len(ledger.job.cases), 'case')}: no call was made.",
            *caveats(ledger.run().info),
            f"Agent calls: {agent}{price}",
            f"Judge calls: {judge}{'; fewer if draws fail their code checks' if ledger.job.judge_names else ''}",
            *extra,
        ]
    )


def _span(least: int, most: int = 0, usual: int = 0) -> str:
    if most <= least:
        return f"{least:,}"
    return f"about {usual:,} for an unchanged agent ({least:,} to {most:,})" if usual else f"{least:,} to {most:,}"
