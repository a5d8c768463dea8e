import shlex
from pathlib import Path

import click

from evalkit.cli import say
from evalkit.integrations.github.workflows import remaining_steps
from evalkit.pipeline.init import init_suite


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--github", is_flag=True, help="Also write GitHub workflows and a CODEOWNERS line.")
def command(folder: Path, *, github: bool) -> None:
    """Make a suite that runs as it is, with its notebooks."""
    for path in init_suite(folder, github=github):
        say(f"Wrote {path}")
    say(f"\nNext: evalkit gate {shlex.quote(str(folder))}")
    for step in remaining_steps(folder) if github else ():
        say(f"- {step}")
