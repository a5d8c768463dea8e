"""Running git, and the questions about commits and paths that evalkit asks it."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from evalkit.records.errors import InputError, Unavailable

# A git hook sets these, and they would aim every git command at the user's repository.
_LOCATION_VARIABLES = (
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_WORK_TREE",
)


def inherited_environment() -> dict[str, str]:
    """Ours, for a program that may run git in a folder of its own."""
    return {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}


def git(*args: str, cwd: Path, env: Mapping[str, str] | None = None, stdin: bytes = b"") -> bytes:
    environment = {**inherited_environment(), **(env or {})}
    try:
        done = subprocess.run(["git", *args], cwd=cwd, env=environment, input=stdin, capture_output=True)
    except OSError as error:
        raise Unavailable(f"git could not be started in {cwd}: {error}", retry=False) from None
    if done.returncode:
        raise Unavailable(f"git failed in {cwd}: {done.stderr.decode(errors='replace').strip()}", retry=False)
    return done.stdout


def git_answer(*args: str, cwd: Path) -> str | None:
    """What git prints, or None if it fails."""
    try:
        return os.fsdecode(git(*args, cwd=cwd)).strip()
    except Unavailable:
        return None


def current_commit(folder: Path) -> str | None:
    return git_answer("rev-parse", "HEAD", cwd=folder)


def top_level(folder: Path) -> Path | None:
    """The root of the repository that holds `folder`, if one does."""
    return next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)


def repository_of(folder: Path) -> Path:
    try:
        return Path(git("rev-parse", "--show-toplevel", cwd=folder).decode().strip()).resolve()
    except Unavailable as error:
        raise InputError(f"{folder}: --base needs git and a suite inside a repository; {error}") from None


def commit_of(folder: Path, ref: str) -> str | None:
    """The commit that a ref names, if this clone has it."""
    return git_answer("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}", cwd=folder)


def find_commit(repository: Path, ref: str) -> str:
    """Asked first, because git reports a file of a commit it does not have as a file that the commit lacks."""
    if not ref.strip():
        raise InputError("--base is empty; name a branch or a commit")
    if commit := commit_of(repository, ref):
        return commit
    raise InputError(f'--base "{ref}": this clone has no such commit; check the name, or run `{_fetch_command(ref)}`')


def fork_point(repository: Path, commit: str) -> str:
    """Where the working tree's branch left the commit's. A shallow clone cannot tell, and gets the commit itself."""
    return git_answer("merge-base", commit, "HEAD", cwd=repository) or commit


def _fetch_command(ref: str) -> str:
    if re.search(r"[~^]|^[0-9a-f]{7,39}$", ref):  # A server cannot be asked for a commit by these names.
        return "git fetch --unshallow origin"
    if re.fullmatch(r"[0-9a-f]{40,}", ref):
        return f"git fetch --depth=1 origin {ref}"
    local = f"refs/remotes/{ref}" if ref.startswith("origin/") else ref
    return shlex.join(["git", "fetch", "origin", f"{ref.removeprefix('origin/')}:{local}"])


def git_paths(root: Path, command: str, *options: str) -> list[Path]:
    """The paths that a git command lists."""
    return [root / name for name in (git_answer(command, "-z", *options, cwd=root) or "").split("\0") if name]


def differing_paths(root: Path, *arguments: str) -> list[Path]:
    """The paths that `git diff` lists for these options and commits. A rename counts as both of its paths."""
    return git_paths(root, "diff", "--name-only", "--no-renames", *arguments, "--")


def untracked_paths(root: Path, *options: str) -> list[Path]:
    """The paths that git neither tracks nor ignores."""
    return git_paths(root, "ls-files", "--others", "--exclude-standard", *options)
