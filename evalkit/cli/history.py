"""`evalkit history`."""

from pathlib import Path

import click

from evalkit.cli import say
from evalkit.pipeline.history import add_run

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
