"""A coding agent may see the working tree as it stands, less what git ignores and less the suite."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from evalkit.records.settings import AgentSettings
from evalkit.store.files import packaged
from evalkit.store.git import git, top_level
from evalkit.store.run_folder import RunFolder
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import (
    SUITE_NAMES,
    read_suite,
    repository_root,
)

WITHOUT_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "evalkit",
    "GIT_AUTHOR_EMAIL": "evalkit@localhost",
    "GIT_COMMITTER_NAME": "evalkit",
    "GIT_COMMITTER_EMAIL": "evalkit@localhost",
}


class Repository:
    """The files that each copy gets, relative to `root`. Making one asks git, so it blocks."""

    def __init__(self, settings: AgentSettings, folder: Path) -> None:
        self.suite = folder.resolve()
        self.root = repository_root(settings, folder)
        paths = _working_tree(self.root)
        hidden = {*_suite_paths(self.suite), *_output_folders(paths)} - {self.root, *self.root.parents}
        self._hidden = tuple(f"{path}/" for path in hidden)
        self.files = {path.relative_to(self.root) for path in paths if self._is_shown(path)}

    def copy_to(self, destination: Path) -> None:
        destination.mkdir()
        for name in self.files:
            source, copy = self.root / name, destination / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            target = _target(source) if source.is_symlink() else source
            # No link may lead out of the copy, or a draw could write through it.
            if target != source and target.is_relative_to(self.root):
                copy.symlink_to(os.path.relpath(target, source.parent))
            elif target.is_file():
                shutil.copy(target, copy)

    def is_hidden(self, path: Path) -> bool:
        return f"{path}/".startswith(self._hidden)

    def _is_shown(self, path: Path) -> bool:
        return not (self.is_hidden(path) or (path.is_symlink() and self.is_hidden(_target(path))))


def unignored_files(folder: Path, git_dir: Path | None = None) -> Iterator[Path]:
    """Every file and symlink under `folder` that git tracks or would add, those of submodules included."""
    env = {"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(folder)} if git_dir else {}
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=folder, env=env)
    real = cache(os.path.realpath)
    for name in dict.fromkeys(os.fsdecode(names).split("\0")[:-1]):
        path = folder / name
        if real(parent := str(path.parent)) != parent:
            continue  # Tracked, but its folder has since become a symlink.
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from unignored_files(path)


def init_git(folder: Path) -> Path:
    git("init", "--quiet", "--template=", "--initial-branch=main", cwd=folder, env=WITHOUT_USER_CONFIG)
    return folder / ".git"


def _is_ignored(folder: Path) -> bool:
    return git("ls-files", "--others", "--ignored", "--exclude-standard", "--directory", cwd=folder) == b"./\n"


def _working_tree(root: Path) -> list[Path]:
    if (root / ".git").exists() or (top_level(root) and not _is_ignored(root)):
        return list(unignored_files(root))
    with tempfile.TemporaryDirectory(prefix="evalkit-") as empty:
        return list(unignored_files(root, init_git(Path(empty))))


def _suite_paths(folder: Path) -> Iterator[Path]:
    """The folder itself, and its files one by one, for when it is the repository's root or they lie outside it."""
    if not (folder / SETTINGS_FILE).exists():
        return
    suite = read_suite(folder)
    settings = suite.settings
    functions = [function for case in suite.cases for asserts in case.all_asserts for function in asserts.python]
    functions += [settings.judge.python] if settings.judge and settings.judge.python else []
    names = [".", ".evalkit", *SUITE_NAMES, settings.cases, settings.labels or ".", *map(_module_file, functions)]
    names += [notebook.name for notebook in packaged("notebooks").glob("*.ipynb")]
    yield from (_target(folder / name) for name in names)


def _module_file(function: str) -> str:
    source = function.rpartition(":")[0]
    return source if source.endswith(".py") else f"{source.replace('.', '/')}.py"


def _output_folders(paths: list[Path]) -> Iterator[Path]:
    """An earlier run's results say what each case expects."""
    for run in map(RunFolder, {path.parent for path in paths}):
        if run.traces.exists() and (run.verdict.exists() or run.saved_run.exists()):
            yield run.path


def _target(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))
