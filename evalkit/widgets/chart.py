"""A figure that is redrawn in place."""

import plotly.graph_objects as go

from evalkit.views.figures import CONFIG, Figure
from evalkit.widgets.parts import column


class Chart:
    """Every figure must have the traces of the first. Only what differs is sent, which keeps a slider smooth."""

    def __init__(self, figure: Figure) -> None:
        self.figure = figure
        self.plot = go.FigureWidget(figure)
        self.plot.layout.template = {}
        self.plot.set_trait("_config", CONFIG)
        self.widget = column(self.plot, look="ek-chart")

    def show(self, figure: Figure) -> None:
        with self.plot.batch_update():
            for trace, old, new in zip(self.plot.data, self.figure["data"], figure["data"], strict=True):
                trace.update({key: value for key, value in new.items() if value != old[key]})
            for key, value in figure["layout"].items():
                if value != self.figure["layout"][key]:
                    self.plot.layout[key] = value
        self.figure = figure
