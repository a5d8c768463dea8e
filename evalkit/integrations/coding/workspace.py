"""A fresh copy of the repository for each draw, and what the draw changed in it."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from evalkit.integrations.coding import snapshots
from evalkit.integrations.coding.repository import Repository
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    """`copy` is where the agent works, and `config` an empty folder for its own settings and state."""

    copy: Path
    config: Path
    _start: Path
    _repository: Repository
    _threads: Executor

    async def added_lines(self) -> dict[str, str]:
        """Against a git folder of our own, so that it does not matter what the agent commits or resets."""
        return await _on(self._threads, snapshots.added_lines, self.copy, self._start)

    async def start_here(self) -> None:
        """Makes what is in the copy now no change of the agent's."""
        await _on(self._threads, snapshots.commit_again, self.copy, self._start)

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
    """Copies come from one snapshot, so an edit made during a run reaches none of its draws."""

    def __init__(self, repository: Repository, scratch: Path, threads: Executor) -> None:
        self._repository, self._scratch, self._threads = repository, scratch, threads
        self._snapshot = scratch / "snapshot"
        repository.copy_to(self._snapshot)
        snapshots.commit_all(self._snapshot, scratch / "objects")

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
