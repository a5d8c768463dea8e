"""Under --base, a check that watches the agent sees what a plain gate sees, or is refused."""

import pytest

from evalkit.pipeline.gate import gate
from tests.fakes.projects import COMMAND_AGENT, MAIN, ONE_DRAW, PYTHON_AGENT, codes, project

CHECKED = {"assert": {"python": "checks.py:ok"}}
AGENT = "import logging, os, tools\ndef answer(p):\n    pass\n    return 'good'\n" + MAIN
TOOLS = "PAID = []\ndef refund(): PAID.append(1)\ndef pay(): pay.calls += 1\npay.calls = 0\ndef look(): return 1\n"
HANDLER = """\
import logging
class Errors(logging.Handler):
    seen = []
    def emit(self, record): self.seen.append(record)
logging.getLogger("shop").addHandler(Errors())
def ok(t): return not Errors.seen
"""
SPY = "import tools\nfrom unittest import mock\nspy = tools.look = mock.Mock()\ndef ok(t): return not spy.called\n"
WATCHERS = {
    "tools.refund()": "import tools\ndef ok(t): return not tools.PAID\n",
    "tools.pay()": "import tools\ndef ok(t): return not tools.pay.calls\n",
    "tools.look()": SPY,
    "logging.getLogger('shop').error(p)": HANDLER,
    "os.environ['PAID'] = p": "import os\ndef ok(t): return 'PAID' not in os.environ\n",
}
HERE = "from pathlib import Path\nHERE = Path(__file__).parent\n"


def watched(tmp_path, check, files=(), **options):
    files = {"evals/agent.py": AGENT, "evals/tools.py": TOOLS, "evals/checks.py": check} | dict(files)
    repository = project(tmp_path, files, **options, **CHECKED)
    repository.git("switch", "--quiet", "--create", "topic")
    return repository, repository.path / "evals"


def move_main(repository, files):
    repository.git("switch", "--quiet", "main")
    repository.commit(files)
    repository.git("switch", "--quiet", "topic")


def is_refused(result, advice):
    return result.status == "error" and advice in result.verdict.reasons[0]


@pytest.mark.parametrize("fault", WATCHERS)
def test_the_check_sees_the_changes_agent_and_the_controls_sees_mains(tmp_path, fault):
    repository, suite = watched(tmp_path, WATCHERS[fault])
    repository.commit({"evals/agent.py": AGENT.replace("pass", fault)})
    result = gate(suite, base="main")
    assert (result.status, result.run.suite_changes) == ("blocked", [])
    assert {score.value for score in result.run.scores} == {0}
    assert {score.value for score in result.run.control.scores} == {1}


def test_the_controls_spy_is_in_place_for_its_first_draw(tmp_path):
    _, suite = watched(tmp_path, SPY, {"evals/agent.py": AGENT.replace("pass", "tools.look()")})
    assert {score.value for score in gate(suite, base="main").run.control.scores} == {0}


@pytest.mark.parametrize("fault", WATCHERS)
def test_apart_from_the_agent_it_is_refused(tmp_path, fault):
    files = {"evals/agent.py": AGENT.replace("pass", fault)}
    _, suite = watched(tmp_path, WATCHERS[fault], files, settings=COMMAND_AGENT + ONE_DRAW)
    assert is_refused(gate(suite), "`state`")


def test_taking_the_handler_away_needs_accepting(tmp_path):
    repository, suite = watched(tmp_path, HANDLER)
    repository.commit({"evals/checks.py": HANDLER.replace('logging.getLogger("shop").addHandler(Errors())', "")})
    result = gate(suite, base="main")
    assert (result.status, "suite_weakened" in codes(result)) == ("blocked", True)


def test_an_edited_helper_needs_accepting_though_the_agent_imported_it_first(tmp_path):
    check = "from importlib import import_module\ndef ok(t): return import_module('too' + 'ls').look()"
    repository, suite = watched(tmp_path, check)
    repository.commit({"evals/tools.py": TOOLS.replace("return 1", "return True")})
    assert "suite_weakened" in codes(gate(suite, base="main"))


def test_it_is_refused_once_main_has_another_version(tmp_path):
    repository, suite = watched(tmp_path, WATCHERS["tools.refund()"])
    move_main(repository, {"evals/checks.py": "import tools\ndef ok(t): return tools.PAID == []\n"})
    assert is_refused(gate(suite, base="main"), "merge main")


@pytest.mark.parametrize("watches", [False, True])
def test_a_golden_file_that_main_has_edited_since_is_not_passed_over(tmp_path, watches):
    check = HERE + "import tools\ndef ok(t): return (HERE / t.case_id).read_text() == t.output"
    repository, suite = watched(tmp_path, check + " and not tools.PAID" * watches, {"evals/a": "good"}, ids="a")
    move_main(repository, {"evals/a": "better"})
    result = gate(suite, base="main")
    assert is_refused(result, "merge main") if watches else {score.value for score in result.run.scores} == {0}


@pytest.mark.parametrize("agent", [PYTHON_AGENT, COMMAND_AGENT])
def test_a_committed_file_that_the_agent_rewrites_is_state_until_an_edit_is_committed(tmp_path, agent):
    writer = HERE + AGENT.replace("pass", "(HERE / 'db.json').write_text(p)")
    check = HERE + "def ok(t): return (HERE / 'db.json').read_text() == t.case_id"
    files = {"evals/agent.py": writer, "evals/db.json": "stale"}
    repository, suite = watched(tmp_path, check, files, settings=agent + ONE_DRAW + "concurrency = 1\n")
    for options in ({}, {}, {"resume": True}, {"saved": suite / ".evalkit/gate"}):
        result = gate(suite, base="main", **options)
        assert (result.status, result.run.suite_changes) == ("pass", []), options
    repository.commit({"evals/db.json": "edited"})
    assert "suite_weakened" in codes(gate(suite, base="main"))


@pytest.mark.parametrize("entry", ["answer = bot", "answer = bot.__call__", "def answer(p): return bot(p)"])
def test_the_agent_object_is_no_part_of_the_check_that_reads_it(tmp_path, entry):
    agent = (
        "class Bot:\n    def __init__(self, prompt): self.calls = []\n"
        "    def __call__(self, p): self.calls = ['look']; return 'good'\n"
        f"PROMPT = 'Be nice'\nbot = Bot(PROMPT)\n{entry}\n"
    )
    check = "from agent import bot\ndef ok(t): return bot.calls == ['look']"
    repository, suite = watched(tmp_path, check, {"evals/agent.py": agent})
    for edit, status in ((("nice", "kind"), "pass"), (("look", "pay"), "blocked")):
        repository.commit({"evals/agent.py": agent.replace(*edit)})
        result = gate(suite, base="main")
        assert (result.status, result.run.suite_changes) == (status, [])


def test_a_plain_run_on_an_edited_golden_file_is_not_decided_again_under_base(tmp_path):
    check = HERE + "def ok(t): return (HERE / 'gold.txt').read_text() == t.output"
    repository, suite = watched(tmp_path, check, {"evals/gold.txt": "better"})
    repository.commit({"evals/gold.txt": "good"})
    assert gate(suite, base="main", saved=gate(suite).out).status == "error"
