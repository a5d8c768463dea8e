import subprocess
import sys

import pytest
from msgspec.structs import replace

from evalkit.policy import decide, draw_outcomes, preflight
from evalkit.policy.reasons import decide_status
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import Finding, Run, RunInfo
from evalkit.records.wording import NAMED
from evalkit.store.cases import parse_case
from tests.fakes.runs import baseline_of, case, found, live, recorded

STRICT = Policy(ratchet="strict")
TEN = "1" * 10
BEFORE = {"repo": "000", "migration": "111", "seed": "111", "job-1": "111", "job-2": "111", "pnpm": "111"}
AFTER = {"repo": "111", "migration": "101", "seed": "000", "job-1": "010", "job-2": "111", "pnpm": "111"}


def test_one_fix_and_three_regressions_under_the_strict_ratchet():
    verdict = decide(recorded(AFTER), baseline_of(BEFORE), STRICT)
    assert (verdict.status, verdict.exit_code, verdict.k) == ("blocked", 1, 3)
    assert (verdict.baseline_score, verdict.score) == pytest.approx((5 / 6, 3 / 6))
    assert verdict.regressed == ["migration", "seed", "job-1"]
    assert (verdict.fixed, verdict.flaky) == (["repo"], ["migration", "job-1"])


def test_first_draws_alone_show_a_shallower_drop():
    verdict = decide(recorded({name: draws[0] for name, draws in AFTER.items()}), baseline_of(BEFORE), STRICT)
    assert (verdict.k, verdict.baseline_score, verdict.score) == pytest.approx((1, 5 / 6, 4 / 6))


def test_the_evidence_ratchet_blocks_the_same_change():
    verdict = decide(recorded(AFTER), baseline_of(BEFORE), Policy())
    assert (verdict.status, verdict.fixed) == ("blocked", ["repo"])
    assert "seed" in verdict.regressed
    assert "thin_baseline" in found(verdict, "warning")


def test_a_dip_that_does_not_block_is_a_warning_and_a_pass_states_its_blind_spot():
    verdict = decide(recorded({"a": "1111111110", "b": TEN}), baseline_of({"a": TEN, "b": TEN}), Policy())
    assert (verdict.status, verdict.regressed, verdict.flaky) == ("pass", [], ["a"])
    assert found(verdict) == {"case_dipped": ["a"], "blind_spot": []}
    assert [result.change for result in verdict.cases] == ["dipped", "same"]


def test_a_broad_drop_blames_only_cases_that_fell_and_names_the_worst_first():
    slipped = {f"slipped-{number}": "10" for number in range(20)}
    before = dict.fromkeys([*slipped, "same", "dead"], "11") | {"known": "00"}
    verdict = decide(recorded(slipped | {"same": "11", "dead": "00", "known": "00"}), baseline_of(before), Policy())
    assert verdict.status == "blocked"
    assert not {"same", "known"} & set(verdict.regressed)
    assert next(finding.case_ids for finding in verdict.findings if finding.case_ids) == ["dead"]


def test_a_gain_excuses_a_loss_only_under_strict():
    baseline = baseline_of({"a": TEN, "b": "0" * 10, "c": "0" * 10})
    run = recorded({"a": "0" * 6, "b": "1" * 6, "c": "1" * 6})
    assert decide(run, baseline, Policy()).regressed == ["a"]
    strict = decide(run, baseline, STRICT)
    assert (strict.status, strict.regressed, strict.fixed) == ("pass", [], ["b", "c"])


def test_strict_restates_a_ten_draw_baseline_at_three_draws():
    baseline = baseline_of({"a": "1111111110", "b": "1111100000"})
    verdict = decide(recorded({"a": "111", "b": "110"}), baseline, STRICT)
    assert (verdict.status, verdict.k, verdict.score) == ("pass", 3, 0.5)
    assert verdict.baseline_score == pytest.approx((0.7 + 1 / 12) / 2)
    assert decide(recorded({"a": "110", "b": "110"}), baseline, STRICT).status == "blocked"


def test_weight_scales_the_score_and_never_the_ratchet():
    cases = [case("heavy", weight=9), case("light")]
    baseline = baseline_of({"heavy": "000", "light": "111"}, cases)
    verdict = decide(recorded({"heavy": "111", "light": "000"}, cases), baseline, STRICT)
    assert (verdict.baseline_score, verdict.score) == pytest.approx((0.1, 0.9))
    swapped = decide(
        recorded({"heavy": "000", "light": "111"}, cases), baseline_of({"heavy": "111", "light": "000"}), STRICT
    )
    assert (swapped.status, swapped.score) == ("pass", pytest.approx(0.1))


@pytest.mark.parametrize("policy", [Policy(), STRICT])
def test_a_new_or_edited_case_must_pass_every_draw(policy):
    baseline = baseline_of({"old": TEN, "edited": "0" * 10})
    cases = [case("old"), replace(case("edited"), prompt="Something else."), case("new")]
    verdict = decide(recorded({"old": "111", "edited": "110", "new": "111"}, cases), baseline, policy)
    assert (verdict.status, verdict.regressed) == ("blocked", ["edited"])
    assert found(verdict) == {"new_case_failed": ["edited"], "cases_not_compared": ["new"]}


def test_a_missing_baseline_is_never_a_quiet_pass():
    verdict = decide(recorded({"a": "111"}), None, Policy())
    assert (verdict.status, verdict.baseline_score) == ("pass", None)
    assert found(verdict, "warning") == {"no_baseline": []}


def test_a_redacted_prompt_does_not_make_a_case_look_edited():
    original = case("a")
    run = recorded({"a": "111"}, [replace(original, prompt="[redacted]")], fingerprints={"a": original.fingerprint})
    assert decide(run, baseline_of({"a": TEN}), Policy()).cases[0].baseline_draws == 10


def test_a_tier_restates_the_baseline_on_its_own_cases():
    run = recorded({"quick": "111"}, info=RunInfo(tier="pr"))
    verdict = decide(run, baseline_of({"quick": TEN, "slow": "0" * 10}), Policy())
    assert (verdict.status, verdict.baseline_score, verdict.warnings) == ("pass", 1, [])


def test_draws_too_few_to_block_are_an_error_that_names_the_number_needed():
    baseline = baseline_of({"a": "111"})
    verdict = decide(recorded({"a": "1"}), baseline, Policy())
    assert verdict.status == "error"
    assert found(verdict, "error") == {"too_few_draws": ["a"]}
    needed = decide_status(recorded({"a": "1"}), baseline, Policy()).reasons[0].draws_needed
    assert decide(recorded({"a": "0" * needed}), baseline, Policy()).status == "blocked"
    assert decide(recorded({"a": "0" * (needed - 1)}), baseline, Policy()).status == "error"


def test_too_few_draws_are_known_before_any_call():
    run, baseline = Run(info=RunInfo(live=True), cases=[case("a")]), baseline_of({"a": "111"})
    assert [finding.code for finding in preflight(run, baseline, Policy(draws=1))] == ["too_few_draws"]
    assert preflight(run, baseline_of({"a": TEN}), Policy()) == []


def test_too_few_draws_only_warn_when_a_floor_can_still_block():
    verdict = decide(recorded({"a": "1"}), baseline_of({"a": "111"}), Policy(rules={"checks": Rule(floor=0.9)}))
    assert verdict.status == "pass"
    assert "too_few_draws" in found(verdict, "warning")


JUDGED = {"judges": ["Goal"]}


@pytest.mark.parametrize(
    ("held", "other", "rules", "status"),
    [
        ({}, {"critical": True}, {}, "error"),
        ({}, JUDGED, {"Goal": Rule(floor=0.9)}, "error"),
        ({}, {}, {"checks": Rule(floor=0)}, "error"),
        ({}, {}, {"checks": Rule(floor=0.9, on_miss="warn")}, "error"),
        (JUDGED, {}, {"checks": Rule(floor=0.9)}, "error"),
        (JUDGED, {"critical": True}, {"Goal": Rule(floor=0.2)}, "error"),
        (JUDGED, {"critical": True}, {"Goal": Rule(floor=0.9)}, "error"),
        (JUDGED, {"critical": True}, {"Goal": Rule(floor=0.9), "checks": Rule(floor=0.9)}, "pass"),
        ({}, {"critical": True}, {"checks": Rule(delta=0.1)}, "pass"),
        ({"critical": True}, {"critical": True}, {}, "pass"),
    ],
)
def test_too_few_draws_are_excused_only_by_a_rule_that_covers_those_very_cases(held, other, rules, status):
    cases, results = [case("held", **held), case("other", **other)], {"held": "1", "other": "1"}
    verdict = decide(recorded(results, cases), baseline_of(results, cases), Policy(rules=rules))
    assert verdict.status == status
    assert ("held" in found(verdict, "error").get("too_few_draws", [])) == (status == "error")


def test_neither_a_new_case_nor_many_hard_ones_excuse_too_few_draws():
    with_new = decide(recorded({"old": "0", "new": "1"}), baseline_of({"old": "1"}), Policy())
    assert found(with_new, "error") == {"too_few_draws": ["old"]}
    cases = [case("plain"), *(case(f"hard-{number}", critical=True) for number in range(30))]
    results = {one.id: "1" for one in cases}
    with_hard = decide(recorded(results | {"plain": "0"}, cases), baseline_of(results, cases), Policy())
    assert found(with_hard, "error") == {"too_few_draws": ["plain"]}


def test_the_status_does_not_depend_on_the_wording(monkeypatch):
    monkeypatch.setattr("evalkit.policy.verdict.explain", lambda *_: [])
    verdict = decide(recorded(AFTER), baseline_of(BEFORE), STRICT)
    assert (verdict.exit_code, verdict.regressed) == (1, ["migration", "seed", "job-1"])


@pytest.mark.parametrize(("results", "status", "exit_code"), [("111", "error", 2), ("000", "blocked", 1)])
def test_a_finding_added_to_a_finished_verdict_can_only_make_it_graver(results, status, exit_code):
    late = Finding(code="report_failed", level="error", message="The disk is full.")
    verdict = decide(recorded({"a": results}), baseline_of({"a": TEN}), Policy()).with_findings(late)
    assert (verdict.status, verdict.exit_code, verdict.reasons[-1]) == (status, exit_code, late.message)


@pytest.mark.parametrize("name", ["checks", "forbidden_tools", "cost", "Latency", "COST"])
def test_a_judge_cannot_take_the_name_of_a_built_in_evaluator(name):
    with pytest.raises(InputError, match=name):
        parse_case({"id": "a", "input": "Hello.", "judges": ["Goal", name]})


def test_a_known_failing_suite_passes_and_says_that_nothing_is_held():
    verdict = decide(recorded({"a": "000"}), baseline_of({"a": "0" * 10}), Policy())
    assert (verdict.status, found(verdict)) == ("pass", {"nothing_to_hold": []})


@pytest.mark.parametrize(
    ("levels", "status"),
    [
        (["inconclusive", "error", "blocked"], "blocked"),
        (["inconclusive", "error"], "error"),
        (["warning", "inconclusive"], "inconclusive"),
        (["note", "warning"], "pass"),
    ],
)
def test_precedence(levels, status):
    run = recorded({"a": "111"}, findings=[Finding(level=level, message=level) for level in levels])
    verdict = decide(run, baseline_of({"a": TEN}), Policy())
    assert verdict.status == status
    assert verdict.reasons[:1] == ([] if status == "pass" else [status])


def test_a_run_that_never_started_is_a_plain_error():
    run = Run(cases=[case("a")], findings=[Finding(level="error", message="No key.", remedy="Set one.")])
    verdict = decide(run, None, Policy())
    assert (verdict.exit_code, verdict.reasons, verdict.warnings, verdict.score) == (2, ["No key. Set one."], [], None)


def test_no_cases_is_an_error():
    assert decide(Run(), None, Policy()).status == "error"


def test_messages_stay_short_when_thousands_of_cases_fail():
    names = [f"case-{number}" for number in range(3000)]
    verdict = decide(recorded(dict.fromkeys(names, "0")), baseline_of(dict.fromkeys(names, "1")), STRICT)
    assert verdict.regressed == names
    assert len(" ".join(verdict.reasons)) < 2000
    assert len(verdict.findings[NAMED + 1].case_ids) == 3000 - NAMED


def test_a_command_quotes_a_suite_with_a_space_in_its_path():
    verdict = decide(recorded({"a": "0"}, info=RunInfo(suite="my evals")), None, Policy())
    assert "`evalkit baseline 'my evals'`" in verdict.reasons[0]


def test_draw_outcomes():
    assert draw_outcomes(recorded({"a": "10x?"}), Policy()) == {"a": {0: "pass", 1: "fail", 2: "crash", 3: "error"}}


def test_the_score_of_an_adaptive_run_comes_from_its_first_round():
    cases = [case(name) for name in "abcd"]
    baseline = baseline_of(dict.fromkeys("abcd", TEN))
    run = live(cases, baseline, Policy(), lambda case_id, draw: "0" if (case_id, draw) == ("a", 0) else "1")
    first = sum(draw.case_id == "a" and draw.round == 1 for draw in run.draws)
    verdict = decide(run, baseline, Policy())
    assert verdict.cases[0].draws > first
    assert (verdict.k, verdict.score) == (1, pytest.approx(1 - 1 / first / 4))


def test_deciding_loads_nothing_heavy():
    heavy = {"pandas", "numpy.random", "evalkit.store", "evalkit.policy.simulation"}
    code = f"import sys, evalkit.policy; print(sys.modules.keys() & {heavy})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
