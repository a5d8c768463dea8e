"""`evalkit mutate` finds which rules of a prompt file the suite protects."""

import sys
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.pipeline.mutate import describe, mutate
from evalkit.running.setup import RunOptions
from evalkit.variants.experiment import exit_code
from evalkit.variants.mutation_views import mutation_lines


@click.command()
@options.suite
@click.argument("file", type=Path)
@click.option("--out", type=Path, metavar="DIR", help="Where to write the result.  [default: SUITE/.evalkit/mutate]")
@click.option(
    "--max-draws",
    type=click.IntRange(min=1),
    help="When to stop.  [default: rules times cases, counting at least 40 and 20]",
)
@options.tier
@options.cases
@options.resume
@options.no_judges
@options.no_report
@options.dry_run
def command(suite: str, file: Path, *, max_draws: int | None, no_report: bool, dry_run: bool, **choices: Any) -> None:
    """Find which rules of a prompt or AGENTS.md file the suite protects."""
    run = RunOptions(suite=Path(suite), **choices)
    if dry_run:
        say(describe(run, file, max_draws=max_draws))
        return
    result = mutate(run, file, max_draws=max_draws, report=not no_report)
    say(mutation_lines(result, run.folder("mutate").path))
    sys.exit(exit_code(result.findings))
