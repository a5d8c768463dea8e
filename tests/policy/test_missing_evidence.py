import pytest
from msgspec.structs import replace

from evalkit.policy import decide, untrusted_judges
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import CanaryGroup, Finding, RunInfo
from evalkit.records.score import JudgeIdentity
from tests.fakes.runs import baseline_of, case, found, live, recorded, score

TEN = "1" * 10
CASES = [case("a", judges=["Goal"]), case("b", judges=["Goal"])]
BASELINE = baseline_of({"a": TEN, "b": TEN}, CASES)
HEALTHY = recorded({"a": TEN, "b": TEN}, CASES)
CAPPED = [Finding(level="error", message="The spend cap was reached.")]


@pytest.mark.parametrize(
    ("run", "code", "cases"),
    [
        (recorded({"a": TEN}, CASES), "no_draws", ["b"]),
        (recorded({"a": TEN, "b": "11?"}, CASES), "agent_unavailable", ["b"]),
        (recorded({"a": "xxx", "b": "xxx"}, CASES), "never_answered", ["a", "b"]),
        (recorded({"a": "111", "b": "111"}, CASES, lambda *_: None), "score_missing", ["a", "b"]),
        (replace(HEALTHY, scores=HEALTHY.scores[:-1]), "score_missing", ["b"]),
        (replace(HEALTHY, scores=[*HEALTHY.scores[:-2], score("b", 9, "checks", None)]), "score_missing", ["b"]),
    ],
)
@pytest.mark.parametrize("ratchet", ["evidence", "strict"])
def test_missing_evidence_is_an_error_and_never_a_score(run, code, cases, ratchet):
    verdict = decide(run, BASELINE, Policy(ratchet=ratchet, rules={"Goal": Rule(floor=0.99)}))
    assert (verdict.status, verdict.score, verdict.regressed, len(verdict.reasons)) == ("error", None, [], 1)
    assert found(verdict, "error") == {code: cases}


def test_a_block_stands_if_it_needs_none_of_the_missing_scores():
    verdict = decide(recorded({"a": "0" * 10, "b": TEN}, CASES, lambda *_: None), BASELINE, Policy())
    assert (verdict.status, verdict.regressed) == ("blocked", ["a"])
    assert [result.change for result in verdict.cases] == ["regressed", "error"]


def test_failures_among_lost_draws_do_not_block_if_the_lost_ones_could_have_outweighed_them():
    baseline = baseline_of({"a": "1111111100"})
    assert decide(recorded({"a": "0" * 8}), baseline, Policy()).status == "blocked"
    assert decide(recorded({"a": "0" * 8 + "?" * 32}), baseline, Policy()).status == "error"


@pytest.mark.parametrize(("floor", "status"), [(0.8, "error"), (0.81, "blocked")])
def test_a_floor_blocks_only_if_perfect_missing_scores_would_not_save_it(floor, status):
    run = recorded({"a": TEN, "b": TEN}, CASES, lambda name, case_id, *_: 0.6 if case_id == "a" else None)
    verdict = decide(run, BASELINE, Policy(rules={"Goal": Rule(floor=floor, margin=0.4, on_miss="fail")}))
    goal = verdict.rules[1]
    assert verdict.status == status
    assert (goal.mean, goal.planned, goal.scored, goal.errored, goal.skipped) == (0.6, 20, 10, 10, 0)


def test_a_warn_only_judges_outage_only_warns():
    run = recorded({"a": "111", "b": "111"}, CASES, lambda *_: None)
    verdict = decide(run, BASELINE, Policy(rules={"Goal": Rule(floor=0.9, on_miss="warn")}))
    assert (verdict.status, verdict.score, verdict.rules[1].outcome) == ("pass", 1, "warned")
    assert found(verdict, "warning") == {"score_missing": ["a", "b"]}


def test_a_run_cut_short_counts_the_draws_it_owes_as_passes():
    baseline, policy = baseline_of({"a": "1111111100"}), Policy(draws=40)
    run = live([case("a")], baseline, policy, lambda *_: "0", stop_after=8)
    assert decide(replace(run, findings=CAPPED), baseline, policy).reasons == ["The spend cap was reached."]


def test_a_hard_violation_stands_in_a_run_cut_short():
    run = live([case("a", critical=True), case("b")], None, Policy(), lambda *_: "0", stop_after=1)
    verdict = decide(replace(run, findings=CAPPED), None, Policy())
    assert (verdict.status, verdict.regressed) == ("blocked", ["a"])


def drifted(run):
    group = {"traces": 2, "before": 0.9, "after": 0.2, "standard_error": 0.01, "margin": 0.05}
    return replace(run, canary=[CanaryGroup(judge="Goal", group="passing", drifted=True, **group)])


HARSH = recorded({"a": TEN, "b": TEN}, CASES, lambda *_: 0.2)


def test_a_drifted_judge_is_inconclusive_and_not_a_regression():
    verdict = decide(drifted(HARSH), BASELINE, Policy(rules={"Goal": Rule(floor=0.8)}))
    assert (verdict.exit_code, verdict.regressed, verdict.rules[-1].outcome) == (3, [], "not compared")
    assert found(verdict) == {"judge_drifted": []}


def test_a_block_on_code_checks_outranks_drift():
    assert decide(drifted(recorded({"a": "0" * 10, "b": TEN}, CASES)), BASELINE, Policy()).status == "blocked"


def test_a_warn_only_judges_drift_only_warns():
    verdict = decide(drifted(HARSH), BASELINE, Policy(rules={"Goal": Rule(floor=0.8, on_miss="warn")}))
    assert verdict.status == "pass"
    assert found(verdict, "warning") == {"judge_drifted": []}


def test_only_the_judge_that_changed_is_untrusted():
    cases = [case("a", judges=["Goal", "Tone"])]
    before = JudgeIdentity(model="small", fingerprints={"Goal": "1", "Tone": "1"})
    now = JudgeIdentity(model="large", fingerprints={"Goal": "1", "Tone": "2"})
    baseline = replace(baseline_of({"a": TEN}, cases), judge=before)
    run = recorded({"a": TEN}, cases, info=RunInfo(judge=now))
    assert untrusted_judges(run, baseline) == {"Tone"}
    assert found(decide(run, baseline, Policy()), "inconclusive") == {"judge_changed": []}


def test_no_judges_leaves_them_out_on_both_sides_and_says_so():
    harsh_baseline = baseline_of({"a": TEN, "b": TEN}, CASES, lambda *_: 0.0)
    checks_only = [one for one in HEALTHY.scores if one.evaluator == "checks"]
    run = replace(HEALTHY, info=RunInfo(no_judges=True), scores=checks_only)
    verdict = decide(run, harsh_baseline, Policy(rules={"Goal": Rule(floor=0.8)}))
    assert (verdict.status, verdict.baseline_score, verdict.score, verdict.fixed) == ("pass", 1, 1, [])
    assert found(verdict, "warning") == {"no_judges": []}


def test_no_judges_names_the_cases_that_it_leaves_unchecked():
    run = recorded({"a": "111", "b": "111"}, [CASES[0], replace(CASES[1], asserts=None)], info=RunInfo(no_judges=True))
    assert found(decide(run, None, Policy()))["no_judges"] == ["b"]


def test_a_baseline_without_a_cases_judge_does_not_vouch_for_the_case():
    entries = {name: replace(entry, judges={}) for name, entry in BASELINE.cases.items()}
    verdict = decide(HEALTHY, replace(BASELINE, cases=entries), Policy())
    assert [result.change for result in verdict.cases] == ["new", "new"]


def test_a_rule_for_a_judge_that_no_case_of_this_tier_names_is_fine():
    assert decide(HEALTHY, BASELINE, Policy(rules={"Nightly": Rule(floor=0.9)})).status == "pass"
