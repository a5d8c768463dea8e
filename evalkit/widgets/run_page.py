"""The gate notebook as JupyterLab shows it: one run's folder, and the suite's files as they are now."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import ipywidgets as w
import msgspec

from evalkit.integrations.jupyter.widgets import (
    Notice,
    Work,
    changing,
    column,
    html,
    panel,
    row,
    set_shown,
    set_stale,
    stamps,
    watch,
)
from evalkit.pipeline.gate_notebook import read_folder, run_age, run_apart, unused_parameters
from evalkit.pipeline.result import GateResult
from evalkit.records.verdict import Result
from evalkit.records.wording import listed
from evalkit.running.setup import RunOptions
from evalkit.store.redaction import redact, redacting
from evalkit.tuning.session import Tuning
from evalkit.tuning.tuner import Tuner
from evalkit.views import report
from evalkit.views.html import render

Section = Callable[[Result], report.Section]

REREAD_S = 60

_WAITING = "Running. To stop, interrupt the kernel; what is paid for by then is kept."
_FINISH = "Everything paid for is saved: press Finish the run."


class RunPage:
    """The run in one folder, with the widgets that show it, tune its rules and replace it.

    Attributes:
        contents: What the folder held when it was last read.
        tuning, tuner: The rules that are being tried. They outlast the run, and are None until there is one.
    """

    def __init__(self, options: RunOptions) -> None:
        self.options, self._folder = options, options.folder()
        self._read_at: object = stamps(self._run_files())
        self.contents = read_folder(options)
        self.tuning: Tuning | None = None
        self.tuner: Tuner | None = None
        self._is_running = False
        self._sections: dict[Section, tuple[w.HTML, w.Widget]] = {}
        self.notice, self.problem, self.status = Notice(), Notice(), html()
        self.run = self.notice.slow_button("Run again", lambda: self._start(resume=False), waiting=_WAITING)
        self.finish = self.notice.slow_button("Finish the run", lambda: self._start(resume=True), waiting=_WAITING)
        self.bar = panel(row(self.finish, self.run, self.notice.widget), self.status, self.problem.widget)
        self.tuner_holder = column()

    def follow_files(self) -> None:
        """From now on, show the run's age, and any change that another program makes to the run or the suite."""
        watch(self._sources, self.load, self.problem, every_s=REREAD_S)

    def load(self) -> None:
        """Read the files, and draw the page. The folder is not read while a run of our own writes to it."""
        self.problem.run(self._load)

    def section(self, section: Section) -> w.Widget:
        with changing:
            if section not in self._sections:
                view = html()
                self._sections[section] = view, panel(view)
                self._fill(section)
                self._draw()
            return self._sections[section][1]

    def _run_files(self) -> list[Path]:
        return [self._folder.verdict, self._folder.saved_run]

    def _sources(self) -> list[Path]:
        return [*self._run_files(), *(self.tuning.sources if self.tuning else ())]

    def _load(self) -> None:
        with redacting(self.options.name):
            if not self._is_running and (now := stamps(self._run_files())) != self._read_at:
                self._read_at, self.contents = now, read_folder(self.options)
                self.notice.say(None)
                for section in self._sections:
                    self._fill(section)
            if (drawn := self.contents.drawn) is not None:
                self.tuning = self.tuning or Tuning(drawn, Path(self.options.name))
                self.tuning.take(drawn)
                self.tuner = self.tuner or Tuner(self.tuning)
                self.tuner.draw()
                self.tuner_holder.children = [self.tuner.widget]
            self._draw()

    def _fill(self, section: Section) -> None:
        """The first screen is the folder's verdict, and the rest is the run whose draws it has."""
        result, drawn, _ = self.contents
        shown = result if section is report.overview or drawn is None else drawn
        outputs = section(_for_the_page(shown)).outputs if shown.out else []
        self._sections[section][0].value = "".join(output["text/html"] for output in outputs)

    def _draw(self) -> None:
        result, drawn, is_unfinished = self.contents
        outdated = list(self._outdated())
        warnings = [*self._about_the_folder(), *outdated]
        self.status.value = render(
            "widgets/templates/run_bar.html",
            out=self._folder.path,
            age=None if drawn is None else run_age(drawn),
            warnings=[redact(warning) for warning in warnings],
        )
        self.run.description = "Run again" if result.out or is_unfinished else "Run the gate"
        self.run.disabled = self.finish.disabled = self._is_running
        set_shown(self.finish, is_unfinished and not (self.tuning and self.tuning.is_stale))
        set_shown(self.tuner_holder, drawn is not None)
        for section, (view, _) in self._sections.items():
            set_stale(view, self._is_running or (section is report.overview and result is drawn and bool(outdated)))
        if self.tuner:
            set_stale(self.tuner.banner, self._is_running or self.tuner.tuning.is_stale)

    def _about_the_folder(self) -> Iterator[str]:
        result, drawn, _ = self.contents
        if result.out is None:
            yield from (finding.message for finding in result.verdict.findings)
        elif drawn is not None and drawn is not result:
            yield "The last run could not start, so the one before it was kept. That one is shown under the error."

    def _outdated(self) -> Iterator[str]:
        """Each reason why the verdict on show may not be the one that the notebook would reach now."""
        if self.contents.drawn is None or self.tuning is None:
            return
        if self.tuning.is_stale:
            yield self.tuning.caveat
        elif status := self.tuning.status_under_new_rules():
            yield f"The suite's rules or baseline are not those of this verdict. Under today's, this run is: {status}."
        if unused := unused_parameters(self.options, self.contents.drawn.run):
            names = listed([f"`{name}`" for name in unused])
            yield f"This run was not made with the notebook's {names}. Press Run again to apply that."

    def _start(self, *, resume: bool) -> Work:
        options = replace(self.options, saved=None, resume=resume)
        self._is_running = True
        self._draw()

        def work() -> None:
            try:
                run_apart(options, lambda line: self.notice.say(f"{_WAITING}\n{line}"))
            finally:
                with changing:
                    self._is_running = False
                    self.load()

        return work


def _for_the_page(result: GateResult) -> GateResult:
    """The result with a button in place of the flag that finishes a run."""
    findings = [
        msgspec.structs.replace(each, remedy=_FINISH) if each.code in ("interrupted", "spend_cap") else each
        for each in result.verdict.findings
    ]
    return replace(result, verdict=msgspec.structs.replace(result.verdict, findings=findings))


_pages: dict[tuple[Path, Path], RunPage] = {}


def page_for(options: RunOptions, result: GateResult) -> RunPage:
    """A run has one page in a kernel, so that a cell that is run again shows the widgets that are already in use."""
    options = replace(options, out=result.out or options.folder().path)
    key = Path(options.name).resolve(), options.folder().path.resolve()
    with changing:
        is_new = key not in _pages
        page = _pages[key] = _pages.get(key) or RunPage(options)
        page.options = options
        page.load()
        if options.saved and result.out is None:
            page.notice.say("\n".join(result.verdict.reasons), "bad")
        if is_new:
            page.follow_files()
    return page
