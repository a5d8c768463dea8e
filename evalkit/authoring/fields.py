"""The widgets of the form for one case: its turns, and the checks on each turn and on the whole."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets as w

from evalkit.authoring.form import FIELDS, REST, TURN_FIELDS, TURNS, Form, turn_form
from evalkit.integrations.jupyter.widgets import Inputs, Notice, column, html, row, set_shown, with_look

_MATCHES = [("In this order", "in_order"), ("In any order", "any_order"), ("Exactly these", "exact")]
_BLANKS = {name: field.blank for name, field in (FIELDS | TURN_FIELDS).items()} | {REST: ""}


class CaseFields:
    """The form for one case. It calls `on_edit` with the fields that changed, and shows what `fill` is given.

    Attributes:
        inputs: The controls of the case as a whole.
        turns: A row of controls for each turn.
        turn_checks: The controls for the checks of the turn that is open.
    """

    def __init__(self, on_edit: Callable[..., None]) -> None:
        self._on_edit, self._form = on_edit, Form()
        self.open_turn: int | None = None
        self.turns: list[TurnRow] = []
        self.notice = Notice()
        self.inputs = own = Inputs(_case_controls(), lambda name, value: on_edit(**{name: value}))
        self.turn_checks = Inputs(
            _check_controls(), lambda name, value: self.edit_turn(self.open_turn or 0, name, value)
        )
        self._tabs = _Tabs(
            own,
            _check_pages(own)
            | {
                "Judges": column(own["judges"], own["rubric"], own["reference"]),
                "Simulated user": column(own["user"], own["max_turns"]),
                "Given": column(own["history"], own["context"]),
                "More": column(row(own["tags"], own["tier"], own["weight"]), own["critical"], own[REST]),
            },
        )
        self._turn_tabs = _Tabs(self.turn_checks, _check_pages(self.turn_checks) | {"More": self.turn_checks[REST]})
        self._turn_tabs.widget.add_class("ek-turn-checks")
        self._rows, self._scope = column(look="ek-turns"), html(look="ek-hint")
        self.add_turn = self.notice.button("Add a turn", self._add_turn)
        self.widget = column(
            row(own["id"], own["description"]),
            self._rows,
            row(self.add_turn, self._scope),
            self.notice.widget,
            self._tabs.widget,
        )

    def fill(self, form: Form) -> None:
        self._form, turns = form, form[TURNS]
        if self.open_turn is not None and self.open_turn >= len(turns):
            self.open_turn = None
        self.turns += [TurnRow(self, place) for place in range(len(self.turns), len(turns))]
        rows = []
        for place, turn in enumerate(turns):
            self.turns[place].fill(turn, of=len(turns), is_simulated=bool(form["user"].strip()))
            rows += [self.turns[place].widget, *[self._turn_tabs.widget] * (place == self.open_turn)]
        self._rows.children = rows
        if self.open_turn is not None:
            self._turn_tabs.fill(turns[self.open_turn])
        self._tabs.fill(form)
        then = "Then the simulated user takes over. " * bool(form["user"].strip() and turns[0]["input"])
        is_conversation = len(turns) > 1 or form["user"].strip()
        self._scope.value = f"{then}The checks below cover the whole conversation." if is_conversation else ""

    def edit_turn(self, place: int, name: str, value: Any) -> None:
        turns = list(self._form[TURNS])
        turns[place] = turns[place] | {name: value}
        self._on_edit(turns=turns)

    def move_turn(self, place: int, by: int) -> None:
        turns = list(self._form[TURNS])
        if 0 <= place + by < len(turns):
            turns.insert(place + by, turns.pop(place))
            if self.open_turn in (place, place + by):
                self.open_turn = place + by if self.open_turn == place else place
            self._on_edit(turns=turns)

    def remove_turn(self, place: int) -> None:
        turns = self._form[TURNS]
        self.open_turn = None
        self._on_edit(turns=[*turns[:place], *turns[place + 1 :]] or [turn_form({})])

    def toggle_checks(self, place: int) -> None:
        self.open_turn = None if self.open_turn == place else place
        self.fill(self._form)

    def _add_turn(self) -> None:
        self._on_edit(turns=[*self._form[TURNS], turn_form({})])
        self.turns[len(self._form[TURNS]) - 1].inputs["input"].focus()


class TurnRow:
    """The row for whichever of the user's messages is at `place`, with the buttons that act on it."""

    def __init__(self, fields: CaseFields, place: int) -> None:
        self._fields, self._place = fields, place
        is_object = w.Checkbox(description="JSON", indent=False, tooltip="Give the agent a JSON object, not text")
        self.inputs = Inputs({"input": w.Textarea(rows=2), "is_object": is_object}, partial(fields.edit_turn, place))
        button, turn = fields.notice.button, f"turn {place + 1}"
        self.checks = button("Checks", partial(fields.toggle_checks, place), tooltip=f"The checks on {turn} alone")
        self.up = button("↑", partial(fields.move_turn, place, -1), tooltip=f"Move {turn} up")
        self.down = button("↓", partial(fields.move_turn, place, 1), tooltip=f"Move {turn} down")
        self.remove = button("✕", partial(fields.remove_turn, place), tooltip=f"Remove {turn}")
        self.widget = row(*self.inputs.controls.values(), self.checks, self.up, self.down, self.remove, look="ek-turn")

    def fill(self, turn: Form, *, of: int, is_simulated: bool) -> None:
        self.inputs.fill({name: turn[name] for name in self.inputs.controls})
        text, is_alone = self.inputs["input"], of == 1
        text.description = "Prompt" if is_alone else f"Turn {self._place + 1}"
        text.placeholder = (
            "Leave it empty, and the simulated user opens" if is_simulated and is_alone else "What the user says"
        )
        checks = sum(turn[name] != _BLANKS[name] for name in self._fields.turn_checks.controls)
        self.checks.description = f"Checks ({checks})" if checks else "Checks"
        is_open = self._fields.open_turn == self._place
        (self.checks.add_class if is_open else self.checks.remove_class)("mod-active")
        set_shown(self.checks, bool(checks or is_open or is_simulated or not is_alone))
        for button in (self.up, self.down, self.remove):
            set_shown(button, not is_alone)


class _Tabs:
    """Pages of controls. A tab says how many of its fields are set, so that no check is out of sight."""

    def __init__(self, inputs: Inputs, pages: Mapping[str, w.Widget]) -> None:
        self._inputs = inputs
        names = {control: name for name, control in inputs.controls.items()}
        self._names = {title: [names[each] for each in _leaves(page)] for title, page in pages.items()}
        self.widget = w.Tab(list(pages.values()), titles=list(pages))

    def fill(self, form: Form) -> None:
        self._inputs.fill({name: form[name] for name in self._inputs.controls})
        counts = {title: sum(form[name] != _BLANKS[name] for name in names) for title, names in self._names.items()}
        self.widget.titles = [f"{title} ({count})" if count else title for title, count in counts.items()]


def _leaves(widget: w.Widget) -> list[w.Widget]:
    return [leaf for child in widget.children for leaf in _leaves(child)] if isinstance(widget, w.Box) else [widget]


def _check_pages(fields: Inputs) -> dict[str, w.Widget]:
    order = column(fields["trajectory_match"], fields["no_tools"], look="ek-narrow")
    return {
        "Tools": column(
            row(fields["expected_trajectory"], order),
            fields["assertions"],
            row(fields["must_call"], fields["must_not_call"], fields["forbidden_tools"]),
        ),
        "Answer": column(
            row(fields["must_match"], fields["must_not_match"]), row(fields["contains"], fields["not_contains"])
        ),
        "State": fields["state"],
    }


def _check_controls() -> dict[str, w.ValueWidget]:
    return {
        "expected_trajectory": _code("Expected calls, one a line", 'find_order\nrefund {"amount": 25}', rows=3),
        "trajectory_match": w.Dropdown(description="Order", options=_MATCHES),
        "no_tools": w.Checkbox(description="No tool at all", indent=False),
        "assertions": _code("Arguments, one check a line", "refund order_id ~ ^A-[0-9]+$\nrefund amount = 25"),
        "must_call": _line("Must call", "names, with commas"),
        "must_not_call": _line("Must not call"),
        "forbidden_tools": _line("Forbidden: one call blocks"),
        "must_match": _code("Must match, one regex a line", "(?i)refund", rows=3),
        "must_not_match": _code("Must not match, one regex a line", "(?i)as an AI", rows=3),
        "contains": _code("Contains, one text a line", "9 to 5"),
        "not_contains": _code("Does not contain, one text a line", "password"),
        "state": _code("The end state holds, as JSON", '{"refunds": ["A-1204"]}', rows=4),
        REST: _code("Any other keys, as JSON", '{"limits": {"steps": 5}}', rows=3),
    }


def _case_controls() -> dict[str, w.ValueWidget]:
    wants = "You want a refund of A-1204. Give the number only when asked."
    return _check_controls() | {
        "id": _line("Id"),
        "description": w.Textarea(description="Description", placeholder="A note for people", rows=1),
        "user": w.Textarea(description="Instructions for a simulated user", placeholder=wants, rows=4),
        "max_turns": _line("Most turns", "10"),
        "history": _code("History, one message a line", "user: Hi\nassistant: How can I help?", rows=4),
        "context": _code("Context, as JSON", '{"user_id": 7}'),
        "judges": _line("Judges", "GoalSuccessRate, Helpfulness, Refusal"),
        "rubric": w.Textarea(description="Rubric", placeholder="What a judge should require of this case", rows=1),
        "reference": w.Textarea(description="Reference answer", rows=2),
        "tags": _line("Tags"),
        "tier": _line("Tier", "pr"),
        "weight": _line("Weight", "1"),
        "critical": w.Checkbox(description="Critical: one missed check blocks", indent=False),
    }


def _line(label: str, example: str = "") -> w.Text:
    return w.Text(description=label, placeholder=example)


def _code(label: str, example: str, rows: int = 2) -> w.Textarea:
    return with_look(w.Textarea(description=label, placeholder=example, rows=rows), "ek-mono")
