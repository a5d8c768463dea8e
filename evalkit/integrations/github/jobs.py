"""The steps of a job before and after the gate. They hold the token, so they run none of the user's code."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from evalkit.integrations.github.api import (
    RETRY_LABEL,
    Comment,
    is_vouched_for,
    read_comment,
    read_event,
    write_comment,
    write_issue,
)
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.run import Finding
from evalkit.records.verdict import Verdict
from evalkit.records.wording import ACCEPT_LABEL, counted, log_line, shorten
from evalkit.store.documents import read_document
from evalkit.store.files import read_text
from evalkit.store.run_folder import RunFolder
from evalkit.store.suite import read_suite, suite_folder
from evalkit.views.markdown import code

_MOST_OF_A_KIND = 10
_MOST_CHARACTERS = 4000
_TITLES = {
    "error": {
        "blocked": "evalkit blocked this change",
        "error": "evalkit could not run (not a regression)",
        "inconclusive": "evalkit is inconclusive (not a regression)",
    },
    "warning": {"warning": "evalkit"},
}
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def admit(suite: Path, max_attempts: Callable[[], int | None]) -> bool:
    """Set the step's output `accept`, and return whether the gate may run. The cap is read only if it could apply."""
    event = read_event()
    accepted = False
    with _only_warning(f"The label {ACCEPT_LABEL} could not be looked up, so it does not count"):
        accepted = is_vouched_for(event, ACCEPT_LABEL)
    _append("GITHUB_OUTPUT", f"accept={str(accepted).lower()}\n")
    if accepted or event.pull_request is None:
        return True
    comment = Comment(event.pull_request.number, _name(suite))
    with _only_warning("Earlier attempts could not be counted"):
        comment = read_comment(comment.pull_request, comment.suite)
    cap = max_attempts() if comment.blocked else None
    if cap is None or comment.blocked < cap:
        return True
    with _only_warning(f"The label {RETRY_LABEL} could not be looked up, so it does not count"):
        if is_vouched_for(event, RETRY_LABEL):
            return True
    _refuse(comment, cap)
    return False


def post_comment(suite: Path, folder: RunFolder, report_url: str) -> None:
    """Write the job summary and the annotations, and post or update the comment."""
    pull = read_event().pull_request
    verdict, text = _publish(suite, folder, report_url, commit=pull.head.sha if pull else None)
    if pull is None:
        return
    with _only_warning("The comment could not be posted, so see the job summary"):
        earlier = read_comment(pull.number, _name(suite))
        attempts = earlier.attempts + (verdict.status in ("pass", "blocked"))
        blocked = earlier.blocked + (verdict.status == "blocked")
        tally = f"\n{counted(attempts, 'attempt')} at this pull request so far, {blocked} blocked.\n"
        write_comment(replace(earlier, attempts=attempts, blocked=blocked, text=text + tally))


def track_drop(suite: Path, folder: RunFolder, report_url: str) -> None:
    """Keep the nightly issue. A run that could not decide neither opens it nor closes it."""
    verdict, text = _publish(suite, folder, report_url, commit=None)
    if verdict.status in ("pass", "blocked"):
        with _only_warning("The issue could not be opened or updated"):
            write_issue(_name(suite), text, dropped=verdict.status == "blocked")


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def annotate(findings: list[Finding], case_places: Mapping[str, str] | None = None) -> None:
    """Print each finding as a workflow command, pinned to the "file:line" of its first case where that is known."""
    for kind, titles in _TITLES.items():
        chosen = [finding for level in titles for finding in findings if finding.level == level]
        for finding in chosen[:_MOST_OF_A_KIND]:
            properties = {"title": titles[finding.level]}
            if case_places and finding.case_ids and finding.case_ids[0] in case_places:
                file, _, line = case_places[finding.case_ids[0]].rpartition(":")
                properties |= {"file": os.path.relpath(file), "line": line}
            listed = ",".join(
                f"{key}={log_line(text).translate(_PROPERTY_ESCAPES)}" for key, text in properties.items()
            )
            message = shorten(log_line(finding.text), _MOST_CHARACTERS)
            print(f"::{kind} {listed}::{message.replace('%', '%25')}")


def _publish(suite: Path, folder: RunFolder, report_url: str, *, commit: str | None) -> tuple[Verdict, str]:
    verdict = read_document(folder.verdict, Verdict)
    commit = commit or os.environ.get("GITHUB_SHA", "")
    link = f"[Report and traces]({report_url or _run_url()})"
    text = f"{read_text(folder.summary)}\n{link} for the suite {code(_name(suite))} at commit {commit[:12]}.\n"
    add_to_summary(text)
    places = {}
    with suppress(InputError):  # The verdict has said what is wrong with the suite.
        places = read_suite(suite).case_places
    annotate(verdict.findings, places)
    return verdict, text


def _refuse(comment: Comment, cap: int) -> None:
    finding = Finding(
        code="no_attempts_left",
        level="blocked",
        message=f"This pull request was blocked {counted(comment.blocked, 'time')}, and max_attempts is {cap}.",
        remedy=f"The gate runs again when someone other than the author adds the label {RETRY_LABEL}.",
    )
    notice = f"## ❌ evalkit: no attempts left\n\n{finding.text}\n\n"
    annotate([finding])
    add_to_summary(notice)
    if not comment.text.startswith(notice):
        with _only_warning("The comment could not be updated"):
            write_comment(replace(comment, text=f"{notice}The last attempt:\n\n{comment.text}"))


def _name(suite: Path) -> str:
    return suite_folder(suite).as_posix()


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        annotate([Finding(code="github_unavailable", level="warning", message=f"{what}: {error}.")])


def _run_url() -> str:
    server = os.environ.get("GITHUB_SERVER_URL", "https://github.com")
    return f"{server}/{os.environ.get('GITHUB_REPOSITORY')}/actions/runs/{os.environ.get('GITHUB_RUN_ID')}"


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text)
