"""The labeller lets a person mark a study's traces pass or fail, with the judge's score out of sight."""

import re
from functools import partial
from typing import Literal

import ipywidgets as w

from evalkit.noise.agreement import study_agreement
from evalkit.noise.labels import Label, add_label, labels_path
from evalkit.noise.study import Agreement, StudiedTrace
from evalkit.noise.views import NoiseStudy, agreement_html
from evalkit.records.case import RUBRIC_JUDGE
from evalkit.scoring.judges.rubric import read_rubric, rubric_files
from evalkit.views.html import render
from evalkit.views.widgets import Inputs, Notice, html, option, panel, row

_WRAPPED_LINE = re.compile(r"\n(?=[a-z])")


class Labelling:
    """This is the labeller's state: the chosen judge, the trace on show and the labels so far.

    Each label goes to the suite's file at once. Those on the example study, which has no suite, are not saved.
    """

    def __init__(self, study: NoiseStudy) -> None:
        self.study = study
        self.labels = study.labels
        self.judges = [name for name in study.saved.judges if self._traces_of(name)]

    def choose(self, judge: str) -> None:
        self.judge, self.traces, self.place = judge, self._traces_of(judge), 0
        self._go_to_unlabelled()

    @property
    def trace(self) -> StudiedTrace:
        return self.traces[self.place]

    @property
    def given(self) -> dict[str | None, Label]:
        """The chosen judge's labels, by trace."""
        ids = {each.id for each in self.traces}
        return {label.trace: label for label in self.labels if label.judge == self.judge and label.trace in ids}

    @property
    def agreement(self) -> dict[str, Agreement]:
        return study_agreement(self.study.saved, self.labels)

    def criteria(self) -> dict[str, str]:
        """What the judge is told to look for. A label must answer the same question."""
        suite = self.study.suite
        path = rubric_files(suite.folder if suite else self.study.path.parent).get(self.judge)
        case = next((case for case in suite.cases if case.id == self.trace.trace.case_id), None) if suite else None
        texts = {
            "The judge's rubric": path and _WRAPPED_LINE.sub(" ", read_rubric(path)),
            "The case's rubric": case and self.judge == RUBRIC_JUDGE and case.rubric,
            "Reference answer": case and case.reference,
        }
        return {title: text for title, text in texts.items() if text}

    def move(self, by: int) -> None:
        self.place = (self.place + by) % len(self.traces)

    def label(self, word: Literal["pass", "fail"], note: str = "") -> None:
        label = Label(
            trace=self.trace.id, case_id=self.trace.trace.case_id or None, judge=self.judge, label=word, note=note
        )
        if self.study.suite:
            add_label(labels_path(self.study.suite), label)
            self.labels = self.study.labels
        else:
            self.labels = [*(each for each in self.labels if each.key != label.key), label]
        self._go_to_unlabelled()

    def _traces_of(self, judge: str) -> list[StudiedTrace]:
        """In the order of their hashes, since the study's own order has the passing ones first."""
        distinct = {each.id: each for each in self.study.saved.traces if each.scores.get(judge)}
        return [distinct[key] for key in sorted(distinct)]

    def _go_to_unlabelled(self) -> None:
        given, onward = self.given, [*range(self.place, len(self.traces)), *range(self.place)]
        self.place = next((place for place in onward if self.traces[place].id not in given), self.place)


class Labeller:
    """This is the widget that shows a `Labelling` and changes it."""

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
            html(render("noise/templates/labelling.html", is_kept=labelling.study.suite is not None)),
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
        self.card.value = render("noise/templates/label.html", studied=studied, given=given, criteria=state.criteria())
        self.agreement.value = agreement_html(state.study.saved, state.agreement)
