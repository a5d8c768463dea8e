"""Notebooks run by papermill and exported by nbconvert.

A kernel takes longer to start than anything else here, so both functions start it before they import the rest.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalkit.pipeline.result import GateResult


def run_gate_notebook(suite: Path | str, **options: Any) -> "GateResult":
    """`pipeline.gate.gate` by way of gate.ipynb. Every status also gets the executed notebook and report.html."""
    from evalkit.headless.kernel import Kernel

    with Kernel() as kernel:
        from evalkit.headless.gate import run_gate

        return run_gate(kernel, Path(suite), options)


def execute_notebook(
    name: str, *, command: str, suite: Path | str, out: Path | str, parameters: Mapping[str, object]
) -> None:
    """Run the suite's NAME.ipynb, or else the packaged one, and write it and its report.html into `out`.

    `suite` and `out` are passed as parameters too. If a cell fails, both files are written and EvalkitError is raised.
    """
    from evalkit.headless.kernel import Kernel

    with Kernel() as kernel:
        from evalkit.headless.execution import run_notebook

        run_notebook(kernel, name, command=command, suite=Path(suite), out=Path(out), parameters=parameters)
