"""A folder's files as git sees them: which there are, a commit of them, and the lines added since."""

import ast
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from evalkit.store.git import git

_WITHOUT_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "evalkit",
    "GIT_AUTHOR_EMAIL": "evalkit@localhost",
    "GIT_COMMITTER_NAME": "evalkit",
    "GIT_COMMITTER_EMAIL": "evalkit@localhost",
}
_COMMIT = ("-c", "maintenance.auto=false", "commit", "--quiet", "--allow-empty", "--message=Start")


def is_ignored(folder: Path) -> bool:
    return git("ls-files", "--others", "--ignored", "--exclude-standard", "--directory", cwd=folder) == b"./\n"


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


def init(folder: Path) -> Path:
    git("init", "--quiet", "--template=", "--initial-branch=main", cwd=folder, env=_WITHOUT_USER_CONFIG)
    return folder / ".git"


def commit_all(folder: Path, objects: Path) -> None:
    """Makes `folder` a repository of one commit. Its objects go to `objects`, so that copies share them."""
    git_dir = init(folder)
    objects.mkdir()
    (git_dir / "objects/info/alternates").write_bytes(os.fsencode(objects))
    (git_dir / "info").mkdir()
    (git_dir / "info/attributes").write_text("* !diff\n")  # A `-diff` attribute must not hide lines from the checks.
    env = {**_WITHOUT_USER_CONFIG, "GIT_OBJECT_DIRECTORY": str(objects)}
    git("add", "--all", "--force", cwd=folder, env=env)
    git(*_COMMIT, cwd=folder, env=env)


def commit_again(folder: Path, git_dir: Path) -> None:
    git(*_COMMIT, cwd=folder, env=_stage(folder, git_dir))


def added_lines(folder: Path, git_dir: Path) -> dict[str, str]:
    """Each path that differs from `git_dir`'s commit, and the lines it gained. A moved file gains none."""
    env = _stage(folder, git_dir)
    changed = git("diff", "--cached", "--name-only", "--no-renames", "-z", cwd=folder, env=env)
    options = ["--unified=0", "--find-renames", "--ignore-cr-at-eol", "--no-prefix", "--output-indicator-new=>"]
    added = _read_patch(git("diff", "--cached", *options, cwd=folder, env=env).split(b"\n"))
    return {
        name.decode(errors="replace"): b"\n".join(added.get(name, [])).decode(errors="replace")
        for name in changed.split(b"\0")[:-1]
    }


def _stage(folder: Path, git_dir: Path) -> dict[str, str]:
    """Like `git add --all`, which would skip the files of a repository that the agent made inside this one."""
    env = {**_WITHOUT_USER_CONFIG, "GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(folder)}
    names = b"".join(os.fsencode(path.relative_to(folder)) + b"\0" for path in unignored_files(folder, git_dir))
    git("read-tree", "--empty", cwd=folder, env=env)
    git("update-index", "--add", "-z", "--stdin", cwd=folder, env=env, stdin=names)
    return env


def _read_patch(lines: Iterable[bytes]) -> dict[bytes, list[bytes]]:
    added: dict[bytes, list[bytes]] = {}
    name = b""
    for line in lines:
        if line.startswith(b"+++ "):
            name = line.removeprefix(b"+++ ").removesuffix(b"\t")
            if name.startswith(b'"'):
                name = ast.literal_eval("b" + name.decode())  # git quotes unusual names as C does.
        elif line.startswith(b">"):
            added.setdefault(name, []).append(line[1:].removesuffix(b"\r"))
    return added
