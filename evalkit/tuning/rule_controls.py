"""The sliders of one evaluator's rule."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import ipywidgets as w

from evalkit.records.policy import USAGE, Rule
from evalkit.records.score import CHECKS
from evalkit.records.verdict import RuleResult
from evalkit.views.widgets import Inputs, column, html, row, with_look

_ON_MISS = [
    ("Block, after judging a near miss again", "rerun"),
    ("Block", "fail"),
    ("Block on any one draw", "hard"),
    ("Only warn", "warn"),
]


class RuleControls:
    """`on_change` gets the fields of the rule that the user changed. A line whose box is cleared is None.

    Make new controls for another rule: in the browser, a slider that is given a new range reports a move.
    """

    def __init__(self, result: RuleResult, rule: Rule, on_change: Callable[..., None]) -> None:
        self._on_change = on_change
        controls, rows = {}, []
        for name, top in _ranges(result, rule).items():
            line = getattr(rule, name)
            cannot_be_missed = 0.0 if name == "floor" else top
            controls[name] = _slider(name, cannot_be_missed if line is None else line, top)
            controls[f"has_{name}"] = w.Checkbox(line is not None, description=name.capitalize(), indent=False)
            rows.append(row(controls[f"has_{name}"], controls[name], look="ek-slider"))
        if result.evaluator not in (CHECKS, *USAGE):
            controls["margin"] = _slider("margin", rule.margin, 1.0)
            rows.append(row(html("Margin"), controls["margin"], look="ek-slider"))
        controls["on_miss"] = w.Dropdown(description="On a miss", options=_ON_MISS, value=rule.on_miss)
        self.inputs = Inputs(controls, self._changed)
        self._values = {name: control.value for name, control in controls.items()}
        self.widget = column(*rows, controls["on_miss"], html(_hint(result), "ek-hint"))

    def _changed(self, name: str, value: Any) -> None:
        if name.startswith("has_"):
            name = name.removeprefix("has_")
            self._on_change(**{name: self._values[name] if value else None})
            return
        # A slider reports 0.7 back as 0.7000000000000001, even before it is touched.
        value = round(value, 12) if isinstance(value, float) else value
        if value != self._values[name]:
            self._values[name] = value
            if f"has_{name}" in self._values:
                self.inputs.fill({f"has_{name}": True})
            self._on_change(**{name: value})


def _ranges(result: RuleResult, rule: Rule) -> dict[str, float]:
    """Each line that the evaluator can have, and the top of its slider."""
    if result.evaluator not in USAGE:
        return {"floor": 1.0, "delta": 1.0}
    highest = max(*result.case_means, *result.baseline_case_means, rule.ceiling or 0, 1e-4)
    return {"ceiling": float(f"{2 * highest:.1g}"), "delta": max(2.0, rule.delta or 0)}


def _slider(name: str, value: float, top: float) -> w.FloatSlider:
    """Its steps are fine enough to hold `value`, which it would otherwise move to the nearest one."""
    places = max(2 - math.floor(math.log10(top)), -int(Decimal(str(value)).normalize().as_tuple().exponent), 0)
    slider = w.FloatSlider(value, max=top, step=10.0**-places, readout_format=f".{places}f")
    return with_look(slider, f"ek-{name}")


def _hint(result: RuleResult) -> str:
    if result.evaluator in USAGE:
        return "The delta is the share by which the mean may rise: 0.5 is half as much again."
    if result.on_miss == "hard":
        return "This rule is hard: its floor holds for every draw, not for the mean."
    return "The mean must reach the floor, and fall from the baseline's by no more than the delta."
