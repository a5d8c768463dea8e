"""False blocks against catches, for several policies."""

from collections.abc import Sequence
from typing import Any

from evalkit.policy import ErrorRates
from evalkit.records.policy import Policy
from evalkit.views.figures import AMBER, BLUE, INK, Figure, figure

_HOVER = "%{text}<br>blocks %{x:.1%} of unchanged runs<br>catches %{y:.1%}<extra></extra>"


def trade_off_figure(points: Sequence[tuple[Policy, ErrorRates]], chosen: ErrorRates | None) -> Figure:
    """Always the same three traces: the evidence ratchet at each rate, the strict one, and the chosen rules."""
    evidence = {f"rate {policy.false_block_rate:.1%}": rates for policy, rates in points if policy.ratchet != "strict"}
    strict = {str(policy.ratchet): rates for policy, rates in points if policy.ratchet == "strict"}
    ring = {"color": INK, "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        _points("evidence ratchet", evidence, "lines+markers", {"color": BLUE, "size": 7}),
        _points("strict ratchet", strict, "markers", {"color": AMBER, "size": 10, "symbol": "diamond"}),
        _points("these rules", {"these rules": chosen} if chosen else {}, "markers", ring),
    ]
    widest = max([0.05, *(share for trace in traces for share in trace["x"])])
    return figure(
        traces,
        title="The trade-off: top left is best",
        height=300,
        showlegend=True,
        xaxis=_axis("unchanged runs blocked", -0.03 * widest, 1.08 * widest),
        yaxis=_axis("drops caught", 0, 1.08),
    )


def _points(name: str, points: dict[str, ErrorRates], mode: str, marker: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        "x": [rates.false_blocks for rates in points.values()],
        "y": [rates.catches for rates in points.values()],
        "text": [f"{label}: {rates.agent_calls:,.0f} agent calls" for label, rates in points.items()],
        "marker": marker,
        "hovertemplate": _HOVER,
    }


def _axis(title: str, low: float, high: float) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 6}, "range": [low, high], "tickformat": ".1~%"}
