import json

import pytest

import evalkit
from evalkit.pipeline.baseline import WouldLower, update_baseline
from evalkit.running.setup import RunOptions
from evalkit.store.suite import read_baseline, read_frozen

CASES = [{"id": name, "input": name, "assert": {"must_match": "^ok"}} for name in ("a", "b")]
AGENT = """
import os, evalkit
def answer(prompt):
    if prompt == os.environ.get("DOWN"):
        raise evalkit.Unavailable("no credit", retry=False)
    return "no" if prompt == os.environ.get("BROKEN") else "ok"
"""


@pytest.fixture
def suite(make_suite):
    return make_suite(CASES, '[agent]\npython = "agent.py:answer"', {"agent.py": AGENT})


def test_a_baseline_has_ten_draws_a_case_and_freezes_passing_and_failing_traces(suite, monkeypatch):
    monkeypatch.setenv("BROKEN", "b")
    update_baseline(RunOptions(suite=suite))
    entries = read_baseline(suite / "baseline.json").cases
    assert (entries["a"].checks, entries["b"].checks) == ([1] * 10, [0] * 10)
    assert [(trace.case_id, trace.passed) for trace in read_frozen(suite / "frozen.jsonl")] == [
        ("a", True),
        ("b", False),
    ]
    assert evalkit.gate(suite).status == "pass"


def test_a_worse_baseline_needs_a_reason_and_accepting_it_costs_no_new_draw(suite, monkeypatch):
    update_baseline(RunOptions(suite=suite))
    before = (suite / "baseline.json").read_bytes()
    monkeypatch.setenv("BROKEN", "b")
    assert evalkit.gate(suite).status == "blocked"
    with pytest.raises(WouldLower, match=r"\(b\)"):
        update_baseline(RunOptions(suite=suite))
    assert (suite / "baseline.json").read_bytes() == before
    monkeypatch.setenv("DOWN", "a")
    update_baseline(RunOptions(suite=suite, resume=True), lower="b was retired")
    monkeypatch.delenv("DOWN")
    update_baseline(RunOptions(suite=suite))
    [lowering] = read_baseline(suite / "baseline.json").lowerings
    assert (lowering.reason, lowering.case_ids) == ("b was retired", ["b"])


def test_new_measures_only_new_and_edited_cases(suite):
    update_baseline(RunOptions(suite=suite), draws=4)
    assert update_baseline(RunOptions(suite=suite), new=True) is None
    cases = [CASES[0], {**CASES[1], "input": "edited"}, {**CASES[0], "id": "c"}]
    (suite / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    assert update_baseline(RunOptions(suite=suite), new=True).run.cost.agent_calls == 20
    entries = read_baseline(suite / "baseline.json").cases
    assert {id: len(entry.checks) for id, entry in entries.items()} == {"a": 4, "b": 10, "c": 10}
    assert [trace.case_id for trace in read_frozen(suite / "frozen.jsonl")] == ["a", "b", "c"]


def test_a_baseline_is_never_written_with_evidence_missing(suite, monkeypatch):
    monkeypatch.setenv("DOWN", "b")
    with pytest.raises(evalkit.EvalkitError, match="no credit"):
        update_baseline(RunOptions(suite=suite))
    with pytest.raises(evalkit.EvalkitError, match="crashed on every draw"):
        evalkit.record_baseline(CASES, lambda prompt: 1 / 0)
    with pytest.raises(evalkit.EvalkitError, match="did not record its tool calls"):
        evalkit.record_baseline([{"id": "a", "input": "a", "expected_trajectory": []}], lambda prompt: "ok")
    assert not (suite / "baseline.json").exists()


def test_record_baseline_writes_when_asked_but_never_over_another(tmp_path):
    evalkit.record_baseline(CASES, lambda prompt: "ok", out=tmp_path)
    assert evalkit.run_gate(CASES, lambda prompt: "no", baseline=tmp_path / "baseline.json").regressed == ["a", "b"]
    with pytest.raises(evalkit.EvalkitError, match="already there"):
        evalkit.record_baseline(CASES, lambda prompt: "no", out=tmp_path)
