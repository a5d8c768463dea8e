"""`evalkit teardown`."""

from pathlib import Path

import click

from evalkit.pipeline.teardown import teardown


@click.command("teardown")
@click.argument("suite", type=click.Path(path_type=Path), default=".")
def command(suite: Path) -> None:
    """Tear down an agent that a killed run of SUITE left deployed."""
    count = teardown(suite)
    click.echo(f"Tore down {count} deployment{'s' * (count != 1)}." if count else "Nothing to tear down.")
