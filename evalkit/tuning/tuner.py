"""Moving a run's floors and deltas, and seeing the verdict follow."""

from typing import Any

import ipywidgets as w

from evalkit.records.score import FORBIDDEN_TOOLS
from evalkit.records.verdict import RuleResult
from evalkit.tuning.chart import Chart
from evalkit.tuning.forecast import Forecast
from evalkit.tuning.rule_controls import RuleControls
from evalkit.tuning.session import Tuning
from evalkit.views.distributions import distribution_figure
from evalkit.views.html import render
from evalkit.views.save_bar import SaveBar
from evalkit.views.text import caveats, ordered_findings
from evalkit.views.widgets import Inputs, Notice, column, html, option, panel, replace_children, row

_SIGNS = {"held": "✓", "missed": "✕", "warned": "!", "error": "?", "not compared": "·"}
_RATES = (0.005, 0.01, 0.02, 0.05, 0.1)
_DRAWS = (1, 2, 3, 5, 10, 20)


class Tuner:
    """It holds no rule of its own: `tuning` has the policy, and decides."""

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
            html(render("widget_tuner.html", caveat=self.tuning.caveat, about_run=caveats(self.tuning.run.info))),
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
        self.banner.value = render("widget_verdict.html", verdict=self.verdict, findings=ordered_findings(self.verdict))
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
