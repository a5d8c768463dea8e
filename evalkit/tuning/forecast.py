"""The forecast shows what the chosen rules would do in the long run: false blocks, catches and cost."""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import anywidget
import ipywidgets as w
import traitlets
from plotly.offline import get_plotlyjs

from evalkit.policy import Drop, ErrorRates
from evalkit.records.case import named_judges
from evalkit.records.policy import Policy
from evalkit.tuning.session import Tuning
from evalkit.views.figures import AMBER, BLUE, CONFIG, INK, Figure, figure
from evalkit.views.html import render, static
from evalkit.views.widgets import Inputs, Notice, column, html, option, row, set_shown

PAUSE_S = 0.3

_STALE = "ek-stale"

_TICKS = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)


class Chart(anywidget.AnyWidget):
    """A chart is a figure that is redrawn in place when `figure` is set.

    One chart on the page must bring plotly.js, which the others then share. plotly's own FigureWidget would send its
    5 MB for each chart, and validate every change.
    """

    _esm = static("chart.js")
    figure: "traitlets.Dict[str, object]" = traitlets.Dict().tag(sync=True)
    figure_config = traitlets.Dict(CONFIG).tag(sync=True)
    plotly = traitlets.Unicode().tag(sync=True)

    def __init__(self, figure: Figure, *, brings_plotly: bool = False) -> None:
        super().__init__(figure=figure, plotly=get_plotlyjs() if brings_plotly else "")
        self.add_class("ek-chart")


class Forecast:
    """This widget simulates the rules as they change.

    That takes up to seconds, so it waits for a pause and runs on its own thread. `is_current` says if it has caught up.
    """

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.is_current = False
        self._timer: threading.Timer | None = None
        self._one_at_a_time = threading.Lock()
        self.notice, self.tiles = Notice(), html(render("tuning/templates/rates.html", rates=None, drop=None))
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
        self.is_current = False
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
        self.tiles.value = render("tuning/templates/rates.html", rates=rates, drop=drop)
        self.caveats.value = escape(" ".join(rates.caveats))
        self.tiles.remove_class(_STALE)
        points = self._tuning.trade_off(drop)
        if self._is_newest():
            self.chart.figure = trade_off_figure(points, rates)
            self.curve.remove_class(_STALE)
            self.is_current = True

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


def trade_off_figure(points: Sequence[tuple[Policy, ErrorRates]], chosen: ErrorRates | None) -> Figure:
    """False blocks against catches, for the evidence ratchet at each rate, the strict one and the chosen rules.

    False blocks are on a square-root scale, because the choice is made between 0 and 5%, and strict may lie at 50%.
    """
    evidence = {f"rate {policy.false_block_rate:.1%}": rates for policy, rates in points if policy.ratchet != "strict"}
    strict = {str(policy.ratchet): rates for policy, rates in points if policy.ratchet == "strict"}
    ring = {"color": INK, "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        _points("evidence ratchet", evidence, "lines+markers", {"color": BLUE, "size": 7}),
        _points("strict ratchet", strict, "markers", {"color": AMBER, "size": 10, "symbol": "diamond"}),
        _points("these rules", {"these rules": chosen} if chosen else {}, "markers", ring),
    ]
    widest = max([math.sqrt(0.05), *(place for trace in traces for place in trace["x"])])
    lowest = min([0.9, *(share for trace in traces for share in trace["y"])])
    return figure(
        traces,
        title="The trade-off: top left is best",
        height=300,
        showlegend=True,
        xaxis={
            "title": {"text": "unchanged runs blocked", "standoff": 6},
            "range": [-0.03 * widest, 1.06 * widest],
            "tickvals": [math.sqrt(share) for share in _TICKS],
            "tickangle": 0,
            "ticktext": [f"{share:.0%}" for share in _TICKS],
        },
        yaxis={
            "title": {"text": "drops caught", "standoff": 6},
            "range": [lowest - 0.1, 1.04],
            "tickformat": ".0%",
        },
    )


def _points(name: str, points: dict[str, ErrorRates], mode: str, marker: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        "x": [math.sqrt(rates.false_blocks) for rates in points.values()],
        "y": [rates.catches for rates in points.values()],
        "text": [
            f"{label}<br>blocks {rates.false_blocks:.1%}, catches {rates.catches:.1%}<br>{rates.agent_calls:,.0f} draws"
            for label, rates in points.items()
        ],
        "marker": marker,
        "hoverinfo": "text",
    }
