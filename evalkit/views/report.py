"""The sections of the report, one for each cell of the gate notebook."""

from dataclasses import dataclass
from typing import Any

from evalkit.records.verdict import Result, RuleResult
from evalkit.views.case_list import case_list_html
from evalkit.views.distributions import distribution_figure
from evalkit.views.figures import figure_output
from evalkit.views.html import section
from evalkit.views.overview import overview_html

MOST_FIGURES = 16


@dataclass(frozen=True)
class Section:
    """Outputs that show as a cell's last value. A section with nothing to say has none."""

    outputs: list[dict[str, Any]]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        for output in self.outputs:
            display(output, raw=True)


def overview(result: Result) -> Section:
    return _html(overview_html(result))


def cases(result: Result) -> Section:
    return _html(case_list_html(result)) if result.verdict.cases else Section([])


def rules(result: Result) -> Section:
    if not result.verdict.rules:
        return Section([])
    return _html(section("rules.html", rules=result.verdict.rules, policy=result.policy))


def distributions(result: Result) -> Section:
    drawn = sorted(filter(_is_worth_drawing, result.verdict.rules), key=lambda rule: rule.outcome == "held")
    if not drawn:
        return Section([])
    heading = _html(section("distributions.html", left_out=len(drawn) - MOST_FIGURES))
    return Section(heading.outputs + [figure_output(distribution_figure(rule)) for rule in drawn[:MOST_FIGURES]])


def provenance(result: Result) -> Section:
    """The canary, the cost, and what ran against what."""
    return _html(section("provenance.html", run=result.run, cost=result.verdict.cost, baseline=result.baseline))


def whole_report(result: Result) -> Section:
    parts = (overview, cases, rules, distributions, provenance)
    return Section([output for part in parts for output in part(result).outputs])


def shows_verdict(output: dict[str, Any]) -> bool:
    return '<header class="ek-verdict' in output.get("text/html", "")


def _is_worth_drawing(rule: RuleResult) -> bool:
    """A hard rule that every draw has always met would be one bar, with no line beside it."""
    is_one_bar = rule.on_miss == "hard" and {*rule.case_means, *rule.baseline_case_means} == {1}
    return bool(rule.case_means) and not is_one_bar


def _html(html: str) -> Section:
    return Section([{"text/html": html}])
