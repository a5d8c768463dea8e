"""`evalkit github` has the steps that the generated workflows take before and after the gate."""

import sys
from pathlib import Path

import click

from evalkit.pipeline.github import comment_on_pull_request, prepare, publish_trends, track_nightly_drop
from evalkit.records.verdict import EXIT_CODES

_suite = click.argument("suite", type=click.Path(path_type=Path))
_out = click.option(
    "--from", "out", required=True, type=click.Path(path_type=Path), help="The folder that evalkit gate wrote."
)
_report_url = click.option("--report-url", default="", help="Where the report is kept. Default: the workflow run.")


@click.group("github")
def command() -> None:
    """The steps of the workflows that `evalkit init --github` writes."""


@command.command("prepare")
@_suite
@click.option("--base", required=True, metavar="REF", help="The commit that the pull request is compared with.")
def prepare_command(suite: Path, base: str) -> None:
    """Say whether a suite change was accepted; exit 1 if no attempts are left."""
    if not prepare(suite, base):
        sys.exit(EXIT_CODES["blocked"])


@command.command("comment")
@_suite
@_out
@_report_url
def comment_command(suite: Path, out: Path, report_url: str) -> None:
    """Write the pull-request comment, the job summary and the annotations."""
    comment_on_pull_request(suite, out, report_url)


@command.command("issue")
@_suite
@_out
@_report_url
def issue_command(suite: Path, out: Path, report_url: str) -> None:
    """Open or update one issue if the run was blocked, and close it after a pass."""
    track_nightly_drop(suite, out, report_url)


@command.command("trends")
@click.argument("history", type=click.Path(path_type=Path))
def trends_command(history: Path) -> None:
    """Add a history's signals to the job summary, with a warning for each that fired."""
    publish_trends(history)
