"""The page of compare.ipynb. Headless, it loads no widget."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import (
    EXAMPLE_SUITE,
    check_parameters,
    find_suite,
    text_parameter,
    texts_parameter,
)
from evalkit.pipeline.compare import compare, last_comparison_html
from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged
from evalkit.store.parsing import raise_problems
from evalkit.store.run_folder import default_out
from evalkit.variants.pairs import MARGIN
from evalkit.views.html import show_html

if TYPE_CHECKING:
    import ipywidgets as w


def comparison(
    suite: str | Path | None = None,
    variants: str | Sequence[str] = (),
    *,
    margin: float = MARGIN,
    out: str | Path | None = None,
) -> "w.Widget | None":
    """The last comparison, under the controls that make another. Headless, it compares the variants if any are named.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        variants: The variants to compare, or in JupyterLab to start with.
        margin: The largest difference in score that counts as the same.
        out: The comparison's folder. None is `.evalkit/compare` in the suite.
    """
    check_parameters()
    folder, names = find_suite(suite), texts_parameter("variants", variants)
    if not (isinstance(margin, float) and 0 < margin < 1):
        raise InputError(f"the parameter margin is {margin!r}; write a share between 0 and 1, such as 0.05")
    home = Path() if folder == packaged(EXAMPLE_SUITE) else folder
    options = RunOptions(
        suite=folder, out=default_out(home, "compare") if out is None else Path(text_parameter("out", out))
    )
    if not is_headless():
        from evalkit.widgets.compare_panel import ComparePanel

        return ComparePanel(options, names, margin).widget
    findings = compare(options, names, margin=margin).findings if names else []
    show_html(last_comparison_html(options))
    raise_problems([finding.text for finding in findings if finding.level == "error"])
    return None
