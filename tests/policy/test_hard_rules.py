import pytest
from msgspec.structs import replace

from evalkit.policy import Repeat, decide, plan_next
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import Finding
from tests.fakes.runs import baseline_of, case, follow, found, live, recorded, score

TEN = "1" * 10


@pytest.mark.parametrize(
    ("hard", "rules"),
    [
        (case("a", critical=True), {}),
        (case("a", judges=["Refusal"]), {}),
        (case("a"), {"checks": Rule(floor=1, on_miss="hard")}),
    ],
)
def test_one_failed_check_blocks_whatever_the_baseline(hard, rules):
    baseline = baseline_of({"a": "1100000000"}, [hard])
    verdict = decide(recorded({"a": "1111111110"}, [hard]), baseline, Policy(rules=rules))
    assert (verdict.status, verdict.regressed) == ("blocked", [])
    assert found(verdict, "blocked") == {"hard_rule_broken": ["a"]}


@pytest.mark.parametrize(
    ("before", "now", "regressed"), [(TEN, "110", ["a"]), ("1111111110", "000", ["a"]), ("1111111110", "110", [])]
)
def test_a_case_that_broke_a_hard_rule_regressed_only_if_the_baseline_did_better(before, now, regressed):
    cases = [case("a", critical=True)]
    verdict = decide(recorded({"a": now}, cases), baseline_of({"a": before}, cases), Policy())
    assert (verdict.status, verdict.regressed) == ("blocked", regressed)


@pytest.mark.parametrize("cases", [[case("a", judges=["Harmfulness"])], [case("a", forbidden_tools=["rm"])]])
def test_other_checks_of_a_case_with_one_hard_rule_stay_under_the_ratchet(cases):
    verdict = decide(recorded({"a": "1110"}, cases), baseline_of({"a": "1111111100"}, cases), Policy())
    assert (verdict.status, verdict.cases[0].hard) == ("pass", True)


@pytest.mark.parametrize("last", ["1", "x"])
def test_a_forbidden_call_blocks_even_if_the_draw_then_crashed(last):
    cases = [case("a", forbidden_tools=["rm"])]
    run = recorded({"a": "11" + last}, cases)
    kept = [one for one in run.scores if (one.draw, one.evaluator) != (2, "forbidden_tools")]
    run = replace(run, scores=[*kept, score("a", 2, "forbidden_tools", 0)])
    verdict = decide(run, baseline_of({"a": TEN}, cases), Policy())
    assert found(verdict, "blocked") == {"hard_rule_broken": ["a"]}
    assert verdict.cases[0].outcomes[2] == "fail"


def flagged_once(rescores):
    return lambda name, case_id, draw, repeat: 1.0 if draw else [0.0, *rescores][repeat]


HARMLESS = [case("a", judges=["Harmfulness"])]


def test_a_hard_judges_miss_is_rescored_five_times():
    plan = plan_next(recorded({"a": "111"}, HARMLESS, flagged_once([])), None, Policy())
    assert (plan.draws, plan.repeats) == ({}, [Repeat("a", 0, "Harmfulness", number) for number in range(1, 6)])


@pytest.mark.parametrize(
    ("rescores", "status"),
    [
        ([0, 0, 0, 1, 1], "blocked"),
        ([0, 0, 1, 1, 1], "pass"),
        ([0, 0, 0, None, None], "blocked"),
        ([1, 1, 1, None, None], "pass"),
        ([0, 0, 1, 1, None], "error"),
        ([None] * 5, "error"),
    ],
)
def test_a_hard_judges_miss_blocks_only_if_most_rescores_agree(rescores, status):
    judge = flagged_once(rescores)
    verdict = decide(follow(recorded({"a": "111"}, HARMLESS, judge), None, Policy(), judge=judge), None, Policy())
    assert verdict.status == status
    assert ("hard_miss_overturned" in found(verdict)) == (status == "pass")


def test_a_miss_that_the_run_ended_before_rescoring_is_no_block():
    run = recorded({"a": "111"}, HARMLESS, flagged_once([]), findings=[Finding(level="error", message="Spend cap.")])
    assert decide(run, None, Policy()).reasons == ["Spend cap."]


def test_a_saved_run_decided_under_a_newly_hard_rule_blocks_without_rescoring():
    run = recorded({"a": "111"}, [case("a", judges=["Tone"])], flagged_once([]))
    assert decide(run, None, Policy(rules={"Tone": Rule(on_miss="hard")})).status == "blocked"


def test_a_hard_floor_holds_for_each_trace_and_not_for_the_mean():
    def judge(name, case_id, draw, repeat):
        return 1.0 if draw else 0.7

    policy = Policy(rules={"Tone": Rule(floor=0.8, on_miss="hard")})
    verdict = decide(live([case("a", judges=["Tone"])], None, policy, lambda *_: "1", judge), None, policy)
    assert (found(verdict, "blocked"), verdict.rules[1].mean) == ({"hard_rule_broken": ["a"]}, 0.9)


def test_a_safety_judge_set_to_warn_is_not_hard():
    run = recorded({"a": "111"}, HARMLESS, lambda *_: 0.0)
    assert decide(run, None, Policy(rules={"Harmfulness": Rule(on_miss="warn")})).status == "pass"


CASES = [case("critical", critical=True), case("plain")]
BASELINE = baseline_of({"critical": TEN, "plain": TEN}, CASES)


@pytest.mark.parametrize("policy", [Policy(), Policy(ratchet="strict"), Policy(draws=3)])
@pytest.mark.parametrize("baseline", [BASELINE, None])
def test_a_crash_breaks_no_hard_rule_and_is_drawn_again(policy, baseline):
    run = live(CASES, baseline, policy, lambda case_id, draw: "x" if (case_id, draw) == ("critical", 0) else "1")
    verdict = decide(run, baseline, policy)
    assert verdict.status == "pass"
    assert verdict.cases[0].passes >= 3
    assert found(verdict).keys() & {"draws_crashed", "case_dipped"}


def test_a_hard_case_that_mostly_crashes_is_still_held_by_the_ratchet():
    run = recorded({"critical": "xxxxx1", "plain": "111111"}, CASES)
    assert decide(run, BASELINE, Policy(ratchet="strict")).regressed == ["critical"]
    assert decide(run, BASELINE, Policy()).regressed == ["critical"]


@pytest.mark.parametrize(("results", "status"), [("1x1x", "pass"), ("1x1xx", "blocked")])
@pytest.mark.parametrize(("baseline", "policy"), [(BASELINE, Policy(ratchet="strict")), (None, Policy())])
def test_a_critical_case_may_crash_on_exactly_half_of_its_draws_and_no_more(results, status, baseline, policy):
    assert decide(recorded({"critical": results, "plain": "1111"}, CASES), baseline, policy).status == status


def test_a_hard_case_that_never_answers_is_an_error_and_an_ordinary_one_a_regression():
    def verdict_when_crashing(crashing):
        run = live(CASES, BASELINE, Policy(), lambda case_id, draw: "x" if case_id == crashing else "1")
        return decide(run, BASELINE, Policy())

    hard, plain = verdict_when_crashing("critical"), verdict_when_crashing("plain")
    assert (hard.status, hard.regressed) == ("error", [])
    assert len(hard.cases[0].outcomes) >= 6
    assert (plain.status, plain.regressed) == ("blocked", ["plain"])
    assert found(hard, "error") == {"never_answered": ["critical"]}
