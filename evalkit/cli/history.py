"""`evalkit history` adds a run to a history, or shows the trends in one."""

from pathlib import Path

import click

from evalkit.cli import say
from evalkit.pipeline.history_trends import NOTEBOOK, Trends
from evalkit.store.files import scratch_folder
from evalkit.store.run_folder import REPORT, require_replaceable
from evalkit.trends.entries import add_run

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.group("history")
def command() -> None:
    """Keep a history of the runs on main, and look for trends in it."""


@command.command("add")
@click.argument("run", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--to", "history", required=True, type=_FILE, help="The history. It is created if need be.")
@click.option("--sweep", type=_FILE, help="The counts that evalkit sweep --json wrote.")
def add_command(run: Path, history: Path, sweep: Path | None) -> None:
    """Add the run that evalkit gate wrote to DIR."""
    is_new = add_run(run, history, sweep=sweep)
    say(f"Added the run to {history}." if is_new else f"{history} has this run already.")


@command.command("show")
@click.argument("history", metavar="FILE", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="[default: .evalkit/trends beside FILE]")
@click.option("--no-report", is_flag=True, help="Write signals.json without the notebook and report.html.")
def show_command(history: Path, out: Path | None, no_report: bool) -> None:
    """Look for the signs of a gate that misleads in the last 30 runs of FILE, or of a suite's history.jsonl."""
    trends = Trends(history)
    out = out or scratch_folder(trends.path.parent) / NOTEBOOK
    if not no_report:
        require_replaceable(out, "history", [REPORT, f"{NOTEBOOK}.ipynb"])
    trends.write(out)
    say(repr(trends))
    if not no_report:
        from evalkit.headless import execute_notebook

        execute_notebook(
            NOTEBOOK, command="history", suite=trends.path.parent, out=out, parameters={"history": trends.path}
        )
        say(f"Report: {out / REPORT}")
