"""The decision's side of the control, of a judge's scores, and of untouched cases."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from evalkit import record_baseline, run_gate
from evalkit.policy import Drop, decide, error_rates, plan_next, planned_calls
from evalkit.records.policy import Policy, Rule
from tests.fakes.runs import baseline_of, case, follow, found, live, recorded

TEN = "1" * 10
NAMES = [f"c{number}" for number in range(12)]
CASES, JUDGED = [case(name) for name in NAMES], [case(name, judges=["Goal"]) for name in NAMES]
STEADY = dict.fromkeys(NAMES, TEN)
BASELINE = baseline_of(STEADY)


def failing(*names, how="0"):
    return lambda case_id, _: how if case_id in names else "1"


def test_a_run_cut_anywhere_in_the_control_lifts_nothing_and_resumes_to_the_same_verdict():
    drifted = failing("c3")
    whole = live(CASES, BASELINE, Policy(), drifted, main=drifted)
    assert decide(whole, BASELINE, Policy()).failing_on_main == ["c3"]
    last = max(draw.round for draw in whole.draws)
    for kept in (0, 1, 4):
        earlier = [draw for draw in whole.control.draws if draw.round < last]
        draws = earlier + [draw for draw in whole.control.draws if draw.round == last][:kept]
        cut = replace(whole, control=replace(whole.control, draws=draws))
        assert decide(cut, BASELINE, Policy()).status != "pass"
        resumed = follow(cut, BASELINE, Policy(), drifted, main=drifted)
        assert decide(resumed, BASELINE, Policy()) == decide(whole, BASELINE, Policy())


def test_an_outage_on_main_lifts_nothing():
    run = live(CASES, BASELINE, Policy(), failing("c3"), main=failing("c3", how="?"))
    verdict = decide(run, BASELINE, Policy())
    assert (verdict.regressed, "main_crashed" in found(verdict)) == (["c3"], True)


def test_a_hard_rule_that_is_broken_beside_the_control_blocks():
    cases = [case("c0", critical=True), *CASES[1:]]

    def change(case_id, draw):
        return "0" if case_id == "c3" or (case_id == "c0" and draw == 3) else "1"

    verdict = decide(live(cases, BASELINE, Policy(), change, main=failing("c3")), BASELINE, Policy())
    assert found(verdict, "blocked") == {"hard_rule_broken": ["c0"]}


def test_under_a_base_only_an_added_case_must_pass():
    cases, broken = [*CASES, case("new")], failing("new")
    start = live(cases, BASELINE, Policy(), broken, main=broken, stop_after=0)
    for added, status in (([], "pass"), (["new"], "blocked")):
        run = replace(start, info=replace(start.info, base="main"), added=added)
        assert decide(follow(run, BASELINE, Policy(), broken, main=broken), BASELINE, Policy()).status == status


def test_the_error_rates_count_what_the_control_lifts_catches_and_costs():
    baseline = baseline_of(STEADY | {"c0": "1101101110", "c1": "1111101111"})
    alone, helped = (error_rates(CASES, baseline, Policy(), drop=Drop(by=0.5), control=each) for each in (False, True))
    assert helped.false_blocks <= 0.005
    assert helped.catches > max(alone.catches + 0.05, 0.78)
    assert helped.agent_calls > alone.agent_calls
    most = [planned_calls(CASES, baseline, Policy(), control=each).most_agent_calls for each in (False, True)]
    assert most[1] > most[0]


@pytest.mark.parametrize(
    ("fallen", "score", "rule", "regressed"),
    [
        (NAMES, 0.6, Rule(), NAMES),
        (["c3"], 0.6, Rule(), ["c3"]),
        (["c3"], 0.6, Rule(delta=0.1), ["c3"]),
        (NAMES, 0.91, Rule(), []),
        (NAMES, 0.6, Rule(margin=0.4), []),
        (NAMES, 0.6, Rule(delta=0.4), []),
        (NAMES, 0.6, Rule(on_miss="warn"), []),
    ],
)
def test_the_ratchet_holds_a_judges_scores_beyond_the_margin_and_the_delta(fallen, score, rule, regressed):
    baseline, policy = baseline_of(STEADY, JUDGED, lambda *_: 0.95), Policy(rules={"Goal": rule})
    run = live(JUDGED, baseline, policy, failing(), lambda _, case_id, *__: score if case_id in fallen else 0.95)
    verdict = decide(run, baseline, policy)
    assert (verdict.status, verdict.regressed) == ("blocked" if regressed else "pass", regressed)
    assert (verdict.score, verdict.flaky) == (1, [])


def test_a_lucky_baseline_of_one_flaky_case_does_not_block_through_the_judges_mean():
    rng, cases, policy = random.Random(0), JUDGED[:1], Policy(rules={"Goal": Rule(floor=0.8, delta=0.1)})
    baseline, statuses = baseline_of({"c0": TEN}, cases, lambda *_: 0.9), Counter()
    for _ in range(150):
        run = live(cases, baseline, policy, lambda *_: "01"[rng.random() < 0.9], lambda *_: 0.9)
        statuses[decide(run, baseline, policy).status] += 1
    assert statuses["blocked"] <= 3


def test_the_commonest_failure_is_quoted():
    verdict = decide(recorded({"c0": "x00000"}), baseline_of({"c0": TEN}), Policy())
    assert "Draw 1 failed must_match" in verdict.reasons[0]


def test_cases_that_never_pass_are_named_on_every_run():
    baseline = baseline_of(STEADY | {"c5": "0" * 10})
    verdict = decide(live(CASES, baseline, Policy(), failing("c5")), baseline, Policy())
    assert (verdict.status, found(verdict, "warning")) == ("pass", {"never_passes": ["c5"]})


@pytest.mark.parametrize("policy", [Policy(), Policy(draws=6), Policy(ratchet="strict")])
@pytest.mark.parametrize("control", [{}, {"main": failing()}])
def test_untouched_cases_get_no_draws_and_no_blame(policy, control):
    run = live(CASES, BASELINE, policy, failing("c0", "c11"), untouched=NAMES[:9], **control)
    verdict = decide(run, BASELINE, policy)
    assert {draw.case_id for draw in run.draws} == set(NAMES[9:])
    assert (verdict.regressed, verdict.untouched, verdict.fixed) == (["c11"], NAMES[:9], [])
    assert not found(verdict, "error")


def test_the_draws_of_untouched_cases_go_to_the_others():
    start = live(CASES, BASELINE, Policy(), None, stop_after=0)
    usual, focused = (plan_next(replace(start, untouched=ids), BASELINE, Policy()).draws for ids in ([], NAMES[:11]))
    assert all(focused[name] > usual[name] for name in NAMES[11:])
    assert sum(focused.values()) <= 0.25 * sum(usual.values())


def test_a_replayed_failure_of_an_untouched_case_does_not_block():
    run = recorded(STEADY | {"c0": "0" * 10}, untouched=["c0"])
    assert decide(run, BASELINE, Policy()).status == "pass"


def test_untouched_cases_count_in_a_mean_as_they_did_in_the_baseline():
    baseline, policy = baseline_of(STEADY | {"c11": "0" * 10}), Policy(rules={"checks": Rule(floor=0.9)})
    verdict = decide(live(CASES, baseline, policy, failing("c11"), untouched=NAMES[:11]), baseline, policy)
    assert (verdict.status, verdict.rules[0].mean, verdict.score) == ("pass", *[pytest.approx(11 / 12)] * 2)


@pytest.mark.parametrize("policy", [Policy(), Policy(draws=3, rules={"checks": Rule(floor=0.9, delta=0.1)})])
def test_a_change_that_touches_no_case_passes_with_no_draw(policy):
    run = live(CASES, BASELINE, policy, None, untouched=NAMES, main=None)
    verdict = decide(run, BASELINE, policy)
    assert (run.draws, verdict.status, verdict.score, verdict.untouched) == ([], "pass", 1, NAMES)


def gate_scores(on_main, here, sd=0.0, seed=0):
    """The verdict when some cases' scores have left 0.95. A score of None is a failed check."""
    rng = random.Random(seed)

    def agent(levels):
        async def answer(prompt):
            level = levels.get(prompt, 0.95)
            return "no" if level is None else f"ok {min(max(rng.gauss(level, sd), 0), 1)}"

        return answer

    async def judge(name, case, trace):
        return float(trace.output.split()[1])

    cases = [{"id": name, "input": name, "assert": {"contains": "ok"}, "judges": ["Goal"]} for name in NAMES]
    options = {"judge": judge, "concurrency": 1}
    baseline = record_baseline(cases, agent({}), **options)
    return run_gate(cases, agent(here), main=agent(on_main), baseline=baseline, **options).verdict


@pytest.mark.parametrize("sd", [0, 0.02])
@pytest.mark.parametrize("dipped", [["c3"], NAMES])
@pytest.mark.parametrize("score", [0.55, None])
def test_a_dip_in_mains_scores_does_not_excuse_a_deeper_fall(dipped, score, sd):
    on_main = dict.fromkeys(dipped, 0.78)
    verdict = gate_scores(on_main, on_main | {"c3": score}, sd)
    assert (verdict.status, verdict.regressed) == ("blocked", ["c3"])


@pytest.mark.parametrize("score", [0.75, 0.78, 0.82])
def test_a_dip_in_the_scores_of_both_sides_is_excused(score):
    verdict = gate_scores({"c3": 0.78}, {"c3": score})
    assert (verdict.status, verdict.failing_on_main) == ("pass", ["c3"])
