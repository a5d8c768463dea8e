"""A variant is the agent from a git ref, from the working tree with some files rewritten, or with other settings."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from evalkit.agents.fingerprint import digest, is_run_folder, listed_files
from evalkit.agents.tree import exported, give
from evalkit.agents.user_code import is_project_file
from evalkit.agents.validation import KINDS
from evalkit.integrations.connect import connect_agent
from evalkit.integrations.traces import iter_saved_traces
from evalkit.integrations.variant import variant as agent_in_copy
from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings, Suite, Tree
from evalkit.running.recording import Recording
from evalkit.running.setup import RunSetup
from evalkit.store.git import (
    commit_of,
    current_commit,
    differing_paths,
    find_commit,
    git_answer,
    repository_of,
    top_level,
    untracked_paths,
)
from evalkit.store.parsing import did_you_mean, raise_problems
from evalkit.store.run_folder import RunFolder
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.suite_guard.base_suite import suite_in

WORKING_TREE = "."


# A file's new bytes, a file or link to copy, or None to delete it.
Content = bytes | Path | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Variant:
    """One version of the agent. With only a name, it is the working tree's.

    Attributes:
        name: What reports call it. It also names the folder of its draws, so it must be unique in an experiment.
        commit: The commit to take the agent from, with its `[agent]` table.
        files: What to rewrite in a scratch copy of the working tree, by absolute path. `{}` is an unchanged copy.
        overrides: Keys of `[agent]` to replace. Those of `env` and `headers` are added to the agent's own.
        saved: The folder of a saved run, whose traces stand for the agent.
    """

    name: str
    commit: str | None = None
    files: Mapping[Path, Content] | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    saved: Path | None = None


def named_variant(name: str, suite: Suite) -> Variant:
    """What a word of the command line means: `.`, a `[variants.NAME]`, a saved run or a git ref, in that order."""
    tables = suite.settings.variants
    if name == WORKING_TREE:
        return Variant(name=name)
    if name in tables:
        overrides = dict(tables[name])
        ref = overrides.pop("ref", None)
        try:
            commit = ref and find_commit(repository_of(suite.folder), ref)
        except InputError as error:
            raise InputError(f"[variants.{name}] {error}".replace("--base", "ref")) from None
        return Variant(name=name, commit=commit, overrides=overrides)
    if RunFolder(name).saved_run.is_file():
        return Variant(name=name, saved=Path(name).absolute())
    if commit := commit_of(suite.folder, name):
        return Variant(name=name, commit=commit)
    advice = did_you_mean(name, tables) if tables else f"add a [variants.{name}] table to {SETTINGS_FILE}"
    raise InputError(f'"{name}" is not a variant, a saved run or a ref of this clone; {advice}')


@contextmanager
def set_up(variant: Variant, base: RunSetup, warn: Callable[[str], None]) -> Iterator[RunSetup]:
    """The variant's agent with the cases, checks and judge of `base`. Its copy and its workers end with the block.

    Args:
        variant: The variant.
        base: The working tree's setup.
        warn: Is told each reason why a copy may share code with the working tree.

    Raises:
        InputError: If the variant's code does not load, or cannot be run from a copy.
    """
    suite = base.suite
    with ExitStack() as stack:
        if variant.commit is None and variant.files is None:
            setup = RunSetup(suite, base.options, base.cases, stack)
            setup.judge, setup.user = base.judge, base.user
            if variant.saved:
                setup.recording = Recording([variant.saved], suite.cases, iter_saved_traces)
            else:
                settings = _overridden(suite.settings.agent, variant.overrides)
                setup.suite = _with_agent(suite, settings)
                setup.agent = connect_agent(settings, suite.agent_folder, stack, suite.settings.run, suite.folder)
            setup.check()
            yield setup
            return

        tree = stack.enter_context(_copy_of(variant, suite))
        try:
            folder, settings = _agent_in(tree, variant, suite)
            agent = agent_in_copy(tree, folder, settings, suite, stack, base.code.started, warn=warn)
            raise_problems(agent.workers.problems() if agent.workers and not agent.needs_opening else [])
        except InputError as error:
            raise InputError(*(problem.replace(f"{tree.root}/", "") for problem in error.problems)) from None
        files = {ascii(path): _digest(content) for path, content in (variant.files or {}).items()}
        setup = copy(base)
        setup.suite = _with_agent(suite, settings)
        setup.agent = replace(agent, fingerprint=lambda: fingerprint([variant.commit, files, settings]))
        info = msgspec.structs.replace(base.run.info, agent=agent.description, commit=tree.commit or None)
        setup.run = msgspec.structs.replace(base.run, info=info)
        yield setup


def changed_paths(repository: Path, commit: str) -> list[Path]:
    """Where the working tree differs from the commit, untracked files included. Keys and results are left out."""
    changed = differing_paths(repository, "--ignore-submodules", commit)
    untracked = untracked_paths(repository)
    is_result = {folder: is_run_folder(folder) for folder in {path.parent for path in untracked}}
    return sorted({*changed, *(path for path in untracked if _is_source(path) and not is_result[path.parent])})


def _is_source(path: Path) -> bool:
    is_leftover = path.suffix in (".log", ".pyc") or path.name.startswith(".env") or "node_modules" in path.parts
    return not is_leftover and is_project_file(str(path)) and (path.is_symlink() or path.is_file())


@contextmanager
def _copy_of(variant: Variant, suite: Suite) -> Iterator[Tree]:
    folder, files = suite.folder.resolve(), variant.files or {}
    root, commit = top_level(folder), variant.commit or current_commit(folder)
    if root and commit and (variant.commit or git_answer("check-ignore", SETTINGS_FILE, cwd=folder) is None):
        own = [] if variant.commit else changed_paths(root, commit)
    else:  # Git does not hold the suite, so the copy is of the nearest folder that holds all that matters.
        root, commit = Path(os.path.commonpath([folder, *(path.parent.resolve() for path in files)])), ""
        own = listed_files(root)
    with exported(root, commit) as tree:
        contents: dict[Path, Content] = {path: path if os.path.lexists(path) else None for path in own}
        contents |= {path.parent.resolve() / path.name: content for path, content in files.items()}
        # Deletions come first, since a folder may have taken the place of a file.
        for path in sorted(contents, key=lambda path: contents[path] is not None):
            _write(tree, path, contents[path])
        if not commit:
            give(tree, {*root.iterdir()} - {*contents, *(root / name for name in (".git", ".evalkit", "__pycache__"))})
        yield tree


def _write(tree: Tree, path: Path, content: Content) -> None:
    """It never writes through a link, which could lead back to the working tree."""
    if not path.is_relative_to(tree.repository):
        raise InputError(f"{path}: this file is outside the repository, so a copy cannot have another version of it")
    place = tree.root / path.relative_to(tree.repository)
    for parent in reversed(place.parents[: len(path.relative_to(tree.repository).parents) - 1]):
        if parent.is_symlink() or parent.is_file():
            if content is None:
                return
            parent.unlink()
    if place.is_dir() and not place.is_symlink():
        shutil.rmtree(place)
    place.unlink(missing_ok=True)
    if content is None or (isinstance(content, Path) and content.is_dir() and not content.is_symlink()):
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copy(content, place, follow_symlinks=False)
    else:
        place.write_bytes(content)
        if path.is_file():
            shutil.copymode(path, place)


def _agent_in(tree: Tree, variant: Variant, suite: Suite) -> tuple[Path, AgentSettings]:
    """The suite's folder in the copy, and the agent that it names. A commit from before the suite has today's."""
    folder = tree.root / suite.folder.resolve().relative_to(tree.repository)
    settings = suite.settings
    if (folder / SETTINGS_FILE).exists():
        settings = read_settings(folder / SETTINGS_FILE)
    elif moved_suite := suite_in(tree, suite):
        folder, settings = moved_suite.folder, moved_suite.settings
    folder.mkdir(parents=True, exist_ok=True)
    return folder, _overridden(settings.agent, variant.overrides)


def _overridden(settings: AgentSettings | None, overrides: Mapping[str, Any]) -> AgentSettings:
    table = msgspec.to_builtins(settings or AgentSettings())
    if overrides.keys() & KINDS:
        table = {key: value for key, value in table.items() if key not in KINDS}
    added = {key: table.get(key, {}) | overrides[key] for key in ("env", "headers") if key in overrides}
    return msgspec.convert({**table, **overrides, **added}, AgentSettings)


def _with_agent(suite: Suite, settings: AgentSettings) -> Suite:
    return replace(suite, settings=msgspec.structs.replace(suite.settings, agent=settings))


def _digest(content: Content) -> str | None:
    return digest(content) if isinstance(content, Path) else None if content is None else fingerprint(content)
