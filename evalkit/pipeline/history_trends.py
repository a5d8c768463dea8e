"""The trends that trends.ipynb and `evalkit history show` open."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import check_parameters, find_suite, text_parameter
from evalkit.records.errors import InputError
from evalkit.store.documents import write_document
from evalkit.store.files import packaged
from evalkit.store.run_folder import claimed
from evalkit.store.suite import HISTORY_FILE
from evalkit.trends import views
from evalkit.trends.history import WINDOW, Timeline, read_history
from evalkit.trends.signals import read_signals
from evalkit.trends.views import trend_figures
from evalkit.views.figures import figure_output, show
from evalkit.views.html import show_html, styled

if TYPE_CHECKING:
    import pandas as pd

NOTEBOOK = "trends"
SIGNALS_FILE = "signals.json"
EXAMPLE = "data/history"


class Trends:
    """The signals and figures of one history. `path` is its file, or a folder that holds it."""

    def __init__(self, path: Path) -> None:
        self.path = _file_of(path)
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

    def show_runs(self) -> None:
        show_html(self.runs_html())

    def runs_html(self) -> str:
        return styled(f'<div class="ek-scroll">{self.runs.tail(WINDOW).to_html(na_rep="", border=0)}</div>')

    def show_charts(self) -> None:
        for figure in trend_figures(self.timeline, self.signals):
            show(figure)

    def __repr__(self) -> str:
        return views.signals_text(self.timeline, self.signals)

    def _repr_html_(self) -> str:
        return views.signals_html(self.timeline, self.signals, is_example=self.path.parent == packaged(EXAMPLE))


class LiveTrends(Trends):
    """The trends as JupyterLab shows them, which follow the first of some files that exists."""

    def __init__(self, *paths: Path) -> None:
        import ipywidgets as w

        from evalkit.integrations.jupyter.widgets import Notice, html, panel, watch

        self._paths = paths
        self.problem, self._signals, self._table, self._charts = Notice(), html(), html(), w.Output()
        self._panels = panel(self.problem.widget, self._signals), panel(self._charts), panel(self._table)
        self._load()
        watch(lambda: map(_file_of, paths), self._load, self.problem)

    def show_charts(self) -> None:
        self._display(1)

    def show_runs(self) -> None:
        self._display(2)

    def _ipython_display_(self) -> None:
        self._display(0)

    def _display(self, part: int) -> None:
        from IPython.display import display

        display(self._panels[part])

    def _load(self) -> None:
        """A history that cannot be read leaves its error, and nothing of what was there before."""
        self._signals.value, self._table.value, self._charts.outputs = "", "", ()
        self.problem.run(self._draw)

    def _draw(self) -> None:
        super().__init__(_first_there(self._paths))
        self._signals.value, self._table.value = self._repr_html_(), self.runs_html()
        figures = map(figure_output, trend_figures(self.timeline, self.signals))
        self._charts.outputs = tuple({"output_type": "display_data", "data": each, "metadata": {}} for each in figures)


def _file_of(path: Path) -> Path:
    return path / HISTORY_FILE if path.is_dir() else path


def _first_there(paths: Sequence[Path]) -> Path:
    return next((path for path in paths if path.exists()), paths[0])


_live = cache(LiveTrends)  # A cell that is run again shows the widgets that are already in use.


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
        paths = [own, packaged(EXAMPLE)]
    else:
        paths = [Path(text_parameter("history", history))]
    trends = Trends(_first_there(paths)) if is_headless() else _live(*paths)
    if out is not None:
        Trends(_first_there(paths)).write(Path(text_parameter("out", out)))
    return trends
