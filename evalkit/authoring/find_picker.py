"""Turning discovery's finds, and other traces with no case, into cases."""

from functools import partial

import ipywidgets as w

from evalkit.authoring.case_editor import CaseEditor
from evalkit.authoring.workbench import Authoring
from evalkit.views.html import render
from evalkit.views.tool_calls import actual_calls
from evalkit.views.widgets import Inputs, Notice, column, html, option, panel, row


class FindPicker:
    def __init__(self, authoring: Authoring, editor: CaseEditor) -> None:
        self._authoring, self._editor = authoring, editor
        self.notice, self.preview = Notice(), html()
        self.inputs = Inputs({"find": w.Select(rows=12)}, lambda *_: self._turn())
        self.bad = self.notice.button("Bad trace: make a case it fails", partial(self._add, is_good=False))
        self.good = self.notice.button("Good trace: make a case it passes", partial(self._add, is_good=True))
        left_out = html(look="ek-hint")
        if authoring.finds_left_out:
            left_out.value = f"The first {len(authoring.finds):,}; {authoring.finds_left_out:,} more are left out"
        side = column(self.inputs["find"], left_out, look="ek-side")
        self.widget = panel(row(side, column(row(self.bad, self.good), self.notice.widget, self.preview)))
        editor.listeners.append(self._list_finds)
        self._list_finds()
        self._turn()

    def _list_finds(self) -> None:
        marks = ["✓ " * has_case for has_case in self._authoring.have_cases()]
        options = [(marks[n] + option(find.trace.prompt or ""), n) for n, find in enumerate(self._authoring.finds)]
        self.inputs.offer("find", options, self.inputs["find"].value or 0)

    def _turn(self) -> None:
        find = self._authoring.finds[self.inputs["find"].value]
        self.notice.say(None)
        self.preview.value = render("widget_find.html", find=find, calls=actual_calls(find.trace, []))

    def _add(self, *, is_good: bool) -> str:
        draft = self._authoring.case_from(self._authoring.finds[self.inputs["find"].value], is_good=is_good)
        self._editor.open(draft)
        return f'"{draft.id}" is open in the form above. Read its checks, then save.'
