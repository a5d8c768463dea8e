"""The labeller lets a person mark a study's traces pass or fail, with the judge's score out of sight."""

import re
from collections.abc import Callable
from functools import partial

import ipywidgets as w

from evalkit.integrations.jupyter.widgets import Inputs, Notice, column, html, option, panel, row, set_shown
from evalkit.noise.agreement import keep_labelled, study_agreement
from evalkit.noise.labels import Label, LabelEntry, labels_path, read_entries, write_entry
from evalkit.noise.study import Agreement, StudiedTrace
from evalkit.noise.views import NoiseStudy, agreement_html
from evalkit.records.case import RUBRIC_JUDGE
from evalkit.scoring.judges.rubric import read_rubric, rubric_files
from evalkit.store.redaction import redacting
from evalkit.views.html import render

_WRAPPED_LINE = re.compile(r"\n(?=[a-z])")


class Labelling:
    """The labeller's state: the chosen judge, the trace on show, and the note as it is being typed.

    Each label and note goes to the suite's file at once. Those on the example study, which has no suite, are not saved.
    """

    def __init__(self, study: NoiseStudy) -> None:
        self.study = study
        self.judge, self.place = "", 0
        self.traces: list[StudiedTrace] = []
        self._entries: dict[tuple[str, str], LabelEntry] = {}
        self._unsaved_note: str | None = None

    @property
    def judges(self) -> list[str]:
        return [name for name, noise in self.study.saved.judges.items() if noise.scored]

    @property
    def trace(self) -> StudiedTrace:
        return self.traces[self.place]

    @property
    def entry(self) -> LabelEntry:
        """The label and the note of the trace on show."""
        entry = self._entries.get((self.judge, self.trace.id), LabelEntry())
        return entry if self._unsaved_note is None else entry._replace(note=self._unsaved_note)

    @property
    def labelled(self) -> set[str]:
        return {each.id for each in self.traces if self._entries.get((self.judge, each.id), LabelEntry()).label}

    @property
    def agreement(self) -> dict[str, Agreement]:
        if self.study.suite:
            return self.study.agreement
        given = self._entries.items()
        labels = [Label(judge=key[0], trace=key[1], label=word, note=note) for key, (word, note) in given if word]
        return study_agreement(self.study.saved, labels)

    def read(self, judge: str | None = None) -> None:
        """Take up the study and the labels as they are now. The trace on show stays, if the study still has it."""
        shown = (self.judge, self.trace.id) if self.traces else None
        self.judge = next((each for each in (judge, self.judge, *self.judges) if each in self.judges), "")
        # In the order of their hashes, since the study's own order has the passing ones first.
        distinct = {each.id: each for each in self.study.traces_to_label if each.scores.get(self.judge)}
        self.traces = [distinct[key] for key in sorted(distinct)]
        keys = [(self.judge, each.id) for each in self.traces]
        self.place = keys.index(shown) if shown in keys else 0
        if self.study.suite:
            self._entries = read_entries(labels_path(self.study.suite))
        if shown not in keys:
            self._unsaved_note = None
            self._go_to_unlabelled()

    def criteria(self) -> dict[str, str]:
        """What the judge is told to look for. A label must answer the same question."""
        suite = self.study.suite
        path = rubric_files(suite.folder if suite else self.study.path.parent).get(self.judge)
        case = next((case for case in suite.cases if case.id == self.trace.trace.case_id), None) if suite else None
        texts = {
            "The judge's rubric": path and _WRAPPED_LINE.sub(" ", read_rubric(path)),
            "The case's rubric": case and self.judge == RUBRIC_JUDGE and case.rubric,
            "The simulated user's instructions": case and case.user,
            "Reference answer": case and case.reference,
        }
        return {title: text for title, text in texts.items() if text}

    def move(self, by: int) -> None:
        self.save_note()
        self.place = (self.place + by) % len(self.traces)

    def note(self, text: str) -> None:
        self._unsaved_note = text
        self.save_note()

    def save_note(self) -> None:
        if self._unsaved_note is not None:
            self._write(self.entry)

    def label(self, word: str | None) -> None:
        """`word` is `pass` or `fail`, or None to take the label off."""
        self._write(LabelEntry(word, self.entry.note))
        if word:
            self._go_to_unlabelled()

    def _write(self, entry: LabelEntry) -> None:
        if suite := self.study.suite:
            with redacting(suite):
                write_entry(labels_path(suite), self.judge, self.trace.id, self.trace.trace.case_id, entry)
                keep_labelled(suite, [self.trace] if entry.label else [])
        self._entries[self.judge, self.trace.id], self._unsaved_note = entry, None

    def _go_to_unlabelled(self) -> None:
        labelled, onward = self.labelled, [*range(self.place, len(self.traces)), *range(self.place)]
        self.place = next((place for place in onward if self.traces[place].id not in labelled), self.place)


class Labeller:
    """The widget that shows a `Labelling` and changes it."""

    def __init__(self, labelling: Labelling) -> None:
        self.labelling = state = labelling
        self.notice, self._unread = Notice(), Notice()
        self._heading, self.card, self.agreement, self._progress = html(), html(), html(), html(look="ek-hint")
        self.note = w.Text(placeholder="A note on why, if you like")
        self.inputs = Inputs({"judge": w.Dropdown(tooltip="Judge"), "note": self.note}, self._changed)
        self.passes = self._button("✓ Pass", partial(self._label, "pass"), look="ek-good")
        self.fails = self._button("✕ Fail", partial(self._label, "fail"), look="ek-bad")
        self.back = self._button("Back", partial(state.move, -1), look="ek-repeats")
        self.skip = self._button("Skip", partial(state.move, 1), look="ek-repeats")
        self.remove = self._button("Remove the label", partial(state.label, None))
        # The buttons lie above the trace, so that they stay under the pointer however long the next one is.
        self._work = column(
            self._heading,
            row(self.inputs["judge"], self.passes, self.fails, self.note, self.back, self.skip, look="ek-bar"),
            row(self._progress, self.remove),
            self.notice.widget,
            self.card,
            self.agreement,
        )
        self.widget = panel(self._unread.widget, self._work)
        self.refresh()

    def refresh(self) -> None:
        """Read the study and the labels again, and show them."""
        was_unread = bool(self._unread.widget.value)
        self._unread.run(self._redraw)
        if was_unread and not self._unread.widget.value:
            self.notice.run(self.labelling.save_note)

    def _button(self, label: str, work: Callable[[], str | None], *, look: str = "") -> w.Button:
        def press() -> str | None:
            said = work()
            self._show()
            return said

        return self.notice.button(label, press, look=look)

    def _changed(self, name: str, value: str) -> None:
        self.notice.say(None)
        with self.notice.showing_errors():
            if name == "note":
                self.labelling.note(value)
            else:
                self.labelling.save_note()
                self.labelling.read(value)
        if name != "note":
            self._show()

    def _label(self, word: str) -> str | None:
        self.labelling.label(word)
        is_done = len(self.labelling.labelled) == len(self.labelling.traces)
        return "Every trace has a label for this judge." if is_done else None

    def _redraw(self) -> None:
        state = self.labelling
        try:
            state.read()
        finally:
            set_shown(self._work, bool(state.traces))
            self._show()

    def _show(self) -> None:
        state = self.labelling
        if not state.traces:
            return
        entry = state.entry
        self._heading.value = render("noise/templates/labelling.html", is_kept=state.study.suite is not None)
        self.inputs.offer("judge", [(option(name), name) for name in state.judges], state.judge)
        if self.note.value.strip() != entry.note.strip():
            self.inputs.fill({"note": entry.note})
        self.remove.disabled = not entry.label
        self._progress.value = f"Trace {state.place + 1:,} of {len(state.traces):,}; {len(state.labelled):,} labelled"
        self.card.value = render(
            "noise/templates/label.html", studied=state.trace, given=entry, criteria=state.criteria()
        )
        self.agreement.value = agreement_html(state.study.saved, state.agreement)
