import dataclasses
import json
import os

import pytest
from msgspec.structs import replace

from evalkit.pipeline.gate import gate
from evalkit.pipeline.github import publish_trends
from evalkit.pipeline.history_trends import Trends, open_trends
from evalkit.pipeline.result import open_result
from evalkit.records.errors import InputError
from evalkit.store.documents import write_lines
from evalkit.trends.entries import add_run, entry_of
from evalkit.trends.history import read_history
from tests.fakes.histories import Shape, simulate
from tests.fakes.reports import open_report

TOML = '[judge]\npython = "judge.py:score"\n[rules.Helpfulness]\nfloor = 0.5'
JUDGE = "def score(name, case, trace):\n    return float(trace.output)"
CALL = [{"name": "look", "arguments": {}}]
HOSTILE = '<img src="x" onerror="document.title=1">\n::error::@everyone'


@pytest.fixture
def run(make_suite):
    """Three draws of one case: the judge fails one, and passes one that called no tool."""
    draws = [("0.9", CALL, 0.01), ("0.7", [], 0.02), ("0.2", CALL, 0.06)]
    lines = [{"case_id": "a", "output": text, "tool_calls": calls, "cost_usd": usd} for text, calls, usd in draws]
    files = {"judge.py": JUDGE, "traces.jsonl": "\n".join(map(json.dumps, lines))}
    folder = make_suite([{"id": "a", "input": "Hi", "judges": ["Helpfulness"]}], TOML, files)
    return gate(folder, traces=[folder / "traces.jsonl"]).out


def test_a_run_becomes_one_line_with_each_cases_results(run, tmp_path):
    add_run(run, tmp_path / "history.jsonl")
    (entry,) = read_history(tmp_path / "history.jsonl")
    case = entry.cases["a"]
    assert (entry.status, entry.floors) == ("blocked", {"Helpfulness": 0.5})
    assert (case.passes, case.draws, case.flaky, case.toolless) == (2, 3, True, 0.5)
    assert (case.scores, case.cost_usd) == ({"checks": 1, "Helpfulness": 0.6}, 0.03)


def test_only_the_first_round_counts_because_later_draws_go_to_failing_cases(run):
    result = open_result(run)
    draws = [replace(draw, round=1 if draw.draw < 2 else 2) for draw in result.run.draws]
    case = entry_of(dataclasses.replace(result, run=replace(result.run, draws=draws)), written="").cases["a"]
    assert (case.passes, case.draws, case.flaky, case.scores["Helpfulness"]) == (2, 2, True, 0.8)


def test_a_failure_of_a_case_with_no_baseline_entry_is_no_fall(run):
    result = open_result(run)
    assert (result.regressed, entry_of(result, written="").cases["a"].regressed) == (["a"], False)


def test_the_same_run_is_added_once(run, tmp_path):
    assert [add_run(run, tmp_path / "history.jsonl") for _ in range(2)] == [True, False]
    assert len(read_history(tmp_path / "history.jsonl")) == 1


def test_a_run_that_could_not_start_is_added_with_its_sweep(run_evalkit, tmp_path):
    out = gate(tmp_path / "no-suite", out=tmp_path / "out").out
    os.utime(out / "verdict.json", (86400, 86400))
    (tmp_path / "sweep.json").write_text('{"format": 1, "runtimes": 4, "open_pull_requests": 1}')
    done = run_evalkit("history", "add", out, "--to", "history.jsonl", "--sweep", "sweep.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    trends = Trends(tmp_path)
    assert "1970-01-02 to 1970-01-02: 1 error" in repr(trends)
    assert "4 runtimes for 1 open pull request" in repr(trends)


def test_a_file_that_is_no_history_is_refused_and_left_alone(run, tmp_path):
    (other := tmp_path / "cases.jsonl").write_text('{"id": "a"}\n')
    with pytest.raises(InputError, match=r"cases\.jsonl:1"):
        add_run(run, other)
    assert other.read_text() == '{"id": "a"}\n'


def test_a_folder_with_no_verdict_and_an_empty_history_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"no verdict\.json here"):
        add_run(tmp_path, tmp_path / "history.jsonl")
    (tmp_path / "history.jsonl").touch()
    with pytest.raises(InputError, match="no runs in this file"):
        Trends(tmp_path)


def test_runs_are_read_in_the_order_of_time_and_only_the_last_30_count(tmp_path):
    history = simulate(Shape(3, 1), 0, days=40)
    write_lines(tmp_path / "history.jsonl", reversed(history))
    trends = Trends(tmp_path)
    assert trends.timeline.entries == history[10:]
    assert len(trends.runs) == 40


def test_the_notebook_opens_the_suites_history_or_else_an_example_that_says_what_it_is(run, tmp_path):
    suite = run.parents[1]
    assert "It is a simulated example" in open_trends(suite)._repr_html_()
    add_run(run, suite / "history.jsonl")
    assert "example" not in open_trends(suite)._repr_html_().partition("</style>")[2]
    with pytest.raises(InputError, match="no such file"):
        open_trends(suite, history=str(tmp_path / "typo.jsonl"))


@pytest.fixture
def hostile_history(tmp_path):
    ids = [HOSTILE, *(f"c{n}" for n in range(11))]
    write_lines(tmp_path / "history.jsonl", simulate(Shape(12, 5), 0, ["flakiness"], ids=ids))
    return tmp_path / "history.jsonl"


def test_the_nightly_job_warns_of_a_fired_signal(hostile_history, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    publish_trends(hostile_history)
    (warning,) = capsys.readouterr().out.splitlines()
    assert warning.startswith("::warning title=evalkit::Since about")
    summary = (tmp_path / "summary.md").read_text()
    assert "**Cases turning flaky: fired.**" in summary
    assert "@everyone" not in summary


@pytest.mark.parametrize(
    "files",
    [
        {"signals.json": '{"mine": 1}'},
        {"report.html": "<p>Mine</p>"},
        {"report.html": "<style>.ek {}</style>", "gate.ipynb": '{"papermill": {}}'},
    ],
)
def test_show_refuses_a_folder_with_anothers_files(hostile_history, run_evalkit, tmp_path, files):
    (out := tmp_path / "out").mkdir()
    for name, text in files.items():
        (out / name).write_text(text)
    assert run_evalkit("history", "show", hostile_history, "--out", out).returncode == 2
    assert {file.name: file.read_text() for file in out.iterdir()} == files


def test_show_writes_the_signals_and_a_report_that_draws_offline(hostile_history, run_evalkit, tmp_path, page):
    done = run_evalkit("history", "show", hostile_history)
    assert done.returncode == 0, done.stderr
    assert "FIRED      Cases turning flaky" in done.stdout
    out = tmp_path / ".evalkit" / "trends"
    assert len(json.loads((out / "signals.json").read_text())["signals"]) == 6
    open_report(page, out / "report.html")
    assert page.locator("h1").inner_text() == "1 of 6 signals fired."
    assert page.locator(".js-plotly-plot").count() == 9
    assert '<img src="x"' in page.locator("table").inner_text()
    assert (page.locator("img").count(), page.outside_requests) == (0, [])
    assert run_evalkit("history", "show", hostile_history).returncode == 0  # it knows its own files again


def test_a_run_that_is_decided_again_keeps_one_line(make_suite, tmp_path):
    settings = '[agent]\npython = "agent.py:answer"\n'
    cases = [{"id": "greet", "input": "Hi", "assert": {"contains": "hello"}}]
    suite, history = (
        make_suite(cases, settings, {"agent.py": "def answer(p):\n    return 'hello'"}),
        tmp_path / "h.jsonl",
    )
    out = gate(suite).out
    assert add_run(out, history)
    (suite / "evalkit.toml").write_text(settings + "[rules.checks]\nfloor = 0.9\n")
    assert not add_run(gate(suite, saved=out).out, history)
    assert [entry.floors for entry in read_history(history)] == [{"checks": 0.9}]
