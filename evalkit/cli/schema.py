"""`evalkit schema` writes the JSON Schemas of the settings and of a case."""

from pathlib import Path

import click

from evalkit.cli import say
from evalkit.pipeline.schemas import SETTINGS_SCHEMA, write_schemas
from evalkit.records.wording import listed


@click.command("schema")
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False), default=".")
def command(folder: Path) -> None:
    """Write the JSON Schemas of evalkit.toml and of a case into FOLDER, for your editor."""
    say(f"Wrote {listed([str(path) for path in write_schemas(folder)])}.")
    say(f'To have your editor check evalkit.toml, make "#:schema {SETTINGS_SCHEMA}" its first line.')
