"""`evalkit compare` says which of several variants is better."""

import sys
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.pipeline.compare import compare, describe
from evalkit.running.setup import RunOptions
from evalkit.variants.experiment import exit_code
from evalkit.variants.pairs import DRAWS_A_CASE, MARGIN
from evalkit.variants.views import comparison_lines


@click.command()
@options.suite
@click.argument("names", nargs=-1, required=True, metavar="A B [C]...")
@click.option("--out", type=Path, metavar="DIR", help="Where to write the result.  [default: SUITE/.evalkit/compare]")
@click.option(
    "--margin",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=MARGIN,
    show_default=True,
    help="The largest difference in score that counts as the same.",
)
@click.option(
    "--draws",
    type=click.IntRange(min=1),
    default=DRAWS_A_CASE,
    show_default=True,
    help="The most draws of a variant, as an average for each case.",
)
@options.tier
@options.cases
@options.resume
@options.no_judges
@options.no_report
@options.dry_run
def command(
    suite: str, names: tuple[str, ...], *, margin: float, draws: int, no_report: bool, dry_run: bool, **choices: Any
) -> None:
    """Say which of two to six variants is better.

    Each is a [variants.NAME] of evalkit.toml, a git ref, the folder of a saved run, or . for the working tree.
    """
    run = RunOptions(suite=Path(suite), **choices)
    if dry_run:
        say(describe(run, names, draws=draws))
        return
    result = compare(run, names, margin=margin, draws=draws, report=not no_report)
    say(comparison_lines(result, run.folder("compare").path))
    sys.exit(exit_code(result.findings))
