"""Whole gates against a judge that misbehaves."""

import json

import pytest

from evalkit.agents import calls
from evalkit.pipeline.gate import gate
from tests.fakes.judge_server import JudgeServer

CASES = [{"id": f"case-{number}", "input": "Help me.", "judges": ["Helpfulness"]} for number in range(40)]
FAULTS = {"500s": {"fail_rate": 0.1}, "429s": {"capacity": 16, "latency_s": 0.1}, "garbage": {"garbage_rate": 0.1}}


def rude_fails(request):
    return 0 if "Go away." in request.text else 1


@pytest.fixture
def suite(make_suite):
    def answers(rude):
        outputs = [(case["id"], "Go away." if number < rude else "Gladly.") for number, case in enumerate(CASES)]
        lines = [{"case_id": id, "draw": draw, "output": output} for id, output in outputs for draw in range(3)]
        return "\n".join(map(json.dumps, lines))

    return make_suite(CASES, files={"good.jsonl": answers(0), "bad.jsonl": answers(5)})


def judged_by(server, suite):
    (suite / "evalkit.toml").write_text(server.toml() + "[run]\nconcurrency = 64\n")
    return suite


@pytest.fixture
def baselined(suite, run_evalkit):
    with JudgeServer(rude_fails) as server:
        assert run_evalkit("baseline", judged_by(server, suite), "--traces", suite / "good.jsonl").returncode == 0
    return suite


def verdicts(suite, **faults):
    with JudgeServer(rude_fails, **faults) as server:
        results = [gate(judged_by(server, suite), traces=[suite / name]) for name in ("good.jsonl", "bad.jsonl")]
    assert sum(result.verdict.cost.judge_calls for result in results) == len(server.requests)
    assert (sum(server.counts.values()) >= 10) == bool(faults)
    return [(result.status, result.regressed, result.verdict.score, result.verdict.reasons) for result in results]


def test_500s_429s_and_garbage_leave_the_verdict_as_it_was(baselined, monkeypatch):
    monkeypatch.setattr(calls, "FIRST_WAIT_S", 0.001)
    healthy = verdicts(baselined)
    assert [(status, len(regressed)) for status, regressed, _, _ in healthy] == [("pass", 0), ("blocked", 5)]
    assert {name: verdicts(baselined, **faults) for name, faults in FAULTS.items()} == dict.fromkeys(FAULTS, healthy)


def test_with_the_judge_down_the_gate_exits_2_within_30_seconds(baselined, run_evalkit):
    with JudgeServer(fail_rate=1) as server:
        finished = run_evalkit("gate", judged_by(server, baselined), "--traces", baselined / "bad.jsonl", "--no-report")
    verdict = json.loads((baselined / ".evalkit/gate/verdict.json").read_text())
    assert (finished.returncode, verdict["regressed"]) == (2, [])
    assert "HTTP 500" in verdict["reasons"][0]
    # From the first request, so that a busy machine's slow start is not counted.
    assert server.requests[-1].time - server.requests[0].time < 25


def test_a_judge_that_drifted_makes_the_gate_inconclusive(baselined):
    with JudgeServer(lambda request: 0.25) as server:
        result = gate(judged_by(server, baselined), traces=[baselined / "good.jsonl"])
    assert (result.status, result.regressed) == ("inconclusive", [])
    assert "evalkit baseline" in result.verdict.findings[0].remedy
