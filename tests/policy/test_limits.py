import numpy as np
import pytest
from msgspec.structs import replace

from evalkit.policy import decide, plan_next
from evalkit.records.policy import Policy, Rule
from tests.fakes.runs import baseline_of, case, follow, found, live, recorded

CASES = [case(name, judges=["Goal"]) for name in "abcdefghijkl"]


def all_pass(draws):
    return {one.id: "1" * draws for one in CASES}


def gate(before, now, again=None, **rule):
    def judge(name, case_id, draw, repeat):
        return again if repeat else now

    baseline, policy = baseline_of(all_pass(10), CASES, lambda *_: before), Policy(rules={"Goal": Rule(**rule)})
    run = follow(recorded(all_pass(3), CASES, judge), baseline, policy, judge=judge)
    return decide(run, baseline, policy), sum(score.repeat for score in run.scores)


def test_a_score_above_the_floor_still_blocks_on_the_delta():
    verdict, _ = gate(0.94, 0.82, floor=0.8, delta=0.1, on_miss="fail")
    assert (verdict.status, len(verdict.reasons), verdict.rules[1].outcome) == ("blocked", 1, "missed")
    assert (verdict.findings[0].code, verdict.rules[1].baseline_mean, verdict.rules[1].mean) == (
        "delta_missed",
        0.94,
        0.82,
    )


@pytest.mark.parametrize("rule", [{"delta": 0.1}, {"floor": 0.7}])
def test_a_mean_exactly_on_its_threshold_holds(rule):
    assert gate(0.8, 0.7, on_miss="fail", **rule)[0].status == "pass"


def test_the_margin_lowers_no_threshold():
    verdict, repeats = gate(0.9, 0.7996, floor=0.8, margin=0.05, on_miss="fail")
    assert (verdict.status, repeats) == ("blocked", 0)
    assert verdict.findings[0].code == "floor_missed"


def test_a_delta_of_zero_is_a_rule():
    assert gate(0.9, 0.89, delta=0, on_miss="fail")[0].status == "blocked"


@pytest.mark.parametrize(
    ("again", "status", "mean"), [(0.84, "pass", 0.81), (0.8, "blocked", 0.79), (None, "error", None)]
)
def test_a_miss_within_the_margin_is_judged_once_more_and_the_mean_is_used(again, status, mean):
    verdict, repeats = gate(0.9, 0.78, again, floor=0.8)
    assert (verdict.status, verdict.rules[1].mean, repeats) == (status, mean, 36)


def test_a_miss_beyond_the_margin_is_not_judged_again():
    verdict, repeats = gate(0.9, 0.74, 1.0, floor=0.8)
    assert (verdict.status, repeats) == ("blocked", 0)


def test_a_warn_only_judge_changes_neither_the_status_nor_a_draws_outcome():
    verdict, _ = gate(0.9, 0.1, floor=0.75, on_miss="warn")
    assert (verdict.status, verdict.score, verdict.regressed, verdict.rules[1].outcome) == ("pass", 1, [], "warned")


def test_pass_at_decides_whether_a_judged_draw_passes_on_both_sides():
    assert gate(0.72, 0.68)[0].status == "pass"
    assert gate(0.72, 0.68, pass_at=0.7)[0].status == "blocked"
    assert gate(0.6, 0.6, pass_at=0.7)[0].status == "pass"


def test_a_floor_that_main_misses_too_blames_no_case():
    verdict, _ = gate(0.7, 0.7, floor=0.9)
    assert (verdict.status, verdict.regressed) == ("blocked", [])
    assert found(verdict) == {"floor_missed": []}


def test_raising_a_floor_marks_no_case_of_an_unchanged_noisy_agent_as_regressed():
    rng, policy = np.random.default_rng(0), Policy(rules={"Goal": Rule(floor=0.95)})

    def judge(*_):
        return float(rng.uniform(0.6, 1))

    verdicts = [
        decide(recorded(all_pass(3), CASES, judge), baseline_of(all_pass(10), CASES, judge), policy) for _ in range(50)
    ]
    assert {verdict.status for verdict in verdicts} == {"blocked"}
    assert sum(bool(verdict.regressed) for verdict in verdicts) <= 1


@pytest.mark.parametrize("rule", [Rule(floor=0.8), Rule(delta=0.05)])
@pytest.mark.parametrize("failure", ["0", "x"])
@pytest.mark.parametrize("third_case", ["1" * 10, "1111111100", "0" * 10], ids=["steady", "flaky", "known to fail"])
def test_failing_the_poor_answers_outright_does_not_lift_a_judges_mean_over_its_rule(rule, failure, third_case):
    def judge(others):
        return lambda name, case_id, *_: 0.3 if case_id in "ab" else others

    baseline, policy = baseline_of(all_pass(10) | {"c": third_case}, CASES, judge(1.0)), Policy(rules={"Goal": rule})
    results = all_pass(10) | {"c": third_case}
    assert decide(recorded(results, CASES, judge(1.0)), baseline, policy).status == "pass"
    assert decide(recorded(results, CASES, judge(0.85)), baseline, policy).status == "blocked"
    worse = decide(recorded(results | dict.fromkeys("ab", failure * 10), CASES, judge(0.85)), baseline, policy)
    assert (worse.status, worse.rules[1].outcome) == ("blocked", "missed")


@pytest.mark.parametrize(("rate", "baseline_draws"), [(0.5, 10), (0.8, 10), (0.95, 10), (0.7, 1), (0.7, 3)])
def test_an_unchanged_agent_whose_checks_are_flaky_keeps_to_a_judges_rule(rate, baseline_draws):
    rng, policy = np.random.default_rng(0), Policy(rules={"Goal": Rule(floor=0.8, delta=0.1)})

    def results(draws):
        return {one.id: "".join("01"[rng.random() < rate] for _ in range(draws)) for one in CASES}

    def misses():
        baseline = baseline_of(results(baseline_draws), CASES, lambda *_: 0.9)
        verdict = decide(recorded(results(3), CASES, lambda *_: 0.9), baseline, policy)
        return bool(found(verdict).keys() & {"floor_missed", "delta_missed"})

    assert sum(misses() for _ in range(100)) <= 2


def test_a_dead_case_cannot_hide_in_a_judges_mean():
    baseline, policy = baseline_of(all_pass(10), CASES), Policy(rules={"Goal": Rule(floor=0.5, delta=0.4)})
    run = live(CASES, baseline, policy, lambda *_: "1", lambda name, case_id, *_: float(case_id != "c"))
    verdict = decide(run, baseline, policy)
    assert (verdict.regressed, [rule.outcome for rule in verdict.rules]) == (["c"], ["held", "missed"])


def test_a_delta_compares_only_cases_that_both_sides_scored():
    def judge(name, case_id, *_):
        return 0.6 if case_id == "a" else 1.0

    baseline = baseline_of({"a": "0" * 10, "b": "1" * 10}, CASES[:2], judge)
    run = recorded({"a": "111", "b": "111"}, CASES[:2], judge)
    verdict = decide(run, baseline, Policy(rules={"Goal": Rule(delta=0.1)}))
    goal = verdict.rules[1]
    assert (verdict.status, goal.mean, goal.paired_mean, goal.baseline_mean, goal.paired_cases) == (
        "pass",
        0.8,
        1,
        1,
        1,
    )


def test_weight_scales_a_judges_mean():
    cases = [case("a", judges=["Goal"], weight=3), case("b", judges=["Goal"])]
    run = recorded({"a": "1", "b": "1"}, cases, lambda name, case_id, *_: 0.6 if case_id == "a" else 1.0)
    assert decide(run, None, Policy()).rules[1].mean == 0.7


@pytest.mark.parametrize("levels", [[0.5, 1], [0.5, 0.75, 1], np.linspace(0.5, 1, 101)], ids=["two", "stepped", "fine"])
def test_a_mean_close_to_its_threshold_gets_more_draws(levels):
    rng = np.random.default_rng(0)

    def judge(*_):
        return float(rng.choice(levels))

    def mean_draws(floor):
        policy = Policy(rules={"Goal": Rule(floor=floor, on_miss="fail")})
        return np.mean([len(live(CASES, baseline, policy, lambda *_: "1", judge).draws) for _ in range(8)])

    baseline = baseline_of(all_pass(10), CASES, judge)
    assert mean_draws(0.75) > 3 * mean_draws(0.3)


def test_a_floor_of_one_that_is_met_costs_no_more_draws():
    baseline = baseline_of(all_pass(10), CASES)
    with_floor = live(CASES, baseline, Policy(rules={"checks": Rule(floor=1), "Goal": Rule(floor=1)}), lambda *_: "1")
    assert with_floor.draws == live(CASES, baseline, Policy(), lambda *_: "1").draws


def test_reported_means_are_not_biased_by_where_the_extra_draws_went():
    rng, baseline = np.random.default_rng(0), baseline_of(dict.fromkeys(all_pass(1), "1111111110"), CASES)
    runs = [live(CASES, baseline, Policy(), lambda *_: "01"[rng.random() < 0.8]) for _ in range(150)]
    verdicts = [decide(run, baseline, Policy()) for run in runs]
    assert np.mean([verdict.score for verdict in verdicts]) == pytest.approx(0.8, abs=0.02)
    assert np.mean([verdict.rules[0].mean for verdict in verdicts]) == pytest.approx(0.8, abs=0.02)


def costing(dollars):
    return lambda case_id, draw: {"cost_usd": dollars() if callable(dollars) else dollars}


CHEAP = baseline_of(all_pass(10), CASES, usage=costing(0.01))


def test_doubled_cost_warns_by_default_and_blocks_under_a_rule():
    run = recorded(all_pass(1), CASES, usage=costing(0.02))
    by_default = decide(run, CHEAP, Policy())
    assert by_default.status == "pass"
    assert list(found(by_default, "warning")) == ["delta_missed"]
    assert decide(run, CHEAP, Policy(rules={"cost": Rule(delta=0.5)})).status == "blocked"
    assert decide(run, CHEAP, Policy(rules={"cost": Rule(ceiling=0.015)})).status == "blocked"
    assert decide(run, CHEAP, Policy(rules={"cost": Rule(ceiling=0.02, delta=1.0)})).status == "pass"


def test_a_cheaper_agent_never_misses_a_cost_rule():
    run = recorded(all_pass(3), CASES, usage=costing(0.001))
    assert decide(run, CHEAP, Policy(rules={"cost": Rule(delta=0, ceiling=0.01)})).warnings == []


def test_a_tight_cost_rule_allows_for_noise_and_still_catches_a_real_rise():
    rng, policy = np.random.default_rng(0), Policy(rules={"cost": Rule(delta=0.05)})

    def blocked(factor):
        baseline = baseline_of(all_pass(10), CASES, usage=costing(lambda: rng.lognormal(0, 0.6)))
        run = live(CASES, baseline, policy, lambda *_: "1", usage=costing(lambda: factor * rng.lognormal(0, 0.6)))
        return decide(run, baseline, policy).status == "blocked"

    assert sum(blocked(1) for _ in range(50)) <= 1
    assert all(blocked(2) for _ in range(10))


def test_one_runaway_draw_cannot_hide_a_rise_in_cost():
    run = recorded(all_pass(3), CASES, usage=lambda *where: {"cost_usd": 50 if where == ("b", 1) else 0.02})
    assert decide(run, CHEAP, Policy(rules={"cost": Rule(delta=0.5)})).status == "blocked"


def test_a_hard_ceiling_holds_for_each_draw():
    run = recorded(all_pass(3), CASES, usage=lambda *where: {"latency_s": 31 if where == ("b", 1) else 1})
    verdict = decide(run, None, Policy(rules={"latency": Rule(ceiling=30, on_miss="hard")}))
    assert verdict.regressed == ["b"]
    assert found(verdict, "blocked") == {"hard_rule_broken": ["b"]}


def test_a_draw_that_ran_over_a_ceiling_cannot_escape_it_by_timing_out():
    run = recorded(all_pass(3) | {"a": "x11"}, CASES, usage=lambda *_: {"latency_s": 1})
    run = replace(run, draws=[replace(run.draws[0], latency_s=60), *run.draws[1:]])
    policy = Policy(rules={"latency": Rule(ceiling=30, on_miss="hard")})
    assert found(decide(run, baseline_of(all_pass(10), CASES), policy), "blocked") == {"hard_rule_broken": ["a"]}


def test_an_unrecorded_cost_is_an_error_only_under_a_rule_of_the_users():
    run, rule = recorded(all_pass(3), CASES), Policy(rules={"cost": Rule(delta=0.5)})
    assert decide(run, CHEAP, Policy()).warnings == []
    assert found(decide(run, CHEAP, rule), "error") == {"usage_missing": list(all_pass(1))}
    priced = recorded(all_pass(3), CASES, usage=costing(0.01))
    assert found(decide(priced, baseline_of(all_pass(10), CASES), rule), "error") == {"usage_not_in_baseline": []}
    assert not plan_next(priced, CHEAP, rule)


def test_a_millisecond_of_jitter_is_not_worth_a_warning():
    baseline = baseline_of(all_pass(10), CASES, usage=lambda *_: {"latency_s": 0.001})
    assert (
        decide(recorded(all_pass(3), CASES, usage=lambda *_: {"latency_s": 0.004}), baseline, Policy()).warnings == []
    )
