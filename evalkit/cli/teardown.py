"""`evalkit teardown` stops what a killed run left behind."""

from pathlib import Path

import click

from evalkit.pipeline.teardown import teardown


@click.command("teardown")
@click.argument("suite", type=click.Path(path_type=Path), default=".")
def command(suite: Path) -> None:
    """Tear down an agent that a killed run of SUITE left deployed."""
    click.echo(teardown(suite))
