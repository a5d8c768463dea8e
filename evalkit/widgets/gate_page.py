"""This module has the cells of gate.ipynb."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.pipeline.gate_notebook import run_afresh
from evalkit.pipeline.result import GateResult
from evalkit.records.verdict import Result
from evalkit.running.setup import RunOptions
from evalkit.views import report

if TYPE_CHECKING:
    import ipywidgets as w


class GatePage:
    """This is the page that shows one run. Headless, its cells are the sections of the report, and load no widget.

    Args:
        options: What Run again passes to the gate.
        result: The run on show. Run again replaces it, here and in every cell.
    """

    def __init__(self, options: RunOptions, result: GateResult) -> None:
        self.options, self.result = options, result
        self._redraws: list[Callable[[], None]] = []

    def run_again_button(self) -> "w.Widget | None":
        if is_headless():
            return None
        from evalkit.widgets.run_again import RunAgain

        return RunAgain(self.result, self._run_again).widget

    def show(self, section: Callable[[Result], report.Section]) -> report.Section | None:
        """Show a `section` of `evalkit.views.report` that is all HTML, and keep it in step with the run on show."""
        if is_headless():
            return section(self.result)
        from IPython.display import display

        def output() -> dict[str, str]:
            return {"text/html": "".join(each["text/html"] for each in section(self.result).outputs)}

        handle = display(output(), raw=True, display_id=True)
        self._redraws.append(lambda: handle.update(output(), raw=True))
        return None

    def tuner(self) -> "w.Widget | report.Section":
        """The tuner, or headless the figures of the distributions."""
        if is_headless():
            return report.distributions(self.result)
        from evalkit.tuning.session import Tuning
        from evalkit.tuning.tuner import Tuner
        from evalkit.views.widgets import column, replace_children

        holder = column()
        tuning: Tuning | None = None

        def redraw() -> None:
            nonlocal tuning
            replace_children(holder, [])
            if self.result.verdict.rules:
                tuning = Tuning(self.result, Path(self.options.name), earlier=tuning)
                holder.children = [Tuner(tuning).widget]

        redraw()
        self._redraws.append(redraw)
        return holder

    def _run_again(self) -> GateResult:
        self.result = run_afresh(replace(self.options, saved=None, resume=False))
        for redraw in self._redraws:
            redraw()
        return self.result
