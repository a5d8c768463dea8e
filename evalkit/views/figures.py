"""The style that all figures share, and the figure of one evaluator's scores.

A figure is plotly's JSON as a plain dict. `plotly.graph_objects.Figure(figure)` accepts it, and drawing it costs the
kernel no import.
"""

import html
from collections import Counter
from collections.abc import Sequence
from typing import Any

from evalkit.records.policy import COST, LATENCY
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.verdict import RuleResult
from evalkit.records.wording import amount, shorten
from evalkit.views.text import visible

Figure = dict[str, Any]

FIGURE_MIME = "application/vnd.plotly.v1+json"
# plotly.js would otherwise offer a button that uploads the chart.
CONFIG = {"responsive": True, "displayModeBar": False, "showSendToCloud": False}

# Middle tones, which read on a light and on a dark page.
INK = "#737d8a"
GRID = "rgba(128, 138, 150, 0.2)"
BAND = "rgba(59, 125, 216, 0.14)"
GREY = "#a3acb8"
BLUE = "#3b7dd8"
GREEN = "#2a9662"
AMBER = "#c98310"
RED = "#dc4747"

_FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif'
_AXIS = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "fixedrange": True, "automargin": True}

_STEPS = 10
_PALE_BLUE = "rgba(59, 125, 216, 0.55)"
_HATCHED = {"shape": "/", "size": 5, "solidity": 0.55}
_UNITS = {COST: "dollars a draw", LATENCY: "seconds a draw", CHECKS: "share of draws passed"}


def label(text: str, limit: int = 40) -> str:
    """Untrusted text for a title, tick, legend or hover label, where plotly reads tags, math and `%{fields}`."""
    return html.escape(shorten(visible(text), limit), quote=False).replace("$", "&#36;").replace("%", "&#37;")


def figure(data: Sequence[dict[str, Any]], *, title: str, **layout: Any) -> Figure:
    """A figure in the shared style. `title` is escaped here; a table in `layout` is merged into the style's own."""
    style: dict[str, Any] = {
        "title": {"text": f"<b>{label(title, 60)}</b>", "font": {"size": 14}, "x": 0, "xanchor": "left"},
        "template": {},
        "height": 280,
        "margin": {"l": 8, "r": 8, "t": 48, "b": 8},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "font": {"family": _FONT, "size": 12, "color": INK},
        "colorway": [BLUE, AMBER, GREEN, RED, GREY],
        "legend": {"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container", "yanchor": "bottom"},
        "dragmode": False,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
    for key, value in layout.items():
        style[key] = style.get(key, {}) | value if isinstance(value, dict) else value
    return {"data": list(data), "layout": style}


def figure_output(figure: Figure) -> dict[str, Any]:
    """The figure as a cell's output, which JupyterLab and the report both draw."""
    # JupyterLab sizes a figure itself. One that is responsive also measures its hidden tab, and keeps the height 0.
    return {FIGURE_MIME: figure | {"config": CONFIG | {"responsive": False}}}


def show(figure: Figure) -> None:
    """Draw a figure in a notebook. plotly's own `show` would load nbformat into the kernel, at over a second."""
    from IPython.display import display

    display(figure_output(figure), raw=True)


def distribution_figure(rule: RuleResult) -> Figure:
    """One evaluator's case means in the baseline and in this run, against the thresholds of its rule.

    It always has the same series, some of them hidden, so that the tuner can move them in place.
    """
    is_usage = rule.evaluator in (COST, LATENCY)
    limit, limit_name = (rule.ceiling, "ceiling") if is_usage else (rule.floor, "floor")
    delta_limit = _delta_limit(rule, is_usage=is_usage)
    values = [*rule.case_means, *rule.baseline_case_means, limit or 0, delta_limit or 0]
    step = ((max(values) or 1) if is_usage else 1) / _STEPS
    traces = [
        _bars(rule.baseline_case_means, step, name="baseline", marker={"color": GREY, "pattern": _HATCHED}),
        _bars(rule.case_means, step, name="this run", marker={"color": _PALE_BLUE}),
        _band(rule, is_judge=not is_usage and rule.evaluator not in (CHECKS, FORBIDDEN_TOOLS)),
        _line(rule.mean, f"mean {amount(rule.mean, rule.evaluator)}", BLUE, "solid"),
        _line(limit, f"{limit_name} {amount(limit, rule.evaluator)}", RED, "dash"),
        _line(delta_limit, f"delta limit {amount(delta_limit, rule.evaluator)}", AMBER, "dot"),
    ]
    unit = _UNITS.get(rule.evaluator, "mean score")
    return figure(
        traces,
        title=f"{rule.evaluator}: {rule.scored:,} of {rule.planned:,} scored",
        height=300,
        showlegend=True,
        bargap=0.25,
        xaxis={"title": {"text": f"{unit}, by case", "standoff": 6}, "range": [-0.6 * step, (_STEPS + 0.6) * step]},
        yaxis={"title": {"text": "cases", "standoff": 6}, "rangemode": "tozero", **_whole_ticks(traces)},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    )


def _delta_limit(rule: RuleResult, *, is_usage: bool) -> float | None:
    """Where `mean` would miss the delta. The delta is taken on paired cases, so their gap is carried over to it."""
    if rule.delta is None or rule.baseline_mean is None or rule.paired_mean is None or rule.mean is None:
        return None
    paired_limit = rule.baseline_mean * (1 + rule.delta) if is_usage else rule.baseline_mean - rule.delta
    return max(0, paired_limit + rule.mean - rule.paired_mean)


def _bars(values: list[float], step: float, *, name: str, marker: dict[str, Any]) -> dict[str, Any]:
    counts = Counter(round(value / step) for value in values)
    return {
        "type": "bar",
        "name": name,
        "visible": bool(values),
        "x": [place * step for place in range(_STEPS + 1)],
        "y": [counts[place] for place in range(_STEPS + 1)],
        "marker": marker,
        "hovertemplate": "%{y} cases near %{x:.3~g}",
    }


def _band(rule: RuleResult, *, is_judge: bool) -> dict[str, Any]:
    low, high = (rule.mean or 0) - rule.margin, (rule.mean or 0) + rule.margin
    return {
        "type": "scatter",
        "mode": "none",
        "name": f"noise ±{rule.margin:g}",
        "visible": is_judge and rule.mean is not None,
        "x": [low, low, high, high],
        "y": [0, 1, 1, 0],
        "yaxis": "y2",
        "fill": "toself",
        "fillcolor": BAND,
        "hoverinfo": "skip",
    }


def _line(place: float | None, name: str, colour: str, dash: str) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": label(name),
        "visible": place is not None,
        "x": [place, place],
        "y": [0, 1],
        "yaxis": "y2",
        "line": {"color": colour, "dash": dash, "width": 2},
        "hoverinfo": "skip",
    }


def _whole_ticks(traces: list[dict[str, Any]]) -> dict[str, int]:
    """plotly would count a handful of cases in halves."""
    return {"dtick": 1} if max(*traces[0]["y"], *traces[1]["y"]) < 6 else {}
