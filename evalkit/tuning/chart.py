"""A figure that is redrawn in place."""

import anywidget
import traitlets
from plotly.offline import get_plotlyjs

from evalkit.views.figures import CONFIG, Figure
from evalkit.views.html import static


class Chart(anywidget.AnyWidget):
    """Set `figure` to redraw it. One chart on the page must bring plotly.js, which the others then share.

    plotly's own FigureWidget would send its 5 MB for each chart, and validate every change.
    """

    _esm = static("chart.js")
    figure: "traitlets.Dict[str, object]" = traitlets.Dict().tag(sync=True)
    figure_config = traitlets.Dict(CONFIG).tag(sync=True)
    plotly = traitlets.Unicode().tag(sync=True)

    def __init__(self, figure: Figure, *, brings_plotly: bool = False) -> None:
        super().__init__(figure=figure, plotly=get_plotlyjs() if brings_plotly else "")
        self.add_class("ek-chart")
