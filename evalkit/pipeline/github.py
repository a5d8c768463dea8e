"""The verbs of `evalkit github`, which the generated workflows call before and after the gate."""

from contextlib import suppress
from pathlib import Path

from evalkit.integrations.github import jobs
from evalkit.pipeline.gate import could_not_run
from evalkit.pipeline.history_trends import Trends
from evalkit.records.errors import InputError
from evalkit.records.run import Finding
from evalkit.running.setup import RunOptions
from evalkit.store.run_folder import RunFolder
from evalkit.suite_guard.base_suite import suite_at_base
from evalkit.trends.views import signals_markdown


def prepare(suite: Path, base: str) -> bool:
    """Say whether a suite change was accepted, and return whether the gate may run."""
    return jobs.admit(suite, lambda: _max_attempts(suite, base))


def comment_on_pull_request(suite: Path, out: Path, report_url: str) -> None:
    jobs.post_comment(suite, _with_verdict(suite, out), report_url)


def track_nightly_drop(suite: Path, out: Path, report_url: str) -> None:
    jobs.track_drop(suite, _with_verdict(suite, out), report_url)


def publish_trends(history: Path) -> None:
    trends = Trends(history)
    jobs.add_to_summary(signals_markdown(trends.timeline, trends.signals))
    fired = [signal for signal in trends.signals if signal.state == "fired"]
    jobs.annotate(
        [Finding(code="trend_signal", level="warning", message=each.message, remedy=each.remedy) for each in fired]
    )


def _with_verdict(suite: Path, out: Path) -> RunFolder:
    folder = RunFolder(out)
    if not folder.verdict.exists():
        could_not_run(
            "the gate stopped before it wrote a verdict; see the job's log",
            RunOptions(suite=Path(suite), out=Path(out)),
        )
    return folder


def _max_attempts(suite: Path, base: str) -> int | None:
    """The base's, so that a fixer cannot raise it. A suite that cannot be read is for the gate to report."""
    with suppress(InputError), suite_at_base(suite, base) as (at_base, _, _):
        return at_base.settings.gate.max_attempts
    return None
