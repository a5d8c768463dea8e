"""The `evalkit` command: argument parsing and exit codes, nothing else."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Any

import click

COULD_NOT_RUN = 2


_MODULES = {
    "init": "init",
    "try": "trying",
    "gate": "gate",
    "baseline": "baseline",
    "compare": "compare",
    "blame": "blame",
    "mutate": "mutate",
    "run": "run",
    "noise": "noise",
    "import": "importing",
    "discover": "discover",
    "schema": "schema",
    "history": "history",
    "github": "github",
    "teardown": "teardown",
    "sweep": "sweep",
}


class _Commands(click.Group):
    """The group of commands. It loads only the one that is asked for, and keeps a crash from exiting 1 (blocked)."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run as the whole process."""
        # A run makes many small records and almost no cycles, so looking for them so often, or at exit, is waste.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return self.main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"evalkit.cli.{_MODULES[cmd_name]}").command if cmd_name in _MODULES else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, SystemExit):
            raise
        except BaseException as error:
            from evalkit.running.errors import findings_for

            for finding in findings_for(error):
                say(finding.text, err=True)
            ctx.exit(COULD_NOT_RUN)


def say(text: str, *, err: bool = False) -> None:
    """Print text that may quote a user, an agent or a judge."""
    from evalkit.records.wording import log_line
    from evalkit.store.redaction import redact

    click.echo("\n".join(map(log_line, redact(text).split("\n"))), err=err)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="agent-evalkit", prog_name="evalkit")
def main() -> None:
    """Fail a pull request when an LLM agent got worse, and only then.

    Exit codes: 0 pass, 1 blocked, 2 could not run, 3 inconclusive.
    """
