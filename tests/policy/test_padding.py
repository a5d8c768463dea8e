import pytest

from evalkit.policy import decide
from evalkit.records.policy import Policy, Rule
from tests.fakes.runs import baseline_of, case, recorded


def test_an_added_case_that_beats_its_own_entry_does_not_excuse_a_loss_under_the_strict_ratchet():
    policy, baseline, results = (
        Policy(ratchet="strict"),
        baseline_of({"old": "111", "new": "000"}),
        {"old": "000", "new": "111"},
    )
    assert decide(recorded(results), baseline, policy).status == "pass"
    verdict = decide(recorded(results, added=["new"]), baseline, policy)
    assert (verdict.status, verdict.findings[0].code, verdict.regressed) == (
        "blocked",
        "added_cases_hide_drop",
        ["old"],
    )
    assert decide(recorded({"old": "111", "new": "111"}, added=["new"]), baseline, policy).status == "pass"


@pytest.mark.parametrize("rule", [Rule(floor=0.8, margin=0.3, on_miss="fail"), Rule(delta=0.2, margin=0.3)])
@pytest.mark.parametrize(("old_score", "regressed"), [(0.6, ["old"]), (0.9, [])])
def test_easy_added_cases_do_not_carry_a_mean_over_its_threshold(rule, old_score, regressed):
    results = dict.fromkeys(["old", "a", "b", "c"], "1" * 10)
    cases, policy = [case(name, judges=["Tone"]) for name in results], Policy(rules={"Tone": rule})

    def verdict(added):
        run = recorded(results, cases, lambda _name, case_id, *_: old_score if case_id == "old" else 1.0, added=added)
        return decide(run, baseline_of(results, cases), policy)

    assert verdict([]).status == "pass"
    padded = verdict(["a", "b", "c"])
    assert (padded.status, padded.regressed) == ("blocked" if regressed else "pass", regressed)
