import pytest

from evalkit.policy import decide
from evalkit.policy.padding import padding_findings
from evalkit.records.policy import Policy, Rule
from tests.fakes.runs import baseline_of, case, recorded


def test_an_added_case_that_beats_its_own_entry_does_not_excuse_a_loss_under_the_strict_ratchet():
    policy, baseline = Policy(ratchet="strict"), baseline_of({"old": "111", "new": "000"})
    run = recorded({"old": "000", "new": "111"})
    assert decide(run, baseline, policy).status == "pass"
    (finding,) = padding_findings(run, baseline, policy, {"new"})
    assert (finding.level, finding.case_ids) == ("blocked", ["old"])
    assert padding_findings(recorded({"old": "111", "new": "111"}), baseline, policy, {"new"}) == []


@pytest.mark.parametrize("rule", [Rule(floor=0.8), Rule(delta=0.2)])
@pytest.mark.parametrize(("old_score", "blocks"), [(0.6, True), (0.9, False)])
def test_easy_added_cases_do_not_carry_a_mean_over_its_line(rule, old_score, blocks):
    results = dict.fromkeys(["old", "a", "b", "c"], "1" * 10)
    cases, policy = [case(name, judges=["Tone"]) for name in results], Policy(rules={"Tone": rule})
    baseline = baseline_of(results, cases)
    run = recorded(results, cases, lambda _name, case_id, *_: old_score if case_id == "old" else 1.0)
    assert decide(run, baseline, policy).status == "pass"
    assert bool(padding_findings(run, baseline, policy, {"a", "b", "c"})) == blocks
