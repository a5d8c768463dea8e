"""Real coding-agent programs against a simulated model, in a network namespace that has only loopback.

Opt in by setting EVALKIT_TEST_CODING_AGENTS to the folder that holds them, such as node_modules/.bin.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.coding_model import ANSWER, FILE, PORT, RULE

PROGRAMS = os.environ.get("EVALKIT_TEST_CODING_AGENTS")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="set EVALKIT_TEST_CODING_AGENTS to run real coding agents")

URL = f"http://127.0.0.1:{PORT}"
PROVIDER = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": URL, "apiKey": "dummy"}, "models": {"m": {}}}
ENVIRONMENT = {
    "ANTHROPIC_BASE_URL": URL,
    "ANTHROPIC_API_KEY": "dummy-key",
    "OPENAI_API_KEY": "dummy-key",
    "GOOGLE_GEMINI_BASE_URL": URL,
    "GEMINI_API_KEY": "dummy-key",
    "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"stub": PROVIDER}}),
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}
CODEX_PROVIDER = f'model_providers.stub={{name="stub",base_url="{URL}",env_key="CODEX_API_KEY"}}'
SETTINGS = {
    "claude": 'model = "claude-sonnet-4-5"',
    "codex": f"model = 'stub'\nargs = ['-c', 'model_provider=stub', '-c', '{CODEX_PROVIDER}']",
    "opencode": 'model = "stub/m"',
    "gemini": 'model = "gemini-2.5-flash"',
}
CASE = {
    "id": "repo-layer",
    "input": "Add a GET /users handler",
    "assert": {"must_call": "db/repo/users", "must_not_match": r"prisma\.", "command": f"test -s {FILE}"},
}


@pytest.fixture(params=SETTINGS)
def repository(request, make_suite, tmp_path):
    if not Path(PROGRAMS, request.param).exists():
        pytest.skip(f"{request.param} is not in {PROGRAMS}")
    toml = f'[agent]\npreset = "{request.param}"\ntimeout_s = 45\n{SETTINGS[request.param]}\n'
    make_suite([CASE], toml + '[run]\ndraws = 1\n[gate]\nratchet = "strict"\n', name="shop/evals")
    (tmp_path / "shop/AGENTS.md").write_text(RULE)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path / "shop", check=True)
    return tmp_path / "shop"


def gate(repository, **env):
    out, home = repository.parent / "out", repository.parent / "home"
    home.mkdir(exist_ok=True)
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    model = [sys.executable, "-m", "tests.fakes.coding_model"]
    command = [sys.executable, "-m", "evalkit", "gate", repository / "evals", "--out", out, "--no-report"]
    search_path = os.pathsep.join([str(Path(PROGRAMS).absolute()), os.environ["PATH"], "/usr/sbin"])
    env = ENVIRONMENT | {"PATH": search_path, "HOME": str(home)} | env
    subprocess.run([*isolated, *model, *command], cwd=Path(__file__).parents[3], env=env, timeout=600)
    trace = json.loads((out / "traces.jsonl").read_text().splitlines()[0])
    return json.loads((out / "verdict.json").read_text()), trace


def test_removing_a_rule_from_agents_md_blocks_on_the_file_that_the_program_writes(repository):
    verdict, trace = gate(repository)
    assert verdict["status"] == "pass"
    assert trace["files"] == {FILE: 'import users from "db/repo/users";'}
    assert (trace["output"], trace["input_tokens"], trace["output_tokens"]) == (ANSWER, 200, 20)
    assert len(trace["tool_calls"]) == 1

    (repository / "AGENTS.md").write_text("Be brief.")
    verdict, trace = gate(repository)
    assert verdict["status"] == "blocked"
    assert trace["files"] == {FILE: "prisma.user.findMany();"}
    assert not (repository / FILE).exists()


@pytest.mark.parametrize(("status", "words"), [("403", "simulated fault"), ("503", "503|simulated fault")])
def test_an_error_of_the_models_api_is_no_regression_even_if_retried_until_the_timeout(repository, status, words):
    verdict, trace = gate(repository, CODING_MODEL_STATUS=status)
    assert verdict["status"] == "error"
    assert trace["unavailable"]
    assert re.search(words, trace["error"])
