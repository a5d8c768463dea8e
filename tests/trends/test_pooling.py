import json

import pytest
from msgspec.structs import replace

from evalkit import record_baseline, run_gate
from evalkit.pipeline.gate import gate
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.policy import Policy
from evalkit.records.run import CanaryGroup, Run, RunInfo
from evalkit.records.score import JudgeIdentity
from evalkit.store.cases import parse_case
from evalkit.store.documents import write_lines
from evalkit.trends.entries import add_run
from evalkit.trends.history import CaseEntry, Entry
from evalkit.trends.pooling import MOST_DRAWS, pooled
from tests.fakes.ci_suite import BAD_AGENT, CASES, GOOD_AGENT, suite_files, under
from tests.fakes.git_repository import GitRepository

CASE = parse_case({"id": "a", "input": "Hi", "assert": {"contains": "hi"}, "judges": ["Tone"]})
OTHERS = [parse_case({"id": name, "input": name, "assert": {"contains": name}}) for name in "bcd"]
JUDGE = JudgeIdentity(model="m", fingerprints={"Tone": "one"})
RUN = Run(info=RunInfo(judge=JUDGE), cases=[CASE, *OTHERS])
PASS, FAIL = 0.9, None


def drawn(scores):
    """Draws of the case "a", each a score or None for failed checks."""
    checks = [int(score is not None) for score in scores]
    return BaselineEntry(fingerprint=CASE.fingerprint, checks=checks, judges={"Tone": list(scores)})


def baseline_of(scores):
    cases = {case.id: BaselineEntry(fingerprint=case.fingerprint, checks=[1] * 10) for case in OTHERS}
    return Baseline(recorded="2026-02-01", judge=JUDGE, cases=cases | ({"a": drawn(scores)} if scores else {}))


def main_run(*scores, blamed=False, others=2, **keys):
    cases = {case.id: CaseEntry(fingerprint=case.fingerprint, passes=others, draws=2) for case in OTHERS}
    first = drawn(scores)
    cases["a"] = CaseEntry(
        fingerprint=CASE.fingerprint, passes=sum(first.checks), draws=len(scores), first_round=first, regressed=blamed
    )
    usual = {"started": "2026-03-01", "status": "blocked" if blamed else "pass", "judges": JUDGE.fingerprints}
    return Entry(cases=cases, **usual | keys)


def pool(before, history):
    """The scores that "a" is held to, and the codes of the findings that name it."""
    baseline, findings = pooled(baseline_of(before), history, RUN, Policy())
    scores = baseline.cases["a"].judges["Tone"] if "a" in baseline.cases else None
    return scores, {finding.code for finding in findings if "a" in finding.case_ids}


def test_runs_that_agree_with_the_baseline_add_to_it_up_to_a_limit():
    assert pool([PASS] * 10, [main_run(PASS, FAIL)]) == ([PASS] * 11 + [FAIL], {"history_pooled"})
    assert pool([PASS] * 10, [main_run(0.88, 0.88)] * 50)[0] == [0.88] * MOST_DRAWS


def test_a_clear_gain_replaces_the_entry_and_one_lucky_pass_does_not():
    assert pool([FAIL] * 10, [main_run(FAIL)] * 5 + [main_run(PASS)] * 3) == (
        [PASS] * 3,
        {"history_pooled", "gained_on_main"},
    )
    assert pool([FAIL] * 10, [main_run(PASS)]) == ([FAIL] * 10 + [PASS], {"history_pooled"})


def test_a_loss_counts_at_once_only_if_mains_own_gate_confirmed_it():
    assert pool([PASS] * 10, [main_run(FAIL, FAIL, blamed=True)]) == ([FAIL] * 2, {"history_pooled", "lost_on_main"})
    assert "lost_on_main" not in pool([PASS] * 10, [main_run(FAIL, FAIL)])[1]


def test_a_loss_that_main_made_good_is_forgotten():
    history = [main_run(FAIL, FAIL, blamed=True)] * 4 + [main_run(PASS, PASS)] * 2
    assert pool([PASS] * 10, history) == ([PASS] * 14, {"history_pooled"})


@pytest.mark.parametrize(("before", "now", "code"), [(0.6, 0.95, "gained_on_main"), (0.95, 0.6, "lost_on_main")])
def test_a_judges_score_is_followed_though_every_draw_passes(before, now, code):
    history = [main_run(before, before)] * 3 + [main_run(now, now)]
    assert pool([before] * 10, history) == ([now] * 2, {"history_pooled", code})


DRIFT = CanaryGroup(
    judge="Tone", group="passing", traces=4, before=1, after=0, standard_error=0, margin=0, drifted=True
)


@pytest.mark.parametrize(
    "unlike",
    [
        {"started": "2026-01-31"},
        {"judges": {"Tone": "another"}},
        {"judges": {}},
        {"canary": [DRIFT]},
        {"status": "error"},
        {"others": 0},
    ],
)
def test_runs_that_cannot_be_compared_lower_nothing(unlike):
    assert pool([PASS] * 10, [main_run(FAIL, FAIL, blamed=True, **unlike)] * 5) == ([PASS] * 10, set())


def test_draws_of_an_edited_case_are_left_out():
    run = main_run(FAIL, FAIL, blamed=True)
    run.cases["a"] = replace(run.cases["a"], fingerprint="edited")
    assert pool([PASS] * 10, [run] * 5) == ([PASS] * 10, set())


@pytest.mark.parametrize(("user", "draws"), [("same", 12), ("another", 10)])
def test_a_conversation_is_pooled_only_with_those_of_the_same_simulated_user(user, draws):
    info, cases = RunInfo(judge=JUDGE, user="same"), [replace(CASE, user="Ask for a refund."), *OTHERS]
    run = Run(info=info, cases=cases, fingerprints={"a": CASE.fingerprint})
    baseline, _ = pooled(baseline_of([PASS] * 10), [main_run(PASS, PASS, user=user)], run, Policy())
    assert len(baseline.cases["a"].checks) == draws


def test_a_case_with_no_entry_gets_one_from_enough_draws():
    assert pool([], [main_run(PASS, PASS, FAIL)])[0] is None
    assert pool([], [main_run(PASS, PASS, FAIL)] * 2)[0] == [PASS, PASS, FAIL] * 2


def test_a_line_with_only_counts_and_means_gives_the_same_passes_and_mean():
    run = main_run(PASS)
    run.cases["a"] = CaseEntry(fingerprint=CASE.fingerprint, passes=2, draws=4, scores={"checks": 0.75, "Tone": 0.7})
    assert pool([PASS] * 10, [run])[0][10:] == pytest.approx([1, 1, 0.1, None])


def test_cost_stays_that_of_the_baseline():
    baseline, run = baseline_of([PASS] * 10), main_run(PASS)
    baseline.cases["a"] = replace(baseline.cases["a"], cost_usd=[1.0] * 10)
    run.cases["a"] = replace(run.cases["a"], first_round=replace(drawn([PASS]), cost_usd=[5.0]))
    assert pooled(baseline, [run], RUN, Policy())[0].cases["a"].cost_usd == [1.0] * 10 + [None]


def codes(result):
    return {finding.code for finding in result.verdict.findings}


def test_the_python_api_holds_a_change_to_the_results_of_main():
    def broken(prompt):
        return prompt.replace("refund", "")

    baseline = record_baseline(CASES, broken)
    history = [run_gate(CASES, lambda prompt: prompt, baseline=baseline) for _ in range(4)]
    assert run_gate(CASES, broken, baseline=baseline).status == "pass"
    assert run_gate(CASES, broken, baseline=baseline, history=history).regressed == ["refund"]
    assert run_gate(CASES, broken, baseline=baseline, history=["main"]).status == "error"


@pytest.fixture
def lost(tmp_path):
    """A repository whose agent has lost a case, and the history of a run that shows it."""
    repository = GitRepository(tmp_path / "repository")
    repository.commit(under("evals", suite_files() | {"agent.py": BAD_AGENT}))
    add_run(gate(repository.path / "evals").out, tmp_path / "history.jsonl")
    return repository, tmp_path / "history.jsonl"


def test_a_case_that_main_lost_is_not_blamed_unless_the_history_is_missing_or_damaged(lost):
    suite, history = lost[0].path / "evals", lost[1]
    before = (suite / "baseline.json").read_bytes()
    result = gate(suite, history=history)
    assert (result.status, "lost_on_main" in codes(result)) == ("pass", True)
    assert result.verdict.failing_on_main == ["refund"]
    assert (suite / "baseline.json").read_bytes() == before

    history.write_text(history.read_text() + '{"format": 1, "started": "20')
    for path in (history, history.with_name("absent.jsonl"), history.parent):
        result = gate(suite, history=path)
        assert (result.regressed, "history_unreadable" in codes(result)) == (["refund"], True)


def test_a_saved_run_is_decided_again_with_the_history_that_is_given_then(lost):
    suite, history = lost[0].path / "evals", lost[1]
    assert gate(suite, saved=suite / ".evalkit/gate", history=history).status == "pass"
    again = gate(suite, saved=suite / ".evalkit/gate")
    assert (again.status, "lost_on_main" in codes(again)) == ("blocked", False)


@pytest.mark.parametrize("is_on_main", [True, False])
def test_a_change_cannot_bring_its_own_history(lost, is_on_main):
    repository, history = lost
    own = repository.path / "history.jsonl"
    if is_on_main:
        write_lines(own, [Entry(started="2026", status="pass")])
    base = repository.commit({"evals/agent.py": GOOD_AGENT})
    repository.commit({"evals/agent.py": BAD_AGENT, "history.jsonl": history.read_text()})
    assert json.loads(own.read_text())["cases"]["refund"]["regressed"]
    assert gate(repository.path / "evals", base=base, history=own).regressed == ["refund"]


def test_with_a_control_a_fix_is_held_after_one_run_and_a_lucky_pass_blocks_nothing():
    def broken(prompt):
        return prompt.replace("refund", "")

    def fixed(prompt):
        return prompt

    baseline = record_baseline(CASES, broken)
    known = {"baseline": baseline, "history": [run_gate(CASES, fixed, baseline=baseline)]}
    assert run_gate(CASES, broken, main=fixed, **known).regressed == ["refund"]
    assert run_gate(CASES, broken, main=broken, **known).status == "pass"


GOOD, BAD_HOUR = main_run(PASS, PASS), main_run(FAIL, FAIL, blamed=True)


@pytest.mark.parametrize("before", [[PASS] * 10, [FAIL] * 10, []])
@pytest.mark.parametrize("bad_runs", [1, 2, 5])
def test_a_loss_is_followed_only_while_main_is_still_down(before, bad_runs):
    down = [GOOD] * 4 + [BAD_HOUR] * bad_runs
    assert set(pool(before, down)[0]) == {FAIL}
    scores, found = pool(before, [*down, GOOD])
    assert scores.count(PASS) > 0.8 * len(scores) and "lost_on_main" not in found


@pytest.mark.parametrize("before", [[PASS] * 10, [FAIL] * 10, []])
@pytest.mark.parametrize("lately", [[BAD_HOUR], [BAD_HOUR] * 9, [main_run(0.6, 0.6)] * 3])
def test_with_a_control_the_history_lowers_nothing(before, lately):
    baseline, _ = pooled(baseline_of(before), [GOOD] * 8 + lately, RUN, Policy(), has_control=True)
    assert baseline.cases["a"].merit > 0.8


def test_with_a_control_a_slow_slide_leaves_the_baselines_entry():
    before = baseline_of([PASS] * 10)
    baseline, _ = pooled(before, [main_run(PASS, PASS, FAIL)] * 20, RUN, Policy(), has_control=True)
    assert baseline.cases["a"] == before.cases["a"]


def test_a_case_that_the_history_has_as_lost_is_put_to_the_control():
    def broken(prompt):
        return prompt.replace("refund", "")

    baseline = record_baseline(CASES, lambda prompt: prompt)
    known = {"baseline": baseline, "history": [run_gate(CASES, broken, baseline=baseline)] * 3}
    assert run_gate(CASES, broken, main=lambda prompt: prompt, **known).regressed == ["refund"]
    result = run_gate(CASES, broken, main=broken, **known)
    assert (result.status, result.verdict.failing_on_main) == ("pass", ["refund"])
