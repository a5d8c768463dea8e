"""An import hook that takes a repository's modules from another copy of it.

A copy of this file is the `sitecustomize` of every Python that runs for that copy, whichever environment it belongs
to. So it needs only the standard library, and no recent syntax.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType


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


def install(repository: str, copy: str) -> None:
    """Redirect this process, and then run the `sitecustomize` that this one hides."""
    sys.path[:] = [moved(entry, repository, copy) for entry in sys.path if Path(entry) != Path(__file__).parent]
    sys.meta_path.insert(0, Redirect(repository, copy))
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
