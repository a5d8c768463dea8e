"""No command replaces what is not its own, and a refused one loses nothing."""

import json

import pytest

import evalkit

CASES = [{"id": "a", "input": "a", "assert": {"must_match": "ok"}}]
AGENT = '[agent]\npython = "agent.py:answer"\n'


@pytest.fixture
def suite(make_suite):
    return make_suite(CASES, AGENT, {"agent.py": "def answer(prompt): return 'ok'"})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "name", ["traces.jsonl", "scores.jsonl", "run.json", "verdict.json", "summary.md", "junit.xml"]
)
def test_a_file_of_the_users_own_is_never_replaced(suite, tmp_path, name):
    out = evalkit.gate(suite, out=tmp_path / "out").out
    (out / name).write_text('{"mine": true}')
    result = evalkit.gate(suite, out=out)
    assert (result.status, name in result.verdict.reasons[0]) == ("error", True)
    assert (out / name).read_text() == '{"mine": true}'
    assert name == "verdict.json" or not (out / "verdict.json").exists()


@pytest.mark.parametrize("name", ["report.html", "gate.ipynb"])
def test_nor_is_a_report_of_the_users_own(suite, tmp_path, run_evalkit, name):
    (tmp_path / name).write_text("mine")
    assert run_evalkit("gate", suite, "--out", tmp_path).returncode == 2
    assert run_evalkit("gate", suite, "--out", tmp_path, "--no-report").returncode == 0
    assert (tmp_path / name).read_text() == "mine"


def test_one_command_does_not_replace_the_draws_of_another(suite, tmp_path, run_evalkit):
    assert run_evalkit("run", suite, "--out", tmp_path / "drawn").returncode == 0
    assert evalkit.gate(suite, out=tmp_path / "gated")
    before = contents(tmp_path / "drawn"), contents(tmp_path / "gated")
    assert evalkit.gate(suite, out=tmp_path / "drawn").status == "error"
    assert run_evalkit("run", suite, "--out", tmp_path / "gated").returncode == 2
    assert (contents(tmp_path / "drawn"), contents(tmp_path / "gated")) == before


@pytest.mark.parametrize("fault", ["agent", "cases", "traces", "deploy"])
def test_a_refused_gate_keeps_the_paid_draws_and_leaves_no_pass(suite, fault):
    out = evalkit.gate(suite).out
    before, sound = contents(out), contents(suite)
    (suite / "t.jsonl").write_text('{"case_id": "a", "output": "ok"}\n{"case_id": "a", "output": 7, "draw": "x"}\n')
    edits = {"agent": ("agent.py", "def"), "cases": ("cases.jsonl", "{"), "traces": ("notes", "")}
    name, text = edits.get(fault, ("evalkit.toml", AGENT + 'deploy = ["false"]'))
    (suite / name).write_text(text)
    assert evalkit.gate(suite, traces=[suite / "t.jsonl"] if fault == "traces" else ()).status == "error"
    assert json.loads((out / "verdict.json").read_text())["status"] == "error"
    assert all(contents(out)[kept] == before[kept] for kept in ("traces.jsonl", "scores.jsonl", "run.json"))

    (suite / "t.jsonl").unlink()
    (suite / name).write_bytes(sound[name]) if name in sound else (suite / name).unlink()
    assert evalkit.gate(suite, saved=out)


@pytest.mark.parametrize("flags", [[], ["--no-report"]])
def test_a_refused_from_changes_nothing(suite, tmp_path, run_evalkit, flags):
    assert run_evalkit("gate", suite, "--out", tmp_path / "out", *flags).returncode == 0
    before = contents(tmp_path / "out")
    (suite / "cases.jsonl").write_text("not json")
    assert run_evalkit("gate", suite, "--from", tmp_path / "out", *flags).returncode == 2
    assert contents(tmp_path / "out") == before


def test_a_result_is_true_only_if_it_passed():
    assert evalkit.run_gate(CASES, lambda prompt: "ok")
    for result in (evalkit.run_gate(CASES, lambda prompt: "no"), evalkit.run_gate(CASES)):
        assert not result
        with pytest.raises(AssertionError, match=result.status):
            result.assert_passed()


def test_every_retried_draw_is_counted():
    outages = [evalkit.Unavailable("busy")] * 2

    def agent(prompt):
        if outages:
            raise outages.pop()
        return "ok"

    verdict = evalkit.run_gate(CASES, agent, draws=3, concurrency=1).verdict
    assert (verdict.status, verdict.cost.agent_calls, verdict.cost.retried_draws) == ("pass", 5, 1)
    assert "draws_retried" in [finding.code for finding in verdict.findings]
