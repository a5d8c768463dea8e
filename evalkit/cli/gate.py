"""`evalkit gate` runs a suite and exits with its verdict."""

import gc
import sys
from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say


@click.command()
@options.suite
@options.traces
@click.option("--out", metavar="DIR", help="Where to write the result.  [default: SUITE/.evalkit/gate]")
@click.option("--base", metavar="REF", help="Take all of the suite but [agent] from this commit.")
@click.option("--accept-suite-change", is_flag=True, help="With --base, use the change's own suite.")
@click.option("--history", metavar="FILE", help="Pool these recent runs of main with the baseline.")
@click.option("--replay", metavar="FILE", help="Replay this recording of main, in place of the suite's own.")
@click.option("--no-replay", is_flag=True, help="Draw every case live.")
@options.tier
@options.cases
@options.resume
@click.option("--from", "saved", metavar="DIR", help="Decide this saved run again under today's rules, with no calls.")
@options.no_judges
@click.option("--no-report", is_flag=True, help="Skip the notebook and report.html.")
@options.dry_run
def command(suite: str, *, no_report: bool, dry_run: bool, **choices: Any) -> None:
    """Decide whether the agent got worse than its baseline."""
    if choices["saved"] and (choices["traces"] or choices["resume"] or dry_run):
        raise click.UsageError("--from makes no calls and reads no new traces; drop --traces, --resume and --dry-run")
    if choices["replay"] and choices["no_replay"]:
        raise click.UsageError("--replay and --no-replay contradict each other; drop one")
    if choices["traces"]:
        gc.set_threshold(5_000_000)  # With no agent to leave cycles behind, looking for them is a tenth of the time.
    if dry_run:
        from evalkit.pipeline.gate import describe
        from evalkit.running.setup import RunOptions

        say(describe(RunOptions(suite=Path(suite), **choices)))
        return
    if no_report:
        from evalkit.pipeline.gate import gate

        result = gate(suite, **choices)
    else:
        from evalkit.headless import run_gate_notebook

        result = run_gate_notebook(suite, **choices)

    from evalkit.views.text import closing_lines

    if choices["saved"] and result.run.draws:
        say("The saved run was decided again with no calls; those counted below are its own.")
    click.echo(closing_lines(result))
    if result.status == "blocked" and choices["base"] and result.run.info.live and not choices["saved"]:
        from evalkit.pipeline.blame import blame_after_gate
        from evalkit.running.setup import RunOptions

        if found := blame_after_gate(RunOptions(suite=Path(suite), **choices), result.verdict, report=not no_report):
            say(f"\n{found}")
    sys.exit(result.verdict.exit_code)
