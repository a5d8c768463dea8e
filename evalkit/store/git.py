"""The one place that runs git, clear of the variables that a git hook sets."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from evalkit.records.errors import Unavailable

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
