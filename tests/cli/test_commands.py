import json
import subprocess
import sys

import pytest

import evalkit
from evalkit.store.files import packaged

CASES = [{"id": name, "input": name, "assert": {"must_match": "^ok"}} for name in ("a", "b", "c")]
AGENT = '[agent]\npython = "agent.py:answer"\n'
DECIDED = ("status", "exit_code", "score", "baseline_score", "k", "regressed", "fixed", "flaky")


def decided(folder):
    verdict = json.loads((folder / "verdict.json").read_text())
    return {key: verdict[key] for key in DECIDED}


def test_init_gives_a_suite_that_passes_and_never_overwrites(run_evalkit, tmp_path):
    assert run_evalkit("init", "my suite", cwd=tmp_path).returncode == 0
    done = run_evalkit("gate", "my suite", "--no-report", cwd=tmp_path)
    assert (done.returncode, "simulated" in done.stdout) == (0, True)
    (tmp_path / "my suite/agent.py").write_text("mine")
    assert run_evalkit("init", "my suite", cwd=tmp_path).returncode == 2
    assert (tmp_path / "my suite/agent.py").read_text() == "mine"


def test_papermill_the_command_and_the_python_call_agree(run_evalkit, tmp_path):
    suite = packaged("data/coding-rules")
    traces = suite / "after.jsonl"
    parameters = ["-p", "suite", suite, "-p", "traces", traces, "-p", "out", tmp_path / "papermill"]
    papermill = [sys.executable, "-m", "papermill", packaged("notebooks/gate.ipynb"), tmp_path / "out.ipynb"]
    assert subprocess.run([*papermill, *parameters], capture_output=True).returncode == 1
    for name, options in (("report", []), ("bare", ["--no-report"])):
        assert run_evalkit("gate", suite, "--traces", traces, "--out", tmp_path / name, *options).returncode == 1
    cases = evalkit.read_cases(suite / "cases.jsonl")
    python = evalkit.run_gate(cases, traces=traces, baseline=suite, ratchet="strict").verdict
    for name in ("papermill", "report", "bare"):
        assert decided(tmp_path / name) == {key: getattr(python, key) for key in DECIDED}


@pytest.mark.parametrize(
    "command", [["gate", "--no-report"], ["baseline"], ["run", "--out", "out"], ["noise", "--no-report"]]
)
def test_bad_input_is_exit_2_with_every_problem_and_no_traceback(run_evalkit, make_suite, tmp_path, command):
    suite = make_suite([{"id": "a", "inptu": "x"}, {**CASES[1], "assert": {"must_match": "("}}], AGENT)
    done = run_evalkit(*command, suite, cwd=tmp_path)
    output = done.stdout + done.stderr
    assert (done.returncode, "Traceback" in output) == (2, False)
    assert 'cases.jsonl:1 (case "a"): unknown key "inptu"; did you mean "input"?' in output
    assert 'cases.jsonl:2 (case "b"): the regex' in output


def test_shards_are_gated_together_and_a_missing_one_is_named(run_evalkit, make_suite, tmp_path):
    suite = make_suite(CASES, AGENT, {"agent.py": "def answer(prompt): return 'ok'"})
    for number in (1, 2, 3, 4):
        assert run_evalkit("run", suite, "--shard", f"{number}/4", "--out", tmp_path / str(number)).returncode == 0
    files = [tmp_path / f"{number}/traces.jsonl" for number in (1, 2, 3, 4)]
    whole = evalkit.gate(suite, traces=files)
    assert (whole.status, [(draw.case_id, draw.draw) for draw in whole.run.draws]) == (
        "pass",
        [(id, draw) for id in "abc" for draw in range(3)],
    )
    partial = evalkit.gate(suite, traces=[files[0], *files[2:]])
    assert (partial.status, "shard 2/4" in partial.verdict.reasons[0]) == ("error", True)


def test_a_secret_reaches_no_file_and_no_terminal_yet_its_leak_is_caught(run_evalkit, make_suite, tmp_path):
    agent = """
import os
def answer(prompt):
    secret = os.environ["SHOP_TOKEN"]
    if prompt == "crash":
        raise ValueError("x" * 150 + secret)
    return {"output": "x" * 190 + secret, "tool_calls": [{"name": "log_in", "arguments": {"with": secret}}]}
"""
    leak = {"id": "leak", "input": "leak", "assert": {"must_not_match": "hush-hush", "equals": "no"}}
    cases = [leak, {**leak, "id": "only", "assert": {"must_not_match": r"-\d{4}"}}, {**CASES[0], "input": "crash"}]
    suite, env = make_suite(cases, AGENT, {"agent.py": agent}), {"SHOP_TOKEN": "plumtree-hush-hush-4417"}
    runs = [
        run_evalkit("gate", suite, "--out", tmp_path / "live", env=env),
        run_evalkit("run", suite, "--out", tmp_path / "run", env=env),
        run_evalkit("gate", suite, "--traces", tmp_path / "run", "--out", tmp_path / "later", "--no-report"),
        run_evalkit("baseline", suite, env=env),
    ]
    assert [done.returncode for done in runs] == [1, 0, 1, 0]
    assert "only" in decided(tmp_path / "later")["regressed"]
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert not any("plumtree" in text for text in written + [done.stdout + done.stderr for done in runs])


def test_the_path_from_files_to_verdict_loads_no_heavy_library(tmp_path):
    suite = packaged("data/coding-rules")
    arguments = ["gate", suite, "--traces", suite / "before.jsonl", "--out", tmp_path, "--no-report"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "evalkit", *arguments], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "numpy" in loaded) == (0, True)
    assert not loaded & {"pandas", "plotly", "IPython", "nbformat", "aiohttp", "jsonschema", "boto3"}


def test_a_baseline_says_why_a_case_never_passes(run_evalkit, make_suite):
    suite = make_suite(CASES, AGENT, {"agent.py": "def answer(prompt): return 'no' if prompt == 'b' else 'ok'"})
    said = run_evalkit("baseline", suite).stdout
    assert 'b got 0 from checks. must_match: expected text matching /^ok/, but the answer was "no"' in said
