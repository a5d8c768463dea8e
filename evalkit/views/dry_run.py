"""The calls that a gate or a baseline would make, said without making any."""

from collections import Counter
from statistics import fmean

from evalkit.policy import planned_calls, preflight
from evalkit.records.policy import COST
from evalkit.records.wording import amount, counted
from evalkit.running.canary import canary_calls
from evalkit.running.runner import Runner
from evalkit.running.setup import RunSetup
from evalkit.store.parsing import raise_problems
from evalkit.views.text import caveats


def describe_gate(setup: RunSetup) -> str:
    baseline, policy = setup.suite.baseline, setup.suite.settings.policy
    user = 0
    if setup.recording:
        agent, judge = _span(0), _span(_first_judgements(setup, _recorded_draws(setup)))
    else:
        raise_problems([each.text for each in preflight(setup.run, baseline, policy)])
        plan = planned_calls(
            setup.cases, baseline, policy, no_judges=setup.options.no_judges, control=bool(setup.control)
        )
        agent = _span(plan.least_agent_calls, plan.most_agent_calls, plan.usual_agent_calls)
        judge = _span(plan.least_judge_calls, plan.most_judge_calls, plan.usual_judge_calls)
        user = plan.most_user_calls
    canary = canary_calls(setup.cases, setup.suite.frozen, policy, setup.judge_names)
    extra = [f"Canary:      {_span(*canary)} more judge calls"] if canary[1] else []
    if setup.replay and setup.replay.has_recording:
        extra.append("Replay:      comes first, and a case that it finds untouched needs none of these calls")
    return _describe(setup, agent, judge, user, extra)


def describe_baseline(setup: RunSetup, draws: int) -> str:
    counts = _recorded_draws(setup) if setup.recording else Counter({case.id: draws for case in setup.cases})
    drawn, judge = [] if setup.recording else setup.cases, _first_judgements(setup, counts)
    agent = _span(draws * sum(case.least_turns for case in drawn), draws * sum(case.most_turns for case in drawn))
    user = draws * sum(case.most_turns - len(case.inputs) for case in drawn)
    extra = ["Canary:      more judge calls to freeze it, as many as the judge's noise needs"] if judge else []
    return _describe(setup, agent, _span(judge), user, extra)


def _recorded_draws(setup: RunSetup) -> Counter[str]:
    runner = Runner(setup)
    runner.check_recording()
    return Counter(draw.case_id for draw in runner.log.draws)


def _first_judgements(setup: RunSetup, draws: Counter[str]) -> int:
    return sum(draws[case.id] * len(case.judge_names) for case in setup.cases) if setup.judge_names else 0


def _describe(setup: RunSetup, agent: str, judge: str, user: int, extra: list[str]) -> str:
    entries = setup.suite.baseline.cases.values() if setup.suite.baseline else ()
    costs = [cost for entry in entries for cost in entry.cost_usd if cost is not None]
    price = f"; a draw cost {amount(fmean(costs), COST)} at the baseline" if costs and not setup.recording else ""
    return "\n".join(
        [
            f"Dry run of {counted(len(setup.cases), 'case')}: no call was made.",
            *caveats(setup.run.info),
            f"Agent calls: {agent}{price}",
            f"Judge calls: {judge}{'; fewer if draws fail their code checks' if setup.judge_names else ''}",
            *([f"User calls:  at most {user:,}, to the simulated user"] if user else []),
            *extra,
        ]
    )


def _span(least: int, most: int = 0, usual: int = 0) -> str:
    if most <= least:
        return f"{least:,}"
    return f"about {usual:,} for an unchanged agent ({least:,} to {most:,})" if usual else f"{least:,} to {most:,}"
