"""The pull-request and nightly workflows for a suite."""

import json
import os
import re
import shlex
from pathlib import Path

import jinja2
import msgspec

from evalkit.agents.session import TAKE_VARIABLES, VARIABLE
from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings, JudgeSettings, Settings
from evalkit.scoring.judges.wire import WIRES
from evalkit.store.files import read_text

WORKFLOWS_FOLDER = Path(".github/workflows")

_PYTHON = "3.12"
_PRESET_KEYS = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY", "gemini": "GEMINI_API_KEY"}
_NOT_A_SECRET = re.compile(r"(GITHUB|GH|RUNNER|EVALKIT)_\w*|HOME|PATH|PWD|USER|CI|SUITE|BASE|ACCEPT", re.IGNORECASE)

# GitHub's own expressions use braces.
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("evalkit.integrations.github"),
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<=",
    variable_end_string="=>",
    comment_start_string="<#",
    comment_end_string="#>",
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False)


def workflow_name(suite: Path) -> str:
    """Also the name of the required check. Each suite of a repository gets its own."""
    words = re.findall(r"[A-Za-z0-9_]+", suite.as_posix())
    if words != list(suite.parts) or suite.name == "nightly":
        words.append(fingerprint(suite.as_posix())[:4])
    return "-".join(["evalkit", *words])


def render_workflows(repository: Path, suite: Path, settings: Settings, source: str | None) -> dict[Path, str]:
    """`suite` and the paths returned are relative to the repository. `source` is where pip finds evalkit."""
    if "${{" in str(suite) or str(suite).startswith("-"):
        raise InputError(f"{suite}: a workflow would misread this folder's name; rename it")
    agent, judge = settings.agent or AgentSettings(), settings.judge or JudgeSettings()
    name, region = workflow_name(suite), _aws_region(agent, judge)
    values = {
        "name": name,
        "suite": suite.as_posix(),
        "python": _PYTHON,
        "source": source,
        "packages": shlex.join(_packages(repository, suite, settings, source, aws=bool(region))),
        "secrets": secret_names(settings),
        "aws_region": region,
        "agentcore": agent.agentcore is not None,
        "harmless": _harmless_files(suite, settings),
    }
    files = {f"{name}.yml": "pull_request.jinja", f"{name}-nightly.yml": "nightly.jinja"}
    return {WORKFLOWS_FOLDER / file: _templates.get_template(each).render(values) for file, each in files.items()}


def secret_names(settings: Settings) -> list[str]:
    """The keys that `evalkit.toml` says the agent and the judge need. The GitHub token is never among them."""
    agent, judge = settings.agent or AgentSettings(), settings.judge or JudgeSettings()
    names = VARIABLE.findall(
        msgspec.json.encode([agent.agentcore, *(getattr(agent, key) for key in TAKE_VARIABLES)]).decode()
    )
    names += [_PRESET_KEYS.get(agent.preset or "", ""), judge.api_key_env or ""]
    if judge.model and judge.provider in WIRES and not (judge.api_key_env or judge.base_url):
        names.append(WIRES[judge.provider].key_variable)
    return sorted({name for name in names if name.isidentifier() and not _NOT_A_SECRET.fullmatch(name)})


def _aws_region(agent: AgentSettings, judge: JudgeSettings) -> str | None:
    """None if the suite has no use for AWS."""
    if not agent.agentcore and judge.provider not in ("bedrock", "agentcore"):
        return None
    return (agent.agentcore.region if agent.agentcore else None) or judge.region or "${{ vars.AWS_REGION }}"


def _packages(repository: Path, suite: Path, settings: Settings, source: str | None, *, aws: bool) -> list[str]:
    packages = ["boto3"] * aws + ["dask[distributed]"] * bool(settings.run.dask)
    for folder in dict.fromkeys([Path(), suite]):
        if (repository / folder / "requirements.txt").is_file():
            packages += ["-r", (folder / "requirements.txt").as_posix()]
    project = repository / "pyproject.toml"
    # With no build system it may be an application that pip cannot build.
    if source != "./" and project.is_file() and "[build-system]" in read_text(project):
        packages.append(".")
    return packages


def _harmless_files(suite: Path, settings: Settings) -> list[str]:
    """Prompts are often Markdown and documentation is often retrieved, so very little is safe to skip the gate for."""
    harmless = ["LICENSE", ".github/ISSUE_TEMPLATE"]
    prose = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
    if settings.agent and settings.agent.is_coding_agent:
        return harmless
    read = [os.path.normpath(suite / pattern) for pattern in settings.gate.agent_files]
    return [name for name in prose if not any(Path(name).match(pattern) for pattern in read)] + harmless
