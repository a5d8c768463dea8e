"""These are the widgets for browsing, editing and trying cases, and for making cases of finds."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w

from evalkit.authoring.drafts import FIELDS, REST, EditedCase, Form, table_of
from evalkit.authoring.suggestions import Suggestion
from evalkit.authoring.trial import Tried, draw_once, try_checks, try_judges
from evalkit.authoring.workbench import Authoring, Sample
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.views.html import render
from evalkit.views.traces import actual_calls
from evalkit.views.widgets import (
    Inputs,
    Notice,
    SaveBar,
    Work,
    column,
    html,
    option,
    panel,
    replace_children,
    row,
    set_shown,
    with_look,
)

_MATCHES = [("In this order", "in_order"), ("In any order", "any_order"), ("Exactly these", "exact")]

MOST_LISTED = 500


class CaseFields:
    """This is the form for one case."""

    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self.inputs = fields = Inputs(_controls(), on_change)
        self._pages = {
            "Tools": column(
                row(
                    fields["expected_trajectory"],
                    column(fields["trajectory_match"], fields["no_tools"], look="ek-narrow"),
                ),
                fields["assertions"],
                row(fields["must_call"], fields["must_not_call"], fields["forbidden_tools"]),
            ),
            "Answer": column(fields["must_match"], fields["must_not_match"]),
            "Judges": column(fields["judges"], fields["rubric"], fields["reference"]),
            "More": column(row(fields["tags"], fields["tier"], fields["weight"]), fields["critical"], fields[REST]),
        }
        self._tabs = w.Tab(list(self._pages.values()), titles=list(self._pages))
        self.widget = column(fields["id"], fields["input"], self._tabs)

    def fill(self, form: Form) -> None:
        self.inputs.fill(form)
        self.count_filled()

    def count_filled(self) -> None:
        """A tab says how many of its fields are set, so that no check is out of sight."""
        blanks = {self.inputs[name]: field.blank for name, field in FIELDS.items()}
        counts = [sum(each.value != blanks.get(each, "") for each in _leaves(page)) for page in self._pages.values()]
        self._tabs.titles = [f"{name} ({n})" if n else name for name, n in zip(self._pages, counts, strict=True)]


def _leaves(widget: w.Widget) -> list[w.Widget]:
    return [leaf for child in widget.children for leaf in _leaves(child)] if isinstance(widget, w.Box) else [widget]


def _controls() -> dict[str, w.ValueWidget]:
    return {
        "id": _line("Id"),
        "input": w.Textarea(description="Prompt", placeholder="What the user says to the agent", rows=2),
        "expected_trajectory": _code("Expected calls, one a line", 'find_order\nrefund {"amount": 25}', rows=3),
        "trajectory_match": w.Dropdown(description="Order", options=_MATCHES),
        "no_tools": w.Checkbox(description="No tool at all", indent=False),
        "assertions": _code("Arguments, one check a line", "refund order_id ~ ^A-[0-9]+$\nrefund amount = 25"),
        "must_call": _line("Must call", "names, with commas"),
        "must_not_call": _line("Must not call"),
        "forbidden_tools": _line("Forbidden: one call blocks"),
        "must_match": _code("Must match, one regex a line", "(?i)refund", rows=3),
        "must_not_match": _code("Must not match, one regex a line", "(?i)as an AI", rows=3),
        "judges": _line("Judges", "GoalSuccessRate, Helpfulness, Refusal"),
        "rubric": w.Textarea(description="Rubric", placeholder="What a judge should require of this case", rows=1),
        "reference": w.Textarea(description="Reference answer", rows=2),
        "tags": _line("Tags"),
        "tier": _line("Tier", "pr"),
        "weight": w.FloatText(description="Weight", value=1.0, step=0.5, continuous_update=True),
        "critical": w.Checkbox(description="Critical: one missed check blocks", indent=False),
        REST: _code("Any other keys, as JSON", '{"limits": {"steps": 5}, "assert": {"contains": ["9 to 5"]}}', rows=3),
    }


def _line(label: str, example: str = "") -> w.Text:
    return w.Text(description=label, placeholder=example)


def _code(label: str, example: str, rows: int = 2) -> w.Textarea:
    return with_look(w.Textarea(description=label, placeholder=example, rows=rows), "ek-mono")


class CaseTrial:
    """This widget tries the open case on a trace, and offers checks from that trace.

    `draft` gives the open case, and `on_edit` is called once checks have been added to it.
    """

    def __init__(self, authoring: Authoring, draft: Callable[[], EditedCase], on_edit: Callable[[], None]) -> None:
        self._authoring, self._draft, self._on_edit = authoring, draft, on_edit
        self._sample: Sample | None = None
        self._judged: tuple[Case | None, Trace | None, list[Tried]] = (None, None, [])
        self._suggests_for: tuple[EditedCase, Sample, bool] | None = None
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
            if case and trace and self._sample:
                tried = try_checks(self._authoring.folder, case, trace, self._sample.bookkeeping)
                tried += self._judged[2] if self._judged[:2] == (case, trace) else []
        finally:
            calls = actual_calls(trace, [each.miss for each in tried if each.miss]) if trace else []
            self.results.value = render(
                "authoring/templates/trial.html", case=case, trace=trace, calls=calls, tried=tried
            )

    def _draw(self) -> Work:
        draft = self._draft()
        case = draft.case or Case(id=draft.id, prompt=draft.prompt)

        def work() -> None:
            if not case.prompt.strip():
                raise InputError("Write a prompt first.")
            saved = draw_once(self._authoring.folder, case)
            sample = self._authoring.add_drawn(case.prompt, saved)
            if self._draft() is draft:
                self._sample = sample
            self.refresh()

        return work

    def _judge(self) -> Work:
        case, sample = self._draft().case, self._sample

        def work() -> None:
            if case and sample:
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
    """This is the list of cases with the form for the open one. `listeners` are called after every change."""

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

    def open(self, draft: EditedCase) -> None:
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

    def _first_draft(self) -> EditedCase:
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
        self.state.value = render(
            "authoring/templates/draft.html", draft=self.draft, problems=problems.get(self.draft, [])
        )
        self.delete.description = "Restore" if self.draft.is_deleted else "Delete"
        self._list_cases(problems)
        self.trial.refresh()
        self.bar.refresh()
        for listener in self.listeners:
            listener()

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
    states = {"deleted": draft.is_deleted, "invalid": not is_valid, "new": not draft.saved, "edited": draft.is_changed}
    return option(draft.id, 40) + next((f" ({state})" for state, holds in states.items() if holds), "")


class FindPicker:
    """This widget turns discovery's finds, and other traces that have no case, into cases."""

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
        self.preview.value = render("authoring/templates/find.html", find=find)

    def _add(self, *, is_good: bool) -> str:
        draft = self._authoring.case_from(self._authoring.finds[self.inputs["find"].value], is_good=is_good)
        self._editor.open(draft)
        return f'"{draft.id}" is open in the form above. Read its checks, then save.'
