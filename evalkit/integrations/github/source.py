"""Where this copy of evalkit came from, in a form that pip on a runner can install."""

import re
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec

from evalkit.store.git import current_commit, git_answer

DISTRIBUTION = "agent-evalkit"

_SCP_STYLE = re.compile(r"\w+@([\w.-]+):(?!/)")


class _Vcs(msgspec.Struct):
    vcs: str
    commit_id: str


class _DirectUrl(msgspec.Struct):
    """`direct_url.json`, which installers write for anything that did not come from an index."""

    url: str = ""
    vcs_info: _Vcs | None = None
    subdirectory: str | None = None


def install_source(repository: Path) -> str | None:
    """None if a runner could not reach it. Never a bare name: `evalkit` on PyPI is somebody else's package."""
    record = metadata.distribution(DISTRIBUTION).read_text("direct_url.json")
    origin = msgspec.json.decode(record or "{}", type=_DirectUrl)
    commit = origin.vcs_info.commit_id if origin.vcs_info else None
    if origin.url.startswith("file:"):
        path = Path(url2pathname(urlsplit(origin.url).path)).resolve()
        return _from_this_machine(path / (origin.subdirectory or ""), repository, commit)
    url = _shareable(origin.url)
    if url and origin.vcs_info:
        url = f"{origin.vcs_info.vcs}+{url}@{commit}"
    return url and _with_subdirectory(url, origin.subdirectory)


def _from_this_machine(path: Path, repository: Path, commit: str | None) -> str | None:
    """A path inside the user's repository, or else the place that evalkit's checkout was cloned from."""
    if path.is_relative_to(repository) and not _is_left_behind(path, repository):
        return "./" + "/".join(path.relative_to(repository).parts)
    if not git_answer("ls-files", "evalkit/__init__.py", cwd=path):
        return None
    url = _shareable(_SCP_STYLE.sub(r"https://\1/", git_answer("remote", "get-url", "origin", cwd=path) or ""))
    subdirectory = (git_answer("rev-parse", "--show-prefix", cwd=path) or "").rstrip("/")
    return url and _with_subdirectory(f"git+{url}@{commit or current_commit(path)}", subdirectory)


def _is_left_behind(path: Path, repository: Path) -> bool:
    """Whether a checkout of the repository would lack it: it is ignored, or a clone of its own."""
    if path == repository or not (repository / ".git").exists():
        return False
    kept = git_answer("ls-files", "--cached", "--others", "--exclude-standard", "--", str(path), cwd=repository)
    return not kept or (path / ".git").exists()


def _shareable(url: str) -> str | None:
    """Without the user, password or signed query that it may hold."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ssh", "git") or parts.hostname in (None, "localhost", "127.0.0.1"):
        return None
    user = "git@" if parts.scheme == "ssh" else ""
    return f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"


def _with_subdirectory(url: str, subdirectory: str | None) -> str:
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url
