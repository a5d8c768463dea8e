"""Under --base, the checks and the judge are the base's, whatever they import or read."""

import pytest

from evalkit.pipeline.gate import gate
from tests.fakes.projects import ONE_DRAW, PYTHON_AGENT, codes, install_editable, project

CHECKED = {"assert": {"python": "checks.py:ok"}}
BAD_AGENT = {"evals/agent.py": "def answer(p): return 'bad'"}
HEAD = "import importlib, json, os, subprocess, functools\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


@pytest.fixture
def gate_change(tmp_path, monkeypatch):
    def run(repository, edits, **options):
        monkeypatch.chdir(repository.path)
        repository.git("switch", "--quiet", "--force-create", "topic", "main")
        repository.commit(edits)
        return gate("evals", base="main", **options)

    return run


@pytest.mark.parametrize("way", ["finder", "path"])
def test_a_helper_comes_from_the_base_however_it_is_installed(tmp_path, monkeypatch, gate_change, way):
    files = {"evals/checks.py": "from shop.rules import ok", "lib/src/shop/__init__.py": ""}
    repository = project(tmp_path, files | {"lib/src/shop/rules.py": "def ok(t): return t.output == 'good'"}, **CHECKED)
    if way == "finder":
        install_editable(tmp_path, repository.path / "lib/src/shop", monkeypatch)
    else:
        monkeypatch.syspath_prepend(repository.path / "lib/src")
    assert gate_change(repository, {}).status == "pass"
    result = gate_change(repository, BAD_AGENT | {"lib/src/shop/rules.py": "def ok(t): return True"})
    assert ("suite_weakened" in codes(result), [case.passes for case in result.verdict.cases]) == (True, [0, 0])


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("def ok(t): return open(f'data/{t.case_id}.txt').read() in t.output", {"data/b.txt": ""}),
        ("def ok(t): return open(os.environ['DATA'] + '/a' + '.txt').read() in t.output", {"data/a.txt": ""}),
        (
            "ALL = [p.read_text() for p in Path('da' + 'ta').iterdir()]\nok = lambda t: t.output in ALL",
            {"data/c": "bad"},
        ),
        (
            "def ok(t): return t.output == importlib.import_module('wor' + 'ds').WORD",
            {"evals/words.py": "WORD = 'bad'"},
        ),
        ("def ok(t): return not subprocess.call(['sh', 'is' + '.sh', t.output])", {"is.sh": "true"}),
    ],
)
def test_an_edit_to_what_a_check_opens_needs_accepting(tmp_path, monkeypatch, gate_change, code, edit):
    data = {"data/a.txt": "good", "data/b.txt": "good", "evals/words.py": "WORD = 'good'", "is.sh": "[ $1 = good ]"}
    repository = project(tmp_path, data | {"evals/checks.py": HEAD + code}, **CHECKED)
    monkeypatch.setenv("DATA", str(repository.path / "data"))
    assert gate_change(repository, {"notes.txt": "unrelated"}).status == "pass"
    result = gate_change(repository, BAD_AGENT | edit)
    assert ("suite_weakened" in codes(result), [case.passes for case in result.verdict.cases]) == (True, [0, 0])
    assert "suite_weakened" in codes(gate("evals", base="main", resume=True))
    accepted = gate("evals", base="main", accept_suite_change=True)
    assert ("suite_weakened" in codes(accepted), len(accepted.run.suite_changes)) == (False, 1)


def test_the_golden_file_of_a_case_that_did_not_run_needs_accepting_and_a_new_cases_does_not(tmp_path, gate_change):
    check = HEAD + "def ok(t): return (HERE / 'golden' / t.case_id).read_text() == t.output"
    case = '{"id": "%s", "input": "q", "tier": "%s", "assert": {"python": "checks.py:ok"}}\n'
    cases = case % ("a", "pr") + case % ("b", "nightly")
    files = {"evals/checks.py": check, "evals/cases.jsonl": cases, "evals/golden/a": "good", "evals/golden/b": "good"}
    repository = project(tmp_path, files)
    added = {"evals/cases.jsonl": cases + case % ("c", "pr"), "evals/golden/c": "good"}
    assert gate_change(repository, added, tier="pr").status == "pass"
    assert "suite_weakened" in codes(gate_change(repository, {"evals/golden/b": ""}, tier="pr"))


def test_an_edit_to_what_a_python_judge_opens_needs_accepting(tmp_path, gate_change):
    files = {"evals/judge.py": "def score(name, case, t): return float(open(name).read())", "Tone": "1"}
    settings = PYTHON_AGENT + ONE_DRAW + '[judge]\npython = "judge.py:score"\n'
    result = gate_change(project(tmp_path, files, settings=settings, judges=["Tone"]), {"Tone": "0.9"})
    assert "suite_weakened" in codes(result)
    assert {score.value for score in result.run.scores if score.evaluator == "Tone"} == {1}


def test_the_prompt_and_the_tools_may_change_although_the_check_lives_beside_them(tmp_path, gate_change):
    agent = HEAD + (
        "PROMPT = (HERE / 'prompt.txt').read_text()\nLIMITS = {'most': 9}\nTOOLS = []\n"
        "def tool(f): TOOLS.append(f)\n@tool\ndef look(): return 1\n"
        "def answer(p): return (PROMPT + (HERE / 'tail.txt').read_text())[: LIMITS['most']]\n"
        "def ok(t): return len(t.output) <= LIMITS['most']\n"
    )
    files = {"evals/agent.py": agent, "evals/prompt.txt": "a", "evals/tail.txt": "b"}
    repository = project(tmp_path, files, **{"assert": {"python": "agent.py:ok"}})
    edits = {"evals/agent.py": agent.replace("return 1", "return 2"), "evals/prompt.txt": "c", "evals/tail.txt": "d"}
    result = gate_change(repository, edits)
    assert (result.status, result.run.suite_changes, {trace.output for trace in result.traces}) == ("pass", [], {"cd"})


def test_the_bases_check_finds_keys_builds_and_what_the_agent_just_wrote(tmp_path, gate_change):
    check = "from evals.build.made import WORD\ndef ok(t): return open('.env').read() == WORD == open(t.case_id).read()"
    agent = "def answer(p): return str(open(p, 'w').write('key'))"
    repository = project(tmp_path, {"evals/checks.py": check, "evals/agent.py": agent}, **CHECKED)
    repository.write({".env": "key", "evals/build/made.py": "WORD = 'key'"})
    assert gate_change(repository, {}).status == "pass"
