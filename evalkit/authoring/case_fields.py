"""The form for one case."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from evalkit.authoring.case_form import FIELDS, REST, Form
from evalkit.views.widgets import Inputs, column, row, with_look

_MATCHES = [("In this order", "in_order"), ("In any order", "any_order"), ("Exactly these", "exact")]


class CaseFields:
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
        "critical": w.Checkbox(description="Critical: one failed draw blocks", indent=False),
        REST: _code("Any other keys, as JSON", '{"limits": {"steps": 5}, "assert": {"contains": ["9 to 5"]}}', rows=3),
    }


def _line(label: str, example: str = "") -> w.Text:
    return w.Text(description=label, placeholder=example)


def _code(label: str, example: str, rows: int = 2) -> w.Textarea:
    return with_look(w.Textarea(description=label, placeholder=example, rows=rows), "ek-mono")
