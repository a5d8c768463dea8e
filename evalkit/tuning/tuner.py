"""The tuner lets the user move a run's thresholds and see the verdict follow."""

import math
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import ipywidgets as w

from evalkit.integrations.jupyter.settings_edits import PolicyEdit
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
    row,
    set_shown,
)
from evalkit.records.errors import InputError
from evalkit.records.policy import HARD_JUDGES, USAGE, Rule
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.verdict import RuleResult
from evalkit.tuning.forecast import Chart, Dial, Forecast
from evalkit.tuning.session import Simulation, Tuning
from evalkit.views.figures import distribution_figure
from evalkit.views.html import render
from evalkit.views.text import caveats

_SIGNS = {"held": "✓", "missed": "✕", "warned": "!", "error": "?", "not compared": "·"}
_RATES = (0.005, 0.01, 0.02, 0.05, 0.1)
_DRAWS = (1, 2, 3, 5, 10, 20)


class Tuner:
    """The tuner's widget. Each control changes `tuning`, and `draw` sets every control from it."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.verdict = tuning.verdict()
        self.evaluator = ""
        self.heading, self.banner, self.notice, self.problems = html(), html(), Notice(), Notice()
        self.chart = Chart({"data": [], "layout": {}}, brings_plotly=True)
        self.picker = Inputs({"evaluator": w.ToggleButtons()}, self._pick)
        self._controls: dict[str, RuleControls] = {}
        self._rule_box = column(look="ek-controls")
        self.gate = Inputs(
            {
                "ratchet": w.Dropdown(description="Ratchet", options=["evidence", "strict"]),
                "false_block_rate": w.Dropdown(description="Ratchet's rate"),
                "draws": w.Dropdown(description="Draws"),
            },
            lambda key, value: self._change("", **{key: value}),
        )
        self.forecast = Forecast()
        self.target = w.Dropdown(options=[(f"for {_percent(rate)} false blocks", rate) for rate in _RATES], value=0.02)
        self.suggest = self.notice.slow_button("Suggest", self._suggest, waiting="Simulating...")
        self.undo = self.notice.button("Undo all", self._undo)
        self.bar = SaveBar(tuning.edit, self.draw)
        self.widget = self._layout()
        self.draw()

    @property
    def rule(self) -> "RuleControls":
        """The controls of the chosen evaluator's rule."""
        return self._controls[self.evaluator]

    def draw(self, *, afresh: bool = False) -> None:
        """Decide the run, and show all of it. `afresh` also replaces text that is no number."""
        tuning, policy = self.tuning, self.tuning.edit.policy
        self.verdict = tuning.verdict()
        self.banner.value = render("tuning/templates/verdict.html", verdict=self.verdict)
        self._draw_rule(afresh=afresh)
        self.heading.value = render(
            "tuning/templates/tuner.html", caveat=tuning.caveat, about_run=caveats(tuning.run.info)
        )
        rates = [(_percent(rate), rate) for rate in sorted({*_RATES, policy.false_block_rate})]
        draws = [(str(count), count) for count in dict.fromkeys(["auto", *_DRAWS, policy.draws])]
        self.gate.offer("false_block_rate", rates, policy.false_block_rate)
        self.gate.offer("draws", draws, policy.draws)
        self.gate.fill({"ratchet": policy.ratchet})
        self.gate["false_block_rate"].disabled = policy.ratchet == "strict"
        self.forecast.follow(tuning.simulation())
        unread = self.rule.unread() if self.evaluator else []
        self.problems.say("\n".join([*unread, *tuning.edit.conflicts.values()]), "bad")
        self.bar.save.disabled = bool(unread)
        set_shown(self.bar.widget, tuning.can_save)
        if tuning.can_save:
            self.bar.refresh()

    def _draw_rule(self, *, afresh: bool) -> None:
        rules = {rule.evaluator: rule for rule in self.verdict.rules if rule.evaluator != FORBIDDEN_TOOLS}
        if self.evaluator not in rules:
            self.evaluator, afresh = min(rules, key=lambda name: _order_of_interest(rules[name]), default=""), True
        options = [(f"{_SIGNS[rule.outcome]} {option(name, 30)}", name) for name, rule in rules.items()]
        self.picker.offer("evaluator", options, self.evaluator or None)
        if name := self.evaluator:
            self.chart.figure = distribution_figure(rules[name])
            if name not in self._controls:
                self._controls[name] = RuleControls(name, partial(self._change, name))
            self.rule.draw(rules[name], self.tuning.edit, afresh=afresh)
            self._rule_box.children = [self.rule.widget]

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
            self.heading,
            self.banner,
            self.forecast.tiles,
            column(self.picker["evaluator"], row(self.chart, self._rule_box), self.problems.widget, look="ek-section"),
            row(self.forecast.curve, long_run, look="ek-section"),
            self.forecast.notice.widget,
            row(self.undo),
            self.bar.widget,
        )

    def _pick(self, _: str, evaluator: str) -> None:
        self.evaluator = evaluator
        self.draw(afresh=True)

    def _change(self, evaluator: str, **values: Any) -> None:
        self.tuning.edit.change(evaluator, **values)
        self.notice.run(self.draw)

    def _suggest(self) -> Work:
        asked, rate = self.tuning.simulation(), self.target.value

        def work() -> str:
            policy = self.forecast.in_background(Simulation.suggest, asked, rate)
            with changing:
                if self.tuning.simulation() != asked:
                    raise InputError("The rules changed while that was worked out, and were kept. Press Suggest again.")
                self.tuning.edit.policy = policy
                self.draw(afresh=True)
            return f"These are the tightest rules found for {_percent(rate)} false blocks."

        return work

    def _undo(self) -> None:
        self.tuning.edit.policy = self.tuning.edit.saved
        self.draw(afresh=True)


def _order_of_interest(rule: RuleResult) -> tuple[bool, ...]:
    """A missed rule comes first, then one with a floor, then a score before cost and latency."""
    return rule.outcome != "missed", rule.floor is None, rule.evaluator in USAGE, rule.delta is None


def _percent(rate: float) -> str:
    return f"{100 * rate:g}%"


class RuleControls:
    """The controls of one evaluator's rule.

    `on_change` gets the fields that the user changed, with None for a threshold whose box was cleared.
    """

    def __init__(self, evaluator: str, on_change: Callable[..., None]) -> None:
        self._evaluator, self._on_change = evaluator, on_change
        is_usage = evaluator in USAGE
        thresholds = ("ceiling" if is_usage else "floor", "delta")
        names = thresholds if is_usage or evaluator == CHECKS else (*thresholds, "margin")
        high = math.inf if is_usage else 1
        self.dials = {name: Dial(name.capitalize(), partial(self._turned, name), high=high) for name in names}
        boxes = {name: w.Checkbox(description=name.capitalize(), indent=False) for name in thresholds}
        self.inputs = Inputs(boxes | {"on_miss": w.Dropdown(description="On a miss")}, self._chosen)
        self.hint = html(look="ek-hint")
        self._last: dict[str, float] = {}
        self._offered: dict[str, float] = {}
        rows = [
            row(boxes.get(name) or html("Margin"), *dial.widgets, look="ek-slider") for name, dial in self.dials.items()
        ]
        self.widget = column(*rows, self.inputs["on_miss"], self.hint)

    def draw(self, result: RuleResult, edit: PolicyEdit, *, afresh: bool) -> None:
        rule, saved = edit.rule(self._evaluator), edit.saved.rule(self._evaluator)
        if self._evaluator in USAGE:
            highest = max(*result.case_means, *result.baseline_case_means, saved.ceiling or 0, 1e-4)
            self.dials["ceiling"].top, self.dials["delta"].top = float(f"{2 * highest:.1g}"), 2.0
        # A box that is clear offers the value it last had, or else a start: for a floor, one that this run just meets.
        harmless = {"floor": math.floor(100 * (result.mean or 0)) / 100, "delta": self.dials["delta"].top / 4}
        if result.on_miss == "hard":
            harmless["floor"] = _pass_mark(result, rule)
        for name, dial in self.dials.items():
            if (value := getattr(rule, name)) is not None:
                self._last[name] = value
            self._offered[name] = self._last.get(name, harmless.get(name, dial.top))
            dial.show(self._offered[name], afresh=afresh)
            if name in self.inputs.controls:
                self.inputs.fill({name: value is not None})
        options = self._on_miss_options(saved, rule)
        self.inputs.offer("on_miss", options, rule.on_miss)
        self.hint.value = escape(_hint(result, rule, is_in_force=rule == edit.policy.rule(self._evaluator)))

    def unread(self) -> list[str]:
        """What is wrong with each field whose text is no number."""
        problems = []
        for dial in self.dials.values():
            try:
                dial.field.read()
            except InputError as error:
                problems.append(f"{error}.")
        return problems

    def _on_miss_options(self, saved: Rule, rule: Rule) -> list[tuple[str, Any]]:
        """One choice for each thing that a miss can do. Where two values do the same, it is the one in use."""

        def either(*values: str) -> str:
            return next((each.on_miss for each in (rule, saved) if each.on_miss in values), values[0])

        hard, warn = "Block on any one draw", ("Only warn", "warn")
        if self._evaluator in HARD_JUDGES:
            return [(hard, either("hard", "fail", "rerun")), warn]
        if self._evaluator in (CHECKS, *USAGE):
            return [("Block", either("fail", "rerun")), (hard, "hard"), warn]
        return [("Block, after judging a near miss again", "rerun"), ("Block", "fail"), (hard, "hard"), warn]

    def _turned(self, name: str, value: float | None) -> None:
        self._on_change(**({} if value is None else {name: value}))

    def _chosen(self, name: str, value: Any) -> None:
        self._on_change(**{name: value if name == "on_miss" else self._offered[name] if value else None})


def _pass_mark(result: RuleResult, rule: Rule) -> float:
    return 1.0 if result.evaluator == CHECKS else rule.pass_at


def _hint(result: RuleResult, rule: Rule, *, is_in_force: bool) -> str:
    if result.evaluator in USAGE and not is_in_force:
        return "With no ceiling or delta there is no rule to save. By default a rise of 50% warns, and never blocks."
    if result.evaluator in USAGE:
        return "The delta is the share by which the mean may rise: 0.5 is half as much again."
    if result.on_miss == "hard":
        return (
            f"This rule is hard: every draw must reach the floor, which is {_pass_mark(result, rule):g} if none is set."
        )
    if result.floor is None and result.delta is None:
        return "With no floor or delta, only the ratchet applies: it blocks when cases do worse than on main."
    return "The mean must reach the floor, and fall from the baseline's by no more than the delta."
