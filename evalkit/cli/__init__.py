"""The `evalkit` command: argument parsing and exit codes, nothing else."""

import atexit
import gc
import io
import os
import sys
import threading
from importlib import import_module
from typing import Any, NoReturn

import click

COULD_NOT_RUN = 2
EXIT_PATIENCE_S = 5

_OUR_PID = os.getpid()
_hard_exit = os._exit

_MODULES = {
    "init": "init",
    "gate": "gate",
    "baseline": "baseline",
    "run": "run",
    "noise": "noise",
    "import": "importing",
    "discover": "discover",
    "history": "history",
    "github": "github",
    "teardown": "teardown",
    "sweep": "sweep",
}


class _Commands(click.Group):
    """Loads only the command that is asked for, and keeps a crash from exiting 1, which means blocked."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run as the whole process, which a Python agent shares."""
        # A run makes many small records and almost no cycles, so looking for them so often, or at exit, is waste.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        os._exit = _exit_without_a_verdict
        try:
            return self.main(*args, **options)
        except SystemExit as ending:
            # Python would wait for ever on a thread that a timed-out draw left hanging.
            last_resort = threading.Timer(EXIT_PATIENCE_S, _hard_exit, [ending.code or 0])
            last_resort.daemon = True
            last_resort.start()
            raise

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
    from evalkit.store.redaction import redact
    from evalkit.views.text import log_line

    click.echo("\n".join(map(log_line, redact(text).split("\n"))), err=err)


def _exit_without_a_verdict(status: int) -> NoReturn:
    """An agent's `os._exit(0)` would read as a pass. A child that it forked may end as it likes."""
    if os.getpid() != _OUR_PID:
        _hard_exit(status)
    print(f"Could not run: the agent, a judge or a check called os._exit({status}).", file=sys.__stderr__)
    _hard_exit(COULD_NOT_RUN)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="agent-evalkit", prog_name="evalkit")
def main() -> None:
    """Fail a pull request when an LLM agent got worse, and only then.

    Exit codes: 0 pass, 1 blocked, 2 could not run, 3 inconclusive.
    """
