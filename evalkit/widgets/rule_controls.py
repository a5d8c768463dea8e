"""The sliders of one evaluator's rule."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from evalkit.policy.rules import USAGE
from evalkit.records.policy import Rule
from evalkit.records.score import CHECKS
from evalkit.records.verdict import RuleResult
from evalkit.widgets.parts import Inputs, column, html, row, set_shown, with_look

_LINES = ("floor", "ceiling", "delta")
_ON_MISS = [
    ("Block, after judging a near miss again", "rerun"),
    ("Block", "fail"),
    ("Block on any one draw", "hard"),
    ("Only warn", "warn"),
]


class RuleControls:
    """`on_change` gets the fields of the rule that the user changed. A line whose box is cleared is None."""

    def __init__(self, on_change: Callable[..., None]) -> None:
        self._on_change = on_change
        controls = {name: _slider(name) for name in (*_LINES, "margin")}
        controls |= {f"has_{name}": w.Checkbox(description=name.capitalize(), indent=False) for name in _LINES}
        self.inputs = Inputs(
            controls | {"on_miss": w.Dropdown(description="On a miss", options=_ON_MISS)}, self._changed
        )
        self._rows = {name: row(controls[f"has_{name}"], controls[name], look="ek-slider") for name in _LINES}
        self._rows["margin"] = row(html("Margin"), controls["margin"], look="ek-slider")
        self._hint = html(look="ek-hint")
        self.widget = column(*self._rows.values(), self.inputs["on_miss"], self._hint, look="ek-controls")

    def fill(self, result: RuleResult, rule: Rule) -> None:
        is_usage = result.evaluator in USAGE
        highest = 2 * max(*result.case_means, *result.baseline_case_means, rule.ceiling or 0, 1e-4)
        with self.inputs.quietly():
            self.inputs["ceiling"].max = _rounded(highest, digits=1)
            self.inputs["ceiling"].step = self.inputs["ceiling"].max / 200
            self.inputs["delta"].max = max(2.0, rule.delta or 0) if is_usage else 1.0
        # An unset line waits where it cannot be missed.
        unset = {"floor": 0.0, "ceiling": self.inputs["ceiling"].max, "delta": self.inputs["delta"].max}
        for name in _LINES:
            line = getattr(rule, name)
            self.inputs.fill({name: unset[name] if line is None else line, f"has_{name}": line is not None})
        self.inputs.fill({"margin": rule.margin, "on_miss": rule.on_miss})
        set_shown(self._rows["floor"], not is_usage)
        set_shown(self._rows["ceiling"], is_usage)
        set_shown(self._rows["margin"], not is_usage and result.evaluator != CHECKS)
        self._hint.value = _hint(result)

    def _changed(self, name: str, value: Any) -> None:
        if name.startswith("has_"):
            name = name.removeprefix("has_")
            value = self.inputs[name].value if value else None
        elif name in _LINES:
            self.inputs.fill({f"has_{name}": True})
        self._on_change(**{name: _rounded(value, digits=6) if isinstance(value, float) else value})


def _slider(name: str) -> w.FloatSlider:
    digits = ".3g" if name == "ceiling" else ".3f"
    return with_look(w.FloatSlider(max=1, step=0.01, readout_format=digits), f"ek-{name}")


def _rounded(value: float, *, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _hint(result: RuleResult) -> str:
    if result.evaluator in USAGE:
        return "The delta is the share by which the mean may rise: 0.5 is half as much again."
    if result.on_miss == "hard":
        return "This rule is hard: its floor holds for every draw, not for the mean."
    return "The mean must reach the floor, and fall from the baseline's by no more than the delta."
