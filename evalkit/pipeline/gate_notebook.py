"""The steps of gate.ipynb."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from io import UnsupportedOperation
from pathlib import Path

from evalkit.pipeline.gate import could_not_run, gate
from evalkit.pipeline.result import GateResult, open_result
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.wording import counted
from evalkit.running.notebook import (
    check_parameters,
    find_suite,
    flag_parameter,
    is_headless,
    text_parameter,
    texts_parameter,
)
from evalkit.running.printing import guarded_prints
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.views.text import closing_lines


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """The arguments of `gate`, checked."""

    suite: Path
    out: Path
    traces: list[str]
    base: str | None
    accept_suite_change: bool
    tier: str | None
    resume: bool
    no_judges: bool
    saved: str | None


class GateFailed(EvalkitError):
    """The status is not `pass`. Raising is the only way to make plain papermill exit with other than 0."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def read_options(
    *,
    suite: object,
    out: object,
    traces: object,
    base: object,
    accept_suite_change: object,
    tier: object,
    resume: object,
    no_judges: object,
    saved: object,
) -> GateOptions:
    """Check the notebook's parameters. Headless, a bad one also leaves an `error` verdict in place of any older."""
    folder, run_folder = Path(), None
    try:
        run_folder = _optional_text("out", out) or _optional_text("saved", saved)
        folder = find_suite(suite)
        # The example may lie inside the installed package, which is no place for a run.
        run_folder = run_folder or str(default_out(Path() if suite is None else folder))
        check_parameters()
        return GateOptions(
            suite=folder,
            out=Path(run_folder),
            traces=texts_parameter("traces", traces),
            base=_optional_text("base", base),
            accept_suite_change=flag_parameter("accept_suite_change", accept_suite_change),
            tier=_optional_text("tier", tier),
            resume=flag_parameter("resume", resume),
            no_judges=flag_parameter("no_judges", no_judges),
            saved=_optional_text("saved", saved),
        )
    except InputError as error:
        if run_folder and is_headless():
            could_not_run(str(error), suite=folder, out=run_folder)
        raise


def open_or_run(options: GateOptions) -> GateResult:
    """Headless, always run. In JupyterLab, reopen the saved run if there is one, so that Run All spends nothing."""
    if is_headless() or options.saved or options.resume or not RunFolder(options.out).verdict.exists():
        return run_afresh(options)
    return open_result(options.out)


def run_afresh(options: GateOptions) -> GateResult:
    # ipykernel sets these, and a command agent that obeyed them would answer in colour codes.
    for variable in ("FORCE_COLOR", "CLICOLOR_FORCE"):
        os.environ.pop(variable, None)
    if is_headless():
        _give_back_the_terminal()
    with guarded_prints():
        return gate(**asdict(options))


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


def _give_back_the_terminal() -> None:
    """ipykernel copies into the notebook all that reaches the terminal, such as an agent's child process's secrets."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        if type(stream).__module__ == "ipykernel.iostream":
            with suppress(UnsupportedOperation):  # it was not copying
                os.dup2(stream.fileno(), descriptor)


def _optional_text(name: str, value: object) -> str | None:
    return None if value is None else text_parameter(name, value)
