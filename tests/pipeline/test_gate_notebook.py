import inspect
import json
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from evalkit.agents import terminal
from evalkit.integrations.jupyter import notebook
from evalkit.pipeline.gate import gate
from evalkit.pipeline.gate_notebook import (
    GateFailed,
    open_or_run,
    read_options,
    require_pass,
    run_age,
    unused_parameters,
)
from evalkit.records.errors import InputError
from evalkit.store.files import packaged

AGENT = "import pathlib\ndef answer(prompt):\n    pathlib.Path(__file__).with_name('called').touch()\n    return 'no'"


def defaults():
    cells = json.loads((packaged("notebooks") / "gate.ipynb").read_text(encoding="utf-8"))["cells"]
    values = {}
    exec("".join(next(cell["source"] for cell in cells if cell["id"] == "parameters")), {}, values)
    return values


def options(**changed):
    return read_options(**defaults() | changed)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def suite(make_suite):
    cases = [{"id": "greet", "prompt": "Hi", "assert": {"contains": "hello"}}]
    return make_suite(cases, '[agent]\npython = "agent.py:answer"\n', {"agent.py": AGENT})


@pytest.fixture
def in_lab(monkeypatch):
    """Stands in for a kernel whose request allows input."""
    kernel = SimpleNamespace(get_parent=lambda channel: {"content": {"allow_stdin": True}})
    shell = SimpleNamespace(kernel=kernel, history_manager=SimpleNamespace(input_hist_raw=[""]))
    for module in (notebook, terminal):
        monkeypatch.setattr(module, "ipython_shell", lambda: shell)


def test_notebook_has_a_parameter_for_every_option_of_the_gate():
    assert defaults().keys() == inspect.signature(gate).parameters.keys()


def test_default_suite_is_the_one_here_or_else_the_example_with_its_run_kept_here(suite, tmp_path, monkeypatch):
    assert options().suite == packaged("data/support")
    assert options().out.resolve() == tmp_path / ".evalkit" / "gate"
    monkeypatch.chdir(suite)
    assert options().suite.resolve() == suite


@pytest.mark.parametrize(("given", "meant"), [("false", False), ("TRUE", True), (0, False), (True, True)])
def test_flags_are_read_as_papermill_passes_them(given, meant):
    assert options(no_judges=given).no_judges is meant


def test_one_file_of_traces_need_not_be_a_list():
    assert options(traces="a.jsonl").traces == ["a.jsonl"]


@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("base", 71234, "-r base"),
        ("base", float("inf"), "-r base"),
        ("base", "", "is empty"),
        ("suite", 2024, "-r suite"),
        ("traces", ["a.jsonl", 7], "-r traces"),
        ("resume", "maybe", "true or false"),
    ],
)
def test_guessed_type_is_refused_and_leaves_an_error_verdict(tmp_path, name, value, way_out):
    with pytest.raises(InputError, match=way_out):
        options(out="out", **{name: value})
    assert json.loads((tmp_path / "out" / "verdict.json").read_text())["status"] == "error"


def test_headless_always_runs_afresh_and_raises_on_a_block(suite):
    gate(suite)
    (suite / "called").unlink()
    result = open_or_run(options(suite=suite))
    assert (suite / "called").exists()
    with pytest.raises(GateFailed, match="blocked"):
        require_pass(result)


def test_lab_only_opens_a_run_and_never_raises(suite, in_lab):
    for given in ({}, {"resume": True}, {"out": "mistyped"}):
        nothing = open_or_run(options(suite=suite, **given))
        require_pass(nothing)
        assert [finding.code for finding in nothing.verdict.findings] == ["no_run"]
    assert not (suite / "called").exists()
    gate(suite)
    (suite / "called").unlink()
    result = open_or_run(options(suite=suite))
    assert result.status == "blocked"
    assert not (suite / "called").exists()
    assert run_age(result) == "less than a minute"


def test_lab_runs_the_simulated_example_unless_another_out_is_named(in_lab):
    assert open_or_run(options(out="mistyped")).out is None
    assert open_or_run(options()).verdict.cases


@pytest.mark.parametrize("given", [{"traces": "a.jsonl"}, {"no_judges": True}, {"tier": "pr"}, {"cases": "gr*"}])
def test_a_parameter_that_the_saved_run_did_not_have_is_named(suite, given):
    run = gate(suite).run
    assert unused_parameters(options(suite=suite), run) == []
    assert unused_parameters(options(suite=suite, **given), run) == [*given]


def test_lab_dates_a_downloaded_run_by_its_own_clock(suite, in_lab, tmp_path):
    downloaded = shutil.copytree(gate(suite).out, tmp_path / "downloaded")
    shutil.rmtree(suite)
    saved = json.loads((downloaded / "run.json").read_text())
    saved["run"]["info"]["started"] = (datetime.now(UTC) - timedelta(days=3, hours=1)).isoformat()
    (downloaded / "run.json").write_text(json.dumps(saved))
    result = open_or_run(options(out="downloaded"))
    assert (result.status, run_age(result)) == ("blocked", "3 days")
