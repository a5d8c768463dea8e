import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from evalkit.integrations.github.api import (
    is_vouched_for,
    open_pull_requests,
    read_comment,
    read_event,
    write_comment,
)
from evalkit.integrations.github.jobs import annotate
from evalkit.pipeline.github import comment_on_pull_request
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.wording import ACCEPT_LABEL
from tests.fakes.github import FORK_TOKEN, TOKEN, fake_github

PULL = {"number": 7, "user": {"login": "author"}, "head": {"sha": "new", "ref": "topic"}}


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr("evalkit.integrations.github.api.time", SimpleNamespace(sleep=slept.append, time=lambda: 1000))
    return slept


@pytest.fixture
def github(monkeypatch, tmp_path, pauses):
    (tmp_path / "event.json").write_text(json.dumps({"action": "reopened", "pull_request": PULL}))
    files = {"GITHUB_EVENT_PATH": tmp_path / "event.json", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    with fake_github() as fake:
        for name, value in (fake.env | files | {"GITHUB_TOKEN": TOKEN}).items():
            monkeypatch.setenv(name, str(value))
        yield fake


def test_open_pull_requests_are_read_whole_or_not_at_all(github):
    github.pulls += [{"number": number} for number in range(250)] + [{"number": 999, "state": "closed"}]
    assert open_pull_requests() == set(range(250))
    github.broken_page = 3
    with pytest.raises(Unavailable, match="502"):
        open_pull_requests()


@pytest.mark.parametrize(
    ("status", "headers", "pause_s"),
    [
        (502, {}, 1),
        (429, {"Retry-After": "7"}, 7),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1030"}, 30),
        (403, {"X-RateLimit-Remaining": "900", "X-RateLimit-Reset": "4000"}, 60),
    ],
)
def test_a_passing_fault_is_waited_out_and_leaves_one_comment(github, pauses, status, headers, pause_s):
    github.faults += [("GET", status, headers), ("POST", status, headers)]
    write_comment(replace(read_comment(7, "evals"), text="ours"))
    assert (len(github.comments), read_comment(7, "evals").text, pauses) == (1, "ours", [pause_s] * 2)


def test_a_long_rate_limit_and_a_forks_token_are_not_waited_for(github, pauses, monkeypatch):
    github.faults.append(("GET", 429, {"Retry-After": "3000"}))
    with pytest.raises(Unavailable, match="rate limit"):
        open_pull_requests()
    monkeypatch.setenv("GITHUB_TOKEN", FORK_TOKEN)
    with pytest.raises(Unavailable, match="403"):
        write_comment(read_comment(7, "evals"))
    assert pauses == []


def test_no_repository_is_not_an_empty_list(github, monkeypatch):
    monkeypatch.delenv("GITHUB_REPOSITORY")
    with pytest.raises(Unavailable, match="GITHUB_REPOSITORY"):
        open_pull_requests()


def test_each_suite_finds_its_own_comment_past_the_first_page_and_past_forgeries(github):
    write_comment(replace(read_comment(7, "evals"), attempts=2, blocked=1, text="ours"))
    write_comment(replace(read_comment(7, "other"), text=github.comments[0]["body"]))
    forged = {"id": 1, "user": {"login": "author"}, "body": github.comments[0]["body"]}
    github.comments[:] = [forged, {"id": 2, "user": None, "body": None}] * 60 + github.comments[::-1]
    comment = read_comment(7, "evals")
    assert (comment.id, comment.attempts, comment.blocked, comment.text) == (1001, 2, 1, "ours")


@pytest.mark.parametrize(
    ("story", "accepted"),
    [
        ("push:new labeled:reviewer", True),
        ("push:old labeled:reviewer push:new", False),
        ("push:new push:old labeled:reviewer push:new", False),
        ("push:new labeled:author", False),
        ("push:new labeled:fixer[bot]", False),
        ("push:new labeled:reviewer unlabeled:reviewer", False),
        ("push:old labeled:reviewer push:new unlabeled:author labeled:author", False),
        ("push:old labeled:reviewer push:new unlabeled:reviewer labeled:reviewer", True),
        ("push:new", False),
    ],
)
def test_a_label_counts_only_from_another_person_and_for_the_commit_they_saw(github, story, accepted):
    for what, who in (step.split(":") for step in story.split()):
        if what == "push":
            github.runs.append({"head_sha": who, "created_at": github.now()})
        else:
            actor = {"login": who, "type": "Bot" if "[bot]" in who else "User"}
            label = {"name": ACCEPT_LABEL}
            github.events.append({"event": what, "actor": actor, "label": label, "created_at": github.now()})
    assert is_vouched_for(read_event(), ACCEPT_LABEL) == accepted


def test_a_gate_that_was_killed_is_no_regression_and_no_attempt(github, tmp_path):
    comment_on_pull_request(tmp_path / "evals", tmp_path / "out", "")
    assert "not a regression" in github.comments[0]["body"]
    assert read_comment(7, str(tmp_path / "evals")).attempts == 0


def test_annotations_are_ten_escaped_lines_at_most(capsys):
    finding = Finding(level="error", message="100%0A\n::stop-commands::x ##[group]", case_ids=["a"])
    annotate([finding] * 12, {"a": "x,y.jsonl:3"})
    lines = capsys.readouterr().out.splitlines()
    properties = "title=evalkit could not run (not a regression),file=x%2Cy.jsonl,line=3"
    assert len(lines) == 10
    assert lines[0].startswith(f"::error {properties}::100%250A ")
    assert "##[" not in lines[0]
