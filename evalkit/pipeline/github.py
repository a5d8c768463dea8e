"""The steps of a GitHub job before and after the gate. They hold the token, so they run none of the user's code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from evalkit.integrations.github import runner
from evalkit.integrations.github.event import ACCEPT_LABEL, RETRY_LABEL, Event, is_vouched_for, read_event
from evalkit.integrations.github.posts import Comment, read_comment, write_comment, write_issue
from evalkit.pipeline.gate import could_not_run
from evalkit.pipeline.history_trends import Trends
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.run import Finding
from evalkit.records.verdict import Verdict
from evalkit.records.wording import counted
from evalkit.store.documents import read_document
from evalkit.store.files import read_text
from evalkit.store.run_folder import RunFolder
from evalkit.store.suite import read_suite, suite_folder
from evalkit.suite_guard.base_suite import suite_at_base
from evalkit.trends.views import signals_markdown
from evalkit.views.markdown import code


def prepare(suite: Path, base: str) -> bool:
    """Set the step's output `accept`, and return whether the gate may run."""
    event = read_event()
    accepted = False
    with _only_warning(f"The label {ACCEPT_LABEL} could not be looked up, so it does not count"):
        accepted = is_vouched_for(event, ACCEPT_LABEL)
    runner.set_output("accept", accepted)
    if accepted or event.pull_request is None:
        return True
    comment = Comment(event.pull_request.number, _name(suite))
    with _only_warning("Earlier attempts could not be counted"):
        comment = read_comment(comment.pull_request, comment.suite)
    cap = _max_attempts(suite, base) if comment.blocked else None
    if cap is None or comment.blocked < cap:
        return True
    with _only_warning(f"The label {RETRY_LABEL} could not be looked up, so it does not count"):
        if is_vouched_for(event, RETRY_LABEL):
            return True
    _refuse(comment, cap)
    return False


def comment_on_pull_request(suite: Path, out: Path, report_url: str) -> None:
    """Write the job summary and the annotations, and post or update the comment."""
    event = read_event()
    verdict, text = _publish(suite, out, report_url, event)
    if event.pull_request is None:
        return
    with _only_warning("The comment could not be posted (a fork's token is read-only); see the job summary"):
        earlier = read_comment(event.pull_request.number, _name(suite))
        attempts = earlier.attempts + (verdict.status in ("pass", "blocked"))
        blocked = earlier.blocked + (verdict.status == "blocked")
        tally = f"\n{counted(attempts, 'attempt')} at this pull request so far, {blocked} blocked.\n"
        write_comment(replace(earlier, attempts=attempts, blocked=blocked, text=text + tally))


def track_nightly_drop(suite: Path, out: Path, report_url: str) -> None:
    """A run that could not decide neither opens the issue nor closes it."""
    verdict, text = _publish(suite, out, report_url, Event())
    if verdict.status in ("pass", "blocked"):
        with _only_warning("The issue could not be opened or updated"):
            write_issue(_name(suite), text, dropped=verdict.status == "blocked")


def publish_trends(history: Path) -> None:
    trends = Trends(history)
    runner.add_to_summary(signals_markdown(trends.timeline, trends.signals))
    fired = [signal for signal in trends.signals if signal.state == "fired"]
    runner.annotate([Finding(level="warning", message=each.message, remedy=each.remedy) for each in fired])


def _publish(suite: Path, out: Path, report_url: str, event: Event) -> tuple[Verdict, str]:
    folder = RunFolder(out)
    if not folder.verdict.exists():
        could_not_run("the gate stopped before it wrote a verdict; see the job's log", suite=suite, out=out)
    verdict = read_document(folder.verdict, Verdict)
    commit = event.pull_request.head.sha if event.pull_request else os.environ.get("GITHUB_SHA", "")
    link = f"[Report and traces]({report_url or runner.run_url()})"
    text = f"{read_text(folder.summary)}\n{link} for the suite {code(_name(suite))} at commit {commit[:12]}.\n"
    runner.add_to_summary(text)
    places = {}
    with suppress(InputError):  # The verdict has said what is wrong with the suite.
        places = read_suite(suite).case_places
    runner.annotate(verdict.findings, places)
    return verdict, text


def _max_attempts(suite: Path, base: str) -> int | None:
    """The base's, so that a fixer cannot raise it. A suite that cannot be read is for the gate to report."""
    with suppress(InputError), suite_at_base(suite, base) as (at_base, _, _):
        return at_base.settings.gate.max_attempts
    return None


def _refuse(comment: Comment, cap: int) -> None:
    finding = Finding(
        level="blocked",
        message=f"This pull request was blocked {counted(comment.blocked, 'time')}, and max_attempts is {cap}.",
        remedy=f"The gate runs again when someone other than the author adds the label {RETRY_LABEL}.",
    )
    notice = f"## ❌ evalkit: no attempts left\n\n{finding.text}\n\n"
    runner.annotate([finding])
    runner.add_to_summary(notice)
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
        runner.annotate([Finding(level="warning", message=f"{what}: {error}.")])
