"""Hooks that take a repository's modules from another copy of it, and that note what a process of the copy uses.

A copy of this file is the `sitecustomize` of every Python that runs for that copy, whichever environment it belongs
to. So it needs only the standard library, and no recent syntax.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, source_from_cache, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

USES = "uses"  # the file beside the copy in which they are noted, if it exists


def moved(path: str, repository: str, copy: str) -> str:
    """The path's counterpart in the copy. Installed packages, and whatever is outside the repository, stay."""
    real = Path(os.path.realpath(path))
    folders = [real, *real.parents]
    if Path(repository) not in folders or Path(copy).parent in folders:
        return path
    # A link in an environment, such as its python, is known by where it lies.
    inside = [*folders[: folders.index(Path(repository))], Path(path).parent.parent]
    return path if any(map(is_environment, inside)) else str(copy / real.relative_to(repository))


def is_environment(folder: Path) -> bool:
    marks = (folder / "pyvenv.cfg", folder / "conda-meta")
    return folder.name == "site-packages" or any(os.access(mark, os.F_OK) for mark in marks)


class Redirect:
    """A finder that asks the others, those of editable installs among them, and moves what they find."""

    def __init__(self, repository: str, copy: str) -> None:
        self._places = repository, copy

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "evalkit":
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None:
            return None
        if spec.has_location and spec.origin and (origin := moved(spec.origin, *self._places)) != spec.origin:
            if not Path(origin).exists():
                raise ModuleNotFoundError(f"No module named {name!r} in this copy of the repository", name=name)
            return spec_from_file_location(name, origin)
        folders = list(spec.submodule_search_locations or ())
        if (theirs := [moved(folder, *self._places) for folder in folders]) != folders:
            spec.submodule_search_locations = theirs
        return spec


class Watcher:
    """An audit hook that notes each file that is read or written, and each local port that is called."""

    def __init__(self, log: str) -> None:
        self._log = log
        self._noted: set[str] = set()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "sqlite3.connect", "socket.connect") or str(arguments[0]) == self._log:
            return
        with suppress(OSError, TypeError, ValueError, IndexError):  # What is opened may be no path at all.
            if event == "socket.connect":
                if arguments[1][0] in ("localhost", "127.0.0.1", "::1"):
                    self._note(f"connect {arguments[1][1]}")
                return
            path = os.fsdecode(arguments[event == "os.rename"])
            if event == "sqlite3.connect" and path.startswith("file:"):
                path = path[len("file:") :].partition("?")[0]
            elif path.endswith(".pyc"):
                path = source_from_cache(path)
            is_written = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_read = event == "sqlite3.connect" or (event == "open" and not arguments[2] & os.O_WRONLY)
            for kind in ["read"] * is_read + ["write"] * bool(is_written):
                self._note(f"{kind} {os.path.realpath(path)}")

    def _note(self, use: str) -> None:
        if use not in self._noted:
            self._noted.add(use)
            with Path(self._log).open("ab") as file:
                file.write(os.fsencode(use) + b"\0")


def install(repository: str, copy: str) -> None:
    """Redirect this process, and then run the `sitecustomize` that this one hides."""
    sys.path[:] = [moved(entry, repository, copy) for entry in sys.path if Path(entry) != Path(__file__).parent]
    sys.meta_path.insert(0, Redirect(repository, copy))
    if (log := Path(copy).with_name(USES)).exists():
        sys.addaudithook(Watcher(str(log)))
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
