"""`evalkit blame`, and its search."""

import json

import pytest

from evalkit.pipeline.blame import blame, describe
from evalkit.running.setup import RunOptions
from tests.benchmarks.blame import Scenario, simulate
from tests.fakes.projects import PYTHON_AGENT, project

AGENT = """\
import os, pathlib
HERE = pathlib.Path(__file__).resolve().parent

def is_broken(rules):
    return {condition}

def answer(prompt):
    with open(os.environ["CALLS"], "a") as file:
        file.write("x")
    return "bad" if prompt == "a" and is_broken((HERE / "prompt.md").read_text()) else "good"
"""
RULES = "".join(f"old rule {number}.\n" for number in range(1, 9))


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return lambda: len(path.read_text())


def changed(tmp_path, condition, files=None, settings=""):
    """A project in whose working tree all eight rules are edited."""
    own = {"evals/agent.py": AGENT.format(condition=condition), "evals/prompt.md": RULES}
    repository = project(tmp_path, own | (files or {}), settings=PYTHON_AGENT + settings, ids="abc")
    repository.write({"evals/prompt.md": RULES.replace("old", "new")})
    return repository


def blamed(repository, **options):
    return blame(RunOptions(suite=repository.path / "evals", base="main", **options), report=False)


def places(result):
    return [(hunk.place, hunk.cases) for hunk in result.hunks]


def test_the_command_names_one_line_and_leaves_the_working_tree_alone(tmp_path, run_evalkit):
    repository = changed(tmp_path, "'new rule 3' in rules")
    repository.write({"notes.txt": "untracked"})
    before = repository.git("status", "--porcelain"), repository.git("diff")
    done = run_evalkit("blame", "evals", "--base", "main", cwd=repository.path)
    out = repository.path / "evals/.evalkit/blame"
    [hunk] = json.loads((out / "blame.json").read_text())["hunks"]
    assert (hunk["file"], hunk["text"], hunk["cases"]) == ("evals/prompt.md", "-old rule 3.\n+new rule 3.", ["a"])
    assert (done.returncode, "new rule 3." in (out / "report.html").read_text()) == (0, True)
    assert (repository.git("status", "--porcelain"), repository.git("diff")) == before


def test_two_hunks_that_only_break_together(tmp_path):
    result = blamed(changed(tmp_path, "'new rule 2' in rules and 'new rule 7' in rules"))
    assert [(hunk.line, hunk.only_with) for hunk in result.hunks] == [
        (2, ["evals/prompt.md:7"]),
        (7, ["evals/prompt.md:2"]),
    ]


@pytest.mark.parametrize(
    ("condition", "culprit"),
    [
        ("(HERE / 'new.txt').exists()", "evals/new.txt:1"),
        ("not (HERE / 'gone.txt').exists()", "evals/gone.txt:1"),
        ("(HERE / 'model.bin').read_bytes() == b'\\0new'", "evals/model.bin:1"),
        ("'MODEL' in os.environ", "evals/evalkit.toml:3"),
    ],
)
def test_new_deleted_and_binary_files_and_settings_are_hunks(tmp_path, condition, culprit):
    repository = changed(tmp_path, condition, {"evals/gone.txt": "old", "evals/model.bin": "\0old"})
    repository.write({"evals/prompt.md": RULES, "evals/new.txt": "new", "evals/gone.txt": None})
    repository.write({"evals/model.bin": "\0new", "evals/evalkit.toml": PYTHON_AGENT + 'env = {MODEL = "small"}\n'})
    assert places(blamed(repository)) == [(culprit, ["a"])]


@pytest.mark.parametrize("use", ["import os, pathlib, helper", "    import helper\n    with open("])
def test_a_partial_change_that_does_not_run_is_no_evidence(tmp_path, use):
    repository = changed(tmp_path, "'new rule 5' in rules")
    source = AGENT.format(condition="'new rule 5' in rules")
    source = source.replace("import os, pathlib" if use.startswith("import") else "    with open(", use)
    repository.write({"evals/agent.py": source, "evals/helper.py": "WORD = 1\n"})
    assert places(blamed(repository, cases=["a"])) == [("evals/prompt.md:5", ["a"])]


def test_a_rename_whose_halves_fail_apart_is_not_named(tmp_path):
    repository = changed(tmp_path, "'new rule 5' in rules or 'old rule 1' not in rules")
    agent = AGENT.format(condition="'new rule 5' in rules or 'new rule 1' not in rules")
    rules = RULES.replace("old rule 1", "new rule 1").replace("old rule 5", "new rule 5")
    repository.write({"evals/agent.py": agent, "evals/prompt.md": rules})
    assert places(blamed(repository, cases=["a"])) == [("evals/prompt.md:5", ["a"])]


@pytest.mark.parametrize(
    ("is_staged", "condition", "texts"),
    [
        (True, "'new rule 5' in rules", ["-old rule 5.\n+new rule 5."]),
        (False, "'new rule 5' in rules", ["-old rule 5.\n+new rule 5."]),
        (True, "not (HERE / 'prompt.md').exists()", []),
    ],
)
def test_the_edits_of_a_moved_file_are_hunks_apart_from_the_move(tmp_path, is_staged, condition, texts):
    repository = changed(tmp_path, condition)
    agent = AGENT.format(condition=condition).replace('"prompt.md"', '"system.md"')
    rules = RULES.replace("old rule 2", "new rule 2").replace("old rule 5", "new rule 5")
    repository.write({"evals/agent.py": agent, "evals/prompt.md": None, "evals/system.md": rules})
    if is_staged:
        repository.git("add", "--all")
    result = blamed(repository, cases=["a"])
    assert (result.searched, [hunk.text for hunk in result.hunks]) == (4, texts)


def test_a_hunk_that_makes_the_agent_crash_is_named(tmp_path):
    assert places(blamed(changed(tmp_path, "'new rule 4' in rules and 1 / 0"))) == [("evals/prompt.md:4", ["a"])]


@pytest.mark.parametrize("condition", ["True", "False"])
def test_nothing_is_named_when_the_base_does_no_better(tmp_path, condition):
    result = blamed(changed(tmp_path, condition))
    assert (result.hunks, result.findings, result.conclusion[:9]) == ([], [], "Not found")


def test_what_main_gained_since_the_branch_is_not_part_of_the_change(tmp_path, calls):
    repository = changed(tmp_path, "False")
    repository.git("stash")
    repository.git("branch", "change")
    repository.commit({"later.txt": "later"})
    repository.git("switch", "--quiet", "change")
    repository.git("stash", "pop")
    assert "8 hunks in evals/prompt.md" in describe(RunOptions(suite=repository.path / "evals", base="main"))
    assert calls() == 0


def test_a_capped_search_names_nothing_and_resumes_where_it_was(tmp_path, calls):
    repository = changed(tmp_path, "'new rule 3' in rules", settings="[run]\nmax_calls = 8\n")
    result = blamed(repository, out=repository.path / "results")
    assert (result.hunks, result.findings[0].code, calls()) == ([], "spend_cap", 8)
    for _ in range(4):
        result = blamed(repository, resume=True, out=repository.path / "results")
    assert (places(result), result.draws) == ([("evals/prompt.md:3", ["a"])], calls())


def test_a_blocked_gate_names_the_command_and_a_setting_runs_it(tmp_path, run_evalkit):
    repository = changed(tmp_path, "'new rule 3' in rules", settings="[gate]\nblame = true\n")
    repository.write({"evals/prompt.md": RULES})
    assert run_evalkit("baseline", "evals", cwd=repository.path).returncode == 0
    repository.commit()
    repository.write({"evals/prompt.md": RULES.replace("old rule 3.", "new rule 3.\n```\n@team")})
    done = run_evalkit("gate", "evals", "--base", "main", "--no-report", cwd=repository.path)
    summary = (repository.path / "evals/.evalkit/gate/summary.md").read_text()
    assert (done.returncode, "`evalkit blame evals --base main`" in summary) == (1, True)
    assert summary.endswith("```diff\n-old rule 3.\n+new rule 3.\n+```\n+@team\n```\n")


@pytest.mark.parametrize("scenario", [Scenario(), Scenario(guilty=2), Scenario(guilty=2, together=False)])
def test_the_search_finds_the_guilty_hunks_through_noise(scenario):
    assert sum(guilty == named for guilty, named, _ in (simulate(scenario, seed) for seed in range(10))) >= 9


@pytest.mark.parametrize(("hunks", "renamed"), [(3, 2), (4, 3), (16, 2)])
def test_the_search_names_no_part_of_a_rename(hunks, renamed):
    runs = [simulate(Scenario(hunks=hunks, renamed=renamed), seed) for seed in range(10)]
    assert all(named <= guilty for guilty, named, _ in runs)
    assert sum(named == guilty for guilty, named, _ in runs) >= 8


def test_flaky_cases_get_no_hunk_named():
    assert not any(simulate(Scenario(guilty=0, good=(0.3, 0.8)), seed)[1] for seed in range(10))
