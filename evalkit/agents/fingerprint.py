"""Snapshots of the files that an agent may be made of, and what changed between two of them.

Nobody can tell which files a program reads, so a snapshot holds all of the project, whatever the suffix. It leaves
out the suite's own files, whose meaning is compared elsewhere, and the results of runs.
"""

import hashlib
import inspect
import os
import re
import socket
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalkit.agents.user_code import LIBRARY_FOLDERS, UserFunction, is_project_file
from evalkit.records.base import fingerprint
from evalkit.records.run import Snapshot
from evalkit.records.settings import AgentSettings
from evalkit.store.git import git_answer, git_paths, top_level, untracked_paths
from evalkit.store.run_folder import is_ours
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import RULES_FILES, SUITE_NAMES

_SUITE_NAMES = frozenset(
    {*SUITE_NAMES, "cases.jsonl", "evalkit.schema.json", "case.schema.json"}
    | {"gate.ipynb", "author_cases.ipynb", "judge_noise.ipynb", "trends.ipynb", "compare.ipynb"}
)
_RESULTS = ("run.json", "traces.jsonl", "report.html", "compare.json", "blame.json", "mutate.json")
_IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from|import)[ \t]+([\w.]+(?:, *[\w.]+)*)", re.MULTILINE)
_LARGEST_HASHED = 2**26


def function_fingerprint(function: Callable[..., Any]) -> str:
    code = UserFunction(function, "agent").name
    with suppress(TypeError, OSError):
        code = inspect.getsource(getattr(function, "func", function))
    return fingerprint(code)


def snapshot(settings: AgentSettings, folder: Path) -> Snapshot:
    """What git tracks or would add, and all that lies in the suite, beside a named file or in an imported package."""
    folder = folder.resolve()
    blobs = {path: blob for root in _repositories(settings, folder) for path, blob in _tracked(root).items()}
    tracked = {name: blobs[path] or digest(path) for name, path in _named(blobs, folder).items()}
    return Snapshot(
        checkout=fingerprint([socket.gethostname(), ascii(folder)]),
        tracked={name: value for name, value in tracked.items() if value},
        untracked={name: digest(folder / name) for name in untracked_names(settings, folder, tracked)},
    )


def untracked_names(settings: AgentSettings, folder: Path, tracked: Container[str]) -> list[str]:
    """The files of a snapshot that git does not track."""
    folder = folder.resolve()
    files = _own_files(settings, folder)
    files |= _imported_files(settings, folder, files)
    files |= {path for root in _repositories(settings, folder) for path in _untracked(root)}
    others = {name: path for name, path in _named(files, folder).items() if name not in tracked}
    # An empty file or a log is most often where the shell sends this very run's output.
    return [name for name, path in others.items() if path.suffix != ".log" and path.is_file() and path.stat().st_size]


def changed_files(before: Snapshot, now: Snapshot, folder: Path) -> list[str]:
    """The files that differ, less those that the earlier run wrote itself."""
    old, new = before.tracked | before.untracked, now.tracked | now.untracked
    written, is_here = set(before.written), before.checkout == now.checkout
    # Reports and downloads come and go beside the suite and at the top, and outputs beside other outputs.
    top = os.path.relpath(top_level(folder.resolve()) or folder.resolve(), folder.resolve())
    busy = {Path(), Path(top), *(Path(name).parent for name in written)}

    def counts(name: str) -> bool:
        if name in before.tracked or (name in now.tracked and (before.tracked or is_here)):
            return old.get(name) != (new.get(name) or digest(folder / name))
        if name in old and name in new:
            return is_here or not before.tracked  # What git does not hold differs from machine to machine.
        return is_here and (name.endswith(".py") or Path(name).parent not in busy)

    return sorted(name for name in old | new if old.get(name) != new.get(name) and name not in written and counts(name))


def digest(path: Path) -> str:
    """The start of git's name for a file's content, a hash of a folder's list of names, or "" if it is neither."""
    with suppress(OSError):
        if path.is_dir():
            return fingerprint(sorted(printable(each.name) for each in path.iterdir() if _is_plain_name(each.name)))
        if (stat := path.stat()).st_size > _LARGEST_HASHED:
            return fingerprint([stat.st_size, stat.st_mtime_ns])
        if path.is_file():
            return hashlib.sha1(b"blob %d\0%s" % (stat.st_size, path.read_bytes())).hexdigest()[:16]
    return ""


def modified_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def printable(name: str) -> str:
    return name.replace(os.sep, "/").encode(errors="backslashreplace").decode()


def file_lines(path: Path) -> list[str]:
    """A file's content for comparing, whatever its line endings. A missing file is an empty one."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    except OSError:
        return []


def listed_files(root: Path) -> list[Path]:
    """The files that git tracks or would add. Without git, all but the hidden and the installed ones."""
    return [*git_paths(root, "ls-files"), *_untracked(root)]


def is_suite_file(path: Path) -> bool:
    """Whether it holds a suite's cases, rules or records, and so is no part of an agent or a check."""
    if not _SUITE_NAMES.isdisjoint(path.parts[-2:]):
        folder = path.parent if path.name in _SUITE_NAMES else path.parent.parent
        if path.name == SETTINGS_FILE or (folder / SETTINGS_FILE).exists():
            return True
    return path.suffix == ".jsonl" and is_ours(path)


def is_run_folder(folder: Path) -> bool:
    has_results = (folder / "verdict.json").exists() or any(is_ours(folder / name) for name in _RESULTS)
    return has_results and not any((folder / name).exists() for name in (SETTINGS_FILE, ".git"))


def agent_words(settings: AgentSettings) -> list[str]:
    """The words of `[agent]` that may name its code."""
    commands = (settings.command, settings.serve, settings.deploy)
    return [*filter(None, [settings.python]), *(word for command in commands for word in command or ())]


def _repositories(settings: AgentSettings, folder: Path) -> set[Path]:
    top = top_level(folder) or folder
    return {top, (folder / settings.repository).resolve()} if settings.repository else {top}


def _named(files: Iterable[Path], folder: Path) -> dict[str, Path]:
    @cache
    def prefix(parent: str) -> str | None:
        return None if is_run_folder(Path(parent)) else f"{os.path.relpath(parent, folder)}/".removeprefix("./")

    named = {}
    for path in files:
        parent, name = os.path.split(path)
        if (start := prefix(parent)) is not None and not is_suite_file(path):
            named[printable(start + name)] = path
    return dict(sorted(named.items()))


def _untracked(root: Path) -> Iterator[Path]:
    if not (root / ".git").exists():
        yield from _files_in(root)
        return
    for path in untracked_paths(root):
        name = path.relative_to(root)
        if is_project_file(str(path)) and (all(map(_is_plain_name, name.parts)) or str(name).startswith(RULES_FILES)):
            yield path


def _tracked(root: Path) -> dict[Path, str]:
    """Git's name for each file that is as git has it, which spares reading them. The others have none."""
    entries = [line.split("\t", 1) for line in (git_answer("ls-files", "-sz", cwd=root) or "").split("\0") if line]
    blobs = {root / name: "" if about.startswith("12") else about.split()[1][:16] for about, name in entries}
    for about, name in entries:
        if about.startswith("16") and (root / name / ".git").exists():  # A submodule.
            blobs |= _tracked(root / name)
    edited = git_paths(root, "ls-files", "--modified") if blobs else []
    return blobs | dict.fromkeys(edited, "")


def _own_files(settings: AgentSettings, folder: Path) -> set[Path]:
    """Those in the suite, and beside any file that the settings name."""
    named = _named_files(settings, folder)
    # What lies beside a file named by its absolute path may be anything, such as all of /tmp.
    roots = {folder, *((folder / path).resolve().parent for path in named if not path.is_absolute())}
    files = {(folder / path).resolve() for path in named}
    return files | {path for root in roots if is_project_file(str(root)) for path in _files_in(root)}


def _named_files(settings: AgentSettings, folder: Path) -> list[Path]:
    """As they are written. A file with no suffix and an absolute path is an interpreter or a tool."""
    words = [word.partition(":")[0] for word in agent_words(settings)]
    paths = [Path(word) for word in words if re.fullmatch(r"[\w./][\w./ -]{0,200}", word)]
    paths = [path for path in paths if not path.name.startswith("python") and (path.suffix or not path.is_absolute())]
    return [path for path in paths if (folder / path).is_file()]


def _files_in(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = filter(_is_plain_name, folders)
        yield from (Path(parent, name) for name in names if _is_plain_name(name))


def _is_plain_name(name: str) -> bool:
    return not name.startswith(".") and name not in ("node_modules", "__pycache__")


def _imported_files(settings: AgentSettings, folder: Path, files: Iterable[Path]) -> set[Path]:
    """The packages that these files import, and those import in turn, unless they are installed copies."""
    roots = [folder / entry for entry in settings.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    # Where a script is likely to add to its own import path, or says that it does.
    roots += [folder.parent, *((folder / path).parent for path in _named_files(settings, folder))]
    roots += [root for path in files for root in _added_to_path(path)]
    waiting = {name for path in files for name in _imports_in(path)}
    waiting |= {re.split("[.:]", word)[0] for word in agent_words(settings)}
    seen = {"evalkit", "__main__", *sys.stdlib_module_names}
    sources: set[Path] = set()
    while waiting := set(filter(str.isidentifier, waiting - seen)):
        seen.add(name := waiting.pop())
        for place in _places_of(name, roots):
            if LIBRARY_FOLDERS.isdisjoint(place.parts):
                found = {*_files_in(place)} if place.is_dir() else {place}
                waiting |= {imported for path in found - sources for imported in _imports_in(path)}
                sources |= found
    return sources


def _imports_in(path: Path) -> Iterator[str]:
    for names in _IMPORT.findall(_source(path)):
        yield from (name.strip().partition(".")[0] for name in names.split(","))


def _added_to_path(path: Path) -> Iterator[Path]:
    """The folders that a file's lines about `sys.path` may mean, read from the strings in them."""
    for line in re.findall(r"sys\.path\b.*", _source(path)):
        parts = re.findall(r"""["']([\w./ -]{1,200})["']""", line)
        yield from (start.joinpath(*parts) for start in path.parents[:3])


def _source(path: Path) -> str:
    return "\n".join(file_lines(path)) if path.suffix == ".py" else ""


def _places_of(module: str, roots: list[Path]) -> list[Path]:
    places = [root / name for root in roots for name in (module, f"{module}.py")]
    with suppress(ValueError):  # It has been loaded, but not by an import.
        if spec := find_spec(module):
            places += map(Path, spec.submodule_search_locations or [spec.origin or module])
    return [place.resolve() for place in places if place.exists()]
