"""An executed notebook written without secrets, and its outputs as one HTML file that needs no network."""

import json
import threading
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nbformat
from nbformat import NotebookNode

from evalkit.store.files import write_atomic
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import REPORT
from evalkit.views.figures import CONFIG, FIGURE_MIME
from evalkit.views.html import static

if TYPE_CHECKING:
    from nbconvert import TemplateExporter

LAB_ONLY_TAG = "lab-only"

_loading = threading.Lock()


def outputs_cell(outputs: Iterable[dict[str, Any]]) -> NotebookNode:
    """A cell that shows outputs made outside the kernel."""
    cell: NotebookNode = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", o) for o in outputs])
    return cell


def write_notebook(notebook: NotebookNode, path: Path) -> None:
    write_atomic(path, nbformat.v4.writes(_without_secrets(notebook)) + "\n")


def write_report(cells: Iterable[NotebookNode], out: Path, *, title: str) -> None:
    """The report has the notebook's Markdown and rich outputs. It has no code, streams or cells tagged `lab-only`."""
    shown = [cell for cell in cells if LAB_ONLY_TAG not in cell.metadata.get("tags", [])]
    write_atomic(out / REPORT, _export(shown, title))


def export_in_background() -> None:
    """Load nbconvert and compile the template while the kernel works."""
    threading.Thread(target=_export, args=([], ""), daemon=True).start()


def _export(cells: list[NotebookNode], title: str) -> str:
    resources = {
        "title": title,
        "style": static("evalkit.css") + static("report.css"),
        "figure_mime": FIGURE_MIME,
        "figure_config": CONFIG,
        "plotly": _plotly_js,
        "draw_figures": static("figures.js"),
    }
    with _loading:
        return _exporter().from_notebook_node(_without_secrets({"cells": cells, "metadata": {}}), resources)[0]


@cache
def _exporter() -> "TemplateExporter":
    # HTMLExporter would parse and rewrite the whole page, which takes seconds on a large run.
    from nbconvert import TemplateExporter

    return TemplateExporter(
        template_name="report",
        template_file="index.html.j2",
        extra_template_basedirs=[str(Path(__file__).parent / "templates")],
        default_preprocessors=[],
    )


def _without_secrets(notebook: dict[str, Any]) -> NotebookNode:
    clean: NotebookNode = nbformat.from_dict(redacted(json.loads(json.dumps(notebook))))
    clean.metadata.pop("widgets", None)
    return clean


def _plotly_js() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
