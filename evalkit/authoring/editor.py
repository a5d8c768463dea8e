"""The widgets for browsing, editing and trying cases, and for making cases of finds."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets as w

from evalkit.authoring.drafts import EditedCase
from evalkit.authoring.fields import CaseFields
from evalkit.authoring.form import table_of
from evalkit.authoring.suggestions import Suggestion
from evalkit.authoring.trial import Tried, draw_once, try_checks, try_judges
from evalkit.authoring.workbench import Authoring, Sample, user_turns
from evalkit.integrations.jupyter.widgets import (
    Inputs,
    Notice,
    SaveBar,
    Work,
    changing,
    column,
    html,
    option,
    panel,
    replace_children,
    row,
    set_shown,
    stamps,
    watch,
)
from evalkit.records.errors import InputError
from evalkit.store.redaction import redacting
from evalkit.views.html import render

MOST_LISTED = 500


class CaseTrial:
    """The widget that tries the open case on a trace, and offers checks from that trace.

    `draft` gives the open case, and `on_edit` is called once checks have been added to it.
    """

    def __init__(self, authoring: Authoring, draft: Callable[[], EditedCase], on_edit: Callable[[], None]) -> None:
        self._authoring, self._draft, self._on_edit = authoring, draft, on_edit
        self._sample: Sample | None = None
        # Results count only while what they rest on, the first of each pair, is as it was.
        self._checked: tuple[object, list[Tried]] = (None, [])
        self._judged: tuple[object, list[Tried]] = (None, [])
        self._suggests_for: tuple[EditedCase, Sample, bool] | None = None
        self._offered: list[Suggestion] = []
        self.notice, self._check_notice = Notice(), Notice()
        self.inputs = Inputs({"trace": w.Dropdown(tooltip="The trace to try")}, lambda _, place: self._choose(place))
        self.draw = self.notice.slow_button("Run the agent", self._draw, waiting="Running the agent once...")
        self.judge = self.notice.slow_button("Ask the judges", self._judge, waiting="Calling each judge once...")
        self.good = self.notice.button("Good trace: suggest checks", partial(self.suggest, is_good=True))
        self.bad = self.notice.button("Bad trace: make it fail", partial(self.suggest, is_good=False))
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
        with self._check_notice.showing_errors():
            self._list_suggestions()

    def suggest(self, *, is_good: bool) -> str | None:
        self._suggests_for = self._sample and (self._draft(), self._sample, is_good)
        self._list_suggestions()
        return None if self.suggestions.children else "There is no further check to suggest for this trace."

    def _choose(self, place: int) -> None:
        self._sample = self._authoring.samples(self._draft())[place]
        self.refresh()

    def _grounds(self) -> object:
        case = self._draft().case
        return case and case.fingerprint, self._sample, stamps(self._authoring.code_files(case))

    def _show_results(self) -> None:
        draft, sample, grounds = self._draft(), self._sample, self._grounds()
        tried: list[Tried] = []
        try:
            if draft.case and sample:
                if self._checked[0] != grounds:
                    found = try_checks(self._authoring.folder, draft.case, sample.trace, sample.bookkeeping)
                    self._checked = grounds, found
                tried = self._checked[1] + (self._judged[1] if self._judged[0] == grounds else [])
        finally:
            self.results.value = render(
                "authoring/templates/trial.html",
                case=draft.case,
                given=sample and draft.conversation(),
                trace=sample and sample.trace,
                tried=tried,
                misses=[each.miss for each in tried if each.miss],
            )

    def _draw(self) -> Work:
        draft = self._draft()
        if not draft.prompt.strip():
            raise InputError("Write a prompt first.")
        case = draft.conversation()

        def work() -> None:
            saved = draw_once(self._authoring.folder, case)
            with changing:
                sample = self._authoring.add_drawn(case, saved)
                if self._draft() is draft:
                    self._sample = sample
                self._on_edit()

        return work

    def _judge(self) -> Work:
        case, sample, grounds = self._draft().case, self._sample, self._grounds()

        def work() -> None:
            if case and sample:
                judged = try_judges(self._authoring.folder, case, sample.trace)
                with changing:
                    self._judged = grounds, judged
                    self.refresh()

        return work

    def _list_suggestions(self) -> None:
        found, is_good = [], False
        if self._suggests_for:
            draft, sample, is_good = self._suggests_for
            if draft is self._draft() and sample is self._sample:
                found = self._authoring.suggestions(draft, sample, is_good=is_good)
        if found == self._offered:
            return
        rows = [
            self._offer("Add", [each], render("authoring/templates/suggestion.html", suggestion=each)) for each in found
        ]
        if is_good and len(found) > 1:
            rows.append(self._offer("Add all", found, ""))
        replace_children(self.suggestions, rows)
        self._offered = found

    def _offer(self, label: str, suggestions: list[Suggestion], text: str) -> w.HBox:
        def add() -> None:
            self._draft().add_checks(each.keys for each in suggestions)
            self._on_edit()

        return row(self.notice.button(label, add), html(text))


class CaseEditor:
    """The list of cases with the form for the open one. `listeners` are called after every change."""

    def __init__(self, authoring: Authoring) -> None:
        self.authoring, self.book = authoring, authoring.book
        self.draft = next((draft for draft in self.book.drafts if draft.is_unsaved), None) or self._first_draft()
        self.listeners: list[Callable[[], None]] = []
        self.fields = CaseFields(self._edit)
        self.trial = CaseTrial(authoring, lambda: self.draft, self.refresh)
        self.state, self._count, self.notice, self.files = html(), html(look="ek-hint"), Notice(), Notice()
        controls = {
            "search": w.Text(description="Search", placeholder="id, prompt or tag"),
            "case": w.Select(rows=14, tooltip="Cases"),
        }
        self.browser = Inputs(controls, self._browse)
        self.new = self.notice.button("New case", lambda: self.open(self.book.add({})))
        self.copy = self.notice.button("Copy", lambda: self.open(self.book.add(table_of(self.draft.form))))
        self.delete = self.notice.button("Delete", self._delete)
        self.undo = self.notice.button("Undo this case", self._undo)
        self.keep_mine = self.notice.button("Keep the form's", partial(self._settle, "mine"))
        self.take_theirs = self.notice.button("Take the file's", partial(self._settle, "theirs"))
        self._sides = row(self.keep_mine, self.take_theirs)
        self.bar = SaveBar(self.book, self.refresh, beside=[self.undo])
        buttons = row(self.new, self.copy, self.delete)
        side = column(*controls.values(), self._count, buttons, self.notice.widget, look="ek-side")
        form = column(self.fields.widget, self.state, self._sides)
        self.widget = panel(self.files.widget, row(side, form), self.trial.widget, self.bar.widget)
        self.refresh()
        if self.book.restored:
            self.notice.say("The edits that were not saved before the kernel ended are back in the form.")

    def follow_files(self) -> None:
        """From now on, show any change that another program makes to the suite."""
        watch(lambda: [self.book.path], self.read_cases, self.files)
        watch(lambda: self.authoring.trace_files, self.read_traces, self.files)
        watch(lambda: self.authoring.code_files(self.draft.case), self.refresh, self.files)

    def read_cases(self) -> None:
        if self.book.unreadable or self.book.is_behind():
            self.notice.say(None)
            with suppress(InputError):  # the page lists it among the files that cannot be read
                self.book.reload()
                self.notice.say(f"{self.book.path.name} changed on disk, and was read again.")
            self.read_traces()

    def read_traces(self) -> None:
        self.authoring.read_traces()
        self.refresh()

    def open(self, draft: EditedCase) -> None:
        if draft is not self.draft:
            self.draft, self.fields.open_turn = draft, None
        self.refresh()

    def refresh(self) -> None:
        if self.draft not in self.book.drafts:
            self.draft = self._first_draft()
        draft, problems = self.draft, self.book.problems()
        self.fields.fill(draft.form)
        with redacting(self.authoring.folder):
            self.files.say("\n".join(self.authoring.problems), "bad")
        own = problems.get(draft) or (list(self.book.doubts(draft.case)) if draft.case else [])
        self.state.value = render("authoring/templates/draft.html", draft=draft, problems=own)
        set_shown(self._sides, bool(draft.conflicts))
        self.delete.description = "Restore" if draft.is_deleted else "Delete"
        self._list_cases(problems)
        self.trial.refresh()
        self.bar.refresh()
        with self.files.showing_errors():
            self.book.keep_edits()
        for listener in self.listeners:
            listener()

    def _browse(self, name: str, value: Any) -> None:
        self.open(value if name == "case" and value else self.draft)

    def _edit(self, **values: Any) -> None:
        self.draft.edit(**values)
        self.refresh()

    def _delete(self) -> None:
        self.draft.is_deleted = not self.draft.is_deleted
        self._edit()

    def _settle(self, side: str) -> None:
        self.draft.settle(side)
        self.book.reload()
        self.refresh()

    def _first_draft(self) -> EditedCase:
        return self.book.drafts[0] if self.book.drafts else self.book.add({})

    def _undo(self) -> None:
        if self.draft.saved:
            self.draft.revert()
        else:
            self.book.drafts.remove(self.draft)
        self.refresh()

    def _list_cases(self, problems: dict[EditedCase, list[str]]) -> None:
        wanted = self.browser["search"].value.casefold()
        found = [draft for draft in self.book.drafts if wanted in _searched_text(draft)]
        listed = dict.fromkeys([*found[:MOST_LISTED], self.draft])
        options = [(_title(draft, is_valid=draft not in problems), draft) for draft in listed]
        self.browser.offer("case", options, self.draft)
        self._count.value = f"{min(len(found), MOST_LISTED):,} of {len(self.book.drafts):,} listed"


def _searched_text(draft: EditedCase) -> str:
    return " ".join([draft.id, draft.prompt, *(draft.case.tags if draft.case else [])]).casefold()


def _title(draft: EditedCase, *, is_valid: bool) -> str:
    states = {
        "conflict": draft.conflicts,
        "deleted": draft.is_deleted,
        "invalid": not is_valid,
        "new": not draft.saved,
        "edited": draft.is_changed,
    }
    return option(draft.id, 40) + next((f" ({state})" for state, holds in states.items() if holds), "")


class FindPicker:
    """The widget that turns discovery's finds, and other traces that have no case, into cases."""

    def __init__(self, editor: CaseEditor) -> None:
        self._authoring, self._editor = editor.authoring, editor
        self.notice, self.preview, self._left_out = Notice(), html(), html(look="ek-hint")
        self.inputs = Inputs({"find": w.Select(rows=12, tooltip="Finds")}, lambda *_: self._turn())
        self.bad = self.notice.button("Bad trace: make a case it fails", partial(self._add, is_good=False))
        self.good = self.notice.button("Good trace: make a case it passes", partial(self._add, is_good=True))
        side = column(self.inputs["find"], self._left_out, look="ek-side")
        self._picker = row(side, column(row(self.bad, self.good), self.notice.widget, self.preview))
        self._none = html(render("authoring/templates/no_finds.html", count=0))
        self.widget = panel(self._none, self._picker)
        editor.listeners.append(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        finds, left_out = self._authoring.finds, self._authoring.finds_left_out
        set_shown(self._none, not finds)
        set_shown(self._picker, bool(finds))
        marks = ["✓ " if draft else "" for draft in self._authoring.cases_of_finds()]
        options = [(marks[n] + option(user_turns(find.trace)[0]), n) for n, find in enumerate(finds)]
        place = min(self.inputs["find"].value or 0, len(finds) - 1)
        self.inputs.offer("find", options, place if finds else None)
        self._left_out.value = f"The first {len(finds):,}; {left_out:,} more are left out" if left_out else ""
        self.preview.value = render("authoring/templates/find.html", find=finds[place]) if finds else ""

    def _turn(self) -> None:
        self.notice.say(None)
        self._refresh()

    def _add(self, *, is_good: bool) -> str:
        place = self.inputs["find"].value
        if draft := self._authoring.cases_of_finds()[place]:
            self._editor.open(draft)
            return f'This trace already has the case "{draft.id}", which is open in the form above.'
        draft = self._authoring.case_from(self._authoring.finds[place], is_good=is_good)
        self._editor.open(draft)
        if draft.case is None:
            self._editor.trial.suggest(is_good=is_good)
            return f'"{draft.id}" is open in the form above. Its fault is not known, so choose or write a check for it.'
        return f'"{draft.id}" is open in the form above. Read its checks, then save.'
