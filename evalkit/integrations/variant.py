"""A variant: the agent as another copy of the repository has it, or with other settings.

Main as the control is one. It may excuse a change, so `doubts` lists whatever could make a variant share code with the
working tree, and in doubt there is none. The reasons are read from names and from the text of scripts, not by running.
What only its draws can show is in sharing.py.
"""

import dataclasses
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from evalkit.agents.agent import Agent
from evalkit.agents.fingerprint import agent_words, file_lines, is_run_folder, is_suite_file, modified_at
from evalkit.agents.reach import Code
from evalkit.agents.redirect import is_environment
from evalkit.agents.session import RUN_ID, Clock, Invoker, expand_variables, resolved
from evalkit.agents.tree import (
    confine,
    edited_paths,
    exported,
    give,
    installed_copies,
    lend,
    moved,
    moved_text,
    variables,
)
from evalkit.agents.user_code import UserFunction
from evalkit.agents.workers import Workers
from evalkit.integrations.connect import connect_agent
from evalkit.integrations.sharing import Sharing, own_folders
from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings, Suite, Tree
from evalkit.records.wording import listed
from evalkit.running.checking import ScoringCode
from evalkit.running.setup import RunSetup
from evalkit.store.git import differing_paths, git_answer, git_paths, untracked_paths
from evalkit.store.redaction import current_redactor, map_text

# For each kind of dependency: the files that pin it, and the commands by which a copy installs its own.
_DEPENDENCIES = {
    "python": (
        r"[\w.-]*(requirements|constraints)[\w./-]*\.(txt|in|lock)|pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?"
        r"|(uv|poetry|pdm|pixi)\.(lock|toml)|pylock[\w.]*\.toml|(environment|conda)[\w.-]*\.ya?ml|\.python-version",
        r"\buv run\b(?! --(no-sync|active))|(\buv sync\b|\b(venv|virtualenv) )(?s:.*)venv/bin/",
    ),
    "node": (
        r"package(-lock)?\.json|npm-shrinkwrap\.json|yarn\.lock|pnpm-[\w-]+\.yaml|bun\.lockb?|\.npmrc|.*\.(patch|prisma)",
        r"\b(npm|pnpm|yarn|bun) (ci|install|i)\b",
    ),
    "compiled": (
        r"go\.(mod|sum|work)|Cargo\.(toml|lock)|pom\.xml|[\w.]*\.gradle(\.kts)?|.*\.csproj",
        r"\b(go|cargo|dotnet) (build|run)\b|\b(mvn|gradle)w? ",
    ),
    "other": (
        r"[\w.-]*([Dd]ocker|[Cc]ontainer)file[\w.-]*|(docker-)?compose[\w.-]*\.ya?ml|\.devcontainer/.*|\.dockerignore"
        r"|.*[.-]lock(\.json|\.ya?ml)?|Gemfile|composer\.json|.*\.(nix|whl)|\.tool-versions|\.nvmrc|\.?mise\.toml",
        r"\b(docker|podman)\b.*\bbuild\b",
    ),
}
_WORKFLOW = re.compile(
    r"\.(github/(workflows|actions)|gitlab|circleci|buildkite)/.*|\.gitlab-ci\.yml|Jenkinsfile"
    r"|(azure|bitbucket)-pipelines\.yml|(buildspec|cloudbuild)\.ya?ml"
)
# Ignored files that no agent is built from.
_LEFTOVER = re.compile(
    r"__pycache__|\.\w+_cache|.*\.(pyc|log|egg-info|swp)|\.(evalkit|idea|vscode|claude|DS_Store|tox|nox|hypothesis)"
    r"|\.coverage.*|coverage\.xml|htmlcov|\.ipynb_checkpoints|\.gitignore|\.envrc|gha-creds-.*"
)
_PROSE = (".md", ".rst", ".jsonl", ".csv", ".lock", ".example")
_REMOTE = re.compile(r"\b(docker|podman|kubectl|helm|terraform|ssh|aws|gcloud|az|fly|systemctl)\s")
_SHARED_PLACE = re.compile(
    r"~/|\$\{?HOME\b|\s[\"']?/(tmp|var|opt|srv|usr/local)/|\b(go|cargo|make|pipx) install\b| -g\b"
)
_FIXED_URL = re.compile(r"\b(curl|wget|fetch|nc|grpcurl)\b(?!.*(\{port}|EVALKIT_PORT))")
_ESCAPE = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\bpython[\d.]* -[A-Za-z]*[IES]|\benv -i\b")
_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1]):(\d+)")
_TASK_FILES = {"make": "Makefile", "just": "justfile", **dict.fromkeys(("npm", "pnpm", "yarn"), "package.json")}
_RUNS_THE_FOLDER = re.compile(r"python[\d.]*|npm|npx|pnpm|yarn|bun|deno|uv|poetry|make|just|cargo|go|dotnet")


def add_control(setup: RunSetup) -> None:
    """Give a run under `--base` the base's agent as its control, or else the reason why there is none."""
    if not (setup.agent and (base := setup.suite.base)):
        return
    # The checks' copy will not do, since it is lent the working tree's builds.
    tree = setup.stack.enter_context(exported(base.tree.repository, base.tree.commit))
    folder = tree.root / base.suite.folder.relative_to(base.tree.root)
    try:
        setup.control = variant(tree, folder, base.suite.settings.agent, setup.suite, setup.stack, setup.code.started)
    except InputError as error:
        reason = error.problems[0].replace(f"{tree.root}/", "").rstrip(".")
        setup.no_control = f"Main could not be asked, because {reason}."


def variant(
    tree: Tree,
    folder: Path,
    settings: AgentSettings | None,
    suite: Suite,
    stack: ExitStack,
    started: float,
    warn: Callable[[str], None] | None = None,
) -> Agent:
    """The agent that the settings are in a copy of the repository. For the working tree, use `connect_agent`.

    Args:
        tree: The copy, from `exported`. Its files may have been edited since.
        folder: The suite's folder in the copy.
        settings: The `[agent]` table.
        suite: The suite that it will run.
        stack: What ends its workers.
        started: When the run began. Ignored files that are newer are the run's output, and no build.
        warn: If given, it is told why the copy may share code with the working tree, and the copy runs all the same.

    Raises:
        InputError: If it would not truly be that copy's agent. The message can follow "because".
    """
    if settings is None:
        raise InputError("it has no [agent] table")
    if suite.settings.run.dask:
        raise InputError("the Dask workers have only the working tree")
    copy = _Copy(tree, folder, settings, started)
    if doubt := next(copy.address_doubts() if warn else copy.doubts(), None):
        raise InputError(doubt)
    if warn and tree.commit and (doubt := next(copy.doubts(), None)):
        warn(doubt)
    for path in copy.borrowed():
        lend(tree, path)
    if warn and not settings.deploy:
        give(tree, copy.builds)
    table = map_text(msgspec.to_builtins(replace(settings, env={})), partial(moved_text, tree))
    its_own = replace(msgspec.convert(table, AgentSettings), env=variables(tree, settings.env) | own_folders(tree))
    current_redactor().learn(its_own.env)
    agent = connect_agent(its_own, folder, stack, suite.settings.run, suite.folder)
    workers = agent.workers
    if workers is None and "check" in suite.scoring_functions.values():
        workers = stack.enter_context(Workers())  # For the checks that look at what it left in its copy.
        workers.env = resolved(its_own, {}).env
    if workers:
        confine(workers, tree)
        workers.folder = folder
        # A check may watch the agent from the moment that it is imported, so it is loaded before the first draw.
        code = ScoringCode(suite)
        for name, role in suite.scoring_functions.items():
            if role == "check" and code.is_same(name, suite.folder, folder) and code.at(folder).reach(name).statements:
                workers.functions.append(UserFunction(name, "check", folder))
    identity = partial(fingerprint, [tree.commit, settings])
    if tree.commit and not warn:
        agent = dataclasses.replace(agent, doubt=copy.sharing(suite, started).doubt)
    return dataclasses.replace(agent, workers=workers, fingerprint=identity, open=partial(_open, agent, copy))


@asynccontextmanager
async def _open(agent: Agent, copy: "_Copy", clock: Clock, findings: list[Finding]) -> AsyncIterator[Invoker]:
    async with agent.open(clock, findings) as invoke:
        if missing := [path for path in copy.builds if not moved(copy.tree, path).exists()]:
            raise Unavailable(f"its deploy did not build {copy.names(missing)}, which git ignores", retry=False)
        async with agent.lease():  # Code that cannot be imported shows here, and not as a failed draw.
            pass
        yield invoke


class _Copy:
    """What is known of an agent in a copy of the repository before it runs."""

    def __init__(self, tree: Tree, folder: Path, settings: AgentSettings, started: float) -> None:
        self.tree, self._folder, self._settings = tree, folder, settings
        self._building = self._scripts(settings.deploy, settings.setup, every_file=True)
        self._running = self._scripts(settings.serve, settings.command, every_file=False)
        self._all = f"{self._building}\n{self._running}"
        others = partial(untracked_paths, tree.repository, "--directory")
        untracked, ignored = others(), others("--ignored")
        self._loose = [*untracked, *ignored]
        outputs = [*ignored, *(path for path in untracked if path.name in ("build", "dist", "target"))]
        # A coding agent's workspace has no ignored files on either side.
        is_given_none = settings.is_coding_agent and not settings.deploy
        self.builds = [] if is_given_none else [path for path in outputs if _is_build(path, started)]

    def doubts(self) -> Iterator[str]:
        yield from self.address_doubts()
        if port := self._own_server():
            yield f"the agent calls port {port}, where the working tree's own server may be; let serve start it"
        yield from self._dependency_doubts()
        yield from self._source_doubts()

    def sharing(self, suite: Suite, started: float) -> Sharing:
        """Start to watch it. A change to its dependencies is already accounted for, or there would be no variant."""
        settings, tree = self._settings, self.tree
        cases = {Path(re.split(r":\d| \(", place)[0]).name for place in suite.case_places.values()}
        changed = [
            path
            for path in sorted(edited_paths(tree))
            if not (is_suite_file(path) or _dependency_kind(path.relative_to(tree.repository).as_posix()))
            and not (path.name in cases and path.is_relative_to(suite.agent_folder.resolve()))
        ]
        commands = " ".join(self._words())
        programs = [path for path in self._files(commands.split()) if path.is_relative_to(tree.root)]
        lines = [line for path in programs if path.suffix != ".py" for line in file_lines(path)]
        tasks = [name for runner, name in _TASK_FILES.items() if f"{runner} " in self._building]
        is_watched = settings.python or settings.deploy or settings.is_coding_agent or "python" in self._running
        return Sharing(tree, changed, "\n".join([self._building, commands, *lines, *tasks]), bool(is_watched), started)

    def borrowed(self) -> Iterator[Path]:
        """The keys and the installed packages that it shares with the working tree."""
        for path in self._loose:
            kind = "node" if path.name == "node_modules" else "python" if is_environment(path) else None
            if not self._installs(kind) if kind else path.name.startswith(".env"):
                yield path

    def names(self, paths: list[Path]) -> str:
        return listed([path.relative_to(self.tree.repository).as_posix() for path in paths], 3)

    def address_doubts(self) -> Iterator[str]:
        settings = self._settings
        urls = [url for url in (settings.http, settings.ready_url) if url]
        if settings.agentcore:
            yield "the agent is one fixed AgentCore runtime"
        if not all("{port}" in url for url in urls) or _FIXED_URL.search(self._with_tasks(self._running)):
            yield "the agent is at a fixed URL; to have a control, let serve or deploy start it on {port}"
        if settings.spans and (settings.spans.port or settings.spans.file):
            yield "its spans go to a fixed port or file"
        if settings.serve and not re.search(r"\{port}|EVALKIT_PORT", f"{settings} {self._all}"):
            yield "its server does not listen on {port}, so two cannot run at once"
        building = self._with_tasks(self._building)
        is_outside = _REMOTE.search(self._with_tasks(self._all)) or _SHARED_PLACE.search(building)
        if is_outside and RUN_ID not in building:
            yield f"the agent is built or run outside the repository; a deploy must name what it makes by {RUN_ID}"
        if re.search(r"\b(pip3?|poetry) install\b(?!.* (-t|--target))", building) and not self._installs("python"):
            yield "its deploy or setup would install into the environment that the change uses"

    def _dependency_doubts(self) -> Iterator[str]:
        repository = self.tree.repository
        changed = differing_paths(repository, self.tree.commit)
        changed += untracked_paths(repository)
        for path in changed:
            name = path.relative_to(repository).as_posix()
            kind = _dependency_kind(name)
            if _WORKFLOW.fullmatch(name):
                yield f"{name} changed, and main would run in the change's workflow"
            elif kind and not self._installs(kind, path.name):
                yield f"{name} changed, and main would run with the change's dependencies"

    def _source_doubts(self) -> Iterator[str]:
        tree, settings = self.tree, self._settings
        program = self._program()
        if self.builds and not settings.deploy:
            yield f"git ignores {self.names(self.builds)}, which may be built from the change; let a deploy build it"
        sites = program.parent.parent.glob("lib/python*/site-packages") if program else ()
        if (copies := list(installed_copies(tree.repository, sites))) and not self._installs("python"):
            yield f"a package was installed from the working tree's {self.names(copies)}; install it as editable"
        if self._mentions(str(tree.repository)):
            yield "its files name the working tree by its absolute path"
        if _ESCAPE.search(self._running):
            yield "its command resets the import path, so it could import the change's code"
        if (tree.root / ".gitmodules").exists() or self._grep("filter=lfs", "*.gitattributes"):
            yield "its submodules or Git LFS files are not fetched"
        if self._grep('"file:', "*package.json") and not self._installs("node"):
            yield "node_modules may hold copies of the change's own packages"
        if (settings.command or settings.serve) and not (settings.is_coding_agent or self._runs_the_copy(program)):
            yield "its command names nothing in the repository, so it may be built from the change"

    def _installs(self, kind: str, file: str = "") -> bool:
        """Whether it sets up dependencies of this kind for itself. A Python agent runs in our own environment."""
        if self._settings.python:
            return False
        names_the_file = bool(file) and file in self._building
        return names_the_file or any(re.search(_DEPENDENCIES[each][1], self._all) for each in (kind, "other"))

    def _own_server(self) -> str | None:
        """A fixed local port that the agent names, and that the project's other files name or its process holds."""
        reach = Code(self._folder).reach(*agent_words(self._settings))
        words = [word for command in (self._settings.command, self._settings.serve) for word in command or ()]
        own = {*(module.path for module in reach.modules), *self._files(words)}
        keys = [file for file in self._loose if file.name.startswith(".env")]
        lines = [
            repr(self._settings),
            *os.environ.values(),
            *(line for file in [*own, *keys] for line in file_lines(file)),
        ]
        ports = set(_LOCAL_PORT.findall("\n".join(lines)))
        held = _ports_held(self.tree.repository) if ports else set()
        for port in sorted(ports):
            others = set(git_paths(self.tree.root, "grep", "-lIw", port)) - own
            if int(port) in held or any(file.suffix not in _PROSE and not is_suite_file(file) for file in others):
                return str(port)
        return None

    def _with_tasks(self, commands: str) -> str:
        """Also the whole of each Makefile or the like that the commands may run a part of."""
        names = [name for runner, name in _TASK_FILES.items() if re.search(rf"\b{runner} ", commands)]
        return "\n".join([commands, *(line for path in self._files(names) for line in file_lines(path))])

    def _words(self) -> list[str]:
        return [moved_text(self.tree, word) for word in self._settings.serve or self._settings.command or ()]

    def _program(self) -> Path | None:
        name = next(iter(self._words()), sys.executable)
        path = variables(self.tree, self._settings.env).get("PATH")
        found = shutil.which(self._folder / name if "/" in name else name, path=path and expand_variables(path))
        return Path(found) if found else None

    def _runs_the_copy(self, program: Path | None) -> bool:
        """A program that is not there yet is the deploy's to build, or is lent, or is refused later."""
        if program is None or program.is_relative_to(self.tree.root):
            return True
        with program.open("rb") as file:
            if re.match(rb"#!.*python", file.readline(500)):
                return True
        words = " ".join(self._words()).split()
        names = [path for path in self._files(words) if path.is_relative_to(self.tree.root)]
        return bool(names or self._settings.deploy) or any(_RUNS_THE_FOLDER.fullmatch(Path(w).name) for w in words)

    def _mentions(self, path: str) -> bool:
        pattern = re.compile(rf"(?<![\w./-]){re.escape(path)}(?![\w.-])")
        tracked = [file for file in self._grep(path) if not is_suite_file(file) and file.suffix not in _PROSE]
        keys = [file for file in self._loose if file.name.startswith(".env")]
        entries = (git_answer("ls-files", "-sz", cwd=self.tree.root) or "").split("\0")
        links = [self.tree.root / entry.partition("\t")[2] for entry in entries if entry.startswith("12")]
        leads_back = any(moved(self.tree, link) != link for link in links)
        return leads_back or any(pattern.search(line) for file in [*tracked, *keys] for line in file_lines(file))

    def _grep(self, text: str, *globs: str) -> list[Path]:
        return git_paths(self.tree.root, "grep", "-lIF", "-e", text, "--", *globs)

    def _files(self, words: list[str]) -> Iterator[Path]:
        for word in words:
            for start in (self._folder, self.tree.root):
                with suppress(OSError):
                    if (path := moved(self.tree, start / word.strip("\"';"))).is_file():
                        yield path

    def _scripts(self, *commands: list[str] | None, every_file: bool) -> str:
        """The commands, and the text of the copy's scripts that they name."""
        lines = [" ".join([Path(command[0]).name, *command[1:], command[0]]) for command in commands if command]
        files = [path for path in self._files(" ".join(lines).split()) if path.is_relative_to(self.tree.root)]
        scripts = [path for path in files if every_file or path.suffix in ("", ".sh", ".bash")]
        return "\n".join([*lines, *(line for path in scripts for line in file_lines(path) if not line.startswith("#"))])


def _dependency_kind(name: str) -> str | None:
    return next((kind for kind, (files, _) in _DEPENDENCIES.items() if re.search(f"(^|/)({files})$", name)), None)


def _ports_held(repository: Path) -> set[int]:
    """The ports of the processes that work in the repository, other than this run's own."""
    ours = {each.pid for each in [psutil.Process(), *psutil.Process().parents()]}
    ports = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid not in ours and Path(process.cwd()).is_relative_to(repository):
                ports |= {each.laddr.port for each in process.net_connections("tcp")}
    return ports


def _is_build(path: Path, started: float) -> bool:
    """Whether an ignored file or folder holds anything that may have been made from the working tree."""
    is_shared = path.name == "node_modules" or path.name.startswith(".env") or is_environment(path)
    if is_shared or _LEFTOVER.fullmatch(path.name) or is_suite_file(path) or path.parent.name == ".evalkit":
        return False
    if path.is_dir() and not path.is_symlink():
        return not is_run_folder(path) and any(_is_build(entry, started) for entry in path.iterdir())
    return modified_at(path) < started and not is_run_folder(path.parent)
