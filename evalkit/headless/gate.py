"""The gate by way of its notebook. Whatever happens in the kernel, the verdict and the report agree."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from evalkit.headless.execution import Failure, execute, prepare, refuse_overwriting
from evalkit.headless.export import REPORT, outputs_cell, write_notebook, write_report
from evalkit.headless.kernel import Kernel
from evalkit.pipeline.gate import could_not_run, default_out
from evalkit.pipeline.notebook import notebook_path
from evalkit.pipeline.result import GateResult, open_result
from evalkit.records.errors import EvalkitError
from evalkit.views.overview import overview_html

NOTEBOOK = "gate.ipynb"


def run_gate(kernel: Kernel, suite: Path, options: Mapping[str, Any]) -> GateResult:
    out = Path(options.get("out") or default_out(suite))
    path = notebook_path("gate", suite)
    refuse_overwriting(path, out)
    for name in ("verdict.json", NOTEBOOK, REPORT):
        (out / name).unlink(missing_ok=True)
    notebook: NotebookNode = nbformat.v4.new_notebook()
    try:
        notebook = prepare(path, {**options, "suite": suite, "out": out})
        failure = execute(kernel, notebook, NOTEBOOK)
    except EvalkitError as error:
        failure = Failure(type(error).__name__, str(error))
    if (out / "verdict.json").exists() and (failure is None or failure.exception == "GateFailed"):
        result = open_result(out)
        write_notebook(notebook, out / NOTEBOOK)
    else:
        result = could_not_run(failure.message if failure else f"{NOTEBOOK} wrote no verdict", suite=suite, out=out)
        write_notebook(notebook, out / NOTEBOOK)
        notebook.cells = [outputs_cell([{"text/html": overview_html(result)}])]
    write_report(notebook, out, title=result.status.capitalize())
    return result
