import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from evalkit.agents.event_loop import run_sync
from evalkit.records.case import Asserts, Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import AgentSettings
from tests.fakes.agent_calls import agent_fingerprint, check_agent, open_agent

CASES = '{"id": "a", "input": "hi", "assert": {"must_match": "golden-answer", "python": "check.py:ok"}}\n'
LIST_FILES = "find . -path ./.git -prune -o ! -type d -print | cut -c3- | sort"
CLAUDE_RESULT = {"type": "result", "subtype": "success", "result": "done", "total_cost_usd": 0.25}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    write(folder, files)
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "start")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture
def repo(tmp_path):
    files = {"AGENTS.md": "old rule\n", "app.js": "one\ntwo\n", ".gitignore": ".env\nnode_modules/\n"}
    commit(tmp_path / "my shop", files | {"evals/evalkit.toml": "", "evals/cases.jsonl": CASES})
    return tmp_path / "my shop"


def shell(**settings):
    """An agent whose prompt is a shell script."""
    return AgentSettings(command=["sh"], workspace=True, **settings)


def draws(folder, scripts, settings=None, command=()):
    async def run():
        cases = [Case(id="a", prompt=script, asserts=Asserts(command=list(command))) for script in scripts]
        async with open_agent(settings or shell(), folder=folder) as agent:
            return await asyncio.gather(*(agent.draw(case, draw) for draw, case in enumerate(cases)))

    return run_sync(run())


def draw(folder, script, settings=None, command=()):
    return draws(folder, [script], settings, command)[0]


def preset(tmp_path, script, name="claude", **settings):
    """A preset whose program is a simulation."""
    write(tmp_path, {f"bin/{name}": f"#!/bin/sh\n{script}\n"})
    (tmp_path / "bin" / name).chmod(0o755)
    return AgentSettings(preset=name, env={"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}, **settings)


def test_the_copy_is_the_working_tree_without_ignored_files_or_the_suite(repo):
    write(repo, {"AGENTS.md": "new rule", "new.js": "", ".env": "KEY=1", "node_modules/x/index.js": ""})
    (repo / "app.js").unlink()
    trace = draw(repo / "evals", f"{LIST_FILES}; cat AGENTS.md")
    assert trace.output.split("\n") == [".gitignore", "AGENTS.md", "new.js", "new rule"]
    assert trace.files == {}


def test_the_cases_cannot_be_had_from_git_history(repo):
    trace = draw(repo / "evals", "git cat-file --batch-all-objects --batch; git status --porcelain | wc -l")
    assert "old rule" in trace.output
    assert "golden-answer" not in trace.output
    assert trace.output.endswith("\n0")


@pytest.mark.parametrize("is_in_git", [True, False])
def test_a_suite_at_the_root_loses_only_its_own_files_and_earlier_results(tmp_path, is_in_git):
    suite = ["frozen.jsonl", "check.py", "gate.ipynb", "rubrics/Tone.txt", ".evalkit/gate/run.json"]
    files = dict.fromkeys([*suite, "out/traces.jsonl", "out/verdict.json", "AGENTS.md", "data/seed.sql", ".env"], "")
    files |= {"evalkit.toml": 'cases = "data/golden.jsonl"', "data/golden.jsonl": CASES, ".gitignore": ".env"}
    (commit if is_in_git else write)(tmp_path / "shop", files)
    assert draw(tmp_path / "shop", LIST_FILES).output.split("\n") == [".gitignore", "AGENTS.md", "data/seed.sql"]


def test_a_cases_file_outside_the_suites_folder_and_links_to_it_are_left_out(repo):
    write(repo, {"golden.jsonl": CASES, "evals/evalkit.toml": 'cases = "../golden.jsonl"'})
    (repo / "link.jsonl").symlink_to("golden.jsonl")
    assert draw(repo / "evals", LIST_FILES).output.split("\n") == [".gitignore", "AGENTS.md", "app.js"]


def test_repository_names_another_folder_even_one_that_the_outer_repository_ignores(repo):
    write(repo, {"evals/sample/main.py": "", ".gitignore": "sample/"})
    assert draw(repo / "evals", LIST_FILES, shell(repository="sample")).output == "main.py"


def test_files_of_a_submodule_are_copied(repo):
    commit(repo / "vendor", {"lib.js": "x\n"})
    git(repo, "add", "vendor")
    assert draw(repo / "evals", "echo y >> vendor/lib.js").files == {"vendor/lib.js": "y"}


def test_no_symlink_lets_a_draw_write_outside_its_copy(repo, tmp_path):
    write(tmp_path, {"outside/rules.md": "shared\n"})
    links = {"CLAUDE.md": "AGENTS.md", "absolute": repo / "app.js", "file": "../outside/rules.md", "up": ".."}
    for name, target in (
        links | {"round": "../my shop/app.js", "loop": "loop", "folder": tmp_path / "outside"}
    ).items():
        (repo / name).symlink_to(target)
    script = (
        "cat file; for f in CLAUDE.md absolute round file folder/rules.md up/x; do echo new | tee -a $f; done; true"
    )
    trace = draw(repo / "evals", script)
    assert trace.output.startswith("shared")
    assert trace.files == {"AGENTS.md": "new", "app.js": "new\nnew", "file": "new"}
    assert git(repo, "diff") == ""
    assert (tmp_path / "outside/rules.md").read_text() == "shared\n"
    assert not (tmp_path / "x").exists()


def test_a_draw_started_from_a_git_hook_commits_to_its_copy(repo, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo / ".git/index"))
    trace = draw(repo / "evals", "echo three >> app.js; git -c user.name=a -c user.email=a@localhost commit -qam x")
    assert (trace.error, trace.files) == (None, {"app.js": "three"})
    assert git(repo, "log", "--format=%s") == "start\n"


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("printf 'one\\nmiddle\\ntwo\\nlast' > app.js", {"app.js": "middle\nlast"}),
        ("rm app.js", {"app.js": ""}),
        ("mv app.js moved.js", {"app.js": "", "moved.js": ""}),
        ("printf 'one\\r\\ntwo\\r\\nthree\\r\\n' > app.js", {"app.js": "three"}),
        ("printf '\\nmore' >> bare.txt", {"bare.txt": "more"}),
        ("printf '++ x\\n> y\\ndiff --git a b\\n' > patch", {"patch": "++ x\n> y\ndiff --git a b"}),
        ("echo é > 'a \"b\" 中.txt'; echo x > 'c d'", {'a "b" 中.txt': "é", "c d": "x"}),
        ("printf 'a\\0b' > image.png", {"image.png": ""}),
        ("echo x > yarn.lock", {"yarn.lock": "x"}),
        ("mkdir node_modules; echo x > node_modules/x.js", {}),
        ("git init -q inner; echo x > inner/a.js", {"inner/a.js": "x"}),
        ("rm -rf .git; echo x > a.js", {"a.js": "x"}),
        ("echo app.js >> .gitignore; echo x >> app.js", {".gitignore": "app.js", "app.js": "x"}),
    ],
)
def test_files_holds_each_changed_path_with_its_added_lines(repo, script, files):
    write(repo, {"bare.txt": "no newline", ".gitattributes": "*.lock -diff\n"})
    assert draw(repo / "evals", script).files == files


def test_draws_at_once_share_nothing_and_leave_nothing(repo, scratch):
    script = "echo $EVALKIT_DRAW >> app.js; mkdir -p locked/in; chmod 500 locked"
    assert [trace.files for trace in draws(repo / "evals", [script] * 4)] == [{"app.js": str(n)} for n in range(4)]
    assert git(repo, "status", "--porcelain") == ""
    assert list(scratch.iterdir()) == []


def test_a_cancelled_draw_leaves_no_copy(repo, scratch):
    async def run():
        async with open_agent(shell(), folder=repo / "evals") as agent:
            task = asyncio.create_task(agent.draw(Case(id="a", prompt="touch started; sleep 60"), 0))
            while not list(scratch.glob("*/*/work/*/started")):
                await asyncio.sleep(0.02)
            task.cancel()
            await asyncio.wait([task])
            return list(scratch.glob("*/*/work"))

    assert run_sync(run()) == []
    assert list(scratch.iterdir()) == []


def test_the_cases_command_runs_in_the_copy_and_its_own_files_are_not_the_agents(repo):
    write(repo, {"evals/verify.sh": "touch report.txt; cat new.js; exit 3"})
    trace = draw(repo / "evals", "echo made > new.js", command=["sh", "verify.sh"])
    assert (trace.command.exit_code, trace.command.output) == (3, "made\n")
    assert trace.files == {"new.js": "made"}


def test_a_command_at_a_root_suite_never_falls_back_on_the_users_files(tmp_path):
    commit(tmp_path / "shop", {"evalkit.toml": "", "cases.jsonl": CASES, "old.js": "", ".gitignore": "dist/"})
    write(tmp_path / "shop", {"dist/app.js": ""})
    command = ["test", "-e", "old.js", "-o", "-e", "dist/app.js"]
    assert draw(tmp_path / "shop", "rm old.js", command=command).command.exit_code == 1


def test_a_program_the_agent_failed_to_write_fails_the_check_but_a_missing_tool_is_an_error(repo):
    assert draw(repo / "evals", "true", command=["./migrate.sh"]).command.exit_code == 127
    with pytest.raises(Unavailable, match=r"assert\.command no-such-tool"):
        draw(repo / "evals", "true", command=["no-such-tool"])


def test_what_setup_writes_is_not_the_agents_and_its_failure_is_not_either(repo):
    settings = shell(setup=["sh", "-c", "echo locked > yarn.lock"])
    assert draw(repo / "evals", "cat yarn.lock >> app.js", settings).files == {"app.js": "locked"}
    with pytest.raises(Unavailable, match="setup exited with code 1"):
        draw(repo / "evals", "true", shell(setup=["false"]))


def test_an_agent_script_in_the_suites_folder_is_found(repo):
    write(repo, {"evals/agent.py": "print(open('AGENTS.md').read())"})
    settings = AgentSettings(command=[sys.executable, "agent.py"], workspace=True)
    assert draw(repo / "evals", "hi", settings).output == "old rule"


def test_a_preset_gets_the_prompt_on_stdin_a_config_of_its_own_and_the_users_flags(repo, tmp_path):
    script = f"cat > prompt; echo \"$@\" > args; echo $CLAUDE_CONFIG_DIR > config; echo '{json.dumps(CLAUDE_RESULT)}'"
    settings = preset(tmp_path, script, model="m", args=["--permission-mode", "plan"])
    first, second = draws(repo / "evals", ["--help $(one)", "two"], settings)
    assert (first.output, first.cost_usd, first.files["prompt"]) == ("done", 0.25, "--help $(one)")
    assert first.files["args"].endswith("--setting-sources=project --model=m --permission-mode plan")
    assert "acceptEdits" not in first.files["args"]
    assert first.files["config"] != second.files["config"]


def test_an_api_error_is_unavailable_and_running_out_of_turns_is_a_failed_draw(repo, tmp_path):
    overloaded = CLAUDE_RESULT | {"is_error": True, "api_error_status": 529, "result": "Overloaded"}
    with pytest.raises(Unavailable, match="Overloaded"):
        draw(repo / "evals", "hi", preset(tmp_path, f"echo '{json.dumps(overloaded)}'; exit 1"))
    out_of_turns = {"type": "result", "subtype": "error_max_turns", "is_error": True}
    trace = draw(repo / "evals", "hi", preset(tmp_path, f"echo '{json.dumps(out_of_turns)}'; exit 1"))
    assert trace.error == "error_max_turns"


def test_a_timeout_is_a_failed_draw_unless_the_api_was_being_retried(repo, tmp_path):
    start = 'echo \'{"type": "system", "subtype": "init"}\''
    assert "timeout_s = 1" in draw(repo / "evals", "hi", preset(tmp_path, f"{start}; sleep 60", timeout_s=1)).error
    retry = 'echo \'{"type": "system", "subtype": "api_retry", "error_status": 529}\''
    with pytest.raises(Unavailable, match="529"):
        draw(repo / "evals", "hi", preset(tmp_path, f"{start}; {retry}; sleep 60", timeout_s=1))


def test_a_program_that_refuses_its_flags_stops_the_run_with_its_own_words(repo, tmp_path):
    with pytest.raises(Unavailable, match="gemini did not start: it exited with code 41: no key") as raised:
        draw(repo / "evals", "hi", preset(tmp_path, "echo no key >&2; exit 41", "gemini"))
    assert not raised.value.retry


def test_a_sandbox_that_cannot_start_is_not_the_agents_failure(repo, tmp_path):
    def codex(output):
        item = {"id": "1", "type": "command_execution", "command": "ls", "aggregated_output": output, "exit_code": 1}
        events = [{"type": "thread.started"}, {"type": "item.completed", "item": item}, {"type": "turn.completed"}]
        return preset(tmp_path, "; ".join(f"echo '{json.dumps(event)}'" for event in events), "codex")

    complaint = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"
    assert draw(repo / "evals", "hi", codex(f"The README mentions {complaint}")).error is None
    with pytest.raises(Unavailable, match="RTM_NEWADDR") as raised:
        draw(repo / "evals", "hi", codex(complaint))
    assert not raised.value.retry


def test_a_missing_program_and_repository_are_named_together(repo, tmp_path):
    settings = AgentSettings(preset="codex", repository="nowhere", env={"PATH": str(tmp_path)})
    with pytest.raises(InputError, match=r"npm install -g @openai/codex.*\n.*nowhere is not a folder"):
        check_agent(settings, folder=repo / "evals")


def test_a_rules_file_that_no_draw_would_see_is_refused_until_the_repository_is_named(repo):
    write(repo, {"evals/AGENTS.md": "rule"})
    with pytest.raises(InputError, match=r'AGENTS\.md with it; set repository = "\."'):
        check_agent(shell(), folder=repo / "evals")
    check_agent(shell(repository="."), folder=repo / "evals")
    assert draw(repo / "evals", LIST_FILES, shell(repository=".")).output == "AGENTS.md"


def test_the_fingerprint_follows_the_rules_file_and_not_the_results(repo):
    before = agent_fingerprint(shell(), folder=repo / "evals")
    write(repo, {"out/traces.jsonl": "", "out/run.json": "", ".env": ""})
    assert agent_fingerprint(shell(), folder=repo / "evals") == before
    write(repo, {"AGENTS.md": "new rule\n"})
    assert agent_fingerprint(shell(), folder=repo / "evals") != before


def test_an_uncommitted_edit_to_the_rules_blocks_the_gate(repo, run_evalkit):
    case = {"id": "a", "input": "cp AGENTS.md out.js; echo ok", "assert": {"must_match": "old rule"}}
    toml = '[agent]\ncommand = ["sh"]\nworkspace = true\n'
    write(repo, {"evals/cases.jsonl": json.dumps(case), "evals/evalkit.toml": toml})
    assert run_evalkit("gate", "evals", "--no-report", cwd=repo).returncode == 0
    write(repo, {"AGENTS.md": "new rule\n"})
    assert run_evalkit("gate", "evals", "--no-report", cwd=repo).returncode == 1
    assert not Path(repo, "out.js").exists()
