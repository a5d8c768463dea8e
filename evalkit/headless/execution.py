"""Running one notebook through papermill."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from papermill.engines import papermill_engines
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from evalkit.headless.export import export_in_background, outputs_cell, write_notebook, write_report
from evalkit.headless.kernel import Kernel
from evalkit.integrations.jupyter.notebook import notebook_path, require_known_parameters
from evalkit.records.errors import EvalkitError, InputError
from evalkit.store.files import read_merged_text
from evalkit.store.redaction import redact, redacting
from evalkit.store.run_folder import REPORT, claimed
from evalkit.views.html import section

_OUR_ERRORS = ("EvalkitError", "InputError", "Unavailable", "SpendCapReached")

# Whatever papermill would log becomes a Failure, which is redacted before it is shown.
logging.getLogger("papermill").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Failure:
    """A failure says why a notebook stopped before its end. `exception` is the name of the class that was raised."""

    exception: str
    message: str


def run_notebook(
    kernel: Kernel, name: str, *, command: str, suite: Path, out: Path, parameters: Mapping[str, object]
) -> None:
    """Run a notebook for this command, and write it and its report into `out`."""
    path = notebook_path(name, suite)
    if (out / path.name).resolve() == path.resolve():
        raise InputError(f"{out}: the executed notebook would replace {path.name} itself; choose another --out")
    with claimed(out, command, [REPORT, path.name]), redacting(suite):
        (out / REPORT).unlink(missing_ok=True)
        notebook = prepare(path, {"suite": suite, "out": out, **parameters})
        failure = execute(kernel, notebook, path.name)
        write_notebook(notebook, out / path.name)
        cells = notebook.cells
        if failure:
            cells = [outputs_cell([{"text/html": section("failure.html", message=failure.message)}])]
        write_report(cells, out, title=path.stem.replace("_", " ").capitalize())
    if failure:
        raise EvalkitError(failure.message)


def read_notebook(path: Path) -> NotebookNode:
    text = read_merged_text(path)
    try:
        notebook: NotebookNode = load_notebook_node(nbformat.reads(text, as_version=4))
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError):
        raise InputError(f"{path}: not a notebook; restore it, or delete it to use evalkit's own") from None
    return notebook


def parameters_cell(notebook: NotebookNode) -> str:
    return next((cell.source for cell in notebook.cells if "parameters" in cell.metadata.tags), "")


def prepare(path: Path, parameters: Mapping[str, object]) -> NotebookNode:
    """Read the notebook and inject the parameters, which papermill would only warn about if they were unknown."""
    notebook: NotebookNode = read_notebook(path)
    require_known_parameters(parameters, parameters_cell(notebook), place=str(path))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    literals = {name: literal(value) for name, value in parameters.items()}
    notebook = parameterize_notebook(notebook, literals)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
    return notebook


def execute(kernel: Kernel, notebook: NotebookNode, name: str) -> Failure | None:
    """Fill the notebook with its outputs, as far as it gets, and stop the kernel."""

    def stop_if_interrupted(**_: object) -> None:
        if kernel.interrupted:
            raise InterruptedError

    export_in_background()
    try:
        papermill_engines.execute_notebook_with_engine(
            None,
            notebook,
            kernel_name="python3",
            km=kernel.manager,
            progress_bar=False,
            store_widget_state=False,
            on_cell_execute=stop_if_interrupted,
        )
        failure = _first_error(notebook, name)
    except Exception as error:
        failure = Failure(type(error).__name__, redact(f"The kernel running {name} stopped: {error}"))
    finally:
        kernel.kill()
    return Failure("KeyboardInterrupt", f"{name} was interrupted.") if failure and kernel.interrupted else failure


def _first_error(notebook: NotebookNode, name: str) -> Failure | None:
    for cell in notebook.cells:
        if cell.metadata.papermill.get("exception"):
            errors = [output for output in cell.outputs if output.output_type == "error"]
            exception, message = (errors[-1].ename, errors[-1].evalue) if errors else ("an error", "")
            if exception not in _OUR_ERRORS:
                message = f"{name}, cell In [{cell.execution_count}], raised {exception}: {message}"
            return Failure(exception, redact(message))
    return None


def literal(value: object) -> object:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [literal(item) for item in value]
    return str(value) if isinstance(value, Path) else value
