"""A comparison and a blame, as the terminal, a pull request's comment and a page show them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Cost
from evalkit.records.wording import amount, counted, listed, log_line, shorten
from evalkit.store.run_folder import REPORT
from evalkit.variants.comparison import Comparison, Pair, to_know
from evalkit.variants.hunks import Blame, Hunk
from evalkit.variants.mutation import Mutation
from evalkit.views.html import section, static
from evalkit.views.markdown import code, literal

_MOST_LINES = 20
_MOST_HUNKS = 10
_LONGEST_LINE = 200


class Point(NamedTuple):
    """A variant on a chart. Each coordinate is a share of its axis, and `number` is the variant's place from 1."""

    number: int
    name: str
    x: float
    y: float
    low: float
    high: float


class TradeOff(NamedTuple):
    """Scores against cost or latency. Each axis has three labels, for its ends and its middle."""

    title: str
    points: list[Point]
    x_labels: list[str]
    y_labels: list[str]


def comparison_lines(result: Comparison, folder: Path) -> str:
    rows = [["Variant", "Score", "95% interval", "Cost a draw", "Latency", "Draws"]]
    for name, each in result.variants.items():
        interval = f"{each.interval[0]:.1%} to {each.interval[1]:.1%}" if each.interval else ""
        score = "unknown" if each.score is None else f"{each.score:.1%}"
        usage = amount(each.cost_usd, COST), amount(each.latency_s, LATENCY)
        rows.append([shorten(name, 40), score, interval, *usage, f"{each.draws:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        *(f"{pair.b} against {pair.a}: {pair.outcome}, {_gap(pair)}" for pair in result.pairs),
    ]
    return closed(lines, result, folder / "compare.json")


def blame_lines(result: Blame, folder: Path) -> str:
    lines: list[str] = []
    for hunk in result.hunks:
        lines += [*([""] if lines else []), f"{hunk.place} {_effect(hunk)}", *(f"  {line}" for line in _clipped(hunk))]
    return closed(lines, result, folder / "blame.json")


def blame_markdown(result: Blame) -> str:
    blocks = ["### Cause", literal(result.conclusion)]
    for hunk in result.hunks[:_MOST_HUNKS]:
        # Every line starts with a sign or a word of ours, so none can close the fence.
        diff = "\n".join(map(log_line, _clipped(hunk)))
        blocks += [f"{code(hunk.file)}, line {hunk.line}, {literal(_effect(hunk))}", f"```diff\n{diff}\n```"]
    return "\n\n".join(blocks) + "\n"


def comparison_html(result: Comparison) -> str:
    charts = [
        _chart(result, "Dollars a draw", COST, "cost_usd"),
        _chart(result, "Seconds a draw", LATENCY, "latency_s"),
    ]
    values = {"charts": [chart for chart in charts if chart.points], "gap": _gap}
    return page("compare", result, **values)


def blame_html(result: Blame) -> str:
    return page("blame", result, effect=_effect)


def page(name: str, result: Comparison | Blame | Mutation, **values: object) -> str:
    html = section(f"variants/templates/{name}.html", result=result, spent=_spent(result.cost), **values)
    return f"<style>{static('variants.css')}</style>{html}"


def closed(lines: list[str], result: Comparison | Blame | Mutation, path: Path) -> str:
    """The conclusion comes last, where a terminal leaves it in view."""
    report = path.with_name(REPORT)
    closing = [*result.caveats, f"Calls:  {_spent(result.cost)}"]
    closing.append(f"Report: {report}" if report.exists() else f"Result: {path}")
    parts = [lines, [finding.text for finding in result.findings], closing, [result.conclusion]]
    return "\n\n".join("\n".join(map(log_line, part)) for part in parts if part)


def _spent(cost: Cost) -> str:
    parts = [("agent", cost.agent_calls, cost.agent_usd), ("judge", cost.judge_calls, cost.judge_usd)]
    parts += [("simulated user", cost.user_calls, cost.user_usd)] if cost.user_calls else []
    return ", ".join(f"{n:,} to the {who}{f' ({amount(usd, COST)})' if usd else ''}" for who, n, usd in parts)


def _gap(pair: Pair) -> str:
    if pair.difference is None:
        return "with no scores to compare"
    low, high = (100 * end for end in pair.interval)
    gap = f"{100 * pair.difference:+.1f} points ({low:+.1f} to {high:+.1f})"
    return f"{gap}; {to_know(pair)}" if pair.outcome == "unclear" else gap


def _effect(hunk: Hunk) -> str:
    return (
        f"breaks {listed(hunk.cases)}{f', but only together with {listed(hunk.only_with)}' if hunk.only_with else ''}"
    )


def _clipped(hunk: Hunk) -> Iterator[str]:
    lines = hunk.text.split("\n")
    yield from (shorten(line, _LONGEST_LINE) for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"and {counted(len(lines) - _MOST_LINES, 'more line')}"


def _chart(result: Comparison, title: str, unit: str, field: str) -> TradeOff:
    known = [
        (number, name, getattr(each, field), each.score, each.interval)
        for number, (name, each) in enumerate(result.variants.items(), 1)
        if getattr(each, field) is not None and each.score is not None and each.interval
    ]
    right = 1.25 * max((value for _, _, value, _, _ in known), default=0) or 1
    bottom = min([0.8, *(interval[0] for *_, interval in known)]) * 10 // 2 / 5
    points: list[Point] = []
    for number, name, value, score, interval in known:
        x, (y, low, high) = value / right, ((each - bottom) / (1 - bottom) for each in (score, *interval))
        while any(abs(x - other.x) < 0.03 and abs(y - other.y) < 0.06 for other in points):
            x += 0.01  # Or one marker would hide the other.
        points.append(Point(number, name, x, y, low, high))
    x_labels = [amount(right * share, unit) for share in (0, 0.5, 1)]
    return TradeOff(title, points, x_labels, [f"{y:.0%}" for y in (bottom, (1 + bottom) / 2, 1)])
