import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

AGENT = """
import os, pathlib, time
def answer(prompt):
    pathlib.Path("pid.partial").write_text(str(os.getppid()))
    pathlib.Path("pid.partial").rename("kernel.pid")
    time.sleep(300)
"""
TEARDOWN = "import pathlib, time; pathlib.Path('tearing-down').touch(); time.sleep(0.5); pathlib.Path('gone').touch()"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def running_gate(make_suite):
    """The command, once its agent is in the middle of a draw; its folder; and its kernel's process id."""
    teardown = json.dumps([sys.executable, "-c", TEARDOWN])
    settings = f'[agent]\npython = "agent.py:answer"\nteardown = {teardown}\n[run]\nconcurrency = 1\n'
    suite = make_suite([{"id": "a", "prompt": "Hi", "assert": {"contains": "hello"}}], settings, {"agent.py": AGENT})
    with subprocess.Popen([sys.executable, "-m", "evalkit", "gate", ".", "--out", "out"], cwd=suite) as command:
        try:
            wait_until((suite / "kernel.pid").exists)
            yield command, suite, int((suite / "kernel.pid").read_text())
        finally:
            command.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_signal_tears_down_and_reports_even_if_sigterm_follows(running_gate, number):
    command, suite, kernel = running_gate
    assert kernel != command.pid
    command.send_signal(number)
    wait_until((suite / "tearing-down").exists)
    command.send_signal(signal.SIGTERM)

    assert command.wait(timeout=120) == 2
    assert (suite / "gone").exists()
    assert has_ended(kernel)
    assert "--resume" in " ".join(json.loads((suite / "out" / "verdict.json").read_text())["reasons"])
    assert "interrupted" in (suite / "out" / "report.html").read_text(encoding="utf-8")


def test_kernel_of_a_killed_command_tears_down_and_exits(running_gate):
    command, suite, kernel = running_gate
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: has_ended(kernel))
    assert (suite / "gone").exists()


def test_kernel_lives_behind_a_redirector_as_in_a_windows_virtual_environment(make_suite, tmp_path):
    redirector = tmp_path / "python"
    redirector.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    redirector.chmod(0o755)
    case = {"id": "a", "prompt": "hello", "assert": {"contains": "hello"}}
    suite = make_suite([case], '[agent]\ncommand = ["cat"]\n')
    script = f"import sys; sys.executable = {str(redirector)!r}; from evalkit.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", script, "gate", ".", "--out", "out"], cwd=suite).returncode == 0
    assert (suite / "out/report.html").exists()
