"""The steps of gate.ipynb, and what its page reads from a run's folder."""

import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import (
    check_parameters,
    find_suite,
    flag_parameter,
    text_parameter,
    texts_parameter,
)
from evalkit.pipeline.gate import could_not_run, gate_with
from evalkit.pipeline.result import GateResult, error_result, open_result
from evalkit.policy import decide
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.run import Finding, Run
from evalkit.records.wording import counted
from evalkit.running.errors import findings_for
from evalkit.running.setup import RunOptions, chosen
from evalkit.store.documents import read_document
from evalkit.store.run_folder import SavedRun, default_out
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.trends.pooling import HISTORY_CODES
from evalkit.views.text import closing_lines

# The command's options that the running notebook is too old to declare. The command sets them in a cell of its own.
UNDECLARED: dict[str, object] = {}

_STOPPED = ("unfinished", "interrupted", "spend_cap")


class GateFailed(EvalkitError):
    """The status is not `pass`. Raising is the only way to make plain papermill exit with other than 0."""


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
    """Headless, run the gate. In JupyterLab, open the run that is in `out`, because there only a button spends money.

    If there is none, the result is an `error` that says so. A suite that is wholly simulated is run instead.
    """
    folder = options.folder()
    if is_headless() or options.saved or (not folder.path.exists() and _is_free(options)):
        return run_afresh(options)
    return read_folder(options).result


def _is_free(options: RunOptions) -> bool:
    """Whether the agent and the judge are both marked as simulated. Another `out` means that a run was expected."""
    try:
        settings = read_settings(Path(options.name, SETTINGS_FILE))
    except InputError:
        return False
    is_simulated = settings.agent and settings.agent.simulated and (settings.judge is None or settings.judge.simulated)
    is_usual = options.folder().path in (default_out(options.name), default_out(Path()))
    return bool(is_simulated and is_usual and not (settings.user and settings.user.model))


class Contents(NamedTuple):
    """What a run's folder holds.

    Attributes:
        result: Its verdict. If it has none, this is an `error` whose `out` is None, and which says why.
        drawn: The run whose draws it has. That is an earlier one than `result` if the last could not start.
        is_unfinished: Whether that run was stopped, so that it can be resumed.
    """

    result: GateResult
    drawn: GateResult | None = None
    is_unfinished: bool = False


def read_folder(options: RunOptions) -> Contents:
    folder = options.folder()

    def nothing(*findings: Finding) -> GateResult:
        return error_result(list(findings), suite=options.name, out=None)

    try:
        saved = read_document(folder.saved_run, SavedRun) if folder.saved_run.exists() else SavedRun(run=Run())
        is_unfinished = any(finding.code in _STOPPED for finding in saved.run.findings)
        if not folder.verdict.exists():
            is_begun = is_unfinished or saved.run.draws
            message = "holds a run with no verdict, which is under way or was killed" if is_begun else "holds no run"
            finding = Finding(code="no_run", level="error", message=f"{folder.path.absolute()} {message}.")
            return Contents(nothing(finding), None, is_unfinished)
        result = open_result(folder.path)
        if result.verdict.cases or not saved.run.draws:
            return Contents(result, result if result.verdict.cases else None, is_unfinished)
        run, baseline, policy = folder.read_run().run, saved.baseline, saved.policy
        verdict, traces = decide(run, baseline, policy), folder.read_traces()
        kept = GateResult(run=run, baseline=baseline, policy=policy, verdict=verdict, traces=traces, out=folder.path)
        return Contents(result, kept, is_unfinished)
    except InputError as error:
        return Contents(nothing(*findings_for(error)))


def unused_parameters(options: RunOptions, run: Run) -> list[str]:
    """The notebook's parameters that ask for something other than this run."""
    info, codes = run.info, {finding.code for finding in run.findings}
    names = [Path(path).name for path in options.traces[:3] if Path(path).is_file()]
    differs = {
        "traces": options.traces and (info.live or not all(name in info.agent for name in names)),
        "base": options.base and options.base != info.base,
        "accept_suite_change": options.accept_suite_change and "suite_change_accepted" not in codes,
        "history": options.history and codes.isdisjoint(HISTORY_CODES),
        "replay": options.replay and run.cost.model_calls is None,
        "no_replay": options.no_replay and run.untouched,
        "tier": options.tier and options.tier != info.tier,
        "cases": options.cases and not (info.is_partial and _are_picked(run, options.cases)),
        "no_judges": options.no_judges and not info.no_judges,
    }
    return [name for name, does in differs.items() if does]


def _are_picked(run: Run, patterns: Sequence[str]) -> bool:
    with suppress(InputError):
        return chosen(run.cases, patterns) == run.cases
    return False


def run_afresh(options: RunOptions) -> GateResult:
    # ipykernel sets these, and an agent that obeyed them would answer in colour codes.
    for variable in ("FORCE_COLOR", "CLICOLOR_FORCE"):
        os.environ.pop(variable, None)
    return gate_with(options)


def run_apart(options: RunOptions, show: Callable[[str], None]) -> None:
    """Run the gate in a process of its own, so that the page keeps answering. Interrupting the kernel stops it too.

    `show` gets each line of its progress. It raises `EvalkitError` if the gate could not write to its folder.
    """
    launch = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _run_as_child; _run_as_child()"
    pipe, last = subprocess.PIPE, ""
    with subprocess.Popen([sys.executable, "-c", launch], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as child:
        assert child.stdin and child.stdout
        pickle.dump(options, child.stdin)
        child.stdin.close()
        for line in filter(str.strip, io.TextIOWrapper(child.stdout, errors="replace")):
            show(last := line.strip())
    if child.returncode:
        raise EvalkitError(last if child.returncode > 0 else "The run's process was killed.")


def _run_as_child() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # An idle kernel ignores it, and passes that on.
    result = run_afresh(pickle.load(sys.stdin.buffer))
    sys.exit(" ".join(result.verdict.reasons).replace("\n", " ") if result.out is None else 0)


def run_age(result: GateResult) -> str:
    """By the run's own clock, because downloading a folder from CI gives its files today's date."""
    try:
        seconds = (datetime.now(UTC) - datetime.fromisoformat(result.run.info.started).astimezone(UTC)).total_seconds()
    except ValueError:
        return "an unknown time"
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
