"""A suite's workflows, for pull requests and for main, and the CODEOWNERS lines that guard them."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import jinja2
import msgspec
from packaging.requirements import Requirement

from evalkit.agents.session import TAKE_VARIABLES, VARIABLE
from evalkit.integrations.coding.presets import PRESETS
from evalkit.integrations.python_project import PYTHONS, Project, nearest_project
from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings, JudgeSettings, Settings
from evalkit.records.wording import ACCEPT_LABEL
from evalkit.scoring.judges.model_clients import HTTP_CLIENTS
from evalkit.store.files import read_text, write_atomic
from evalkit.store.git import current_commit, git_answer, top_level
from evalkit.store.settings import SETTINGS_FILE, read_settings

WORKFLOWS_FOLDER = Path(".github/workflows")
DISTRIBUTION = "agent-evalkit"
# The remote names an organisation as often as a person, and GitHub ignores a line whose owner is an organisation.
UNKNOWN_OWNER = "@FILL_IN"

_PRESET_KEYS = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY", "gemini": "GEMINI_API_KEY"}
_NOT_A_SECRET = re.compile(r"(GITHUB|GH|RUNNER|EVALKIT)_\w*|HOME|PATH|PWD|USER|CI|SUITE|BASE|ACCEPT", re.IGNORECASE)
_SCP_STYLE = re.compile(r"\w+@([\w.-]+):(?!/)")
_NOT_ENTERPRISE_SERVER = re.compile(r"github\.com|ghe\.com|gitlab|bitbucket|^[^.]*$")
# GitHub reads only the first of these that exists.
_CODEOWNERS = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")
_ROOT_SUITE_FILES = ("evalkit.toml", "baseline.json", "frozen.jsonl", "baseline-additions/", "gate.ipynb", "rubrics/")
_OWNER_RULE = re.compile(r"^[ \t]*((?:\\ |[^\s#])+)([^#\n]*)", re.MULTILINE)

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
_templates.filters["word"] = shlex.quote
_templates.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False)


def write_workflows(suite_folder: Path) -> list[Path]:
    """Write what is missing of the two workflows and the CODEOWNERS lines. Returns the files that changed."""
    repository, suite = _locate(suite_folder)
    settings = read_settings(suite_folder / SETTINGS_FILE)
    workflows = render_workflows(repository, suite, settings, install_source(repository))
    contents = {
        repository / path: text.encode() for path, text in workflows.items() if not os.path.lexists(repository / path)
    }
    if lines := _missing_owner_lines(repository, suite, settings.cases):
        path = _codeowners_path(repository)
        contents[path] = (path.read_bytes() if path.exists() else b"") + lines.encode()
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)


def remaining_steps(suite_folder: Path) -> list[str]:
    """What only the user can do, on GitHub."""
    repository, suite = _locate(suite_folder)
    settings = read_settings(suite_folder / SETTINGS_FILE)
    name, owners = _workflow_name(suite), _codeowners_path(repository)
    files = f"{WORKFLOWS_FOLDER / name}*.yml"
    steps = [f"{gap} Edit the Install step of {files}." for gap in _install_gaps(repository, suite, settings)]
    if install_source(repository) is None:
        steps.append(
            "A runner cannot reach the place that evalkit was installed from. Set the repository variable "
            f"EVALKIT_SOURCE to its git URL, or fill that in {files}."
        )
    steps.append(
        f"Add {', '.join(_secret_names(settings)) or 'the keys that the agent reads'} as secrets for Actions, and for "
        "Dependabot, whose pull requests get only its own. The Gate step's env must name each key."
    )
    if _aws_region(settings):
        steps.append("Set the variable AWS_ROLE_ARN to a role whose maximum session duration is at least 6 hours.")
    if _is_enterprise_server(repository):
        steps.append("The remote looks like GitHub Enterprise Server. If it is not, change upload-artifact to v7.")
    if owners.exists() and UNKNOWN_OWNER in read_text(owners):
        steps.append(
            f"Replace {UNKNOWN_OWNER} in {owners.relative_to(repository)} with a user or a team that has write access. "
            "Until then, no review guards the gate."
        )
    steps.append(f"Add a ruleset that lets only the workflow push to the branch {name}-history.")
    return [*steps, f"Create the label {ACCEPT_LABEL}, and make {name} a required status check."]


def _workflow_name(suite: Path) -> str:
    """Also the name of the required check. Each suite of a repository gets its own."""
    words = re.findall(r"[A-Za-z0-9_]+", suite.as_posix())
    if words != list(suite.parts) or suite.name == "nightly":
        words.append(fingerprint(suite.as_posix())[:4])
    return "-".join(["evalkit", *words])


def render_workflows(repository: Path, suite: Path, settings: Settings, source: str | None) -> dict[Path, str]:
    """`suite` and the paths returned are relative to the repository. `source` is where pip finds evalkit."""
    if "${{" in str(suite) or str(suite).startswith("-"):
        raise InputError(f"{suite}: a workflow would misread this folder's name; rename it")
    agent, name = settings.agent or AgentSettings(), _workflow_name(suite)
    project = _agents_project(repository, suite, settings)
    commands, version_file = project.install_commands(), project.python_version_file()
    values = {
        "name": name,
        "suite": suite.as_posix(),
        "branches": _default_branches(repository),
        "python": project.python_version() or PYTHONS[0],
        "python_file": version_file and version_file.relative_to(repository).as_posix(),
        "project": project.folder.relative_to(repository).as_posix(),
        "installer": next((tool for tool in ("uv", "poetry") for line in commands if line.startswith(tool)), None),
        "commands": commands,
        "source": source,
        "packages": _further_packages(project, suite, settings),
        "preset": agent.preset and PRESETS[agent.preset],
        "needs_bubblewrap": agent.preset == "codex",
        "enterprise_server": _is_enterprise_server(repository),
        "secrets": _secret_names(settings),
        "aws_region": _aws_region(settings),
        "agentcore": agent.agentcore is not None,
        "harmless": _harmless_files(suite, settings),
    }
    files = {f"{name}.yml": "pull_request.jinja", f"{name}-nightly.yml": "nightly.jinja"}
    return {WORKFLOWS_FOLDER / file: _templates.get_template(each).render(values) for file, each in files.items()}


def _secret_names(settings: Settings) -> list[str]:
    """The keys that `evalkit.toml` says the agent and the judge need. The GitHub token is never among them."""
    agent, judge = settings.agent or AgentSettings(), settings.judge or JudgeSettings()
    names = VARIABLE.findall(
        msgspec.json.encode([agent.agentcore, *(getattr(agent, key) for key in TAKE_VARIABLES)]).decode()
    )
    names += [_PRESET_KEYS.get(agent.preset or "", ""), judge.api_key_env or ""]
    if judge.model and judge.provider in HTTP_CLIENTS and not (judge.api_key_env or judge.base_url):
        names.append(HTTP_CLIENTS[judge.provider].key_variable)
    return sorted({name for name in names if name.isidentifier() and not _NOT_A_SECRET.fullmatch(name)})


def _aws_region(settings: Settings) -> str | None:
    """None if the suite has no use for AWS."""
    agent, judge = settings.agent or AgentSettings(), settings.judge or JudgeSettings()
    if not agent.agentcore and judge.provider not in ("bedrock", "agentcore"):
        return None
    return (agent.agentcore.region if agent.agentcore else None) or judge.region or "${{ vars.AWS_REGION }}"


def _default_branches(repository: Path) -> list[str]:
    """The names that the default branch may have. A `push` trigger cannot ask GitHub for it."""
    head = git_answer("symbolic-ref", "--short", "refs/remotes/origin/HEAD", cwd=repository) or "main"
    return sorted({"main", "master", head.removeprefix("origin/")})


def _is_enterprise_server(repository: Path) -> bool:
    host = urlsplit(_remote(repository) or "").hostname
    return not _NOT_ENTERPRISE_SERVER.search(host or "")


def _agents_project(repository: Path, suite: Path, settings: Settings) -> Project:
    """The project around the agent's file or the suite. Failing that, the root, which has nothing to install."""
    source = ((settings.agent and settings.agent.python) or "").rpartition(":")[0]
    home = repository / suite
    start = (home / source).resolve().parent if source.endswith(".py") else home
    found = nearest_project(start, repository) or nearest_project(home, repository)
    if found and found.folder == home and found.setting() == {}:  # The suite's requirements add to a project's.
        found = nearest_project(home.parent, repository) or found
    return found or Project(repository, repository)


def _further_packages(project: Project, suite: Path, settings: Settings) -> list[str]:
    """pip's arguments for the extras that the suite uses, at our lower bounds, and for its own requirements."""
    extras = ["aws"] * bool(_aws_region(settings)) + ["dask"] * bool(settings.run.dask)
    packages = []
    for extra in extras:
        for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
            if requirement.marker and requirement.marker.evaluate({"extra": extra}):
                packages.append(str(requirement).partition(";")[0])
    if project.folder != project.repository / suite and (project.repository / suite / "requirements.txt").is_file():
        packages += ["--requirement", (suite / "requirements.txt").as_posix()]
    return packages


def _install_gaps(repository: Path, suite: Path, settings: Settings) -> Iterator[str]:
    project = _agents_project(repository, suite, settings)
    agent = settings.agent or AgentSettings()
    if not project.install_commands() and (agent.python or agent.command or agent.serve) and not agent.simulated:
        yield "Nothing of the agent's will be installed: no pyproject.toml, setup.py or requirements.txt is above it."
    if locks := project.unread_lock_files():
        yield f"The workflows do not read {', '.join(locks)}, so the agent may not get those versions."
    if project.python_version() is None:
        yield f"The project wants a Python that evalkit does not run on, so the workflows set up {PYTHONS[0]}."


def _harmless_files(suite: Path, settings: Settings) -> list[str]:
    """Prompts are often Markdown and documentation is often retrieved, so very little is safe to skip the gate for."""
    harmless = ["LICENSE", ".github/ISSUE_TEMPLATE"]
    prose = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
    if settings.agent and settings.agent.is_coding_agent:
        return harmless
    read = [os.path.normpath(suite / pattern) for pattern in settings.gate.agent_files]
    return [name for name in prose if not any(Path(name).match(pattern) for pattern in read)] + harmless


class _Vcs(msgspec.Struct):
    """The commit that a package was installed from."""

    vcs: str
    commit_id: str


class _DirectUrl(msgspec.Struct):
    """`direct_url.json`, which installers write for anything that did not come from an index."""

    url: str = ""
    vcs_info: _Vcs | None = None
    subdirectory: str | None = None


def install_source(repository: Path) -> str | None:
    """None if a runner could not reach it. Never a bare name: `evalkit` on PyPI is somebody else's package."""
    record = metadata.distribution(DISTRIBUTION).read_text("direct_url.json")
    origin = msgspec.json.decode(record or "{}", type=_DirectUrl)
    commit = origin.vcs_info.commit_id if origin.vcs_info else None
    if origin.url.startswith("file:"):
        path = Path(url2pathname(urlsplit(origin.url).path)).resolve()
        return _from_this_machine(path / (origin.subdirectory or ""), repository, commit)
    url = _shareable(origin.url)
    if url and origin.vcs_info:
        url = f"{origin.vcs_info.vcs}+{url}@{commit}"
    return url and _with_subdirectory(url, origin.subdirectory)


def _from_this_machine(path: Path, repository: Path, commit: str | None) -> str | None:
    """A path inside the user's repository, or else the place that evalkit's checkout was cloned from."""
    if path.is_relative_to(repository) and not _is_left_behind(path, repository):
        return "./" + "/".join(path.relative_to(repository).parts)
    if not git_answer("ls-files", "evalkit/__init__.py", cwd=path):
        return None
    url = _remote(path)
    subdirectory = (git_answer("rev-parse", "--show-prefix", cwd=path) or "").rstrip("/")
    return url and _with_subdirectory(f"git+{url}@{commit or current_commit(path)}", subdirectory)


def _remote(clone: Path) -> str | None:
    return _shareable(_SCP_STYLE.sub(r"https://\1/", git_answer("remote", "get-url", "origin", cwd=clone) or ""))


def _is_left_behind(path: Path, repository: Path) -> bool:
    """Whether a checkout of the repository would lack it: it is ignored, or a clone of its own."""
    if path == repository or not (repository / ".git").exists():
        return False
    kept = git_answer("ls-files", "--cached", "--others", "--exclude-standard", "--", str(path), cwd=repository)
    return not kept or (path / ".git").exists()


def _shareable(url: str) -> str | None:
    """Without the user, password or signed query that it may hold."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ssh", "git") or parts.hostname in (None, "localhost", "127.0.0.1"):
        return None
    user = "git@" if parts.scheme == "ssh" else ""
    return f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"


def _with_subdirectory(url: str, subdirectory: str | None) -> str:
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url


def _codeowners_path(repository: Path) -> Path:
    paths = [repository / place for place in _CODEOWNERS]
    return next((path for path in paths if path.exists()), paths[0])


def _missing_owner_lines(repository: Path, suite: Path, cases_file: str) -> str:
    """What to append. The last matching line wins, so whoever owns these paths already keeps them."""
    path = _codeowners_path(repository)
    text = read_text(path) if path.exists() else ""
    rules = {pattern: owners.strip() for pattern, owners in _OWNER_RULE.findall(text)}
    guarded = [f"{suite.as_posix()}/"] if suite.parts else [*_ROOT_SUITE_FILES, cases_file]
    guarded.append(f"{WORKFLOWS_FOLDER.as_posix()}/{_workflow_name(suite)}*.yml")
    patterns = {"/" + name.replace(" ", r"\ "): name for name in guarded}
    lines = [
        f"{pattern} {_present_owners(name, rules) or UNKNOWN_OWNER}\n"
        for pattern, name in patterns.items()
        if pattern not in rules
    ]
    return "\n" * bool(lines and text and not text.endswith("\n")) + "".join(lines)


def _present_owners(name: str, rules: dict[str, str]) -> str:
    for pattern, owners in reversed(rules.items()):
        folder = pattern.strip("/*")
        if not folder or Path(name).is_relative_to(folder):
            return owners
    return ""


def _locate(suite_folder: Path) -> tuple[Path, Path]:
    """The repository, and the suite's path in it. A suite outside any is taken to become one."""
    folder = suite_folder.resolve()
    repository = top_level(folder) or folder
    return repository, folder.relative_to(repository)
