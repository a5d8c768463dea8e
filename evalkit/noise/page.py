"""The noise notebook as JupyterLab shows it: one study, which follows the suite's files."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import ipywidgets as w
from IPython.display import display

from evalkit.integrations.jupyter.settings_edits import PolicyEdit, with_rule
from evalkit.integrations.jupyter.widgets import (
    Notice,
    NumberField,
    SaveBar,
    Work,
    changing,
    html,
    panel,
    row,
    set_shown,
    watch,
)
from evalkit.noise.labeller import Labeller, Labelling
from evalkit.noise.labels import labels_path
from evalkit.noise.measure import last_study, measure_noise, planned_calls, recorded_study
from evalkit.noise.study import study_path
from evalkit.noise.views import NoiseStudy, noise_figures, spread_html, traces_html
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.wording import counted
from evalkit.store.redaction import redacting
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import FROZEN_FILE, RUBRICS_FOLDER, read_suite
from evalkit.views.figures import figure_output


class StudyPage(NoiseStudy):
    """The last study in a folder, or else the example, with the widgets that show it and measure the next.

    Attributes:
        actions: The buttons that measure a new study and apply its margins.
        labeller: The widget for labelling its traces.
    """

    def __init__(self, folder: Path, out: Path | None = None) -> None:
        self._take(recorded_study())
        self._folder, self._out = folder, out
        self._traces: Sequence[str] = ()
        self._planned, self._refusal = (0, 0), ""
        self._files: list[Path] = []
        self._edit = PolicyEdit(folder / SETTINGS_FILE)
        self.problem, self.notice = Notice(), Notice()
        self.summary, self._spread, self._unsteady, self.cost = html(), html(), html(), html(look="ek-hint")
        self._charts = w.Output()
        self.repeats = NumberField("Repeats", self.saved.repeats, self._show_cost, low=2)
        waiting = "Measuring. Interrupt the kernel to stop; a complete study is never replaced by a partial one."
        self.measure = self.notice.slow_button("Measure the judge", self._measure, waiting=waiting, is_long=True)
        self.bar = SaveBar(self._edit, self.load, label="Apply the proposed margins")
        set_shown(self.bar.reload, False)
        measuring = row(self.repeats.widget, self.measure, self.cost, look="ek-measure")
        self.actions = panel(measuring, self.notice.widget, self.bar.widget)
        self.labeller = Labeller(Labelling(self))
        self._top, self._spread_panel = panel(self.problem.widget, self.summary), panel(self._spread, self._charts)
        self._traces_panel = panel(self._unsteady)

    def use(self, traces: Sequence[str], repeats: int) -> None:
        """Take the notebook's parameters for the next study, and show the last one."""
        with changing:
            self._traces = traces
            self.repeats.widget.value = str(repeats)
            self.load()

    def follow_files(self) -> None:
        """From now on, show any change that another program makes to the study, the suite or its labels."""
        watch(self._sources, self.load, self.problem)
        watch(lambda: [labels_path(self.suite)] if self.suite else [], self._show_labels, self.problem)

    def load(self) -> None:
        self.problem.run(self._load)
        is_read = not self.problem.widget.value
        for widget in (self.summary, self.actions, self.labeller.widget, self._spread_panel, self._traces_panel):
            set_shown(widget, is_read)

    def show_spread(self) -> None:
        display(self._spread_panel)

    def show_traces(self) -> None:
        display(self._traces_panel)

    def _ipython_display_(self) -> None:
        display(self._top)

    def _take(self, study: NoiseStudy) -> None:
        super().__init__(study.saved, study.path, study.suite, study.changed_judges, study.stale_traces)

    def _sources(self) -> list[Path]:
        folder = self._folder
        own = [folder / SETTINGS_FILE, folder / FROZEN_FILE, study_path(folder, self._out), *map(Path, self._traces)]
        return [*own, *self._files, *folder.glob("*.py"), *folder.glob(f"{RUBRICS_FOLDER}/*")]

    def _load(self) -> None:
        with redacting(self._folder):
            self._edit.policy = self._edit.saved
            self._edit.reload()
            settings = read_settings(self._folder / SETTINGS_FILE)
            judge = settings.judge and settings.judge.python
            self._files = [self._folder / name for name in (settings.cases, judge and judge.partition(":")[0]) if name]
            self._take(last_study(self._folder, self._out))
            self._planned, self._refusal = (0, 0), ""
            try:
                self._planned = planned_calls(read_suite(self._folder), self._traces)
            except InputError as error:
                self._refusal = str(error)
        margins = {name: noise.margin for name, noise in self.current.judges.items() if self.suite and noise.margin}
        for name, margin in margins.items():
            self._edit.policy = with_rule(self._edit.policy, name, margin=margin)
        set_shown(self.bar.widget, bool(margins))
        self.bar.refresh()
        self._spread.value, self._unsteady.value = spread_html(self.saved), traces_html(self.saved)
        figures = map(figure_output, noise_figures(self.current))
        self._charts.outputs = tuple({"output_type": "display_data", "data": each, "metadata": {}} for each in figures)
        self._show_cost()
        self._show_labels()

    def _show_labels(self) -> None:
        self.summary.value = self._repr_html_()
        self.labeller.refresh()

    def _show_cost(self) -> None:
        draws, scores = self._planned
        try:
            calls = counted(scores * int(self.repeats.read()), "judge call")
            text = self._refusal or f"This makes {calls}" + f", and {counted(draws, 'draw')} of the agent" * (draws > 0)
        except InputError as error:
            text = str(error)
        self.cost.value = escape(text)

    def _measure(self) -> Work:
        repeats, traces = int(self.repeats.read()), self._traces

        def work() -> str:
            with redacting(self._folder):
                study = measure_noise(self._folder, traces=traces, repeats=repeats, out=self._out)
            with changing:
                self.load()
            errors = [finding.message for finding in study.saved.findings if finding.level == "error"]
            if study.path != self.path:
                errors.append(f"What was scored is in {study.path.name}. The last complete study is still on show.")
            if errors:
                raise EvalkitError("\n".join(errors))
            return "The new study is on show."

        return work


_pages: dict[tuple[Path, Path], StudyPage] = {}


def page_for(folder: Path, out: Path | str | None) -> StudyPage:
    """A study has one page in a kernel, so that a cell that is run again shows the widgets that are already in use."""
    key = folder.resolve(), study_path(folder, out).resolve()
    if key not in _pages:
        _pages[key] = StudyPage(key[0], None if out is None else key[1].parent)
        _pages[key].load()
        _pages[key].follow_files()
    return _pages[key]
