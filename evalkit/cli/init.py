"""`evalkit init` starts a suite."""

import os
import shlex
from pathlib import Path

import click

from evalkit.cli import say
from evalkit.integrations.github.workflows import remaining_steps
from evalkit.pipeline.init import FIRST_CASE, init_suite

_BUILD_FILES = ("pyproject.toml", "setup.cfg")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--agent", metavar="REF", help="Your agent, in place of the example: package.module:name, file.py:name or a URL."
)
@click.option("--github", is_flag=True, help="Also write GitHub workflows and a CODEOWNERS line.")
def command(folder: Path, *, agent: str | None, github: bool) -> None:
    """Make a suite that runs as it is, with its notebooks."""
    for path in init_suite(folder, agent=agent, github=github):
        if path.name in _BUILD_FILES:
            say(f"Named your package in {os.path.relpath(path)}, or setuptools would take the suite for another one")
        else:
            say(f"Wrote {os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path}")
    suite = shlex.quote(str(folder))
    if agent is None:
        say(f"\nNext: evalkit gate {suite}")
    else:
        say(f"\nNext, see one draw:\n  evalkit try {suite} {FIRST_CASE['id']}")
        say(f"Write your cases in {folder / 'cases.jsonl'}, and record how the agent does today:")
        say(f"  evalkit baseline {suite}\nThen, after each change:\n  evalkit gate {suite}")
    for step in remaining_steps(folder) if github else ():
        say(f"- {step}")
