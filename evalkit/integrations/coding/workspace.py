"""A workspace is a fresh copy of the repository for one draw. git tells what the draw changed in it."""

import ast
import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from evalkit.integrations.coding.repository import WITHOUT_USER_CONFIG, Repository, init_git, unignored_files
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.store.git import git

T = TypeVar("T")

_COMMIT = ("-c", "maintenance.auto=false", "commit", "--quiet", "--allow-empty", "--message=Start")


@dataclass(frozen=True)
class Workspace:
    """One draw's folders. The agent works in `copy`, and keeps its own settings and state in `config`."""

    copy: Path
    config: Path
    _start: Path
    _repository: Repository
    _threads: Executor

    async def added_lines(self) -> dict[str, str]:
        """Against a git folder of our own, so that it does not matter what the agent commits or resets."""
        return await _on(self._threads, _added_lines, self.copy, self._start)

    async def start_here(self) -> None:
        """Makes what is in the copy now no change of the agent's."""
        await _on(self._threads, _commit_again, self.copy, self._start)

    def locate(self, argv: Sequence[str], base_suite: Path | None = None) -> list[str]:
        """`argv` for running in the copy. A file that it names from the suite's folder is still found.

        Where `base_suite` has such a file too, that version is taken.
        """
        return [self._locate(word, base_suite, is_program=index == 0) for index, word in enumerate(argv)]

    def _locate(self, word: str, base_suite: Path | None, *, is_program: bool) -> str:
        repository = self._repository
        path = Path(os.path.normpath(repository.suite / word))
        name = Path(os.path.relpath(path, repository.root))
        is_ours = "/" in word if is_program else repository.is_hidden(path) or not path.is_relative_to(repository.root)
        if Path(word) in repository.files or Path(word).is_absolute():
            return word
        if name in repository.files:
            return str(self.copy / name)
        versions = [base_suite / word, path] if base_suite else [path]
        return next((os.path.normpath(version) for version in versions if is_ours and _is_file(version)), word)


class Workspaces:
    """The source of a run's workspaces. All come from one snapshot, so an edit during the run reaches none."""

    def __init__(self, repository: Repository, scratch: Path, threads: Executor) -> None:
        self._repository, self._scratch, self._threads = repository, scratch, threads
        self._snapshot = scratch / "snapshot"
        repository.copy_to(self._snapshot)
        _commit_all(self._snapshot, scratch / "objects")

    @asynccontextmanager
    async def fresh(self) -> AsyncIterator[Workspace]:
        folder = TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)
        try:
            yield await _on(self._threads, self._fill, Path(folder.name))
        finally:
            await _on(self._threads, folder.cleanup)

    def _fill(self, folder: Path) -> Workspace:
        copy = shutil.copytree(self._snapshot, folder / "work" / self._repository.root.name, symlinks=True)
        start = shutil.copytree(self._snapshot / ".git", folder / "start.git")
        (folder / "config").mkdir()
        return Workspace(copy, folder / "config", start, self._repository, self._threads)


@asynccontextmanager
async def open_workspaces(settings: AgentSettings, folder: Path) -> AsyncIterator[Workspaces]:
    # The threads end before the folder goes, so that a cancelled draw cannot leave half a copy behind.
    with TemporaryDirectory(prefix="evalkit-", ignore_cleanup_errors=True) as scratch, ThreadPoolExecutor() as threads:
        repository = await _on(threads, Repository, settings, folder)
        yield await _on(threads, Workspaces, repository, Path(scratch).resolve(), threads)


async def _on(threads: Executor, function: Callable[..., T], *args: Any) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, function, *args)
    except OSError as error:
        raise Unavailable(f"the repository's copy could not be made or read: {error}", retry=False) from None


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # An argument too long to be a name, such as a script.
        return False


def _commit_all(folder: Path, objects: Path) -> None:
    """Makes `folder` a repository of one commit. Its objects go to `objects`, so that copies share them."""
    git_dir = init_git(folder)
    objects.mkdir()
    (git_dir / "objects/info/alternates").write_bytes(os.fsencode(objects))
    (git_dir / "info").mkdir()
    (git_dir / "info/attributes").write_text("* !diff\n")  # A `-diff` attribute must not hide lines from the checks.
    env = {**WITHOUT_USER_CONFIG, "GIT_OBJECT_DIRECTORY": str(objects)}
    git("add", "--all", "--force", cwd=folder, env=env)
    git(*_COMMIT, cwd=folder, env=env)


def _commit_again(folder: Path, git_dir: Path) -> None:
    git(*_COMMIT, cwd=folder, env=_stage(folder, git_dir))


def _added_lines(folder: Path, git_dir: Path) -> dict[str, str]:
    """Each path that differs from `git_dir`'s commit, and the lines it gained. A moved file gains none."""
    env = _stage(folder, git_dir)
    changed = git("diff", "--cached", "--name-only", "--no-renames", "-z", cwd=folder, env=env)
    options = ["--unified=0", "--find-renames", "--ignore-cr-at-eol", "--no-prefix", "--output-indicator-new=>"]
    added = _read_patch(git("diff", "--cached", *options, cwd=folder, env=env).split(b"\n"))
    return {
        name.decode(errors="replace"): b"\n".join(added.get(name, [])).decode(errors="replace")
        for name in changed.split(b"\0")[:-1]
    }


def _stage(folder: Path, git_dir: Path) -> dict[str, str]:
    """Like `git add --all`, which would skip the files of a repository that the agent made inside this one."""
    env = {**WITHOUT_USER_CONFIG, "GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(folder)}
    names = b"".join(os.fsencode(path.relative_to(folder)) + b"\0" for path in unignored_files(folder, git_dir))
    git("read-tree", "--empty", cwd=folder, env=env)
    git("update-index", "--add", "-z", "--stdin", cwd=folder, env=env, stdin=names)
    return env


def _read_patch(lines: Iterable[bytes]) -> dict[bytes, list[bytes]]:
    added: dict[bytes, list[bytes]] = {}
    name = b""
    for line in lines:
        if line.startswith(b"+++ "):
            name = line.removeprefix(b"+++ ").removesuffix(b"\t")
            if name.startswith(b'"'):
                name = ast.literal_eval("b" + name.decode())  # git quotes unusual names as C does.
        elif line.startswith(b">"):
            added.setdefault(name, []).append(line[1:].removesuffix(b"\r"))
    return added
