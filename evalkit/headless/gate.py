"""The gate by way of its notebook. Whatever happens in the kernel, the verdict, the exit code and the report agree."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from evalkit.headless.execution import Failure, execute, literal, parameters_cell, prepare, read_notebook
from evalkit.headless.export import outputs_cell, write_notebook, write_report
from evalkit.headless.kernel import Kernel
from evalkit.integrations.jupyter.notebook import assigned_names, notebook_path
from evalkit.pipeline.gate import could_not_run, gate_with
from evalkit.pipeline.gate_notebook import GateFailed
from evalkit.pipeline.result import GateResult, error_result, open_result, write_verdict
from evalkit.records.errors import EvalkitError
from evalkit.records.run import Finding
from evalkit.running.errors import findings_for
from evalkit.running.setup import RunOptions
from evalkit.store.files import locked, packaged
from evalkit.store.redaction import redact, redacting
from evalkit.store.run_folder import REPORT, RunFolder, require_replaceable
from evalkit.store.suite import suite_folder
from evalkit.views.report import overview, shows_verdict, whole_report

NOTEBOOK = "gate.ipynb"


def run_gate(kernel: Kernel, suite: Path, parameters: Mapping[str, Any]) -> GateResult:
    paths = {name: Path(parameters[name]) for name in ("out", "saved") if parameters.get(name)}
    options = RunOptions(suite=suite, **{**parameters, **paths})
    folder = options.folder()
    if options.is_in_place and (trial := gate_with(options)).out is None:
        return trial  # It was refused, and the saved run stays as it was, with its report.
    with redacting(suite), ExitStack() as stack:
        try:
            if not folder.path.is_file():
                stack.enter_context(locked(folder.path / REPORT, wait_s=0))
            folder.forget_verdict()
            with folder.claimed(reading=options.read_paths):
                require_replaceable(folder.path, "gate", [REPORT, NOTEBOOK])
        except (EvalkitError, OSError) as error:
            return error_result(findings_for(error), suite=str(suite), out=None)

        given = {name: value for name, value in parameters.items() if value}
        notebook, failure = _execute(kernel, suite, {**given, "suite": suite, "out": folder.path})
        result, failure = _settle(options, failure)
        if result.out is None:
            return result
        try:
            _publish(notebook, result, folder, is_whole=failure is None)
        except Exception as error:
            result = _with_error(result, folder, redact(f"The report could not be written: {error}"))
            with suppress(Exception):  # on a full disk, the exit code and the terminal still tell
                write_report([outputs_cell(overview(result).outputs)], folder.path, title=result.status.capitalize())
        return result


def _execute(kernel: Kernel, suite: Path, parameters: Mapping[str, Any]) -> tuple[NotebookNode, Failure | None]:
    base = None if parameters.get("accept_suite_change") else parameters.get("base")
    try:
        with _trusted_folder(suite, base) as folder:
            notebook = _prepare(notebook_path("gate", folder), parameters)
    except EvalkitError as error:
        return nbformat.v4.new_notebook(), Failure(type(error).__name__, str(error))
    return notebook, execute(kernel, notebook, NOTEBOOK)


def _prepare(path: Path, parameters: Mapping[str, Any]) -> NotebookNode:
    """The notebook with its parameters. Those that an older copy does not declare go straight to `read_options`."""
    notebook = read_notebook(path)
    declared = assigned_names(parameters_cell(notebook))
    newer = {name: literal(value) for name, value in parameters.items() if name not in declared}
    if not newer or not any("read_options(" in cell.source for cell in notebook.cells):
        return prepare(path, parameters)
    notebook = prepare(path, {name: value for name, value in parameters.items() if name in declared})
    source = f"from evalkit.pipeline import gate_notebook\n\ngate_notebook.UNDECLARED.update({newer!r})"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(source, metadata={"tags": []}))
    return notebook


@contextmanager
def _trusted_folder(suite: Path, base: str | None) -> Iterator[Path]:
    """Where to look for the notebook. A change must not be judged by one that it has edited."""
    if base is None:
        yield suite
        return
    from evalkit.suite_guard.base_suite import suite_at_base

    with ExitStack() as stack:
        folder = packaged("notebooks")
        with suppress(EvalkitError):  # the gate meets the same fault, and reports it
            folder = stack.enter_context(suite_at_base(suite_folder(suite), base, accept_change=False))[0].folder
        yield folder


def _settle(options: RunOptions, failure: Failure | None) -> tuple[GateResult, Failure | None]:
    """The result that stands, and the failure unless it is only the last cell reporting that result."""
    folder = options.folder()
    try:
        if not folder.verdict.exists():
            raise EvalkitError(
                f"{NOTEBOOK} ended without writing a verdict; delete the suite's copy to use evalkit's own"
            )
        result = open_result(folder.path)
    except EvalkitError as error:
        failure = failure or Failure(type(error).__name__, str(error))
        return could_not_run(failure.message, _writing(options)), failure
    if failure is None or (failure.exception == GateFailed.__name__ and result.status != "pass"):
        return result, None
    if failure.exception == KeyboardInterrupt.__name__ and result.status == "error":
        return result, failure
    return _with_error(result, folder, failure.message), failure


def _writing(options: RunOptions) -> RunOptions:
    """The same folder, with no claim to be left as it was."""
    return dataclasses.replace(options, out=options.folder().path, traces=options.read_paths, saved=None)


def _with_error(result: GateResult, folder: RunFolder, message: str) -> GateResult:
    """Add an error to a verdict that is already written. A block still stands, and so does the saved run."""
    remedy = f"The run itself is saved: `evalkit gate --from` on {folder.path} decides it again with no calls."
    error = Finding(code="report_failed", level="error", message=message, remedy=remedy if result.verdict.cases else "")
    result = dataclasses.replace(result, verdict=result.verdict.with_findings(error))
    with (
        suppress(EvalkitError, OSError),
        locked(folder.verdict, wait_s=0),
    ):  # On a full disk, the exit code still tells.
        write_verdict(folder, result)
    return result


def _publish(notebook: NotebookNode, result: GateResult, folder: RunFolder, *, is_whole: bool) -> None:
    """The notebook's outputs are the report only if it ran to its end, and they show the verdict."""
    cells = notebook.cells
    if not is_whole:
        notebook.cells = [outputs_cell(overview(result).outputs), *cells]
        cells = []
    write_notebook(notebook, folder.path / NOTEBOOK)
    if not any(shows_verdict(output.get("data", {})) for cell in cells for output in cell.get("outputs", [])):
        cells = [outputs_cell(whole_report(result).outputs), *cells]
    write_report(cells, folder.path, title=result.status.capitalize())
