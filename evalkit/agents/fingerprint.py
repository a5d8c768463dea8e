"""Telling whether an agent or a check has changed."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalkit.agents.user_code import UserFunction
from evalkit.records.base import fingerprint
from evalkit.records.settings import AgentSettings
from evalkit.store.git import git_answer

CODE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".go", ".rs", ".java", ".cs", ".rb", ".sh"}
SOURCE_SUFFIXES = CODE_SUFFIXES | {".md", ".txt", ".prompt", ".j2", ".jinja", ".json", ".yaml", ".yml", ".toml"}
NOT_THE_AGENT = frozenset({"evalkit.toml", "baseline.json", "baseline-additions", "node_modules", "__pycache__"})
IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from|import)[ \t]+([\w.]+(?:, *[\w.]+)*)", re.MULTILINE)
WRITTEN_AS_IT_RUNS = re.compile(r"(?<![a-z])(logs?|calls|count|counter|cache)\.(txt|json)$")


def function_fingerprint(function: Callable[..., Any]) -> str:
    code = UserFunction(function, "agent").name
    with suppress(TypeError, OSError):
        code = inspect.getsource(getattr(function, "func", function))
    return fingerprint(code)


def agent_fingerprint(settings: AgentSettings, folder: Path, copied: set[Path] | None = None) -> str:
    """Changes when the agent may have: with its own files, its repository's sources, or the code that it imports.

    A coding agent is only what it is given, which is the `copied` files.
    """
    folder = folder.resolve()
    if copied is not None:
        named = {(folder / path).resolve() for path in _named_files(settings, folder)}
        return fingerprint([settings, _digests(named | copied, folder)])
    own = _own_files(settings, folder)
    others = [*_tracked_sources(folder), *_imported_sources(settings, folder, own)]
    return fingerprint([settings, _digests(own, folder), sorted({_digest(path) for path in set(others) - own})])


def code_fingerprint(reference: str, folder: Path) -> str:
    """Changes when the function that the reference names may have."""
    return fingerprint(_digests(_sources_in(folder.resolve()), folder.resolve()))


def checkout_fingerprint(settings: AgentSettings, folder: Path) -> str:
    """The same on any machine with the agent's own files, whatever its import path and with or without git."""
    return fingerprint([settings, _digests(_own_files(settings, folder.resolve()), folder.resolve())])


def _own_files(settings: AgentSettings, folder: Path) -> set[Path]:
    """The sources in the suite and beside any file the settings name."""
    named = _named_files(settings, folder)
    files = {(folder / path).resolve() for path in named}
    # What lies beside a file named by its absolute path may be anything, such as all of /tmp.
    roots = {folder, *((folder / path).resolve().parent for path in named if not path.is_absolute())}
    return files | {path for root in roots for path in _sources_in(root)}


def _words(settings: AgentSettings) -> list[str]:
    commands = (settings.command, settings.serve, settings.deploy)
    return [(settings.python or "").rpartition(":")[0], *(word for command in commands for word in command or ())]


def _named_files(settings: AgentSettings, folder: Path) -> list[Path]:
    """As they are written. A file with no suffix and an absolute path is an interpreter or a tool."""
    paths = [Path(word) for word in _words(settings) if re.fullmatch(r"[\w./][\w./ -]{0,200}", word)]
    sources = [path for path in paths if path.suffix in SOURCE_SUFFIXES or not (path.suffix or path.is_absolute())]
    return [path for path in sources if (folder / path).is_file()]


def _sources_in(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        is_output = Path(parent) != root and not {"verdict.json", "traces.jsonl"}.isdisjoint(names)
        if is_output or "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in NOT_THE_AGENT]
        yield from filter(_is_source, (Path(parent, name) for name in names))


def _is_source(path: Path) -> bool:
    return path.suffix in SOURCE_SUFFIXES and not (path.name in NOT_THE_AGENT or WRITTEN_AS_IT_RUNS.search(path.name))


def _tracked_sources(folder: Path) -> Iterator[Path]:
    names = git_answer("ls-files", "-z", "--", ":/", cwd=folder) or ""
    return filter(_is_source, (Path(os.path.normpath(folder / name)) for name in names.split("\0")))


def _imported_sources(settings: AgentSettings, folder: Path, files: Iterable[Path]) -> set[Path]:
    """The packages that these files import, and those import in turn, unless they are installed copies."""
    roots = [folder / entry for entry in settings.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    # Where a script is likely to add to its own import path, which cannot be seen from here.
    roots += [folder.parent, *((folder / path).parent for path in _named_files(settings, folder))]
    waiting = {name for path in files for name in _imports_in(path)}
    waiting |= {re.split("[.:]", word)[0] for word in _words(settings)}
    seen = {"evalkit", "__main__", *sys.stdlib_module_names}
    sources: set[Path] = set()
    while waiting := set(filter(str.isidentifier, waiting - seen)):
        seen.add(name := waiting.pop())
        for place in _places_of(name, roots):
            if {"site-packages", "dist-packages"}.isdisjoint(place.parts):
                found = {*_sources_in(place)} if place.is_dir() else {place}
                waiting |= {imported for path in found - sources for imported in _imports_in(path)}
                sources |= found
    return sources


def _imports_in(path: Path) -> Iterator[str]:
    with suppress(OSError):
        for names in IMPORT.findall(path.read_text(errors="replace")) if path.suffix == ".py" else ():
            yield from (name.strip().partition(".")[0] for name in names.split(","))


def _places_of(module: str, roots: list[Path]) -> list[Path]:
    places = [root / name for root in roots for name in (module, f"{module}.py")]
    with suppress(ValueError):  # It has been loaded, but not by an import.
        if spec := find_spec(module):
            places += map(Path, spec.submodule_search_locations or [spec.origin or module])
    return [place.resolve() for place in places if place.exists()]


def _digests(files: Iterable[Path], folder: Path) -> dict[str, str]:
    return {ascii(os.path.relpath(path, folder)): _digest(path) for path in files}


def _digest(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
