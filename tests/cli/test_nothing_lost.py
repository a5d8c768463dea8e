"""Faults in mid-run, through the real command."""

import json
import os
import subprocess
import sys
import time

import pytest

CASES = [{"id": f"c{n}", "input": f"c{n}", "assert": {"must_match": "^ok"}, "judges": "Correctness"} for n in range(8)]
TOML = """
[agent]
python = "paid.py:answer"
[judge]
python = "paid.py:score"
[run]
concurrency = 2
draws = 3
"""
PAID = """
import os, signal, time
from pathlib import Path

def bill(kind):
    path = Path(os.environ["BILL"], kind)
    with path.open("a") as file:
        file.write(".")
    if os.environ.get("FAULT_AT") == f"{kind} {path.stat().st_size}":
        if "SIGNAL" in os.environ:
            os.kill(os.getppid(), getattr(signal, os.environ["SIGNAL"]))
        while not Path(os.environ["BILL"], "go").exists():
            time.sleep(0.01)

def answer(prompt):
    bill("agent")
    return {"output": "ok" + " " * 2000, "cost_usd": 0.01}

def score(name, case, trace):
    bill("judge")
    return 0.9
"""
DRAWS = 24


class Gate:
    def __init__(self, suite, tmp_path, run_evalkit):
        self.suite, self.out, self.bill = suite, tmp_path / "out", tmp_path
        self.arguments = ["gate", str(suite), "--out", str(self.out), "--no-report"]
        self._run_evalkit = run_evalkit

    def __call__(self, *options, **env):
        return self._run_evalkit(*self.arguments, *options, env={"BILL": str(self.bill), **env})

    def billed(self, kind):
        return (self.bill / kind).stat().st_size if (self.bill / kind).exists() else 0

    def saved(self, name):
        return [json.loads(line) for line in (self.out / name).read_text().splitlines()]

    def assert_resumes(self, *, in_flight):
        done = self("--resume")
        assert done.returncode == 0, done.stdout
        assert [(trace["case_id"], trace["draw"]) for trace in self.saved("traces.jsonl")] == [
            (case["id"], draw) for case in CASES for draw in range(3)
        ]
        assert len(self.saved("scores.jsonl")) == 2 * DRAWS
        assert DRAWS <= self.billed("agent") <= DRAWS + in_flight
        assert DRAWS <= self.billed("judge") <= DRAWS + in_flight


@pytest.fixture
def gate(make_suite, tmp_path, run_evalkit):
    return Gate(make_suite(CASES, TOML, {"paid.py": PAID}), tmp_path, run_evalkit)


@pytest.fixture
def serial_gate(gate):
    """With one call at a time, the bill's size tells exactly which call is being made."""
    (gate.suite / "evalkit.toml").write_text(TOML.replace("concurrency = 2", "concurrency = 1"))
    return gate


@pytest.mark.parametrize("fault_at", ["agent 1", "agent 13", "judge 20"])
def test_after_sigkill_only_the_calls_in_flight_are_paid_again(serial_gate, fault_at):
    assert serial_gate(FAULT_AT=fault_at, SIGNAL="SIGKILL").returncode == -9
    assert not (serial_gate.out / "verdict.json").exists()
    with (serial_gate.out / "traces.jsonl").open("a") as traces:
        traces.write('{"format":1,"case_id":"c7","dr')
    serial_gate.assert_resumes(in_flight=1)


def test_ctrl_c_is_an_error_that_can_be_resumed(serial_gate):
    done = serial_gate(FAULT_AT="agent 13", SIGNAL="SIGINT")
    assert (done.returncode, "--resume" in done.stdout, "Traceback" in done.stderr) == (2, True, False)
    serial_gate.assert_resumes(in_flight=1)


def test_a_full_disk_is_an_error_that_can_be_resumed(gate):
    limited = "from resource import *; setrlimit(RLIMIT_FSIZE, (20_000, 20_000)); import evalkit.__main__"
    command = [sys.executable, "-B", "-c", limited, *gate.arguments]  # without -B, the limit cuts bytecode files short
    done = subprocess.run(command, env=os.environ | {"BILL": str(gate.bill)}, capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stdout, "Traceback" in done.stderr) == (2, True, False)
    assert gate.billed("agent") < DRAWS
    gate.assert_resumes(in_flight=4)


def test_the_spend_cap_ends_the_run_with_everything_saved(gate):
    (gate.suite / "evalkit.toml").write_text(TOML + "max_usd = 0.1")
    done = gate()
    verdict = json.loads((gate.out / "verdict.json").read_text())
    assert (done.returncode, "spend cap" in verdict["reasons"][0]) == (2, True)
    assert 10 <= len(gate.saved("traces.jsonl")) == gate.billed("agent") == verdict["cost"]["agent_calls"] <= 11
    (gate.suite / "evalkit.toml").write_text(TOML)
    gate.assert_resumes(in_flight=0)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [("cases.jsonl", "^ok", "ok", "cases"), ("paid.py", "0.01}", "0.02}", "agent"), ("paid.py", "0.9", "0.8", "judge")],
)
def test_resume_refuses_after_a_change_and_keeps_what_was_saved(gate, file, old, new, named):
    gate()
    (gate.suite / file).write_text((gate.suite / file).read_text().replace(old, new))
    done = gate("--resume")
    assert (done.returncode, f"the {named} " in done.stdout) == (2, True)
    assert len(gate.saved("traces.jsonl")) == gate.billed("agent") == DRAWS


def test_without_resume_nothing_is_reused_and_a_dry_run_calls_nothing(gate):
    assert "Agent calls: 24" in gate("--dry-run").stdout
    assert (gate().returncode, gate().returncode) == (0, 0)
    assert gate.billed("agent") == gate.billed("judge") == 2 * DRAWS


def test_a_second_run_into_a_busy_folder_is_refused_and_harms_nothing(serial_gate):
    env = os.environ | {"BILL": str(serial_gate.bill), "FAULT_AT": "agent 5"}
    with subprocess.Popen([sys.executable, "-m", "evalkit", *serial_gate.arguments], env=env) as first:
        try:
            while serial_gate.billed("agent") < 5 and first.poll() is None:
                time.sleep(0.02)
            second = serial_gate()
        finally:
            (serial_gate.bill / "go").touch()
    assert (first.returncode, second.returncode, "another evalkit process" in second.stdout) == (0, 2, True)
    assert len(serial_gate.saved("traces.jsonl")) == DRAWS
