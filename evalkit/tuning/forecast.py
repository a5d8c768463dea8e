"""The forecast shows what the chosen rules would do in the long run: false blocks, catches and cost."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from typing import Any, TypeVar

import anywidget
import ipywidgets as w
import traitlets
from plotly.offline import get_plotlyjs

from evalkit.agents.workers import Workers
from evalkit.integrations.jupyter.widgets import (
    Inputs,
    Notice,
    NumberField,
    changing,
    column,
    html,
    option,
    row,
    set_shown,
    set_stale,
    with_look,
)
from evalkit.policy import Drop, ErrorRates
from evalkit.records.case import named_judges
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.tuning.session import Simulation
from evalkit.views.figures import AMBER, BLUE, CONFIG, INK, Figure, figure
from evalkit.views.html import render, static

T = TypeVar("T")

PAUSE_S = 0.3

_TICKS = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)


class Chart(anywidget.AnyWidget):
    """A figure that is redrawn in place when `figure` is set.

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


class Dial:
    """A slider with a field beside it, in which any number from `low` to `high` may be typed.

    The slider only counts hundredths of `top`, so the browser never rounds or clips the value itself. `on_change` gets
    each number that the user sets, or None if the field's text is not one.
    """

    def __init__(
        self,
        label: str,
        on_change: Callable[[float | None], None],
        *,
        low: float = 0,
        high: float,
        is_share: bool = False,
    ) -> None:
        self.top, self.is_share, self._on_change = 1.0, is_share, on_change
        self.slider = with_look(
            w.IntSlider(min=round(100 * low), readout=False), f"ek-{label.lower().replace(' ', '-')}"
        )
        self.field = NumberField(label, low, self._typed, low=low, high=high)
        self.widgets = (self.slider, self.field.widget)
        self._position = Inputs({"slider": self.slider}, self._slid)
        self._shown: tuple[float, float, bool] | None = None

    def show(self, value: float, *, afresh: bool = False) -> None:
        """Set it without reporting a change. Text that is half typed stays until the value changes, or `afresh`."""
        if afresh or (value, self.top, self.is_share) != self._shown:
            self._shown = value, self.top, self.is_share
            self._position.fill({"slider": min(round(100 * value / self.top), 100)})
            self.field.show(value, f"{100 * value:g}%" if self.is_share else "")

    def _slid(self, _: str, position: int) -> None:
        self._set(round(position * self.top / 100, 12))

    def _typed(self) -> None:
        try:
            value = self.field.read()
        except InputError:
            self._on_change(None)
        else:
            self._set(round(value, 12))

    def _set(self, value: float) -> None:
        self.show(value, afresh=True)
        self._on_change(value)


class Forecast:
    """The widget that simulates the rules as they change. `is_current` says if it has caught up.

    That takes up to seconds, so it waits for a pause. It runs in a process of its own and at a low priority, because
    a thread would take the interpreter from the sliders.
    """

    def __init__(self) -> None:
        self.is_current = False
        self._simulation: Simulation | None = None
        self._timer: threading.Timer | None = None
        self._one_at_a_time = threading.Lock()
        self._workers = Workers()
        self._workers.preparations.append(partial(os.nice, 10))
        self.notice, self.tiles = Notice(), html(render("tuning/templates/rates.html", rates=None, drop=None))
        self.caveats = html(look="ek-hint")
        self.chart = Chart(trade_off_figure([], None))
        self.curve = column(self.chart)  # an anywidget keeps the classes it was first drawn with
        self.inputs = Inputs({"drop": w.Dropdown(description="The drop to catch")}, self._choose_drop)
        self.by = Dial("Fall by", self._restart, low=0.01, high=1, is_share=True)
        self.by.show(1.0)
        self.controls = (self.inputs["drop"], row(html("Fall by"), *self.by.widgets, look="ek-slider"))

    def follow(self, simulation: Simulation) -> None:
        """Simulate it, unless that is what is on show."""
        if simulation == self._simulation:
            return
        self._simulation, chosen = simulation, self.inputs["drop"].value
        drops = [("One case's passes", Drop()), ("Every case's passes", Drop(cases=None, by=0.2))]
        for name in sorted(named_judges(simulation.cases)):
            drops.append((f"The mean of {option(name, 40)}", Drop(cases=None, by=0.15, judge=name)))
        self.inputs.offer("drop", drops, next((drop for _, drop in drops if drop == chosen), Drop()))
        self._restart()

    def in_background(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a method of a simulation in the forecast's process, and wait for it."""
        with self._one_at_a_time:
            return self._workers.call(function, *arguments)

    def close(self) -> None:
        """End the forecast's process, which otherwise ends with this one."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        with self._one_at_a_time:
            self._workers.stop()

    def _choose_drop(self, _: str, drop: Drop) -> None:
        self.by.is_share = drop.judge is None
        self.by.show(drop.by)
        self._restart()

    def _restart(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self.is_current = False
        for widget in (self.tiles, self.curve):
            set_stale(widget, True)
        self._timer = threading.Timer(PAUSE_S, self._update)
        self._timer.daemon = True
        self._timer.start()

    def _update(self) -> None:
        with self.notice.showing_errors():
            self._simulate()
        set_shown(self.tiles, not self.notice.widget.value)

    def _simulate(self) -> None:
        simulation, kind = self._simulation, self.inputs["drop"].value
        drop = Drop(cases=kind.cases, by=self.by.field.read(), judge=kind.judge)
        rates = self._if_newest(Simulation.error_rates, simulation, drop)
        with changing:
            if rates is None or not self._is_newest():
                return
            self.notice.say(None)
            self.tiles.value = render("tuning/templates/rates.html", rates=rates, drop=drop)
            self.caveats.value = escape(" ".join(rates.caveats))
            set_stale(self.tiles, False)
            set_shown(self.tiles, True)
        points = self._if_newest(Simulation.trade_off, simulation, drop)
        with changing:
            if points is not None and self._is_newest():
                self.chart.figure = trade_off_figure(points, rates)
                set_stale(self.curve, False)
                self.is_current = True

    def _if_newest(self, function: Callable[..., T], *arguments: object) -> T | None:
        with self._one_at_a_time:
            return self._workers.call(function, *arguments) if self._is_newest() else None

    def _is_newest(self) -> bool:
        return threading.current_thread() is self._timer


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
