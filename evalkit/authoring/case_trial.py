"""Trying the open case on a trace, and taking checks from that trace."""

import threading
from collections.abc import Callable
from functools import partial

import ipywidgets as w

from evalkit.authoring.case_book import Draft
from evalkit.authoring.suggested_checks import Suggestion
from evalkit.authoring.trial import Tried, draw_once, try_checks, try_judges
from evalkit.authoring.workbench import Authoring, Sample
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.running.printing import guarded_prints
from evalkit.views.html import render
from evalkit.views.tool_calls import actual_calls
from evalkit.views.widgets import Inputs, Notice, Work, column, html, option, replace_children, row, set_shown


class CaseTrial:
    """`draft` gives the open case, and `on_edit` is called once checks have been added to it."""

    def __init__(self, authoring: Authoring, draft: Callable[[], Draft], on_edit: Callable[[], None]) -> None:
        self._authoring, self._draft, self._on_edit = authoring, draft, on_edit
        self._sample: Sample | None = None
        self._judged: tuple[Case | None, Trace | None, list[Tried]] = (None, None, [])
        self._suggests_for: tuple[Draft, Sample, bool] | None = None
        self._offered: list[Suggestion] = []
        self._one_at_a_time = threading.Lock()  # a call may end while the user types
        self.notice, self._check_notice = Notice(), Notice()
        self.inputs = Inputs({"trace": w.Dropdown()}, lambda _, place: self._choose(place))
        self.draw = self.notice.slow_button("Run the agent", self._draw, waiting="Calling the agent once...")
        self.judge = self.notice.slow_button("Ask the judges", self._judge, waiting="Calling each judge once...")
        self.good = self.notice.button("Good trace: suggest checks", partial(self._suggest, is_good=True))
        self.bad = self.notice.button("Bad trace: make it fail", partial(self._suggest, is_good=False))
        self.results, self.suggestions = html(), column(look="ek-suggestions")
        self._verdict_buttons = row(self.good, self.bad)
        self.widget = column(
            row(
                html("<h3>Try it</h3>"), self.inputs["trace"], self.draw, self.judge, self.notice.widget, look="ek-bar"
            ),
            self._check_notice.widget,
            self.results,
            self._verdict_buttons,
            self.suggestions,
            look="ek-section",
        )

    def refresh(self) -> None:
        with self._one_at_a_time:
            draft = self._draft()
            samples = self._authoring.samples(draft)
            place = next((place for place, sample in enumerate(samples) if sample is self._sample), 0)
            self._sample = samples[place] if samples else None
            options = [(option(sample.origin), place) for place, sample in enumerate(samples)]
            self.inputs.offer("trace", options, place if samples else None)
            for widget in (self.inputs["trace"], self._verdict_buttons):
                set_shown(widget, bool(samples))
            set_shown(self.judge, bool(samples and draft.case and draft.case.judge_names))
            self._check_notice.run(self._show_results)
            self._list_suggestions()

    def _choose(self, place: int) -> None:
        self._sample = self._authoring.samples(self._draft())[place]
        self.refresh()

    def _show_results(self) -> None:
        case, trace = self._draft().case, self._sample.trace if self._sample else None
        tried: list[Tried] = []
        try:
            if case and trace:
                tried = try_checks(self._authoring.folder, case, trace)
                tried += self._judged[2] if self._judged[:2] == (case, trace) else []
        finally:
            calls = actual_calls(trace, [each.miss for each in tried if each.miss]) if trace else []
            self.results.value = render("widget_trial.html", case=case, trace=trace, calls=calls, tried=tried)

    def _draw(self) -> Work:
        draft = self._draft()
        case = draft.case or Case(id=draft.id, prompt=draft.prompt)

        def work() -> None:
            if not case.prompt.strip():
                raise InputError("Write a prompt first.")
            with guarded_prints():
                trace = draw_once(self._authoring.folder, case)
            sample = self._authoring.add_drawn(case.prompt, trace)
            if self._draft() is draft:
                self._sample = sample
            self.refresh()

        return work

    def _judge(self) -> Work:
        case, sample = self._draft().case, self._sample

        def work() -> None:
            if case and sample:
                with guarded_prints():
                    self._judged = (case, sample.trace, try_judges(self._authoring.folder, case, sample.trace))
                self.refresh()

        return work

    def _suggest(self, *, is_good: bool) -> str | None:
        self._suggests_for = self._sample and (self._draft(), self._sample, is_good)
        self._list_suggestions()
        return None if self.suggestions.children else "There is no further check to suggest for this trace."

    def _list_suggestions(self) -> None:
        found, is_good = [], False
        if self._suggests_for:
            draft, sample, is_good = self._suggests_for
            if draft is self._draft() and sample is self._sample:
                found = self._authoring.suggestions(draft, sample.trace, is_good=is_good)
        if found == self._offered:
            return
        rows = [self._offer("Add", [each], render("widget_suggestion.html", suggestion=each)) for each in found]
        if is_good and len(found) > 1:
            rows.append(self._offer("Add all", found, ""))
        replace_children(self.suggestions, rows)
        self._offered = found

    def _offer(self, label: str, suggestions: list[Suggestion], text: str) -> w.HBox:
        def add() -> None:
            self._draft().add_checks(each.keys for each in suggestions)
            self._on_edit()

        return row(self.notice.button(label, add), html(text))
