"""Loading a user's agent, judge or check from "file.py:function"."""

import importlib
import sys
import traceback
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit.records.base import fingerprint
from evalkit.records.errors import InputError
from evalkit.store.parsing import did_you_mean

_modules: dict[Path, ModuleType] = {}
_neighbours: dict[str, Path] = {}


def load_function(reference: str, folder: Path) -> Callable[..., Any]:
    """Load "file.py:function", relative to the folder, or "package.module:function"."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f'"{reference}" does not name a function; write it as "file.py:function"')
    if source.endswith(".py") and not (folder / source).is_file():
        raise InputError(f'"{reference}": there is no file {folder / source}; paths are relative to evalkit.toml')
    try:
        module = _load_clear_of_a_running_loop(source, folder.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f'"{reference}" cannot be imported: {describe_exception(error)}; fix that first') from None
    try:
        function: Callable[..., Any] = attrgetter(name)(module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f'"{reference}": {source} has no "{name}"; {did_you_mean(name, functions)}') from None
    if not callable(function):
        raise InputError(f'"{reference}" is a {type(function).__name__}; name a function')
    return function


def forget_user_code() -> None:
    """Make the next load read the files again: in a notebook, they may have been edited since the last run."""
    _modules.clear()
    _forget_neighbours(keep=None)


def describe_exception(error: BaseException) -> str:
    """One line: the exception, and where it was raised."""
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def _load_clear_of_a_running_loop(source: str, folder: Path) -> ModuleType:
    """A module that calls `asyncio.run` as it loads must work in a notebook too, whose own loop is running."""
    try:
        return _load_module(source, folder)
    except RuntimeError as error:
        if "running" not in str(error) or "event loop" not in str(error):
            raise
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_load_module, source, folder).result()


def _load_module(source: str, folder: Path) -> ModuleType:
    path = (folder / source).resolve()
    if path in _modules:
        return _modules[path]
    # A base commit's check code and the change's agent may each import a neighbour of the same name.
    _forget_neighbours(keep=folder)
    top = _import_root(path, folder)
    roots = list(dict.fromkeys(map(str, [path.parent, folder, top])))
    sys.path[:] = [*roots, *(entry for entry in sys.path if entry not in roots)]
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        _modules[path] = _run_file(path, top) if source.endswith(".py") else importlib.import_module(source)
    finally:
        _neighbours.update({name: folder for name in sys.modules.keys() - before if _is_found_in(name, roots)})
    return _modules[path]


def _import_root(path: Path, folder: Path) -> Path:
    """The folder that holds the file's outermost package. One beside or below the suite needs no `__init__.py`."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root.parent if root == path.parent and not folder.is_relative_to(root) else root


def _run_file(path: Path, root: Path) -> ModuleType:
    """Compiled from source: cached bytecode misses an edit of the same size within the same second."""
    name = path.stem if path.stem not in {*sys.modules, *sys.stdlib_module_names} else f"suite_{fingerprint(str(path))}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = ".".join(path.parent.relative_to(root).parts)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _is_found_in(name: str, roots: list[str]) -> bool:
    module = vars(sys.modules[name]) if isinstance(sys.modules[name], ModuleType) else {}
    places = [str(place) for place in (module.get("__file__"), *module.get("__path__", ())) if place]
    top = name.partition(".")[0]
    return top != "evalkit" and any(place.startswith(str(Path(root, top))) for place in places for root in roots)


def _forget_neighbours(*, keep: Path | None) -> None:
    for name in [name for name, folder in _neighbours.items() if folder != keep]:
        del _neighbours[name]
        sys.modules.pop(name, None)
