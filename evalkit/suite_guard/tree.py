"""A commit's files in a temporary folder, and where in them a suite is."""

import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import Suite
from evalkit.store.git import git, git_answer
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import read_suite


@dataclass(frozen=True)
class Tree:
    """`root` holds the files of `commit`, which belongs to the working tree at `repository`."""

    repository: Path
    commit: str
    root: Path

    def suite_before(self, head: Suite) -> Suite | None:
        """What the working tree's suite was at this commit. Moving a suite does not make it a new one."""
        place = self.root / head.folder.resolve().relative_to(self.repository)
        if (place / SETTINGS_FILE).is_file():
            return self._read(place)
        ids = {case.id for case in head.cases}
        vanished = [self._read(path.parent) for path in sorted(self.root.rglob(SETTINGS_FILE)) if self._is_gone(path)]
        return max(vanished, key=lambda suite: len(ids & {case.id for case in suite.cases}), default=None)

    def _is_gone(self, path: Path) -> bool:
        now = self.repository / path.relative_to(self.root)
        return not now.is_file() or (now.resolve() != now and not path.is_symlink())

    def _read(self, folder: Path) -> Suite:
        try:
            suite = read_suite(folder)
        except InputError as error:
            raise InputError(*map(self._as_git_names_it, error.problems)) from None
        places = {case_id: self._as_git_names_it(place) for case_id, place in suite.case_places.items()}
        return replace(suite, case_places=places)

    def _as_git_names_it(self, text: str) -> str:
        return text.replace(f"{self.root}/", f"{self.commit[:12]}:")


def repository_of(folder: Path) -> Path:
    try:
        return Path(git("rev-parse", "--show-toplevel", cwd=folder).decode().strip()).resolve()
    except Unavailable as error:
        raise InputError(f"{folder}: --base needs git and a suite inside a repository; {error}") from None


def find_commit(repository: Path, ref: str) -> str:
    """Asked first, because git reports a file of a commit it does not have as a file that the commit lacks."""
    if not ref.strip():
        raise InputError("--base is empty; name a branch or a commit")
    if commit := git_answer("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}", cwd=repository):
        return commit
    raise InputError(f'--base "{ref}": this clone has no such commit; check the name, or run `{_fetch_command(ref)}`')


def fork_point(repository: Path, commit: str) -> str:
    """Where the working tree's branch left the commit's. A shallow clone cannot tell, and gets the commit itself."""
    return git_answer("merge-base", commit, "HEAD", cwd=repository) or commit


@contextmanager
def exported(repository: Path, commit: str) -> Iterator[Tree]:
    """The whole tree, since a suite may name files outside its folder. `git archive` would obey `export-ignore`."""
    with tempfile.TemporaryDirectory(prefix="evalkit-base-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve() / "tree"
        root.mkdir()
        # Git LFS would download every large file of the repository, and in CI has no token to do it with.
        env = {"GIT_INDEX_FILE": str(root.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}
        git("read-tree", "--no-sparse-checkout", commit, cwd=repository, env=env)
        git("checkout-index", "--all", f"--prefix={root}/", cwd=repository, env=env)
        yield Tree(repository, commit, root)


def _fetch_command(ref: str) -> str:
    if re.search(r"[~^]|^[0-9a-f]{7,39}$", ref):  # A server cannot be asked for a commit by these names.
        return "git fetch --unshallow origin"
    if re.fullmatch(r"[0-9a-f]{40,}", ref):
        return f"git fetch --depth=1 origin {ref}"
    local = f"refs/remotes/{ref}" if ref.startswith("origin/") else ref
    return shlex.join(["git", "fetch", "origin", f"{ref.removeprefix('origin/')}:{local}"])
