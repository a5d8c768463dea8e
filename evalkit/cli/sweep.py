"""`evalkit sweep` deletes the AgentCore runtimes of closed pull requests."""

from collections.abc import Iterator
from pathlib import Path

import click

from evalkit.cli import COULD_NOT_RUN, say
from evalkit.integrations.aws.runtimes import Sweep, sweep
from evalkit.records.errors import InputError
from evalkit.store.documents import read_document, write_document


@click.command("sweep")
@click.argument("suite", type=click.Path(path_type=Path), default=".")
@click.option("--delete", is_flag=True, help="Delete the leftovers. Without it they are only listed.")
@click.option("--json", "json_file", type=click.Path(path_type=Path, dir_okay=False), help="Write the counts here.")
@click.pass_context
def command(context: click.Context, suite: Path, delete: bool, json_file: Path | None) -> None:
    """List the AgentCore runtimes of SUITE whose pull request is closed."""
    if json_file and json_file.exists():
        _remove_earlier_counts(json_file)
    found = sweep(suite, delete=delete)
    if found is None:
        say("The suite has no [agent.agentcore], so there is nothing to sweep.")
        return
    say("\n".join(_lines(found)))
    if json_file:
        write_document(json_file, found)
    if found.failed:
        context.exit(COULD_NOT_RUN)


def _remove_earlier_counts(path: Path) -> None:
    """A sweep that fails must not leave an earlier one's counts to be read as its own."""
    try:
        if path.stat().st_size:
            read_document(path, Sweep)
    except InputError:
        raise InputError(f"{path}: evalkit sweep did not write this file; give --json another name") from None
    if path.is_file() and not path.is_symlink():
        path.unlink()


def _lines(found: Sweep) -> Iterator[str]:
    yield (
        f"Runtimes made for a pull request: {found.runtimes}. Open pull requests: {found.open_pull_requests}. "
        f"Left over: {len(found.leftover)}."
    )
    for name in found.leftover:
        if name in found.failed:
            yield f"  {name}: not deleted: {found.failed[name]}"
        else:
            yield f"  {name}: {'deleted' if name in found.deleted else 'left over; --delete removes it'}"
