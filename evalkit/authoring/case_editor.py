"""Browsing, adding, editing and deleting cases."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from evalkit.authoring.case_book import Draft
from evalkit.authoring.case_fields import CaseFields
from evalkit.authoring.case_form import table_of
from evalkit.authoring.case_trial import CaseTrial
from evalkit.authoring.workbench import Authoring
from evalkit.views.html import render
from evalkit.views.save_bar import SaveBar
from evalkit.views.widgets import Inputs, Notice, column, html, option, panel, row

MOST_LISTED = 500


class CaseEditor:
    """Each keystroke goes into the open draft. `listeners` are called after every change to the cases."""

    def __init__(self, authoring: Authoring) -> None:
        self.book = authoring.book
        self.draft = self._first_draft()
        self.listeners: list[Callable[[], None]] = []
        self.fields = CaseFields(self._edit)
        self.trial = CaseTrial(authoring, lambda: self.draft, lambda: self.open(self.draft))
        self.state, self._count, self.notice = html(), html(look="ek-hint"), Notice()
        controls = {"search": w.Text(description="Search", placeholder="id, prompt or tag"), "case": w.Select(rows=14)}
        self.browser = Inputs(controls, self._browse)
        self.new = self.notice.button("New case", self._new)
        self.copy = self.notice.button("Copy", self._copy)
        self.delete = self.notice.button("Delete", self._delete)
        self.undo = self.notice.button("Undo this case", self._undo)
        self.bar = SaveBar(self.book, self._reopen, beside=[self.undo])
        buttons = row(self.new, self.copy, self.delete)
        side = column(*controls.values(), self._count, buttons, self.notice.widget, look="ek-side")
        self.widget = panel(row(side, column(self.fields.widget, self.state)), self.trial.widget, self.bar.widget)
        self.open(self.draft)

    def open(self, draft: Draft) -> None:
        self.draft = draft
        self.fields.fill(draft.form)
        self._refresh()

    def _browse(self, name: str, value: Any) -> None:
        self.open(value if name == "case" and value else self.draft)

    def _edit(self, name: str, value: Any) -> None:
        self.draft.edit(**{name: value})
        self.fields.count_filled()
        self._refresh()

    def _new(self) -> None:
        self.open(self.book.add({}))

    def _copy(self) -> None:
        self.open(self.book.add(table_of(self.draft.form)))

    def _delete(self) -> None:
        self.draft.is_deleted = not self.draft.is_deleted
        self._refresh()

    def _reopen(self) -> None:
        self.open(next((draft for draft in self.book.drafts if draft.id == self.draft.id), None) or self._first_draft())

    def _first_draft(self) -> Draft:
        return self.book.drafts[0] if self.book.drafts else self.book.add({})

    def _undo(self) -> None:
        if self.draft.saved:
            self.draft.revert()
            self.open(self.draft)
        else:
            self.book.drafts.remove(self.draft)
            self._reopen()

    def _refresh(self) -> None:
        problems = self.book.problems()
        self.state.value = render("widget_draft.html", draft=self.draft, problems=problems.get(self.draft, []))
        self.delete.description = "Restore" if self.draft.is_deleted else "Delete"
        self._list_cases(problems)
        self.trial.refresh()
        self.bar.refresh()
        for listener in self.listeners:
            listener()

    def _list_cases(self, problems: dict[Draft, list[str]]) -> None:
        wanted = self.browser["search"].value.casefold()
        found = [draft for draft in self.book.drafts if wanted in _searched_text(draft)]
        listed = dict.fromkeys([*found[:MOST_LISTED], self.draft])
        options = [(_title(draft, is_valid=draft not in problems), draft) for draft in listed]
        self.browser.offer("case", options, self.draft)
        self._count.value = f"{min(len(found), MOST_LISTED):,} of {len(self.book.drafts):,} listed"


def _searched_text(draft: Draft) -> str:
    return " ".join([draft.id, draft.prompt, *(draft.case.tags if draft.case else [])]).casefold()


def _title(draft: Draft, *, is_valid: bool) -> str:
    states = {"deleted": draft.is_deleted, "invalid": not is_valid, "new": not draft.saved, "edited": draft.is_changed}
    return option(draft.id, 40) + next((f" ({state})" for state, holds in states.items() if holds), "")
