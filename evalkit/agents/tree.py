"""Another copy of the repository, and how a process is made to use that copy and not the working tree."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from evalkit.agents import redirect
from evalkit.agents.fingerprint import is_suite_file, modified_at
from evalkit.agents.workers import Workers
from evalkit.records.errors import InputError
from evalkit.records.settings import Tree
from evalkit.store.git import (
    differing_paths,
    git,
    git_answer,
    git_paths,
    inherited_environment,
)
from evalkit.store.suite import RUBRICS_FOLDER

SCRATCH_PREFIX = "evalkit-base-"
MAX_GIVEN_BYTES = 2 << 30
_SITE = "site"
_WEIGHTS = (".gguf", ".safetensors", ".onnx", ".pt", ".pth", ".ckpt")


@contextmanager
def exported(repository: Path, commit: str) -> Iterator[Tree]:
    """The whole tree, since a suite may name files outside its folder. `git archive` would obey `export-ignore`.

    With no commit the copy is empty, for the caller to fill, and `repository` may be any folder.
    """
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve() / "tree"
        # It is a repository too, with borrowed objects, for code that asks git where the top is.
        git("init", "--quiet", "--template=", str(root), cwd=repository)
        if commit:
            _check_out(repository, commit, root)
        hook = f"{Path(redirect.__file__).read_text()}\ninstall({str(repository)!a}, {str(root)!a})\n"
        root.with_name(_SITE).mkdir()
        (root.with_name(_SITE) / "sitecustomize.py").write_text(hook)
        yield Tree(repository, commit, root)


def _check_out(repository: Path, commit: str, root: Path) -> None:
    objects = repository / (git_answer("rev-parse", "--git-path", "objects", cwd=repository) or "")
    (root / ".git/objects/info/alternates").write_bytes(os.fsencode(objects))
    (root / ".git/HEAD").write_text(commit)
    # Git LFS would download every large file of the repository, and in CI has no token to do it with.
    env = {"GIT_INDEX_FILE": str(root / ".git/index"), "GIT_LFS_SKIP_SMUDGE": "1"}
    git("read-tree", "--no-sparse-checkout", commit, cwd=repository, env=env)
    git("checkout-index", "--all", f"--prefix={root}/", cwd=repository, env=env)


def moved(tree: Tree, path: Path | str) -> Path:
    """Where the copy has a path of the working tree."""
    return Path(redirect.moved(str(Path(path).absolute()), str(tree.repository), str(tree.root)))


def moved_text(tree: Tree, text: str) -> str:
    """The text with each absolute path into the working tree aimed at the copy."""
    absolute = rf"""(?<![\w./}}-])({re.escape(str(tree.repository))}|/(?!/))[^\s:;,"']*"""
    return re.sub(absolute, lambda path: redirect.moved(path[0], str(tree.repository), str(tree.root)), text)


def variables(tree: Tree, own: Mapping[str, str]) -> dict[str, str]:
    """The variables that a process of the copy needs changed, given those that its settings add."""
    inherited = {name: value for name, value in inherited_environment().items() if name not in ("PWD", "OLDPWD")}
    changed = {name: theirs for name, value in inherited.items() if (theirs := moved_text(tree, value)) != value}
    for name, value in own.items():
        changed[name] = moved_text(tree, re.sub(r"\$\{(\w+)}", lambda used: changed.get(used[1], used[0]), value))
    path = changed.get("PYTHONPATH", inherited.get("PYTHONPATH"))
    return changed | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tree.root.with_name(_SITE)), path]))}


def confine(workers: Workers, tree: Tree) -> None:
    """Make a pool that has not started work in the copy and import from it. It also needs the copy's `variables`."""
    workers.cwd = moved(tree, workers.cwd)
    workers.cwd.mkdir(parents=True, exist_ok=True)
    sources = [folder for project in installed_copies(tree.repository) for folder in (project / "src", project)]
    workers.path = [str(moved(tree, entry)) for entry in [*sources, *map(Path, sys.path)]]


def installed_copies(repository: Path, sites: Iterable[Path] = ()) -> Iterator[Path]:
    """The folders and wheels of the working tree that were installed as copies, and not as editable."""
    for site in {*map(Path, sys.path), *sites}:
        for record in site.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin = json.loads(record.read_bytes())
                source = Path(unquote(urlsplit(origin["url"]).path)).resolve()
                is_copy = not (origin.get("dir_info", {}).get("editable") or "evalkit-" in record.parent.name)
                if is_copy and origin["url"].startswith("file:") and source.is_relative_to(repository):
                    yield source


def lend_untracked(tree: Tree) -> None:
    """Let the copy see what git does not hold, such as `.env` or a build, but none of the change's suite."""
    for path in git_paths(tree.repository, "ls-files", "--others", "--directory"):
        if path.name not in ("__pycache__", RUBRICS_FOLDER) and not is_suite_file(path):
            lend(tree, path)


def lend_written(tree: Tree, since: float) -> None:
    """Let the copy see what the agent has written in the working tree, over its own version of a tracked file."""
    lend_untracked(tree)
    for path in git_paths(tree.repository, "ls-files", "--modified"):
        place = tree.root / path.relative_to(tree.repository)
        if modified_at(path) >= since and path.suffix != ".py" and not (is_suite_file(path) or place.is_symlink()):
            with suppress(OSError), tempfile.TemporaryDirectory(dir=tree.root.parent) as scratch:
                Path(scratch, "link").symlink_to(path)
                Path(scratch, "link").replace(place)  # Another check may be reading it.


def give(tree: Tree, paths: Iterable[Path]) -> None:
    """Copy paths of the working tree, since an agent may write to them. Packages and model weights are only lent."""
    lacking = [path for path in paths if not os.path.lexists(tree.root / path.relative_to(tree.repository))]
    leaves = [leaf for path in lacking for leaf in _leaves(path)]
    sizes = {leaf: leaf.stat().st_size for leaf in leaves if leaf.is_file() and not _is_only_read(leaf)}
    if sum(sizes.values()) > MAX_GIVEN_BYTES:
        largest = max(sizes, key=sizes.__getitem__).relative_to(tree.repository)
        raise InputError(
            f"a copy would need over {MAX_GIVEN_BYTES >> 30} GB of files that git ignores, such as {largest};"
            " move them out of the repository, and leave a link if the agent only reads them"
        )
    for leaf in leaves:
        place = tree.root / leaf.relative_to(tree.repository)
        if _is_only_read(leaf):
            lend(tree, leaf)
            continue
        with suppress(OSError):  # The copy has a file where the working tree has a folder, or this is a socket.
            place.parent.mkdir(parents=True, exist_ok=True)
            place.mkdir() if leaf.is_dir() else shutil.copy2(leaf, place)


def _leaves(path: Path) -> Iterator[Path]:
    entries = list(path.iterdir()) if path.is_dir() and not _is_only_read(path) else []
    for entry in entries:
        yield from _leaves(entry)
    if not entries:
        yield path


def _is_only_read(path: Path) -> bool:
    return path.is_symlink() or path.name == "node_modules" or path.suffix in _WEIGHTS or redirect.is_environment(path)


def edited_paths(tree: Tree, *commit: str) -> set[Path]:
    """The paths of the working tree at which it, or else the commit, differs from the copy's commit."""
    return set(differing_paths(tree.repository, tree.commit, *commit))


def lend(tree: Tree, path: Path) -> None:
    """Link a path of the working tree into the copy. A link among Node's packages leads to the copy's own code."""
    place = tree.root / path.relative_to(tree.repository)
    is_index = path.name == "node_modules" or (path.parent.name == "node_modules" and re.match(r"@|\.bin", path.name))
    if os.path.lexists(place):
        return
    with suppress(OSError):  # The copy has a file where the working tree has a folder.
        place.parent.mkdir(parents=True, exist_ok=True)
        if is_index:
            for entry in path.iterdir():
                lend(tree, entry)
        else:
            target = Path(os.path.realpath(path))
            place.symlink_to(path if target == path or "node_modules" in target.parts else moved(tree, target))
