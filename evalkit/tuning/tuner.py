"""The tuner lets the user move a run's thresholds and see the verdict follow."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import ipywidgets as w

from evalkit.records.policy import USAGE, Rule
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.verdict import RuleResult
from evalkit.tuning.forecast import Chart, Forecast
from evalkit.tuning.session import Tuning
from evalkit.views.figures import distribution_figure
from evalkit.views.html import render
from evalkit.views.text import caveats
from evalkit.views.widgets import Inputs, Notice, SaveBar, column, html, option, panel, replace_children, row, with_look

_SIGNS = {"held": "✓", "missed": "✕", "warned": "!", "error": "?", "not compared": "·"}
_RATES = (0.005, 0.01, 0.02, 0.05, 0.1)
_DRAWS = (1, 2, 3, 5, 10, 20)

_ON_MISS = [
    ("Block, after judging a near miss again", "rerun"),
    ("Block", "fail"),
    ("Block on any one draw", "hard"),
    ("Only warn", "warn"),
]


class Tuner:
    """This is the tuner's widget. It holds no rule of its own: `tuning` has the policy, and decides."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self._at_first = tuning, tuning.policy
        self.verdict = tuning.verdict()
        self.evaluator = min(self._rules().values(), key=_order_of_interest).evaluator
        self.banner, self.notice = html(), Notice()
        self.chart = Chart(distribution_figure(self._rules()[self.evaluator]), brings_plotly=True)
        self.picker = Inputs({"evaluator": w.ToggleButtons()}, self._pick)
        self._rule_box = column(look="ek-controls")
        self.gate = Inputs(
            {
                "ratchet": w.Dropdown(description="Ratchet", options=["evidence", "strict"]),
                "false_block_rate": w.Dropdown(description="Ratchet's rate"),
                "draws": w.Dropdown(description="Draws"),
            },
            self._set_gate,
        )
        self.forecast = Forecast(tuning)
        self.target = w.Dropdown(options=[(f"for {_percent(rate)} false blocks", rate) for rate in _RATES], value=0.02)
        self.suggest = self.notice.button("Suggest", self._suggest)
        self.undo = self.notice.button("Undo all", self._undo)
        self.bar = SaveBar(tuning.edit, self.refill, beside=[self.undo]) if tuning.edit else None
        self.widget = self._layout()
        self.refill()

    def refill(self) -> None:
        """Set every control from the policy."""
        policy = self.tuning.policy
        self._redraw()
        self._show_rule()
        rates = [(_percent(rate), rate) for rate in sorted({*_RATES, policy.false_block_rate})]
        draws = [(str(count), count) for count in dict.fromkeys(["auto", *_DRAWS, policy.draws])]
        self.gate.offer("false_block_rate", rates, policy.false_block_rate)
        self.gate.offer("draws", draws, policy.draws)
        self.gate.fill({"ratchet": policy.ratchet})

    def _layout(self) -> w.Widget:
        long_run = column(
            row(*self.gate.controls.values()),
            *self.forecast.controls,
            row(self.suggest, self.target),
            self.notice.widget,
            self.forecast.caveats,
            look="ek-controls",
        )
        return panel(
            html(
                render(
                    "tuning/templates/tuner.html", caveat=self.tuning.caveat, about_run=caveats(self.tuning.run.info)
                )
            ),
            self.banner,
            self.forecast.tiles,
            self.forecast.notice.widget,
            column(self.picker["evaluator"], row(self.chart, self._rule_box), look="ek-section"),
            row(self.forecast.curve, long_run, look="ek-section"),
            self.bar.widget if self.bar else row(self.undo, look="ek-section"),
        )

    def _rules(self) -> dict[str, RuleResult]:
        return {rule.evaluator: rule for rule in self.verdict.rules if rule.evaluator != FORBIDDEN_TOOLS}

    def _pick(self, _: str, evaluator: str) -> None:
        self.evaluator = evaluator
        self.chart.figure = distribution_figure(self._rules()[evaluator])
        self._show_rule()

    def _show_rule(self) -> None:
        name = self.evaluator
        self.rule = RuleControls(self._rules()[name], self.tuning.policy.rule(name), self._set_rule)
        replace_children(self._rule_box, [self.rule.widget])

    def _set_rule(self, **changes: Any) -> None:
        self.tuning.set_rule(self.evaluator, **changes)
        rule = self.tuning.policy.rule(self.evaluator)
        is_as_asked = all(getattr(rule, key) == value for key, value in changes.items())
        self.notice.run(self._redraw if is_as_asked and "on_miss" not in changes else self.refill)

    def _set_gate(self, name: str, value: Any) -> None:
        self.tuning.set_gate(**{name: value})
        self.notice.run(self._redraw)

    def _suggest(self) -> str:
        self.notice.say("Simulating...")
        self.tuning.suggest(self.target.value)
        self.refill()
        return "These are the tightest floors and deltas found for that rate."

    def _undo(self) -> None:
        self.tuning.policy = self.tuning.edit.saved if self.tuning.edit else self._at_first
        self.refill()

    def _redraw(self) -> None:
        self.verdict = self.tuning.verdict()
        rules = self._rules()
        self.evaluator = self.evaluator if self.evaluator in rules else next(iter(rules))
        self.banner.value = render("tuning/templates/verdict.html", verdict=self.verdict)
        self.chart.figure = distribution_figure(rules[self.evaluator])
        options = [(f"{_SIGNS[rule.outcome]} {option(name, 30)}", name) for name, rule in rules.items()]
        self.picker.offer("evaluator", options, self.evaluator)
        self.gate["false_block_rate"].disabled = self.tuning.policy.ratchet == "strict"
        self.forecast.follow()
        if self.bar:
            self.bar.refresh()


def _order_of_interest(rule: RuleResult) -> tuple[bool, bool, bool]:
    """A missed rule comes first, then one with a floor, then one with a delta."""
    return rule.outcome != "missed", rule.floor is None, rule.delta is None


def _percent(rate: float) -> str:
    return f"{100 * rate:g}%"


class RuleControls:
    """These are the sliders of one evaluator's rule.

    `on_change` gets the fields that the user changed, with None for a threshold whose box was cleared. Make new
    controls for another rule: in the browser, a slider that is given a new range reports a move.
    """

    def __init__(self, result: RuleResult, rule: Rule, on_change: Callable[..., None]) -> None:
        self._on_change = on_change
        controls, rows = {}, []
        for name, top in _ranges(result, rule).items():
            threshold = getattr(rule, name)
            cannot_be_missed = 0.0 if name == "floor" else top
            controls[name] = _slider(name, cannot_be_missed if threshold is None else threshold, top)
            controls[f"has_{name}"] = w.Checkbox(threshold is not None, description=name.capitalize(), indent=False)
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
    """Each threshold that the evaluator can have, and the top of its slider."""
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
