"""Nothing is reused after the code behind it changed, and nothing else stands in the way."""

import json
import shutil

import pytest

from evalkit.pipeline.gate import gate
from evalkit.pipeline.result import open_result
from evalkit.tuning.session import Tuning
from tests.fakes.projects import COMMAND_AGENT, MAIN, ONE_DRAW, PYTHON_AGENT, codes, project

JUDGE = '[judge]\npython = "judge.py:score"\n'
AGENT = """\
from pathlib import Path
HERE = Path(__file__).parent
def answer(p):
    with (HERE / "seen.md").open("a") as seen:
        seen.write(p)
    (HERE / f"last-{p}.json").write_text((HERE / "seen.md").read_text())
    return (HERE.parent / "prompts/system.prompty").read_text()
"""
FILES = {
    "evals/agent.py": AGENT + MAIN,
    "evals/seen.md": "committed by mistake",
    "prompts/system.prompty": "good",
    "evals/checks.py": "from pathlib import Path\ndef ok(t): return (Path(__file__).parent / t.case_id).read_text() in t.output",  # noqa: E501
    "evals/a": "good",
    "evals/b": "good",
    "evals/judge.py": "from scale import TOP\ndef score(name, case, trace): return TOP",
    "scale.py": "TOP = 1",
}
KEYS = {"assert": {"python": "checks.py:ok"}, "judges": ["Tone"]}


@pytest.fixture
def repository(tmp_path):
    return project(tmp_path, FILES, settings=PYTHON_AGENT + ONE_DRAW + JUDGE, **KEYS)


def statuses(suite, out, **options):
    return gate(suite, saved=out).status, gate(suite, out=out, resume=True, **options).status


@pytest.mark.parametrize(
    "name", ["prompts/system.prompty", "prompts/new.xml", "evals/checks.py", "evals/b", "scale.py"]
)
def test_an_edit_to_any_file_behind_a_run_makes_it_stale(repository, name):
    suite = repository.path / "evals"
    out = gate(suite).out
    repository.write({name: FILES.get(name, "") + "\nX = 1"})
    assert "stale" in Tuning(open_result(out), suite).caveat
    assert statuses(suite, out) == ("error", "error")


@pytest.mark.parametrize("agent", [PYTHON_AGENT, COMMAND_AGENT])
def test_rules_weights_notes_and_the_agents_own_output_do_not(tmp_path, agent):
    repository = project(tmp_path, FILES, settings=agent + ONE_DRAW + JUDGE, **KEYS)
    suite, out = repository.path / "evals", repository.path / "out"
    gate(suite, out=out)
    gate(suite)
    cases = (suite / "cases.jsonl").read_text().replace('"id"', '"weight": 2, "id"')
    settings = agent + ONE_DRAW + JUDGE + "timeout_s = 9\n[rules.Tone]\nfloor = 0.5\n"
    repository.write(
        {"evals/cases.jsonl": cases, "evals/evalkit.toml": settings, "output.txt": "exit 0", ".env": "K=1"}
    )
    assert statuses(suite, out) == ("pass", "pass")


def test_a_prompt_that_is_edited_during_the_run_is_not_taken_for_its_output(tmp_path):
    agent = AGENT.replace(
        "    return", "    if p == 'c': (HERE.parent / 'prompts/system.prompty').write_text('good!')\n    return"
    )
    settings = PYTHON_AGENT + ONE_DRAW + "concurrency = 1\n"
    slow = agent.replace("def answer(p):\n", "import time\ndef answer(p):\n    time.sleep(0.2)\n")
    suite = project(tmp_path, FILES | {"evals/agent.py": slow}, settings=settings, ids="abc").path / "evals"
    assert statuses(suite, gate(suite).out) == ("error", "error")


def test_a_run_from_another_machine_is_decided_again_at_the_same_commit(repository, tmp_path):
    repository.write({"evals/build/made.bin": "built in CI", "evals/downloaded/list": "only in CI"})
    shutil.copytree(gate(repository.path / "evals", base="main").out, tmp_path / "download")
    repository.git("clone", "--quiet", ".", str(tmp_path / "laptop"))
    (tmp_path / "laptop/prompts/scratch.txt").write_text("only here")
    assert gate(tmp_path / "laptop/evals", saved=tmp_path / "download").status == "pass"
    (tmp_path / "laptop/prompts/system.prompty").write_text("bad")
    assert gate(tmp_path / "laptop/evals", saved=tmp_path / "download").status == "error"


def test_recorded_traces_outlive_the_agent_but_not_the_checks_data_or_the_judges_helper(repository, tmp_path):
    suite, out = repository.path / "evals", tmp_path / "recorded"
    traces = [gate(suite).out / "traces.jsonl"]
    gate(suite, traces=traces, out=out)
    repository.write({"prompts/system.prompty": "bad"})
    assert statuses(suite, out, traces=traces) == ("pass", "pass")
    repository.write({"scale.py": "TOP = 0"})
    assert statuses(suite, out, traces=traces) == ("error", "error")
    repository.write({"scale.py": "TOP = 1", "evals/b": "better"})
    assert statuses(suite, out, traces=traces) == ("error", "error")
    assert [case.passes for case in gate(suite, traces=traces, out=out).verdict.cases] == [1, 0]


@pytest.mark.parametrize(
    ("module", "line"), [("lib/brain.py", "sys.path.insert(0, str(HERE.parent / 'lib'))"), ("brain.py", "")]
)
def test_code_outside_the_suite_is_found_and_watched_without_git(tmp_path, module, line):
    agent = f"import pathlib, sys\nHERE = pathlib.Path(__file__).parent\n{line}\nfrom brain import answer"
    repository = project(tmp_path, {"evals/agent.py": agent, module: "def answer(p): return 'good'"})
    shutil.rmtree(repository.path / ".git")
    first = gate(suite := repository.path / "evals")
    assert statuses(suite, first.out) == ("pass", "pass")
    repository.write({module: "def answer(p): return 'bad'"})
    assert statuses(suite, first.out) == ("error", "error")


def without_snapshot(out):
    """The run as the previous release stored it."""
    saved = json.loads((out / "run.json").read_text())
    del saved["snapshot"]
    saved["inputs"]["agent"] = "hashed in another way"
    (out / "run.json").write_text(json.dumps(saved))
    return out


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_run_with_no_snapshot_goes_by_the_times_of_the_files(tmp_path, is_deleted):
    repository = project(tmp_path, {"prompt.txt": "good"})
    suite = repository.path / "evals"
    out = without_snapshot(gate(suite).out)
    assert "saved_run_unverified" not in codes(gate(suite, saved=out))
    traces = (out / "traces.jsonl").read_text()
    assert (gate(suite, resume=True).status, (out / "traces.jsonl").read_text()) == ("pass", traces)
    without_snapshot(out)
    (repository.path / "prompt.txt").unlink() if is_deleted else repository.write({"prompt.txt": "bad"})
    for result in (gate(suite, saved=out), gate(suite, resume=True)):
        assert (result.status, "prompt.txt" in result.verdict.reasons[0]) == ("error", True)


def test_a_downloaded_run_with_no_snapshot_is_decided_with_a_warning(tmp_path):
    repository = project(tmp_path, {"prompt.txt": "good"})
    shutil.copytree(without_snapshot(gate(repository.path / "evals").out), tmp_path / "download")
    repository.git("clone", "--quiet", ".", str(tmp_path / "laptop"))
    result = gate(tmp_path / "laptop/evals", saved=tmp_path / "download")
    assert (result.status, "saved_run_unverified" in codes(result)) == ("pass", True)
    (tmp_path / "laptop/prompt.txt").write_text("bad")
    assert gate(tmp_path / "laptop/evals", saved=tmp_path / "download").status == "error"
