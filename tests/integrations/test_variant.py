"""The control is truly main, or there is none."""

import json
import socket
import subprocess
import sys

import pytest

from evalkit.pipeline.gate import set_up
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions
from tests.fakes.ci_suite import baseline_text
from tests.fakes.projects import COMMAND_AGENT, MAIN, PYTHON_AGENT, install_editable, project

PYTHON = json.dumps(sys.executable)
SHOP = {
    "evals/agent.py": "import shop\ndef answer(p): return shop.WORD" + MAIN,
    "src/shop/__init__.py": "WORD = 'good'",
}
BROKEN_SHOP = {"src/shop/__init__.py": "WORD = 'bad'"}
SERVER = """\
import http.server, json, sys, agent
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps({"output": agent.answer("")}).encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
SERVED = f'[agent]\nhttp = "http://127.0.0.1:{{port}}/"\nserve = [{PYTHON}, "server.py", "{{port}}"]\n'
READS_BUILD = {"evals/run.sh": "cat ../build/word 2>/dev/null || echo bad", "word": "good"}
SHELL_AGENT = '[agent]\ncommand = ["sh", "run.sh"]\n'


def ask_main(repository, **options):
    """What the control answers, or why there is none."""
    with set_up(RunOptions(suite=repository.path / "evals", base="main", **options)) as setup:
        if not setup.control:
            return setup.no_control
        setup.agent, setup.control = setup.control, None
        runner = Runner(setup)
        runner.complete(lambda: runner.draw_each([(setup.cases[0], 0)]))
        answers = [(trace.output or trace.error).strip() for trace in runner.log.traces()]
        is_good = all(score.value for score in runner.log.scores)
        return f"{answers[0]}, {'passed' if is_good else 'failed'}" if answers else runner.log.findings[-1].message


@pytest.mark.parametrize("settings", [PYTHON_AGENT, COMMAND_AGENT, SERVED])
@pytest.mark.parametrize("way", ["finder", "path", "table"])
def test_the_control_imports_nothing_from_the_working_tree(tmp_path, monkeypatch, settings, way):
    settings += 'env = {PYTHONPATH = "${SOURCES}"}\n' if way == "table" else ""
    repository = project(tmp_path, SHOP | {"evals/server.py": SERVER}, settings=settings)
    if way == "finder":
        install_editable(tmp_path, repository.path / "src/shop", monkeypatch)
    else:
        monkeypatch.setenv("SOURCES" if way == "table" else "PYTHONPATH", str(repository.path / "src"))
        monkeypatch.syspath_prepend(repository.path / "src")
    repository.write(BROKEN_SHOP)
    assert ask_main(repository) == "good, passed"


@pytest.mark.parametrize("accept", [False, True])
def test_the_control_has_the_bases_table_and_the_keys(tmp_path, accept):
    settings = SHELL_AGENT + 'env = {WORD = "go"}\n'
    repository = project(tmp_path, {"evals/run.sh": "echo $WORD$(cat ../.env)"}, settings=settings)
    repository.write({"evals/evalkit.toml": settings.replace("go", "no"), ".env": "od"})
    assert ask_main(repository, accept_suite_change=accept) == "good, passed"


def test_a_program_on_the_path_or_linked_among_nodes_packages_is_the_bases(tmp_path, monkeypatch):
    files = {"packages/bot/cli": "#!/bin/sh\necho good", ".gitignore": "node_modules"}
    repository = project(tmp_path, files, settings='[agent]\ncommand = ["bot"]\n')
    (repository.path / "packages/bot/cli").chmod(0o755)
    repository.commit()
    (repository.path / "node_modules/.bin").mkdir(parents=True)
    (repository.path / "node_modules/bot").symlink_to("../packages/bot")
    (repository.path / "node_modules/.bin/bot").symlink_to("../bot/cli")
    repository.write({"packages/bot/cli": "#!/bin/sh\necho bad"})
    for folder in ("node_modules/.bin", "packages/bot"):
        monkeypatch.setenv("PATH", str(repository.path / folder), prepend=":")
        assert ask_main(repository) == "good, passed"


def test_a_coding_agent_gets_the_bases_rules(tmp_path):
    settings = '[agent]\ncommand = ["cat", "AGENTS.md"]\nworkspace = true\n'
    repository = project(tmp_path, {"AGENTS.md": "good"}, settings=settings)
    repository.write({"AGENTS.md": "bad", "build/left": "over"})
    assert ask_main(repository) == "good, passed"


def test_a_check_of_module_state_sees_the_controls_state(tmp_path):
    agent = "SEEN = []\ndef answer(p):\n    SEEN.append(1)\n    return 'good'\ndef ok(trace): return SEEN == [1]"
    repository = project(tmp_path, {"evals/agent.py": agent}, **{"assert": {"python": "agent.py:ok"}})
    repository.write({"evals/agent.py": agent.replace("append(1)", "append(2)")})
    assert ask_main(repository) == "good, passed"


@pytest.mark.parametrize("settings", [PYTHON_AGENT, COMMAND_AGENT])
def test_a_check_finds_the_file_that_the_control_wrote(tmp_path, settings):
    place = "from pathlib import Path\nOUT = Path(__file__).with_name('out')\n"
    files = {"evals/agent.py": place + "def answer(p): return OUT.touch() or 'good'" + MAIN}
    files["evals/checks.py"] = place + "def ok(trace): return OUT.exists()"
    assert (
        ask_main(project(tmp_path, files, settings=settings, **{"assert": {"python": "checks.py:ok"}}))
        == "good, passed"
    )


def test_a_python_agent_that_only_calls_the_projects_own_server_has_none(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        repository = project(
            tmp_path, {"evals/agent.py": f"URL = 'http://127.0.0.1:{port}'\nanswer = lambda _: 'good'"}
        )
        assert ask_main(repository) == "good, passed"
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=repository.path, pass_fds=[listener.fileno()]):
            assert f"port {port}" in ask_main(repository)
    repository.commit({"compose.yml": f"ports: ['{port}:80']"})
    assert f"port {port}" in ask_main(repository)


@pytest.mark.parametrize(
    ("script", "answer"),
    [("mkdir ../build; cp ../word ../build # as requirements.txt pins it", "good, passed"), ("true", "Main could not")],
)
def test_a_deploy_that_builds_its_own_may_differ_in_dependencies(tmp_path, script, answer):
    repository = project(
        tmp_path, READS_BUILD | {"evals/up.sh": script}, settings=SHELL_AGENT + 'deploy = ["sh", "up.sh"]'
    )
    repository.write({"word": "bad", "build/word": "bad", "requirements.txt": "words==2"})
    assert ask_main(repository).startswith(answer)


def test_a_deploy_that_leaves_a_build_unmade_is_no_control(tmp_path):
    repository = project(tmp_path, READS_BUILD, settings=SHELL_AGENT + 'deploy = ["true"]')
    repository.write({"build/word": "bad"})
    assert "did not build" in ask_main(repository)


@pytest.mark.parametrize(
    "changed", ["uv.lock", "app/package.json", "requirements/dev.txt", "Dockerfile.prod", ".github/workflows/gate.yml"]
)
def test_there_is_none_after_a_change_to_what_both_sides_run_on(tmp_path, changed):
    repository = project(tmp_path, {})
    repository.write({changed: "new"})
    assert f"{changed} changed" in ask_main(repository)


@pytest.mark.parametrize(
    "table",
    [
        'http = "http://127.0.0.1:9/chat"',
        'command = ["sh", "-c", "curl -d @- http://127.0.0.1:9/chat; cat agent.py"]',
        'command = ["sh", "-c", "docker run bot agent.py"]',
        'command = ["cat"]',
        f'command = [{PYTHON}, "-I", "agent.py"]',
        'command = ["cat", "agent.py"]\ndeploy = ["sh", "-c", "pip install -e .."]',
        'command = ["cat", "agent.py"]\ndeploy = ["cp", "agent.py", "/opt/bot"]',
    ],
)
def test_there_is_none_of_an_agent_that_may_be_the_changes_own(tmp_path, table):
    with set_up(
        RunOptions(suite=project(tmp_path, {}, settings=f"[agent]\n{table}").path / "evals", base="main")
    ) as setup:
        assert (setup.control, setup.no_control.startswith("Main could not be asked")) == (None, True)


@pytest.mark.parametrize("source", ["dependency", "editable", "copy", "build", "absolute"])
def test_a_regression_is_blocked_wherever_it_comes_from(tmp_path, monkeypatch, run_evalkit, source):
    cases = [{"id": name, "input": name, "assert": {"contains": "good"}} for name in "abcdef"]
    agent = "import shop\ndef answer(p): return shop.WORD if p == 'a' else 'good'"
    site, files = tmp_path / "site", {"evals/baseline.json": baseline_text(cases), "requirements.txt": "shop==1"}
    if source == "build":
        agent = "import os\ndef answer(p): return 'good' if p != 'a' or os.path.exists('build/good') else 'bad'"
    elif source == "absolute":
        agent = (
            f"def answer(p): return open('{tmp_path}/repository/src/shop/__init__.py').read() if p == 'a' else 'good'"
        )
    repository = project(tmp_path, SHOP | files | {"evals/agent.py": agent}, settings=PYTHON_AGENT, ids="abcdef")
    repository.write({"requirements.txt": "shop==2"} if source == "dependency" else BROKEN_SHOP)
    if source == "editable":
        install_editable(tmp_path, repository.path / "src/shop", monkeypatch)
    elif source == "build":
        repository.write({"build/bad": "made from the change"})
    elif source != "absolute":
        (site / "shop-2.dist-info").mkdir(parents=True)
        (site / "shop.py").write_text("WORD = 'bad'")
        origin = repository.path.as_uri() if source == "copy" else "https://example.com/shop-2.whl"
        (site / "shop-2.dist-info/direct_url.json").write_text(json.dumps({"url": origin, "dir_info": {}}))
        monkeypatch.setenv("PYTHONPATH", str(site))
    done = run_evalkit("gate", "evals", "--base", "main", "--no-report", cwd=repository.path)
    verdict = json.loads((repository.path / "evals/.evalkit/gate/verdict.json").read_text())
    assert (done.returncode, verdict["regressed"], verdict.get("failing_on_main", [])) == (1, ["a"], [])
    assert ("Main could not be asked" in json.dumps(verdict)) is (source != "editable")
