"""This module opens the trends that trends.ipynb and `evalkit history show` show."""

from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.integrations.jupyter.notebook import check_parameters, find_suite, text_parameter
from evalkit.records.errors import InputError
from evalkit.store.documents import write_document
from evalkit.store.files import packaged
from evalkit.store.run_folder import claimed
from evalkit.trends import views
from evalkit.trends.history import HISTORY_FILE, Timeline, read_history
from evalkit.trends.signals import read_signals
from evalkit.trends.views import trend_figures
from evalkit.views.figures import show

if TYPE_CHECKING:
    import pandas as pd

NOTEBOOK = "trends"
SIGNALS_FILE = "signals.json"
EXAMPLE = "data/history"


class Trends:
    """These are the signals and figures of one history. `path` is its file, or a folder that holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path / HISTORY_FILE if path.is_dir() else path
        self.history = read_history(self.path)
        if not self.history:
            raise InputError(f"{self.path}: no runs in this file; add one with evalkit history add")
        self.timeline = Timeline(self.history)
        self.signals = read_signals(self.timeline)

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each run of the whole history."""
        return views.runs_table(self.history)

    def write(self, out: Path) -> None:
        with claimed(out, "history", [SIGNALS_FILE]):
            write_document(out / SIGNALS_FILE, {"signals": self.signals})

    def show_charts(self) -> None:
        for figure in trend_figures(self.timeline, self.signals):
            show(figure)

    def __repr__(self) -> str:
        return views.signals_text(self.timeline, self.signals)

    def _repr_html_(self) -> str:
        return views.signals_html(self.timeline, self.signals, is_example=self.path.parent == packaged(EXAMPLE))


def open_trends(suite: object = None, *, history: object = None, out: object = None) -> Trends:
    """Read a history and its signals.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        history: The file. None is the suite's `history.jsonl`, or else a simulated example.
        out: A folder to write `signals.json` to.
    """
    check_parameters()
    if history is None:
        own = find_suite(suite) / HISTORY_FILE
        if not own.parent.is_dir():
            raise InputError(f"{own.parent}: no such folder; name a suite's folder")
        history = own if own.exists() else packaged(EXAMPLE)
    trends = Trends(Path(text_parameter("history", history)))
    if out is not None:
        trends.write(Path(text_parameter("out", out)))
    return trends
