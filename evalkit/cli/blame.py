"""`evalkit blame` finds the hunks of a change that cause its regression."""

import sys
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.pipeline.blame import blame, describe
from evalkit.running.setup import RunOptions
from evalkit.variants.experiment import exit_code
from evalkit.variants.search import MAX_DRAWS
from evalkit.variants.views import blame_lines


@click.command()
@options.suite
@click.option("--base", required=True, metavar="REF", help="The branch or commit that the change started from.")
@click.option("--out", type=Path, metavar="DIR", help="Where to write the result.  [default: SUITE/.evalkit/blame]")
@click.option(
    "--from",
    "gated",
    type=Path,
    metavar="DIR",
    help="The blocked gate, whose cases are tried first.  [default: SUITE/.evalkit/gate]",
)
@click.option("--max-draws", type=click.IntRange(min=1), default=MAX_DRAWS, show_default=True, help="When to give up.")
@options.tier
@options.cases
@options.resume
@options.no_judges
@options.no_report
@options.dry_run
def command(suite: str, *, gated: Path | None, max_draws: int, no_report: bool, dry_run: bool, **choices: Any) -> None:
    """Find the hunks of the working tree's change that cause its regression."""
    run = RunOptions(suite=Path(suite), **choices)
    if dry_run:
        say(describe(run, gated=gated, max_draws=max_draws))
        return
    result = blame(run, gated=gated, max_draws=max_draws, report=not no_report)
    say(blame_lines(result, run.folder("blame").path))
    sys.exit(exit_code(result.findings))
