import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from evalkit.headless import run_gate_notebook
from evalkit.pipeline import gate_notebook
from evalkit.pipeline.gate import gate
from evalkit.store.files import packaged
from evalkit.store.run_folder import RunFolder
from tests.fakes.notebooks import code_cell, gate_notebook_text, markdown_cell, notebook_text

CASES = [{"id": "greet", "prompt": "Say hello.", "assert": {"must_match": "^hello$"}}]
AGENT = '[agent]\npython = "agent.py:answer"\n'
RECORDING = Path(__file__).parents[2] / "data" / "coding-rules"


@pytest.fixture
def suite_with(make_suite):
    def make(notebook=None, answer="hello"):
        files = {"agent.py": f"def answer(prompt):\n    return {answer!r}\n"}
        return make_suite(CASES, AGENT, files | ({"gate.ipynb": notebook} if notebook else {}))

    return make


def verdict_in(out):
    return json.loads((out / "verdict.json").read_text())


def report_in(out):
    return (out / "report.html").read_text(encoding="utf-8")


def assert_all_say(status, result, out):
    assert (result.status, verdict_in(out)["status"]) == (status, status)
    assert verdict_in(out)["exit_code"] == result.verdict.exit_code
    assert report_in(out).count("<h1>") == 1
    assert f"<h1>{status.capitalize()}</h1>" in report_in(out)
    assert status in (out / "summary.md").read_text(encoding="utf-8").splitlines()[0]
    assert json.loads((out / "gate.ipynb").read_text(encoding="utf-8"))["nbformat"] == 4


def papermill(*args, cwd):
    # Leaving out a grammar that jsonschema would load saves over a second in each of these runs.
    main = "import sys; sys.modules['rfc3987_syntax'] = None; from papermill.cli import papermill; papermill()"
    command = [sys.executable, "-c", main, packaged("notebooks") / "gate.ipynb", "executed.ipynb", *args]
    # ipykernel behaves differently when it sees that it is under pytest.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def test_plain_papermill_the_command_no_report_and_python_agree_on_one_recording(run_evalkit, tmp_path):
    traces = RECORDING / "after.jsonl"
    parameters = ["-p", "suite", RECORDING, "-p", "out", "plain", "-p", "traces", traces, "-p", "no_judges", "false"]
    plain = papermill(*parameters, cwd=tmp_path)
    command = run_evalkit("gate", RECORDING, "--traces", traces, "--out", "command", cwd=tmp_path)
    bare = run_evalkit("gate", RECORDING, "--traces", traces, "--out", "bare", "--no-report", cwd=tmp_path)
    gate(RECORDING, traces=[traces], out=tmp_path / "python")

    assert (plain.returncode, command.returncode, bare.returncode) == (1, 1, 1)
    verdicts = [verdict_in(tmp_path / name) for name in ("plain", "command", "bare", "python")]
    assert all(verdict == verdicts[0] for verdict in verdicts)
    assert (verdicts[0]["status"], verdicts[0]["score"]) == ("blocked", 0.5)
    assert "blocked (exit 1)" in plain.stderr
    assert "no judge was run" not in plain.stderr
    assert command.stderr == ""
    assert command.stdout.splitlines()[-1].split() == ["Report:", "command/report.html"]
    report = report_in(tmp_path / "command")
    assert not any(text in report for text in ("require_pass", "Run All", "GateFailed"))
    executed = json.loads((tmp_path / "command" / "gate.ipynb").read_text(encoding="utf-8"))
    assert executed["metadata"]["papermill"]["parameters"]["traces"] == [str(traces)]


def test_plain_papermill_with_no_parameters_passes_on_the_example(tmp_path):
    assert papermill(cwd=tmp_path).returncode == 0
    assert verdict_in(tmp_path / ".evalkit" / "gate")["status"] == "pass"


def test_plain_papermill_keeps_what_an_agents_child_process_prints_out_of_the_notebook(suite_with, tmp_path):
    suite = suite_with()
    (suite / "agent.py").write_text("import os\ndef answer(prompt):\n    os.system('echo chatter')\n    return 'hello'")
    ended = papermill("-p", "suite", suite, cwd=tmp_path)
    assert (ended.returncode, "chatter" in ended.stderr.split()) == (0, True)
    assert "chatter" not in (tmp_path / "executed.ipynb").read_text(encoding="utf-8")


def test_plain_papermill_refuses_a_misspelt_parameter_and_replaces_an_older_pass(suite_with, tmp_path):
    suite = suite_with()
    assert gate(suite, out=tmp_path / "out").status == "pass"
    ended = papermill("-p", "suite", suite, "-p", "out", "out", "-p", "trace", "x.jsonl", cwd=tmp_path)
    assert ended.returncode != 0
    assert verdict_in(tmp_path / "out")["status"] == "error"
    assert 'unknown parameter "trace"; did you mean "traces"?' in verdict_in(tmp_path / "out")["reasons"][0]


def test_suites_own_notebook_runs_afresh_here_on_this_interpreter(suite_with, tmp_path, monkeypatch):
    where = "import os, sys\nprint('a stream')\nos.getcwd(), sys.executable"
    extra = [markdown_cell("Team *notes*"), markdown_cell("Drag the slider", "lab-only"), code_cell(where)]
    suite = suite_with(gate_notebook_text(before="exit", cells=extra), answer="goodbye")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numpy.py").write_text("raise SystemExit('the working directory shadows a dependency')")
    out = Path("out {suite} 'é'")
    assert gate(suite, out=out).status == "blocked"
    (suite / "agent.py").write_text("async def answer(prompt):\n    return 'hello'\n")

    assert_all_say("pass", run_gate_notebook("suite", out=out), out)
    report = report_in(out)
    assert all(text in report for text in ("Team <em>notes</em>", str(tmp_path), sys.executable))
    assert not any(text in report for text in ("Drag the slider", "a stream"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import sys; sys.exit(0)", "raised SystemExit"), ("import os; os._exit(0)", "kernel running gate.ipynb stopped")],
)
def test_stopping_before_the_verdict_is_an_error_whatever_an_earlier_run_left(suite_with, tmp_path, source, cause):
    suite = suite_with(gate_notebook_text(before="options", cells=[code_cell(source)]))
    assert gate(suite, out=tmp_path / "out").status == "pass"
    result = run_gate_notebook(suite, out=tmp_path / "out")
    assert_all_say("error", result, tmp_path / "out")
    assert cause in result.verdict.reasons[0]


def test_notebook_that_writes_no_verdict_is_an_error(suite_with, tmp_path):
    suite = suite_with(notebook_text([code_cell("suite = None\nout = None", "parameters")]))
    result = run_gate_notebook(suite, out=tmp_path / "out")
    assert_all_say("error", result, tmp_path / "out")
    assert "without writing a verdict" in result.verdict.reasons[0]


@pytest.mark.parametrize(("answer", "status"), [("hello", "error"), ("goodbye", "blocked")])
def test_cell_that_raises_after_the_verdict_spoils_a_pass_but_not_a_block(suite_with, tmp_path, answer, status):
    suite = suite_with(gate_notebook_text(before="exit", cells=[code_cell("1 / 0")]), answer)
    result = run_gate_notebook(suite, out=tmp_path / "out")
    assert_all_say(status, result, tmp_path / "out")
    assert "ZeroDivisionError" in verdict_in(tmp_path / "out")["reasons"][-1]
    assert gate(suite, saved=tmp_path / "out").status == {"hello": "pass", "goodbye": "blocked"}[answer]


def test_report_that_cannot_be_written_spoils_a_pass_everywhere(suite_with, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("evalkit.headless.gate.write_notebook", refuse)
    result = run_gate_notebook(suite_with(), out=tmp_path / "out")
    assert (result.verdict.exit_code, verdict_in(tmp_path / "out")["exit_code"]) == (2, 2)
    assert "No space left" in report_in(tmp_path / "out")


def test_notebook_that_hides_the_verdict_changes_neither_the_status_nor_the_first_screen(suite_with, tmp_path):
    suite = suite_with(gate_notebook_text(without=("overview", "exit")), answer="goodbye")
    assert_all_say("blocked", run_gate_notebook(suite, out=tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize(
    ("notebook", "cause"),
    [
        (gate_notebook_text(without=("parameters",)), 'no cell tagged "parameters"'),
        (notebook_text([code_cell("suite = None\noutput = None", "parameters")]), 'unknown parameter "out"'),
        ("<<<<<<< HEAD", "a git conflict marker"),
        ("[]", "not a notebook"),
    ],
    ids=["no parameters cell", "renamed parameter", "merge conflict", "other JSON"],
)
def test_unusable_notebook_is_an_error_with_a_report(suite_with, tmp_path, notebook, cause):
    result = run_gate_notebook(suite_with(notebook), out=tmp_path / "out")
    assert_all_say("error", result, tmp_path / "out")
    assert cause in result.verdict.reasons[0]


def test_folder_that_is_busy_or_a_suite_is_left_untouched(suite_with, tmp_path):
    suite = suite_with(gate_notebook_text())
    assert run_gate_notebook(suite, out=suite).status == "error"
    assert (suite / "gate.ipynb").read_text() == gate_notebook_text()
    with RunFolder(tmp_path / "out").claimed():
        (tmp_path / "out" / "verdict.json").write_text("another run's")
        assert run_gate_notebook(suite, out=tmp_path / "out").status == "error"
    assert (tmp_path / "out" / "verdict.json").read_text() == "another run's"
    assert not (tmp_path / "out" / "report.html").exists()


def test_with_a_base_the_notebook_that_runs_is_the_base_commits(suite_with, tmp_path):
    suite = suite_with(gate_notebook_text(before="exit", cells=[markdown_cell("Notebook from main")]))
    for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mm"]):
        subprocess.run(["git", *arguments], cwd=suite, check=True, capture_output=True)
    (suite / "gate.ipynb").write_text(gate_notebook_text(before="exit", cells=[markdown_cell("Edited notebook")]))
    run_gate_notebook(suite, out=tmp_path / "out", base="HEAD")
    assert "Notebook from main" in report_in(tmp_path / "out")
    run_gate_notebook(suite, out=tmp_path / "out", base="HEAD", accept_suite_change=True)
    assert "Edited notebook" in report_in(tmp_path / "out")


@pytest.mark.parametrize("base", [None, "HEAD"])
def test_an_option_is_honoured_by_a_notebook_that_is_too_old_to_declare_it(suite_with, tmp_path, base):
    older = re.sub(r"no_judges = False|no_judges=no_judges,", "", (packaged("notebooks") / "gate.ipynb").read_text())
    suite = suite_with(older)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mm"]):
        subprocess.run(["git", *arguments], cwd=suite, check=True, capture_output=True)
    result = run_gate_notebook(suite, out=tmp_path / "out", base=base, no_judges=True)
    assert_all_say("pass", result, tmp_path / "out")
    assert result.run.info.no_judges


def test_the_notebook_reads_every_option_of_the_gate():
    options = set(inspect.signature(gate).parameters)
    assert options == {"suite", "out", "saved", *gate_notebook._READERS}


def test_terminal_gets_progress_and_the_agents_prints_but_no_file_gets_them(make_suite, tmp_path):
    agent = """
import logging, os, time
os.environ["LATE_API_KEY"] = "loaded-by-" + "the-agent"
def answer(prompt):
    print("::error::chatter", os.environ["LATE_API_KEY"])
    logging.warning("chatter %s", os.environ["SHOP_TOKEN"])
    time.sleep(0.3)
    return os.environ.get("FORCE_COLOR", "hello")
"""
    leak = code_cell("import os\nprint(os.environ['SHOP_TOKEN'])\nos.environ['SHOP_TOKEN']")
    files = {"agent.py": agent, "gate.ipynb": gate_notebook_text(before="exit", cells=[leak])}
    suite = make_suite(CASES, AGENT + "[run]\nconcurrency = 1\n", files)
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "evalkit", "gate", suite, "--out", tmp_path / "out"]
    environment = os.environ | {"SHOP_TOKEN": "hunter2-hunter2", "TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=environment, timeout=300)
    shown = os.read(controller, 65536).decode()
    os.close(controller)
    os.close(terminal)

    assert ended.returncode == 0, ended.stdout
    assert "100%" in shown
    assert ": :error::chatter [REDACTED]" in shown
    written = "".join(path.read_text(encoding="utf-8") for path in (tmp_path / "out").glob("*.*") if path.is_file())
    assert not any(secret in shown + written for secret in ("hunter2", "loaded-by-the-agent"))
    assert "chatter" not in written
