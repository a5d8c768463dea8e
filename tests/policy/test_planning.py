from collections import Counter

import pytest
from msgspec.structs import replace

from evalkit.policy import decide, plan_next, planned_calls
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import Run, RunInfo
from tests.fakes.runs import baseline_of, case, follow, found, live, recorded

TEN = "1" * 10
CASES = [case("a", judges=["Goal"]), case("b"), case("c"), case("hard", critical=True), case("new")]
BASELINE = baseline_of({"a": TEN, "b": TEN, "c": "1111111100", "hard": TEN}, CASES)
EMPTY = Run(info=RunInfo(live=True), cases=CASES)


def b_is_broken(case_id, draw):
    return "0" if case_id == "b" else "1"


def b_stumbles(case_id, draw):
    return "0" if (case_id, draw) == ("b", 0) else "1"


def test_hard_and_new_cases_start_with_three_draws():
    plan = plan_next(EMPTY, BASELINE, Policy())
    assert (plan.round, plan.draws["new"]) == (1, 3)
    assert plan.draws["hard"] >= 3


@pytest.mark.parametrize(("policy", "draws"), [(Policy(ratchet="strict"), 3), (Policy(draws=5), 5)])
def test_a_fixed_design_is_one_round_with_no_stamp(policy, draws):
    run = live(CASES, BASELINE, policy, b_is_broken)
    assert Counter(draw.case_id for draw in run.draws) == {one.id: draws for one in CASES}
    assert {draw.round for draw in run.draws} == {None}


def test_a_hard_case_gets_three_draws_even_if_the_others_get_one():
    assert plan_next(EMPTY, BASELINE, Policy(draws=1)).draws == {"a": 1, "b": 1, "c": 1, "hard": 3, "new": 1}


def test_recorded_traces_are_never_asked_for_more():
    assert not plan_next(recorded({"a": "1", "b": "0"}, CASES), BASELINE, Policy())


def test_further_draws_go_to_the_doubtful_case():
    cases = [*(case(f"other-{number}") for number in range(49)), case("b")]
    baseline = baseline_of({one.id: TEN for one in cases})
    run = live(cases, baseline, Policy(), b_stumbles)
    further = Counter(draw.case_id for draw in run.draws if draw.round > 1)
    assert further.pop("b") > max(further.values(), default=0)
    assert decide(run, baseline, Policy()).status == "pass"


def test_nothing_more_is_drawn_once_a_hard_rule_blocks():
    run = live(CASES, BASELINE, Policy(), lambda case_id, draw: "0" if case_id in ("b", "hard") else "1")
    assert {draw.round for draw in run.draws} == {1}


@pytest.mark.parametrize("how", ["x", "?"])
def test_an_agent_that_never_answers_costs_one_round(how):
    run = live(CASES, BASELINE, Policy(), lambda *_: how)
    assert ({draw.round for draw in run.draws}, decide(run, BASELINE, Policy()).status) == ({1}, "error")


def test_one_crash_in_a_suite_of_one_draw_is_not_every_draw_crashing():
    run = live([case("b")], BASELINE, Policy(), lambda case_id, draw: "1" if draw else "x")
    assert decide(run, BASELINE, Policy()).status == "pass"


def test_a_run_interrupted_anywhere_resumes_to_the_same_draws():
    whole = live(CASES, BASELINE, Policy(), b_stumbles)
    for made in range(len(whole.draws)):
        part = live(CASES, BASELINE, Policy(), b_stumbles, stop_after=made)
        assert follow(part, BASELINE, Policy(), b_stumbles).draws == whole.draws


def test_an_adaptive_run_fed_back_as_recorded_traces_gets_the_same_verdict():
    run = live(CASES, BASELINE, Policy(), b_stumbles)
    fed_back = replace(run, info=replace(run.info, live=False))
    assert decide(fed_back, BASELINE, Policy(draws=3)) == decide(run, BASELINE, Policy())


def test_a_saved_run_that_new_rules_would_have_extended_says_so():
    run = live(CASES, BASELINE, Policy(), b_stumbles)
    first_round = replace(run, draws=[draw for draw in run.draws if draw.round == 1])
    assert "wanted_more_draws" in found(decide(first_round, BASELINE, Policy()), "warning")


@pytest.mark.parametrize("size", [1, 2, 12, 200])
def test_a_deterministic_agent_is_never_blocked_unchanged_and_always_with_one_case_broken(size):
    cases = [case("b"), *(case(f"other-{number}") for number in range(size - 1))]
    baseline = baseline_of({one.id: TEN for one in cases})
    unchanged, broken = (live(cases, baseline, Policy(), agent) for agent in (lambda *_: "1", b_is_broken))
    assert decide(unchanged, baseline, Policy()).status == "pass"
    assert decide(broken, baseline, Policy()).regressed == ["b"]


def test_planned_calls_of_a_fixed_design():
    planned = planned_calls(CASES, BASELINE, Policy(draws=4, rules={"Goal": Rule(floor=0.8)}))
    assert (planned.least_agent_calls, planned.usual_agent_calls, planned.most_agent_calls) == (20, 20, 23)
    assert (planned.least_judge_calls, planned.usual_judge_calls, planned.most_judge_calls) == (4, 4, 8)
    assert planned_calls(CASES, BASELINE, Policy(), no_judges=True).most_judge_calls == 0


def test_planned_calls_bound_an_adaptive_run():
    planned = planned_calls(CASES, BASELINE, Policy())
    assert planned.least_agent_calls == sum(plan_next(EMPTY, BASELINE, Policy()).draws.values())
    assert planned.least_agent_calls <= planned.usual_agent_calls < planned.most_agent_calls
    assert len(live(CASES, BASELINE, Policy(), b_is_broken).draws) <= planned.most_agent_calls
