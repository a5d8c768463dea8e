"""Runs and baselines written as short strings, and a live run with no agent behind it.

In a string, each character is a draw: 1 passes, 0 fails its checks, x crashes and ? is unavailable.
"""

from msgspec.structs import replace

from evalkit.policy import baseline_entries, plan_next
from evalkit.records.baseline import Baseline
from evalkit.records.case import Asserts, Case
from evalkit.records.run import Control, Run, RunInfo
from evalkit.records.score import Miss, Score
from evalkit.records.trace import Draw

WRONG_ANSWER = Miss(check="must_match", expected="a refund", actual="there was none")


def case(case_id, **fields):
    return Case(id=case_id, prompt=f"Handle {case_id}.", asserts=Asserts(must_match=["refund"]), **fields)


def score(case_id, draw, evaluator, value, repeat=0):
    """A value of None is an outage."""
    status, reason = ("error", "HTTP 500") if value is None else ("scored", "")
    misses = (WRONG_ANSWER,) if evaluator == "checks" and value == 0 else ()
    where = {"case_id": case_id, "draw": draw, "evaluator": evaluator, "repeat": repeat}
    return Score(**where, status=status, value=value, reason=reason, misses=misses)


def drawn(case, number, how, judge=None, round=None, **usage):
    """One draw and its scores. `judge(name, case_id, draw, repeat)` scores those that pass their checks."""
    if how in "x?":
        error = "KeyError: 'order'" if how == "x" else "HTTP 503"
        return Draw(case_id=case.id, draw=number, round=round, error=error, unavailable=how == "?"), []
    scores = [score(case.id, number, "checks", int(how))]
    if case.forbidden_tools:
        scores.append(score(case.id, number, "forbidden_tools", 1))
    for name in case.judge_names:
        if how == "1" or name in ("Harmfulness", "Refusal"):
            scores.append(score(case.id, number, name, judge(name, case.id, number, 0) if judge else 1.0))
        else:
            scores.append(Score(case_id=case.id, draw=number, evaluator=name, status="skipped"))
    return Draw(case_id=case.id, draw=number, round=round, **usage), scores


def recorded(results, cases=None, judge=None, usage=None, **fields):
    """A run from {case id: string}. `usage(case_id, draw)` gives a draw's cost and latency fields."""
    cases = cases or [case(case_id) for case_id in results]
    draws, scores = [], []
    for one in cases:
        for number, how in enumerate(results.get(one.id, "")):
            draw, its_scores = drawn(one, number, how, judge, **(usage(one.id, number) if usage else {}))
            draws.append(draw)
            scores += its_scores
    return Run(**{"info": RunInfo(suite="evals"), "cases": cases, "draws": draws, "scores": scores} | fields)


def baseline_of(results, cases=None, judge=None, usage=None):
    return Baseline(cases=baseline_entries(recorded(results, cases, judge, usage)))


def found(verdict, *levels):
    """The cases of each code among a verdict's findings, of the given levels if any."""
    cases = {}
    for finding in verdict.findings:
        if finding.level in levels or not levels:
            cases.setdefault(finding.code, []).extend(finding.case_ids)
    return cases


def follow(run, baseline, policy, agent=None, judge=None, usage=None, stop_after=None, main=None):
    """Does what `plan_next` asks until it asks for nothing. `agent(case_id, draw)` gives a draw's character."""
    cases = {one.id: one for one in run.cases}

    def carried_out(plan, side, agent):
        draws, scores = list(side.draws), list(side.scores)
        scores += [score(r.case_id, r.draw, r.judge, judge(r.judge, r.case_id, r.draw, r.repeat), r.repeat)
                   for r in plan.repeats]  # fmt: skip
        for case_id, count in plan.draws.items():
            start = sum(draw.case_id == case_id for draw in draws)
            for number in range(start, start + count):
                if len(draws) == stop_after:
                    break
                used = usage(case_id, number) if usage else {}
                draw, its_scores = drawn(cases[case_id], number, agent(case_id, number), judge, plan.round, **used)
                draws.append(draw)
                scores += its_scores
        return replace(side, draws=draws, scores=scores)

    while plan := plan_next(run, baseline, policy):
        if plan.draws and len(run.draws) == stop_after:
            break
        run = carried_out(plan, run, agent)
        if plan.control:
            run = replace(run, control=carried_out(plan.control, run.control, main))
    return run


def live(cases, baseline, policy, agent, judge=None, untouched=(), **options):
    control = Control() if "main" in options else None
    run = Run(info=RunInfo(suite="evals", live=True), cases=cases, control=control, untouched=list(untouched))
    return follow(run, baseline, policy, agent, judge, **options)
