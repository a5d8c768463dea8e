"""`evalkit discover` looks for failures on prompts that the suite does not have."""

from pathlib import Path
from typing import Any

import click

from evalkit.cli import options, say
from evalkit.discover.discovery import DEFAULT_DRAWS, DEFAULT_SAMPLE, Discovery
from evalkit.discover.finds import FINDS_FILE
from evalkit.store.redaction import redacting
from evalkit.store.run_folder import default_out, require_replaceable

_COUNT = click.IntRange(min=1)


@click.command("discover")
@options.suite
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--judge", "judges", multiple=True, metavar="NAME", help="Score the sample with it. May be repeated.")
@click.option("--sample", type=_COUNT, default=DEFAULT_SAMPLE, show_default=True, help="Prompts to draw or to judge.")
@click.option("--draws", type=_COUNT, default=DEFAULT_DRAWS, show_default=True, help="Draws for each sampled prompt.")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="[default: SUITE/.evalkit/discover]")
@options.resume
@options.dry_run
def command(suite: str, file: Path, *, out: Path | None, resume: bool, dry_run: bool, **choices: Any) -> None:
    """Look for failures that SUITE has no case for, with no pass or fail.

    FILE holds production traces, or prompts as lines of text, CSV or JSON Lines. Only prompts call the agent.
    """
    require_replaceable(out or default_out(suite, "discover"), "discover", [FINDS_FILE])
    with redacting(suite):
        discovery = Discovery(suite, file, **choices)
        outcome = discovery.planned_calls() if dry_run else repr(discovery.run(out, resume=resume))
    say(outcome)
