"""A suite's one comment on a pull request, and its one issue."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from evalkit.integrations.github import api
from evalkit.records.base import fingerprint

_OUR_ACCOUNT = "github-actions[bot]"
_COUNTS = re.compile(r"<!-- attempts (\d+), blocked (\d+) -->\n")


class _Post(msgspec.Struct):
    id: int
    number: int = 0
    user: api.User | None = None
    body: str | None = None


@dataclass(frozen=True)
class Comment:
    """The comment is also where attempts are counted. `id` is None until it has been posted."""

    pull_request: int
    suite: str
    id: int | None = None
    attempts: int = 0
    blocked: int = 0
    text: str = ""


def read_comment(pull_request: int, suite: str) -> Comment:
    post = _ours(api.pages(f"issues/{pull_request}/comments", _Post), suite)
    if post is None:
        return Comment(pull_request, suite)
    body = (post.body or "").replace("\r\n", "\n").partition("\n")[2]
    if counts := _COUNTS.match(body):
        return Comment(pull_request, suite, post.id, int(counts[1]), int(counts[2]), body[counts.end() :])
    return Comment(pull_request, suite, post.id)


def write_comment(comment: Comment) -> None:
    counts = f"<!-- attempts {comment.attempts}, blocked {comment.blocked} -->"
    body = {"body": f"{_marker(comment.suite)}\n{counts}\n{comment.text}"}
    if comment.id is None:
        api.send("POST", f"issues/{comment.pull_request}/comments", body)
    else:
        api.send("PATCH", f"issues/comments/{comment.id}", body)


def write_issue(suite: str, text: str, *, dropped: bool) -> None:
    """Open or update the suite's issue on a drop, and close it once the drop is gone."""
    issue = _ours(api.pages("issues", _Post, state="open", creator=_OUR_ACCOUNT), suite)
    body = f"{_marker(suite)}\n{text}"
    if issue is not None:
        api.send("PATCH", f"issues/{issue.number}", {"body": body, "state": "open" if dropped else "closed"})
    elif dropped:
        api.send("POST", "issues", {"title": f"evalkit: the nightly gate is blocked ({suite})", "body": body})


def _marker(suite: str) -> str:
    return f"<!-- evalkit suite {fingerprint(suite)} -->"


def _ours(posts: Iterable[_Post], suite: str) -> _Post | None:
    """Anyone can paste the marker, so it counts only at the very start of a post by the workflow's own account."""
    marked = (post for post in posts if (post.body or "").startswith(_marker(suite)))
    return next((post for post in marked if post.user and post.user.login == _OUR_ACCOUNT), None)
