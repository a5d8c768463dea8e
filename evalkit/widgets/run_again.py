"""This module has the gate page's Run again button."""

import asyncio
import io
from collections.abc import Callable
from contextlib import redirect_stderr

import ipywidgets as w

from evalkit.pipeline.gate_notebook import run_age
from evalkit.pipeline.result import GateResult
from evalkit.views.html import render
from evalkit.views.widgets import Notice, html, panel, row


class RunAgain:
    """This bar says how old the run on show is, and has the button that replaces it.

    Make it in a cell, where the kernel's main loop is running.
    """

    def __init__(self, result: GateResult, run: Callable[[], GateResult]) -> None:
        self._run, self._main_loop = run, asyncio.get_running_loop()
        self.age, self.notice = html(), Notice()
        self.button = w.Button(description="Run again")
        self.button.on_click(self._start)
        self.widget = panel(row(self.button, self.age, look="ek-bar"), self.notice.widget)
        self._describe(result)

    def _describe(self, result: GateResult) -> None:
        self.age.value = render("widgets/templates/run_age.html", out=result.out, age=result.out and run_age(result))

    def _start(self, _: w.Button) -> None:
        self.button.disabled = True
        self.notice.say("Running. Interrupt the kernel to stop.")
        # A click may arrive on another thread, which an interrupt would never reach.
        self._main_loop.call_soon_threadsafe(self.notice.run, self._finish)

    def _finish(self) -> None:
        try:
            with redirect_stderr(_ProgressLine(self.notice)):
                self._describe(self._run())
        finally:
            self.button.disabled = False


class _ProgressLine(io.StringIO):
    """This stream shows the progress bar in a notice, because outside a cell it has nowhere to go."""

    def __init__(self, notice: Notice) -> None:
        super().__init__()
        self._notice = notice

    def write(self, text: str) -> int:
        if text.strip():
            self._notice.say(text.strip())
        return len(text)
