import functools

import pytest

from evalkit.records.errors import InputError
from evalkit.store.files import write_atomic
from evalkit.store.redaction import map_text
from tests.fakes.agent_calls import agent_fingerprint, agent_settings, check_agent, describe
from tests.fakes.git_repository import GitRepository

URL = "http://127.0.0.1:8000/chat"


@pytest.fixture
def suite(make_suite):
    code = "def answer(prompt, polite=True): ...\ndef two(prompt, history): ..."
    return make_suite([], files={"agent.py": code, "prompts/system.txt": "Be brief.", "broken.py": "import absent"})


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({}, "has no kind of agent; give exactly one of python, command"),
        ({"python": "agent.py:answer", "http": URL}, "has python and http; give exactly one"),
        ({"python": "agent.py:answr"}, 'did you mean "answer"?'),
        ({"python": "agent.py:two"}, "takes (prompt, history), but is called with (prompt)"),
        ({"python": "broken.py:answer"}, "No module named 'absent'"),
        ({"command": ["cat"], "answer": "text"}, "answer works only with http or agentcore"),
        ({"http": "http://me:pw@localhost/chat", "headers": {"authorization": "x"}}, "a password and headers has"),
        ({"command": ["cat"], "model": "m"}, "model works only with preset"),
        ({"command": ["python agent.py"]}, "there is no shell"),
        ({"command": ["agent.py"]}, 'chmod +x, write "./agent.py"'),
        ({"command": ["./absent"]}, 'the program "./absent" was not found'),
        ({"command": ["bash", "-lc", "agent {prompt}"]}, "would run as code"),
        ({"command": ["cat"], "teardown": ["./absent"]}, "teardown: the program"),
        ({"command": ["cat"], "serve": ["cat"]}, "serve needs a way to tell that it is ready"),
        ({"http": URL, "ready_url": URL, "ready_file": "up"}, "keep one way"),
        ({"http": "localhost:8000"}, "write a whole address"),
        ({"http": "http://localhost:80x"}, "write a whole address"),
        ({"http": "http://localhost:{port}"}, "no deploy or serve command listens on it"),
        ({"http": URL, "request": {"q": "{input}"}}, "request never sends the prompt"),
        ({"http": URL, "answer": "choices[0"}, "write a JMESPath"),
        ({"http": URL, "headers": {"X-A": "a\nb"}}, "line break"),
        ({"http": URL, "spans": {"file": "s.jsonl", "port": 4318}}, "spans has file and port"),
        ({"http": URL, "spans": {}}, "spans needs a port or a file"),
    ],
)
def test_mistake_is_named_with_its_file_and_the_way_out(table, words, suite):
    with pytest.raises(InputError) as raised:
        check_agent(agent_settings(**table), folder=suite)
    [problem] = raised.value.problems
    assert problem.startswith(f"{suite / 'evalkit.toml'}: [agent] ")
    assert words in problem


def test_all_problems_come_at_once_and_an_empty_secret_counts_as_unset(suite, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "")
    table = {"http": "shop", "headers": {"Authorization": "Bearer ${SHOP_TOKEN}"}, "model": "m"}
    with pytest.raises(InputError, match="SHOP_TOKEN") as raised:
        check_agent(agent_settings(**table), folder=suite)
    assert len(raised.value.problems) == 3


def test_program_that_the_deploy_builds_need_not_exist_yet(suite):
    with pytest.raises(InputError) as raised:
        check_agent(agent_settings(command=["./built"], deploy=["./absent"]), folder=suite)
    assert "./built" not in str(raised.value)


def test_agent_passed_from_python_must_take_one_prompt(suite):
    with pytest.raises(InputError, match="the agent is a int"):
        check_agent(7, folder=suite)
    with pytest.raises(InputError, match=r"the agent takes \(\)"):
        check_agent(lambda: "hi", folder=suite)


def test_description_names_the_agent_without_a_urls_query():
    assert describe(agent_settings(http=URL + "?key=abc")) == URL
    assert describe(agent_settings(command=["echo", "my agent"])) == "echo 'my agent'"
    assert describe(functools.partial(print, end="")) == "print"


@pytest.mark.parametrize(
    ("path", "is_the_agent"),
    [
        ("agent.py", True),
        ("prompts/system.txt", True),
        ("tools/new.py", True),
        ("../src/main.py", True),
        ("../src/prompt.md", True),
        ("evalkit.toml", False),
        ("agent.log", False),
        (".evalkit/gate/verdict.json", False),
        ("out/verdict.json", False),
    ],
)
def test_fingerprint_changes_with_the_agents_files_and_not_with_what_a_run_writes(path, is_the_agent, suite):
    write_atomic(suite / "../src/main.py", "")
    settings = agent_settings(command=["python", "../src/main.py"])
    before = agent_fingerprint(settings, folder=suite)
    write_atomic(suite / path, "changed")
    assert (agent_fingerprint(settings, folder=suite) != before) is is_the_agent


def test_fingerprint_changes_with_the_settings(suite):
    first, second = (agent_settings(command=["cat"], env={"MODEL": name}) for name in "ab")
    assert agent_fingerprint(first, folder=suite) != agent_fingerprint(second, folder=suite)


@pytest.mark.parametrize(
    ("table", "path"),
    [
        ({"python": "agent.py:answer"}, "shop_app/replies.py"),
        ({"python": "agent.py:answer"}, "installed/shop_prices.py"),
        ({"command": ["python", "-m", "shop_cli"], "env": {"PYTHONPATH": "../src"}}, "src/shop_cli/prompt.md"),
        ({"command": ["node", "ROOT/elsewhere/main.js"]}, "elsewhere/main.js"),
    ],
)
def test_fingerprint_follows_code_outside_the_suites_folder(table, path, tmp_path, monkeypatch):
    write_atomic(tmp_path / "evals/agent.py", "def answer(prompt):\n    from shop_app.replies import reply\n")
    write_atomic(tmp_path / "shop_app/replies.py", "import os, shop_prices\n")
    write_atomic(tmp_path / path, "")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    settings = agent_settings(**map_text(table, lambda text: text.replace("ROOT", str(tmp_path))))
    before = agent_fingerprint(settings, folder=tmp_path / "evals")
    write_atomic(tmp_path / "notes/unrelated.py", "changed")
    assert agent_fingerprint(settings, folder=tmp_path / "evals") == before
    write_atomic(tmp_path / path, "changed")
    assert agent_fingerprint(settings, folder=tmp_path / "evals") != before


def test_fingerprint_follows_the_repositorys_sources_and_not_its_commits(tmp_path):
    repository = GitRepository(tmp_path / "shop")
    repository.commit({"evals/run.js": "require('../lib/agent')", "lib/agent.js": "one"})
    settings, folder = agent_settings(command=["node", "run.js"]), repository.path / "evals"
    before = agent_fingerprint(settings, folder=folder)
    repository.write({"lib/agent.js": "two"})
    edited = agent_fingerprint(settings, folder=folder)
    repository.commit()
    assert before != edited == agent_fingerprint(settings, folder=folder)
