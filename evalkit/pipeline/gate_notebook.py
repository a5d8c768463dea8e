"""The steps of gate.ipynb."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import (
    check_parameters,
    find_suite,
    flag_parameter,
    text_parameter,
    texts_parameter,
)
from evalkit.pipeline.gate import could_not_run, gate_with
from evalkit.pipeline.result import GateResult, open_result
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.wording import counted
from evalkit.running.setup import RunOptions
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.views.text import closing_lines

# The command's options that the running notebook is too old to declare. The command sets them in a cell of its own.
UNDECLARED: dict[str, object] = {}


class GateFailed(EvalkitError):
    """The status is not `pass`. Raising is the only way to make plain papermill exit with other than 0."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def read_options(**parameters: object) -> RunOptions:
    """Check the notebook's parameters. Headless, a bad one also leaves an `error` verdict in place of any older.

    Args:
        parameters: The arguments of `evalkit.gate`. A `suite` of None is the one here, or else the example.
    """
    options, parameters = RunOptions(suite=Path()), parameters | UNDECLARED
    try:
        out, saved = (_optional_path(name, parameters.get(name)) for name in ("out", "saved"))
        options = replace(options, out=out or saved, saved=saved)
        folder = find_suite(parameters.get("suite"))
        # The example may lie inside the installed package, which is no place for a run.
        home = Path() if parameters.get("suite") is None else folder
        options = replace(options, suite=folder, out=options.out or default_out(home))
        check_parameters()
        checked = {name: _READERS[name](name, value) for name, value in parameters.items() if name in _READERS}
        return replace(options, **checked)
    except InputError as error:
        if options.out and is_headless():
            could_not_run(str(error), options)
        raise


def open_or_run(options: RunOptions) -> GateResult:
    """Headless, always run. In JupyterLab, reopen the saved run if there is one, so that Run All spends nothing."""
    if is_headless() or options.saved or options.resume or not options.folder().verdict.exists():
        return run_afresh(options)
    return open_result(options.folder().path)


def run_afresh(options: RunOptions) -> GateResult:
    # ipykernel sets these, and an agent that obeyed them would answer in colour codes.
    for variable in ("FORCE_COLOR", "CLICOLOR_FORCE"):
        os.environ.pop(variable, None)
    return gate_with(options)


def run_age(result: GateResult) -> str:
    """By the run's own clock, because downloading a folder from CI gives its files today's date."""
    then = datetime.fromtimestamp(RunFolder(result.out or "").verdict.stat().st_mtime, UTC)
    with suppress(ValueError):
        then = datetime.fromisoformat(result.run.info.started).astimezone(UTC)
    seconds = (datetime.now(UTC) - then).total_seconds()
    for unit, length in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds >= length:
            return counted(int(seconds // length), unit)
    return "less than a minute"


def require_pass(result: GateResult) -> None:
    """Headless, raise unless the status is `pass`. In JupyterLab a verdict is something to read, not an exception."""
    if result.status != "pass" and is_headless():
        raise GateFailed(closing_lines(result))


def _optional_text(name: str, value: object) -> str | None:
    return None if value is None else text_parameter(name, value)


def _optional_path(name: str, value: object) -> Path | None:
    return None if value is None else Path(text_parameter(name, value))


_READERS: dict[str, Callable[[str, object], Any]] = {
    **dict.fromkeys(("traces", "cases"), texts_parameter),
    **dict.fromkeys(("base", "history", "replay", "tier"), _optional_text),
    **dict.fromkeys(("accept_suite_change", "resume", "no_judges", "no_replay"), flag_parameter),
}
