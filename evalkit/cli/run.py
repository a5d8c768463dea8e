"""`evalkit run` draws traces and gives no verdict."""

import re
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.pipeline.run import draw_traces
from evalkit.running.setup import RunOptions
from evalkit.store.run_folder import RunFolder


def _parse_shard(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write I/N with I from 1 to N, such as 2/4")
    return f"{int(match[1])}/{int(match[2])}"


@click.command()
@options.suite
@click.option("--out", required=True, metavar="DIR", help="Where to write traces.jsonl.")
@click.option("--draws", type=click.IntRange(min=1), help="Draws a case.  [default: the suite's number, or 3]")
@click.option("--shard", metavar="I/N", callback=_parse_shard, help="Draw only part I of N, counting from 1.")
@options.tier
@options.resume
def command(suite: str, out: str, draws: int | None, **choices: Any) -> None:
    """Run the agent and save its traces, with no judge and no verdict."""
    run = draw_traces(RunOptions(suite=Path(suite), out=Path(out), **choices), draws=draws)
    for finding in run.findings:
        say(finding.text)
    say(f"Wrote {len(run.draws)} traces to {RunFolder(out).traces}")
    if crashes := [draw for draw in run.draws if draw.error is not None]:
        say(f'The agent crashed on {len(crashes)} of them, first on "{crashes[0].case_id}": {crashes[0].error}')
