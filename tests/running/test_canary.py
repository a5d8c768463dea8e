import pytest
from msgspec.structs import replace

from evalkit.agents.event_loop import run_sync
from evalkit.records.errors import Unavailable
from evalkit.records.policy import Policy, Rule
from evalkit.running.canary import canary_calls, check_canary, freeze
from tests.fakes.noisy_judges import NoisyJudge, continuous, simulate, steady, stepped, suite_of

NAMES = ["Correctness"]
CASES, CANDIDATES = suite_of()
FROZEN = run_sync(freeze(NoisyJudge(), CASES, CANDIDATES))


def check(judge, cases=CASES, frozen=FROZEN, policy=None):
    groups, findings = run_sync(check_canary(judge, cases, frozen, policy or Policy(), NAMES))
    return {group.group: group for group in groups}, findings


def judge_with(**means):
    return NoisyJudge(means={"good": 0.8, "bad": 0.2} | means)


def failing_on(output):
    async def score(name, case, trace, repeat):
        scored = await NoisyJudge()(name, case, trace, repeat)
        return replace(scored, status="error", value=None, reason="HTTP 500") if trace.output == output else scored

    return score


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (continuous(0.08), {"runs": 400}),
        (stepped(4), {"runs": 100, "good": 0.85, "bad": 0.15, "margin": 0.08}),
        (stepped(1), {"runs": 100, "good": 0.95, "bad": 0.05, "margin": 0.15}),
    ],
)
def test_false_alarms_stay_within_1_percent_and_95_percent_of_doubled_margins_are_caught(noise, options):
    rates = simulate(noise, **options)
    assert rates.false_alarms <= 0.01
    assert rates.caught >= 0.95


def test_a_healthy_noisy_judge_costs_about_half_of_a_fixed_first_pass():
    assert simulate(continuous(0.10), runs=200).gate_calls < 0.55 * 53


def test_a_steady_judge_is_cleared_by_half_of_the_frozen_traces():
    judge = NoisyJudge(steady)
    groups, findings = check(judge)
    assert (judge.calls, findings) == (8, [])
    assert [(each.traces, each.before, each.drifted) for each in groups.values()] == [
        (6, pytest.approx(0.8), False),
        (2, pytest.approx(0.2), False),
    ]


@pytest.mark.parametrize(("good", "drifted"), [(0.74, True), (0.75, False), (0.85, False), (0.86, True)])
def test_drift_is_a_shift_beyond_the_margin_either_way(good, drifted):
    groups, _ = check(judge_with(good=good))
    assert (groups["passing"].drifted, groups["failing"].drifted) == (drifted, False)


def test_a_judge_that_starts_to_pass_everything_is_caught_by_the_failing_group():
    groups, _ = check(judge_with(bad=0.8))
    assert (groups["passing"].drifted, groups["failing"].drifted) == (False, True)


def test_a_shift_that_the_second_pass_does_not_confirm_is_no_drift():
    async def wobbles_once(name, case, trace, repeat):
        return await (judge_with(good=0.1) if repeat == 0 else judge_with())(name, case, trace, repeat)

    assert not check(wobbles_once)[0]["passing"].drifted


def test_the_planned_calls_are_those_of_a_quiet_and_of_a_drifted_run():
    quiet, drifted = judge_with(), judge_with(good=0.5, bad=0.5)
    check(quiet)
    check(drifted)
    assert canary_calls(CASES, FROZEN, Policy(), NAMES) == (quiet.calls, drifted.calls) == (8, 52)


def test_a_large_suite_pays_for_a_sample():
    cases, candidates = suite_of(passing=500)
    first, later = NoisyJudge(), NoisyJudge()
    frozen = run_sync(freeze(first, cases, candidates))
    check(later, cases, frozen)
    assert (len(frozen), first.calls, later.calls) == (504, 504 + 12 * 3 + 4 * 9, 8)


def test_a_very_noisy_judge_has_a_bounded_cost_and_says_what_it_could_miss():
    coin = NoisyJudge(stepped(1), {"good": 0.5, "bad": 0.5})
    frozen = run_sync(freeze(coin, CASES, CANDIDATES))
    assert coin.calls == 2 * 240
    assert canary_calls(CASES, frozen, Policy(), NAMES)[1] <= 2 * (189 + 240)
    (note,) = check(coin, frozen=frozen)[1]
    assert "noisy for its margin of 0.05" in note.message


def test_traces_of_removed_and_edited_cases_are_left_out():
    cases = [replace(CASES[0], prompt="Something else"), replace(CASES[1], tags=["retagged"]), CASES[5]]
    groups, findings = check(NoisyJudge(), cases)
    assert (groups["passing"].traces, groups["failing"].traces, findings) == (2, 1, [])


def test_a_judge_without_frozen_scores_is_a_warning():
    groups, (finding,) = check(NoisyJudge(), frozen=CANDIDATES)
    assert (groups, finding.level) == ({}, "warning")
    assert "evalkit baseline" in finding.remedy


def test_a_canary_with_no_low_score_says_what_it_cannot_see():
    (note,) = check(NoisyJudge(), frozen=[trace for trace in FROZEN if trace.passed])[1]
    assert "passing everything" in note.message


@pytest.mark.parametrize(("on_miss", "level"), [("rerun", "error"), ("warn", "warning")])
def test_an_outage_is_no_drift(on_miss, level):
    groups, (finding,) = check(failing_on("good"), policy=Policy(rules={"Correctness": Rule(on_miss=on_miss)}))
    assert [group.drifted for group in groups.values()] == [False]
    assert (finding.level, finding.message) == (level, "Correctness could not score 12 of 16 frozen traces: HTTP 500")


def test_freezing_needs_the_passing_traces_scored_but_not_the_failing():
    with pytest.raises(Unavailable, match="HTTP 500"):
        run_sync(freeze(failing_on("good"), CASES, CANDIDATES))
    frozen = run_sync(freeze(failing_on("bad"), CASES, CANDIDATES))
    assert [bool(trace.scores) for trace in frozen] == [trace.passed for trace in frozen]


def test_a_trace_is_frozen_and_scored_without_its_secrets(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hunter2-hunter2")
    judge = NoisyJudge(means={"[REDACTED]": 1.0})
    (frozen,) = run_sync(freeze(judge, CASES, [replace(CANDIDATES[0], output="hunter2-hunter2")]))
    assert (frozen.output, set(frozen.scores["Correctness"])) == ("[REDACTED]", {1.0})
