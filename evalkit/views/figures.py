"""The style that all figures share.

A figure is plotly's JSON as a plain dict: `plotly.graph_objects.Figure(figure)` accepts it, and drawing it costs
the kernel no import.
"""

import html
from collections.abc import Sequence
from typing import Any

from evalkit.views.text import shorten, visible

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
    return {FIGURE_MIME: figure | {"config": CONFIG}}


def show(figure: Figure) -> None:
    """Draw a figure in a notebook. plotly's own `show` would load nbformat into the kernel, at over a second."""
    from IPython.display import display

    display(figure_output(figure), raw=True)
