"""The cells of gate.ipynb."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.pipeline.result import GateResult
from evalkit.records.verdict import Result
from evalkit.running.setup import RunOptions
from evalkit.views import report

if TYPE_CHECKING:
    import ipywidgets as w

    from evalkit.widgets.run_page import RunPage


class GatePage:
    """The page that shows one run. Headless, its cells are the sections of the report, and load no widget.

    Args:
        options: What Run again passes to the gate.
        result: The run to show. In JupyterLab the page then follows that run's folder.
    """

    def __init__(self, options: RunOptions, result: GateResult) -> None:
        self.options, self._result = options, result
        self._live: RunPage | None = None
        if not is_headless():
            from evalkit.widgets.run_page import page_for

            self._live = page_for(options, result)

    @property
    def result(self) -> GateResult:
        """The run on show."""
        return self._live.contents.result if self._live else self._result

    def run_again_button(self) -> "w.Widget | None":
        """The buttons that run the gate, with the run's age and whatever makes it stale."""
        return self._live.bar if self._live else None

    def show(self, section: Callable[[Result], report.Section]) -> "w.Widget | report.Section":
        """A `section` of `evalkit.views.report` that is all HTML, kept in step with the run on show."""
        return self._live.section(section) if self._live else section(self._result)

    def tuner(self) -> "w.Widget | report.Section":
        """The tuner, or headless the figures of the distributions."""
        return self._live.tuner_holder if self._live else report.distributions(self._result)
