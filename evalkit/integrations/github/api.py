"""GitHub's REST API, for the repository and token that a workflow's environment names."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import msgspec

from evalkit.records.base import fingerprint
from evalkit.records.errors import Unavailable
from evalkit.store.files import read_text

T = TypeVar("T")

RETRY_LABEL = "evalkit-allow-attempt"

_PAGE_SIZE = 100
_TIMEOUT_S = 30
_PAUSES_S = (1, 4, 15)
_RATE_LIMIT_PAUSE_S = 60
_LONGEST_PAUSE_S = 120
_OUR_ACCOUNT = "github-actions[bot]"
_COUNTS = re.compile(r"<!-- attempts (\d+), blocked (\d+) -->\n")
_QUEUED_NUMBER = re.compile(r"/pr-(\d+)-[0-9a-f]+$")


class _Numbered(msgspec.Struct):
    """Anything of which only the number is read."""

    number: int


class User(msgspec.Struct):
    """An account on GitHub."""

    login: str
    type: str = "User"


def open_pull_requests() -> set[int]:
    """Raises `Unavailable` unless the whole list was read: a part of it would make live runtimes look abandoned."""
    return {pull.number for pull in _pages("pulls", _Numbered, state="open")}


def _pages(path: str, kind: type[T], **query: str) -> Iterator[T]:
    """Every item of a list, however many pages it has."""
    for page in count(1):
        items = _get(path, list[msgspec.Raw], **query, per_page=str(_PAGE_SIZE), page=str(page))
        yield from (_decode(item, kind, path) for item in items)
        if len(items) < _PAGE_SIZE:
            return


def _get(path: str, kind: type[T], **query: str) -> T:
    return _decode(_retried(lambda: _send("GET", f"{path}?{urlencode(query)}" if query else path)), kind, path)


def _retried(call: Callable[[], T]) -> T:
    for pause_s in _PAUSES_S:
        try:
            return call()
        except Unavailable as error:
            if not error.retry or (error.retry_after_s or 0) > _LONGEST_PAUSE_S:
                raise
            time.sleep(error.retry_after_s or pause_s)
    try:
        return call()
    except Unavailable as error:
        raise Unavailable(str(error), retry=False) from None


def _send(method: str, path: str, body: dict[str, str] | None = None) -> bytes:
    """`path` is relative to the repository."""
    repository = os.environ.get("GITHUB_REPOSITORY")
    if not repository:
        raise Unavailable("GITHUB_REPOSITORY is not set; set it to owner/name, and GITHUB_TOKEN too", retry=False)
    request = Request(
        f"{os.environ.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{repository}/{path}",
        method=method,
        data=None if body is None else msgspec.json.encode(body),
        headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
    )
    if token := os.environ.get("GITHUB_TOKEN", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urlopen(request, timeout=_TIMEOUT_S) as response:
            return bytes(response.read())
    except HTTPError as error:
        raise _refusal(error, f"{method} {path.partition('?')[0]}") from None
    except (OSError, HTTPException) as error:
        raise Unavailable(f"GitHub cannot be reached: {error}") from None


def _refusal(error: HTTPError, call: str) -> Unavailable:
    """A rate limit comes as 403 or 429, and says in one of three ways how long it lasts."""
    message = f"GitHub answered {error.code} to {call}"
    after, reset = error.headers.get("Retry-After", ""), error.headers.get("X-RateLimit-Reset", "")
    if error.code == 429 or (error.code == 403 and (after or b"rate limit" in error.read().lower())):
        pause_s: float = _RATE_LIMIT_PAUSE_S
        if after.isdecimal():
            pause_s = int(after)
        elif reset.isdecimal() and error.headers.get("X-RateLimit-Remaining") == "0":
            pause_s = max(1, int(reset) - time.time())
        return Unavailable(f"{message}, a rate limit", retry_after_s=pause_s)
    if error.code in (401, 403, 404):
        message += "; check the permissions of GITHUB_TOKEN, which is read-only for a fork"
    return Unavailable(message, retry=error.code >= 500)


def _decode(content: bytes | msgspec.Raw, kind: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise Unavailable(f"GitHub's answer for {path} cannot be read: {error}", retry=False) from None


class Head(msgspec.Struct):
    """The tip of a pull request's branch."""

    sha: str
    ref: str = ""


class PullRequest(msgspec.Struct):
    """The fields of a pull request that evalkit reads."""

    number: int
    user: User
    head: Head


class GitHubLabel(msgspec.Struct):
    """A label on a pull request."""

    name: str


class MergeGroup(msgspec.Struct):
    """The commits that a merge queue tests together."""

    head_ref: str = ""


class WorkflowEvent(msgspec.Struct):
    """What started the workflow run. A merge queue's event has no `pull_request`."""

    action: str = ""
    sender: User | None = None
    label: GitHubLabel | None = None
    pull_request: PullRequest | None = None
    merge_group: MergeGroup | None = None


class _IssueEvent(msgspec.Struct):
    """One entry in a pull request's list of events."""

    event: str
    created_at: str
    actor: User | None = None
    label: GitHubLabel | None = None


class _Run(msgspec.Struct):
    """One run of a workflow."""

    head_sha: str


class _Runs(msgspec.Struct):
    """A page of workflow runs."""

    workflow_runs: list[_Run]


def read_event() -> WorkflowEvent:
    """Outside a workflow there is none, which reads as an event about nothing."""
    path = os.environ.get("GITHUB_EVENT_PATH")
    return msgspec.json.decode(read_text(Path(path)), type=WorkflowEvent) if path else WorkflowEvent()


def is_vouched_for(event: WorkflowEvent, label: str) -> bool:
    """Whether a person other than the author set the label, and set it on the very commit that is now the head."""
    pull = event.pull_request or _queued_pull_request(event)
    if pull is None:
        return False
    if event.label == GitHubLabel(label):
        return event.action == "labeled" and _is_other_person(event.sender, pull)
    history = [
        entry for entry in _pages(f"issues/{pull.number}/events", _IssueEvent) if entry.label == GitHubLabel(label)
    ]
    last = max(reversed(history), key=lambda entry: entry.created_at, default=None)
    if last is None or last.event != "labeled" or not _is_other_person(last.actor, pull):
        return False
    return _head_before(last.created_at, pull) == pull.head.sha


def _queued_pull_request(event: WorkflowEvent) -> PullRequest | None:
    number = _QUEUED_NUMBER.search(event.merge_group.head_ref) if event.merge_group else None
    return _get(f"pulls/{number[1]}", PullRequest) if number else None


def _is_other_person(user: User | None, pull: PullRequest) -> bool:
    return user is not None and user.type != "Bot" and user.login != pull.user.login


def _head_before(time: str, pull: PullRequest) -> str | None:
    """Every push starts a run, and GitHub dates those itself. A commit's own date is whatever its author says."""
    query = {"event": "pull_request", "branch": pull.head.ref, "created": f"<{time}", "per_page": "1"}
    newest = _get("actions/runs", _Runs, **query).workflow_runs
    return newest[0].head_sha if newest else None


class _Post(msgspec.Struct):
    """A comment or an issue, as GitHub lists it."""

    id: int
    number: int = 0
    user: User | None = None
    body: str | None = None


@dataclass(frozen=True)
class Comment:
    """A suite's one comment on a pull request, which also counts attempts. `id` is None until it is posted."""

    pull_request: int
    suite: str
    id: int | None = None
    attempts: int = 0
    blocked: int = 0
    text: str = ""


def read_comment(pull_request: int, suite: str) -> Comment:
    post = _ours(_pages(f"issues/{pull_request}/comments", _Post), suite)
    if post is None:
        return Comment(pull_request, suite)
    body = (post.body or "").replace("\r\n", "\n").partition("\n")[2]
    if counts := _COUNTS.match(body):
        return Comment(pull_request, suite, post.id, int(counts[1]), int(counts[2]), body[counts.end() :])
    return Comment(pull_request, suite, post.id)


def write_comment(comment: Comment) -> None:
    counts = f"<!-- attempts {comment.attempts}, blocked {comment.blocked} -->"
    body = {"body": f"{_marker(comment.suite)}\n{counts}\n{comment.text}"}

    def write() -> None:
        # A POST that was answered with a 502 may have gone through, so each try looks first.
        if known := comment.id or read_comment(comment.pull_request, comment.suite).id:
            _send("PATCH", f"issues/comments/{known}", body)
        else:
            _send("POST", f"issues/{comment.pull_request}/comments", body)

    _retried(write)


def write_issue(suite: str, text: str, *, dropped: bool) -> None:
    """Open or update the suite's issue on a drop, and close it once the drop is gone."""
    body = f"{_marker(suite)}\n{text}"

    def write() -> None:
        if issue := _ours(_pages("issues", _Post, state="open", creator=_OUR_ACCOUNT), suite):
            _send("PATCH", f"issues/{issue.number}", {"body": body, "state": "open" if dropped else "closed"})
        elif dropped:
            _send("POST", "issues", {"title": f"evalkit: the nightly gate is blocked ({suite})", "body": body})

    _retried(write)


def _marker(suite: str) -> str:
    return f"<!-- evalkit suite {fingerprint(suite)} -->"


def _ours(posts: Iterable[_Post], suite: str) -> _Post | None:
    """Anyone can paste the marker, so it counts only at the very start of a post by the workflow's own account."""
    marked = (post for post in posts if (post.body or "").startswith(_marker(suite)))
    return next((post for post in marked if post.user and post.user.login == _OUR_ACCOUNT), None)
