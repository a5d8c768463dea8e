"""The pull request that a workflow run is about, and who vouched for it."""

import os
import re
from pathlib import Path

import msgspec

from evalkit.integrations.github import api
from evalkit.integrations.github.api import User
from evalkit.store.files import read_text

ACCEPT_LABEL = "evalkit-accept-suite-change"
RETRY_LABEL = "evalkit-allow-attempt"

_QUEUED_NUMBER = re.compile(r"/pr-(\d+)-[0-9a-f]+$")


class Head(msgspec.Struct):
    sha: str
    ref: str = ""


class PullRequest(msgspec.Struct):
    number: int
    user: User
    head: Head


class Label(msgspec.Struct):
    name: str


class MergeGroup(msgspec.Struct):
    head_ref: str = ""


class Event(msgspec.Struct):
    """The parts of the payload that we read. A merge queue's has no `pull_request`."""

    action: str = ""
    sender: User | None = None
    label: Label | None = None
    pull_request: PullRequest | None = None
    merge_group: MergeGroup | None = None


class _IssueEvent(msgspec.Struct):
    event: str
    created_at: str
    actor: User | None = None
    label: Label | None = None


class _Run(msgspec.Struct):
    head_sha: str


class _Runs(msgspec.Struct):
    workflow_runs: list[_Run]


def read_event() -> Event:
    """Outside a workflow there is none, which reads as an event about nothing."""
    path = os.environ.get("GITHUB_EVENT_PATH")
    return msgspec.json.decode(read_text(Path(path)), type=Event) if path else Event()


def is_vouched_for(event: Event, label: str) -> bool:
    """Whether a person other than the author set the label, and set it on the very commit that is now the head."""
    pull = event.pull_request or _queued_pull_request(event)
    if pull is None:
        return False
    if event.label == Label(label):
        return event.action == "labeled" and _is_other_person(event.sender, pull)
    history = [entry for entry in api.pages(f"issues/{pull.number}/events", _IssueEvent) if entry.label == Label(label)]
    last = max(reversed(history), key=lambda entry: entry.created_at, default=None)
    if last is None or last.event != "labeled" or not _is_other_person(last.actor, pull):
        return False
    return _head_before(last.created_at, pull) == pull.head.sha


def _queued_pull_request(event: Event) -> PullRequest | None:
    number = _QUEUED_NUMBER.search(event.merge_group.head_ref) if event.merge_group else None
    return api.get(f"pulls/{number[1]}", PullRequest) if number else None


def _is_other_person(user: User | None, pull: PullRequest) -> bool:
    return user is not None and user.type != "Bot" and user.login != pull.user.login


def _head_before(time: str, pull: PullRequest) -> str | None:
    """Every push starts a run, and GitHub dates those itself. A commit's own date is whatever its author says."""
    query = {"event": "pull_request", "branch": pull.head.ref, "created": f"<{time}", "per_page": "1"}
    newest = api.get("actions/runs", _Runs, **query).workflow_runs
    return newest[0].head_sha if newest else None
