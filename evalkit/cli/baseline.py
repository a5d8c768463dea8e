"""`evalkit baseline` records how the agent does now, for later changes to be held to."""

import sys
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.pipeline.baseline import BASELINE_DRAWS, WouldLower, describe, update_baseline
from evalkit.records.verdict import EXIT_CODES
from evalkit.running.setup import RunOptions
from evalkit.views.text import baseline_lines


@click.command()
@options.suite
@options.traces
@click.option("--draws", type=click.IntRange(min=1), default=BASELINE_DRAWS, show_default=True, help="Draws a case.")
@click.option("--new", is_flag=True, help="Measure only the cases that have no entry, into files that merge cleanly.")
@click.option("--lower", metavar="REASON", help="Accept a baseline that the ratchet would block, and record why.")
@options.resume
@options.dry_run
def command(suite: str, *, traces: tuple[str, ...], resume: bool, dry_run: bool, **choices: Any) -> None:
    """Measure how each case does now, and write baseline.json and frozen.jsonl."""
    run_options = RunOptions(suite=Path(suite), traces=traces, resume=resume)
    if dry_run:
        say(describe(run_options, draws=choices["draws"], new=choices["new"]))
        return
    try:
        measured = update_baseline(run_options, **choices)
    except WouldLower as refusal:
        say(str(refusal), err=True)
        sys.exit(EXIT_CODES["blocked"])
    if measured is None:
        say("Every case already has a baseline entry.")
    else:
        say(baseline_lines(measured.run, measured.passes, measured.folder))
