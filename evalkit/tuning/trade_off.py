"""False blocks against catches, for several policies."""

import math
from collections.abc import Sequence
from typing import Any

from evalkit.policy import ErrorRates
from evalkit.records.policy import Policy
from evalkit.views.figures import AMBER, BLUE, INK, Figure, figure

_TICKS = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)


def trade_off_figure(points: Sequence[tuple[Policy, ErrorRates]], chosen: ErrorRates | None) -> Figure:
    """Always the same three traces: the evidence ratchet at each rate, the strict one, and the chosen rules.

    False blocks are on a square-root scale, because the choice is made between 0 and 5%, and strict may lie at 50%.
    """
    evidence = {f"rate {policy.false_block_rate:.1%}": rates for policy, rates in points if policy.ratchet != "strict"}
    strict = {str(policy.ratchet): rates for policy, rates in points if policy.ratchet == "strict"}
    ring = {"color": INK, "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        _points("evidence ratchet", evidence, "lines+markers", {"color": BLUE, "size": 7}),
        _points("strict ratchet", strict, "markers", {"color": AMBER, "size": 10, "symbol": "diamond"}),
        _points("these rules", {"these rules": chosen} if chosen else {}, "markers", ring),
    ]
    widest = max([math.sqrt(0.05), *(place for trace in traces for place in trace["x"])])
    lowest = min([0.9, *(share for trace in traces for share in trace["y"])])
    return figure(
        traces,
        title="The trade-off: top left is best",
        height=300,
        showlegend=True,
        xaxis={
            "title": {"text": "unchanged runs blocked", "standoff": 6},
            "range": [-0.03 * widest, 1.06 * widest],
            "tickvals": [math.sqrt(share) for share in _TICKS],
            "tickangle": 0,
            "ticktext": [f"{share:.0%}" for share in _TICKS],
        },
        yaxis={
            "title": {"text": "drops caught", "standoff": 6},
            "range": [lowest - 0.1, 1.04],
            "tickformat": ".0%",
        },
    )


def _points(name: str, points: dict[str, ErrorRates], mode: str, marker: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        "x": [math.sqrt(rates.false_blocks) for rates in points.values()],
        "y": [rates.catches for rates in points.values()],
        "text": [
            f"{label}<br>blocks {rates.false_blocks:.1%}, catches {rates.catches:.1%}<br>{rates.agent_calls:,.0f} draws"
            for label, rates in points.items()
        ],
        "marker": marker,
        "hoverinfo": "text",
    }
