"""What the chosen rules would do in the long run: false blocks, catches and cost."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

import ipywidgets as w

from evalkit.policy import Drop
from evalkit.records.case import named_judges
from evalkit.tuning.chart import Chart
from evalkit.tuning.session import Tuning
from evalkit.tuning.trade_off import trade_off_figure
from evalkit.views.html import render
from evalkit.views.widgets import Inputs, Notice, column, html, option, row, set_shown

PAUSE_S = 0.3

_STALE = "ek-stale"


class Forecast:
    """Simulating takes up to seconds, so it waits for a pause and runs on its own thread. The newest request wins."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._timer: threading.Timer | None = None
        self._one_at_a_time = threading.Lock()
        self.notice, self.tiles = Notice(), html(render("widget_rates.html", rates=None, drop=None))
        self.caveats = html(look="ek-hint")
        self.chart = Chart(trade_off_figure([], None))
        self.curve = column(self.chart)  # an anywidget keeps the classes it was first drawn with
        drops = [("One case's passes", Drop()), ("Every case's passes", Drop(cases=None, by=0.2))]
        for name in sorted(named_judges(tuning.cases)):
            drops.append((f"The mean of {option(name, 40)}", Drop(cases=None, by=0.15, judge=name)))
        controls = {
            "drop": w.Dropdown(description="The drop to catch", options=drops),
            "by": w.FloatSlider(1.0, min=0.05, max=1, step=0.05, readout_format=".0%"),
        }
        self.inputs = Inputs(controls, self._choose_drop)
        self.controls = (controls["drop"], row(html("Fall by"), controls["by"], look="ek-slider"))

    def follow(self) -> None:
        """Call it after every change to the rules."""
        if self._timer:
            self._timer.cancel()
        for widget in (self.tiles, self.curve):
            widget.add_class(_STALE)
        self._timer = threading.Timer(PAUSE_S, self._update)
        self._timer.daemon = True
        self._timer.start()

    def _choose_drop(self, name: str, value: Any) -> None:
        if name == "drop":
            self.inputs.fill({"by": value.by})
            self.inputs["by"].readout_format = ".2f" if value.judge else ".0%"
        self.follow()

    def _update(self) -> None:
        with self._one_at_a_time, _quick_to_yield():
            if self._is_newest():
                self.notice.run(self._simulate)
                set_shown(self.tiles, not self.notice.widget.value)

    def _simulate(self) -> None:
        kind = self.inputs["drop"].value
        drop = Drop(cases=kind.cases, by=self.inputs["by"].value, judge=kind.judge)
        rates = self._tuning.error_rates(drop)
        if not self._is_newest():
            return
        self.tiles.value = render("widget_rates.html", rates=rates, drop=drop)
        self.caveats.value = escape(" ".join(rates.caveats))
        self.tiles.remove_class(_STALE)
        points = self._tuning.trade_off(drop)
        if self._is_newest():
            self.chart.figure = trade_off_figure(points, rates)
            self.curve.remove_class(_STALE)

    def _is_newest(self) -> bool:
        return threading.current_thread() is self._timer


@contextmanager
def _quick_to_yield() -> Iterator[None]:
    """A slider's handler gives up the interpreter at many numpy calls, and would wait 5 ms each time to get it back."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(usual / 50)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
