"""The panel of compare.ipynb picks variants and compares them. What it shows always comes from the files."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import ipywidgets as w

from evalkit.integrations.jupyter.widgets import Notice, Work, changing, html, panel, row, watch, with_look
from evalkit.pipeline.compare import compare, describe, last_comparison, last_comparison_html
from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.store.parsing import raise_problems
from evalkit.store.run_folder import REPORT, RunFolder, claimed
from evalkit.store.suite import read_suite
from evalkit.variants.experiment import DRAWS_FOLDER
from evalkit.variants.pairs import DRAWS_A_CASE, MARGIN
from evalkit.variants.variant import WORKING_TREE

_WAITING = "Comparing. Interrupt the kernel to stop; what is paid for is kept."
_START_AFRESH = "run without --resume to start afresh"
_RESULT, _AFRESH = "compare.json", ".afresh"


class ComparePanel:
    """The controls of a comparison, above its result. Make it in a cell, so that an interrupt reaches its work."""

    def __init__(self, options: RunOptions, names: Sequence[str], margin: float) -> None:
        self._options = options
        self.notice, self.result = Notice(), html()
        last, tables = None, []
        with suppress(InputError):  # `_refresh` shows it.
            tables = list(read_suite(options.name).settings.variants)
            last = last_comparison(options)
        names = names or (list(last.variants) if last else [WORKING_TREE, *(tables[:5] or ["main"])])
        margin = last.margin if last and margin == MARGIN else margin
        draws = (last and last.most_draws) or DRAWS_A_CASE
        self.names = w.Textarea("\n".join(names), description="Variants, one a line", rows=max(len(names), 3))
        self.margin = w.BoundedFloatText(round(100 * margin, 6), min=0.1, max=99, description="Margin, in points")
        self.draws = w.BoundedIntText(draws, min=1, max=10_000, description="Mean draws, at most")
        self.plan = self.notice.slow_button("Plan the calls", self._plan, waiting="Loading the variants.")
        self.compare, self.afresh = (
            self.notice.slow_button(label, partial(self._compare, resume=resume), waiting=_WAITING, is_long=True)
            for label, resume in (("Compare", True), ("Draw afresh", False))
        )
        self.widget = panel(
            row(self.names, with_look(self.margin, "ek-narrow"), with_look(self.draws, "ek-narrow")),
            row(with_look(self.compare, "ek-primary"), self.plan, self.afresh),
            self.notice.widget,
            with_look(self.result, "ek-section"),
        )
        self._refresh()
        watch(self._watched, self._refresh, self.notice)

    def _watched(self) -> list[Path]:
        sources = [path for path in Path(self._options.name).glob("*") if path.suffix != ".ipynb" and path.is_file()]
        return [self._options.folder("compare").path / _RESULT, *sources]

    def _refresh(self) -> None:
        with changing, self.notice.showing_errors():
            self.result.value = ""
            self.result.value = _with_buttons(last_comparison_html(self._options))

    def _chosen(self) -> list[str]:
        return [line.strip() for line in self.names.value.splitlines() if line.strip()]

    def _plan(self) -> Work:
        return partial(describe, self._options, self._chosen(), draws=self.draws.value)

    def _compare(self, *, resume: bool) -> Work:
        options, names = replace(self._options, resume=resume), self._chosen()
        margin, draws = self.margin.value / 100, self.draws.value

        def work() -> None:
            try:
                if resume or not (options.folder("compare").path / _RESULT).exists():
                    compare(options, names, margin=margin, draws=draws)
                else:
                    _replace_comparison(options, names, margin, draws)
            except InputError as error:
                raise InputError(*(_with_buttons(each, resume=resume) for each in error.problems)) from None
            finally:
                self._refresh()

        return work


def _replace_comparison(options: RunOptions, names: list[str], margin: float, draws: int) -> None:
    """Draw beside the last comparison, which stays until the new one is complete. One that was cut short goes on."""
    describe(options, names)  # It refuses a saved run that is about to be replaced.
    out = options.folder("compare").path
    run = partial(compare, names=names, margin=margin, draws=draws)
    with claimed(out, "compare", [_RESULT, REPORT]):
        try:
            result = run(replace(options, out=out / _AFRESH, resume=True))
        except InputError as error:
            if _START_AFRESH not in str(error):
                raise
            result = run(replace(options, out=out / _AFRESH))
        raise_problems([finding.text for finding in result.findings if finding.level == "error"])
        for path in out.glob(f"{DRAWS_FOLDER}/*/run.json"):
            RunFolder(path.parent).forget_run()
        shutil.copytree(out / _AFRESH, out, dirs_exist_ok=True)
        shutil.rmtree(out / _AFRESH)


def _with_buttons(text: str, *, resume: bool = True) -> str:
    """Advice for the command line, in the words of the page."""
    again = "press Compare" if resume else "press Draw afresh again"
    return text.replace(_START_AFRESH, "press Draw afresh").replace("run the same command with --resume", again)
