"""The git recipes of docs/guides/ci.md, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.ci_suite import BAD_AGENT, GOOD_AGENT, suite_files, under
from tests.fakes.git_repository import GIT_ENV, GitRepository

PAGE = (Path(__file__).parents[3] / "docs/guides/ci.md").read_text(encoding="utf-8")


def recipe(word):
    (block,) = [block for block in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL) if word in block]
    return block


def shell(script, repository):
    env = GIT_ENV | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["sh", "-c", script], cwd=repository.path, env=env, capture_output=True, text=True)


@pytest.fixture
def repository(tmp_path):
    repository = GitRepository(tmp_path / "repository")
    repository.commit(under("evals", suite_files()))
    return repository


def test_bisect_skips_a_commit_that_cannot_run_and_finds_the_regression(repository):
    good = repository.git("rev-parse", "HEAD")
    agents = [GOOD_AGENT + "\n", "not python (", GOOD_AGENT, BAD_AGENT]
    *_, culprit = [repository.commit({"evals/agent.py": agent}) for agent in agents]
    done = shell(recipe("bisect").replace("LAST_GOOD_COMMIT", good), repository)
    assert "(exit 2)" in done.stdout
    assert f"{culprit} is the first bad commit" in done.stdout


def test_the_hook_stops_the_push_of_a_regression(repository, tmp_path):
    repository.git("clone", "--quiet", "--bare", ".", str(tmp_path / "origin"))
    repository.git("remote", "add", "--fetch", "origin", str(tmp_path / "origin"))
    repository.write({".git/hooks/pre-push": recipe("#!/bin/sh")})
    (repository.path / ".git/hooks/pre-push").chmod(0o755)
    for agent, exit_code in ((BAD_AGENT, 1), (GOOD_AGENT, 0)):
        repository.commit({"evals/agent.py": agent})
        assert shell("git push origin main", repository).returncode == exit_code
