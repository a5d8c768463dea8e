"""Runs a workflow's shell steps as GitHub's runner would, in a shallow clone.

Of the actions, only checkout and upload-artifact are simulated. `python` is recorded and not run: test_install.py
runs the Install step.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.fakes.git_repository import GIT_ENV, GitRepository

ARTIFACT_URL = "https://github.example/artifacts/1"

_TOKEN = re.compile(r"'[^']*'|[\w.-]+(?:\(\))?|&&|\|\||[!=]=|!")
_OPERATORS = {"&&": "and", "||": "or", "!": "not", "==": "==", "!=": "!=", "always()": "True", "cancelled()": "False"}


@dataclass
class Job:
    temp: Path
    exit_codes: dict = field(default_factory=dict)
    log: str = ""

    @property
    def is_green(self):
        return not any(self.exit_codes.values())

    @property
    def summary(self):
        return (self.temp / "summary").read_text(encoding="utf-8")


def evaluate(expression, context):
    def as_python(token):
        if token in _OPERATORS or token.startswith("'"):
            return _OPERATORS.get(token, token)
        value = context
        for key in token.split("."):
            value = value.get(key, "") if value else ""
        return repr(value)

    return eval(" ".join(map(as_python, _TOKEN.findall(expression))))


def expand(text, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(evaluate(match[1], context)), str(text))


def run_workflow(text, *, origin, sha, event, token, env, folder, report=False):
    """Without `report`, the gate is spared its notebook, which takes most of the time."""
    workflow = yaml.safe_load(text)
    (definition,) = workflow["jobs"].values()
    job, workspace = Job(folder / "temp"), GitRepository(folder / "workspace")
    name = "push" if "pusher" in event else "pull_request" if event else "schedule"
    github = {"event": event, "event_name": name, "token": token}
    context = {"github": github, "steps": {}, "vars": {"EVALKIT_SOURCE": "./evalkit.whl"}}
    env = env | _runner_env(job.temp, event, sha, report) | workflow["env"] | {"GITHUB_EVENT_NAME": name}
    for step in definition["steps"]:
        condition = step.get("if", "'true'").removeprefix("${{")
        may_run = job.is_green or "()" in condition
        state = context["steps"][step.get("id")] = {"outcome": "skipped", "outputs": {}}
        if not (may_run and evaluate(condition, context)):
            continue
        state["outcome"] = "success"
        if "run" in step:
            step_env = {name: expand(value, context) for name, value in step.get("env", {}).items()}
            state.update(_run_step(step, job, workspace.path, env | step_env))
        elif step["uses"].startswith("actions/checkout@"):
            workspace.git("remote", "add", "origin", origin.as_uri())
            workspace.git("fetch", "--quiet", "--depth=1", "origin", sha)
            workspace.git("checkout", "--quiet", "--detach", sha)
        elif step["uses"].startswith("actions/upload-artifact@"):
            state["outputs"] = {"artifact-url": ARTIFACT_URL}
    return job


def _run_step(step, job, cwd, env):
    outputs = job.temp / "outputs"
    outputs.write_text("")
    done = subprocess.run(
        ["bash", "-e", "-c", step["run"]], cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=300
    )
    job.log += done.stdout + done.stderr
    job.exit_codes[step["name"]] = done.returncode
    return {
        "outcome": "failure" if done.returncode else "success",
        "outputs": dict(line.split("=", 1) for line in outputs.read_text().splitlines()),
    }


def _runner_env(temp, event, sha, report):
    (temp / "bin").mkdir(parents=True)
    (temp / "event.json").write_text(json.dumps(event))
    shortcut = "" if report else '[ "$1" = gate ] && set -- "$@" --no-report\n'
    programs = {"python": 'echo "python $*"', "evalkit": f'{shortcut}exec "{sys.executable}" -P -m evalkit "$@"'}
    for name, script in programs.items():
        (temp / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (temp / "bin" / name).chmod(0o755)
    return GIT_ENV | {
        "PATH": f"{temp / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(temp),
        "RUNNER_TEMP": str(temp),
        "GITHUB_ACTIONS": "true",
        "GITHUB_SHA": sha,
        "GITHUB_RUN_ID": "1",
        "GITHUB_EVENT_PATH": str(temp / "event.json"),
        "GITHUB_PATH": str(temp / "path"),
        "GITHUB_OUTPUT": str(temp / "outputs"),
        "GITHUB_STEP_SUMMARY": str(temp / "summary"),
    }
