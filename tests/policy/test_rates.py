import numpy as np
import pytest

from evalkit.policy import Drop, error_rates, suggest, trade_off
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy, Rule
from tests.benchmarks.error_rates import SCENARIOS, compare
from tests.fakes.runs import baseline_of, case

TEN = "1" * 10
STRICT = Policy(ratchet="strict")
CASES = [case(name, judges=["Goal"]) for name in "abcdefghijkl"]
STEADY = baseline_of({one.id: TEN for one in CASES}, CASES, lambda *_: 0.9, lambda *_: {"cost_usd": 0.02})
_rng = np.random.default_rng(0)
NOISY = baseline_of(
    {one.id: TEN for one in CASES} | {"a": "1111111100", "b": "1111111110", "c": "1111110000"},
    CASES,
    lambda *_: _rng.uniform(0.55, 1),
)


def test_a_deterministic_agent_is_never_predicted_to_be_blocked():
    rates = error_rates(CASES, STEADY, Policy(rules={"checks": Rule(on_miss="hard"), "Goal": Rule(delta=0)}))
    assert (rates.false_blocks, rates.catches, rates.false_blocks_by_rule, rates.caveats) == (0, 1, {}, [])


def test_flaky_cases_do_not_make_a_steady_critical_one_flaky():
    rates = error_rates([*CASES[:-1], case("l", judges=["Goal"], critical=True)], NOISY, Policy())
    assert "hard rules" not in rates.false_blocks_by_rule
    assert rates.caveats == ["Main kept the hard rules in all 10 draws. A rarer miss would add false blocks."]


def test_the_cost_of_a_run_in_calls_and_money():
    rates = error_rates(CASES, STEADY, STRICT, usd_per_judge_call=0.001)
    assert (rates.agent_calls, rates.judge_calls) == (36, 36)
    assert (rates.agent_usd, rates.judge_usd) == pytest.approx((0.72, 0.036))
    unknown = error_rates(CASES, NOISY, STRICT)
    assert (unknown.agent_usd, unknown.judge_usd) == (None, None)


@pytest.mark.parametrize(
    ("drop", "caught"),
    [
        (Drop(by=0.5), 1 - 0.5**3),
        (Drop(cases=2, by=0.2), 1 - 0.8**6),
        (Drop(cases=["a", "b", "c"], by=0.1), 1 - 0.9**9),
        (Drop(cases=None, by=0.02), 1 - 0.98**36),
    ],
)
def test_catches_under_strict_match_the_arithmetic(drop, caught):
    assert error_rates(CASES, STEADY, STRICT, drop=drop).catches == pytest.approx(caught, abs=0.03)


@pytest.mark.parametrize(("by", "caught"), [(0.08, 0), (0.12, 1)])
def test_a_judges_mean_falling_is_caught_by_its_delta(by, caught):
    policy = Policy(rules={"Goal": Rule(delta=0.1)})
    assert error_rates(CASES, STEADY, policy, drop=Drop(cases=None, by=by, judge="Goal")).catches == caught


def test_false_blocks_are_laid_at_the_rule_that_causes_them():
    rates = error_rates(CASES, NOISY, Policy(draws=3, rules={"checks": Rule(floor=0.92)}))
    assert rates.false_blocks_by_rule["checks"] > 0.2 > 0.03 > rates.false_blocks_by_rule.get("ratchet", 0)
    assert rates.false_blocks >= rates.false_blocks_by_rule["checks"]


def test_the_seed_is_honoured():
    first, same, other = (error_rates(CASES, NOISY, STRICT, seed=seed) for seed in (1, 1, 2))
    assert first == same != other


def test_a_thin_baseline_and_new_cases_are_caveats():
    caveats = error_rates(CASES, baseline_of({one.id: "111" for one in CASES[1:]}, CASES), Policy(), runs=50).caveats
    assert ["1 case" in caveats[0], "3 draws a case" in caveats[1]] == [True, True]


@pytest.mark.parametrize(
    ("baseline", "drop", "words"),
    [
        (None, Drop(), "evalkit baseline"),
        (STEADY, Drop(by=15), "at most 1"),
        (STEADY, Drop(cases=0), "at least one case"),
        (STEADY, Drop(cases=["typo"]), "typo"),
        (STEADY, Drop(judge="Tone"), "Tone"),
    ],
)
def test_bad_input_is_named(baseline, drop, words):
    with pytest.raises(InputError, match=words):
        error_rates(CASES, baseline, Policy(), drop=drop)


def test_the_trade_off_buys_catches_with_false_blocks_and_shows_strict_beside_it():
    curve = trade_off(CASES, NOISY, Policy(), drop=Drop(cases=3, by=0.3), false_block_rates=[0.005, 0.1])
    (_, tight), (_, loose), (last, strict) = curve
    assert tight.false_blocks < loose.false_blocks < strict.false_blocks
    assert tight.catches < loose.catches
    assert last.ratchet == "strict"


def test_suggested_lines_meet_the_chosen_rate_on_fresh_runs_and_keep_the_users_other_choices():
    policy = suggest(CASES, NOISY, Policy(rules={"Goal": Rule(floor=0.77, on_miss="fail")}), false_block_rate=0.03)
    goal = policy.rules["Goal"]
    assert (goal.on_miss, 0.5 < goal.floor < 0.77, 0.05 <= goal.delta < 0.15) == ("fail", True, True)
    rates = error_rates(CASES, NOISY, policy, drop=Drop(cases=None, by=0.15, judge="Goal"), seed=7)
    assert rates.false_blocks <= 0.035
    assert rates.catches > 0.95


def test_no_suggestion_is_made_when_a_hard_rule_alone_exceeds_the_rate():
    with pytest.raises(InputError, match="by the hard rules alone"):
        suggest(CASES, NOISY, Policy(rules={"checks": Rule(on_miss="hard")}))


def test_predicted_rates_agree_with_those_measured_through_run_gate():
    predicted, measured = compare(SCENARIOS["3-draws"], suites=10, runs=12).mean(0)
    # 120 runs measure 2% to within about 3 points and 55% to within about 12. The benchmark measures more finely.
    assert predicted[0] == pytest.approx(measured[0], abs=0.03)
    assert predicted[1] == pytest.approx(measured[1], abs=0.12)
    assert predicted[2] == measured[2] == 36
