"""`evalkit init --github`."""

import json
import os
import re
import shlex
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import jinja2
import msgspec

from evalkit.agents.session import TAKE_VARIABLES, VARIABLE
from evalkit.integrations.github.api import ACCEPT_LABEL
from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings, JudgeSettings, Settings
from evalkit.scoring.judges.wire import WIRES
from evalkit.store.files import read_text, write_atomic
from evalkit.store.git import current_commit, git_answer, top_level
from evalkit.store.settings import SETTINGS_FILE, read_settings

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


DISTRIBUTION = "agent-evalkit"

_SCP_STYLE = re.compile(r"\w+@([\w.-]+):(?!/)")


class _Vcs(msgspec.Struct):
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
    url = _shareable(_SCP_STYLE.sub(r"https://\1/", git_answer("remote", "get-url", "origin", cwd=path) or ""))
    subdirectory = (git_answer("rev-parse", "--show-prefix", cwd=path) or "").rstrip("/")
    return url and _with_subdirectory(f"git+{url}@{commit or current_commit(path)}", subdirectory)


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


UNKNOWN_OWNER = "@your-org/your-team"

# GitHub reads only the first of these that exists.
_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")
_ROOT_SUITE_FILES = ("evalkit.toml", "baseline.json", "frozen.jsonl", "gate.ipynb", "rubrics/")
_RULE = re.compile(r"^[ \t]*((?:\\ |[^\s#])+)([^#\n]*)", re.MULTILINE)
_REMOTE_OWNER = re.compile(r"github\.com[:/]([\w-]+)/")


def codeowners_path(repository: Path) -> Path:
    paths = [repository / place for place in _PLACES]
    return next((path for path in paths if path.exists()), paths[0])


def missing_lines(repository: Path, suite: Path, cases_file: str) -> str:
    """What to append. The last matching line wins, so whoever owns these paths already keeps them."""
    path = codeowners_path(repository)
    text = read_text(path) if path.exists() else ""
    rules = {pattern: owners.strip() for pattern, owners in _RULE.findall(text)}
    guarded = [f"{suite.as_posix()}/"] if suite.parts else [*_ROOT_SUITE_FILES, cases_file]
    guarded.append(f"{WORKFLOWS_FOLDER.as_posix()}/{workflow_name(suite)}*.yml")
    patterns = {"/" + name.replace(" ", r"\ "): name for name in guarded}
    lines = [
        f"{pattern} {_present_owners(name, rules) or _repository_owner(repository)}\n"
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


def _repository_owner(repository: Path) -> str:
    owner = _REMOTE_OWNER.search(git_answer("remote", "get-url", "origin", cwd=repository) or "")
    return f"@{owner[1]}" if owner else UNKNOWN_OWNER


def write_workflows(suite_folder: Path) -> list[Path]:
    """Write what is missing of the two workflows and the CODEOWNERS lines. Returns the files that changed."""
    repository, suite = _locate(suite_folder)
    settings = read_settings(suite_folder / SETTINGS_FILE)
    workflows = render_workflows(repository, suite, settings, install_source(repository))
    contents = {
        repository / path: text.encode() for path, text in workflows.items() if not (repository / path).exists()
    }
    if lines := missing_lines(repository, suite, settings.cases):
        path = codeowners_path(repository)
        contents[path] = (path.read_bytes() if path.exists() else b"") + lines.encode()
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)


def remaining_steps(suite_folder: Path) -> list[str]:
    """What only the user can do, on GitHub."""
    repository, suite = _locate(suite_folder)
    name = workflow_name(suite)
    steps = []
    if install_source(repository) is None:
        steps.append(
            "A runner cannot reach the place that evalkit was installed from. Set the repository variable "
            f"EVALKIT_SOURCE to its git URL, or fill that in {WORKFLOWS_FOLDER / name}*.yml."
        )
    if secrets := secret_names(read_settings(suite_folder / SETTINGS_FILE)):
        steps.append(f"Add the repository secrets {', '.join(secrets)}.")
    return [
        *steps,
        f"Check that {codeowners_path(repository).relative_to(repository)} names a user or a team.",
        f"Create the label {ACCEPT_LABEL}, and make {name} a required status check.",
    ]


def _locate(suite_folder: Path) -> tuple[Path, Path]:
    """The repository, and the suite's path in it. A suite outside any is taken to become one."""
    folder = suite_folder.resolve()
    repository = top_level(folder) or folder
    return repository, folder.relative_to(repository)
