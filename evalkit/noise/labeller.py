"""Labelling traces pass or fail, with the judge's score out of sight."""

from functools import partial
from typing import Literal

import ipywidgets as w

from evalkit.noise.labelling import Labelling
from evalkit.noise.views import agreement_html
from evalkit.views.html import render
from evalkit.views.tool_calls import actual_calls
from evalkit.views.widgets import Inputs, Notice, html, option, panel, row


class Labeller:
    def __init__(self, labelling: Labelling) -> None:
        self.labelling = labelling
        self.notice, self.card, self.agreement, self._progress = Notice(), html(), html(), html(look="ek-hint")
        judges = w.Dropdown(options=[(option(name), name) for name in labelling.judges])
        self.inputs = Inputs({"judge": judges}, lambda _, judge: self.notice.run(partial(self._choose, judge)))
        self.note = w.Text(placeholder="A note on why, if you like")
        self.passes = self.notice.button("✓ Pass", partial(self._label, "pass"), look="ek-good")
        self.fails = self.notice.button("✕ Fail", partial(self._label, "fail"), look="ek-bad")
        self.back = self.notice.button("Back", partial(self._move, -1))
        self.skip = self.notice.button("Skip", partial(self._move, 1))
        # The buttons lie above the trace, so that they stay under the pointer however long the next one is.
        self.widget = panel(
            html(render("widget_labelling.html", is_kept=labelling.study.suite is not None)),
            row(judges, self.passes, self.fails, self.note, self.back, self.skip, look="ek-bar"),
            self._progress,
            self.notice.widget,
            self.card,
            self.agreement,
        )
        self._choose(judges.value)

    def _choose(self, judge: str) -> None:
        self.labelling.choose(judge)
        self._redraw()

    def _move(self, by: int) -> None:
        self.labelling.move(by)
        self._redraw()

    def _label(self, word: Literal["pass", "fail"]) -> str | None:
        self.labelling.label(word, self.note.value)
        self._redraw()
        is_done = len(self.labelling.given) == len(self.labelling.traces)
        return "Every trace has a label for this judge." if is_done else None

    def _redraw(self) -> None:
        state = self.labelling
        given, studied = state.given.get(state.trace.id), state.trace
        self.note.value = given.note if given else ""
        self._progress.value = f"Trace {state.place + 1:,} of {len(state.traces):,}; {len(state.given):,} labelled"
        calls = actual_calls(studied.trace, [])
        self.card.value = render(
            "widget_label.html", studied=studied, calls=calls, given=given, criteria=state.criteria()
        )
        self.agreement.value = agreement_html(state.study.study, state.agreement)
