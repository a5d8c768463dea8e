"""The figures of a noise study."""

from collections import Counter
from statistics import fmean
from typing import Any

from evalkit.noise.records import Study
from evalkit.noise.views import noisiest
from evalkit.views.figures import AMBER, BLUE, GREY, INK, Figure, figure, label

MOST_ROWS = 30


def noise_figures(study: Study) -> list[Figure]:
    measured = [name for name, noise in study.judges.items() if noise.sd is not None]
    return [*(_spread(study, name) for name in measured), _sources(study, measured)] if measured else []


def _spread(study: Study, name: str) -> Figure:
    """A row for each trace, and on it a dot for each score it got."""
    every = noisiest(study, name)
    traces = sorted(every[:MOST_ROWS], key=lambda each: fmean(each.scores[name]))
    rows = [each.scores[name] for each in traces]
    dots = [(score, row, count) for row, scores in enumerate(rows) for score, count in Counter(scores).items()]
    ranges = {
        "type": "scatter",
        "mode": "lines",
        "x": [end for scores in rows for end in (min(scores), max(scores), None)],
        "y": [place for row in range(len(rows)) for place in (row, row, None)],
        "line": {"color": GREY, "width": 1},
        "hoverinfo": "skip",
    }
    scores = {
        "type": "scatter",
        "mode": "markers",
        "x": [score for score, _, _ in dots],
        "y": [row for _, row, _ in dots],
        "customdata": [count for _, _, count in dots],
        "marker": {"color": BLUE, "size": [3 + 13 * (count / study.repeats) ** 0.5 for _, _, count in dots]},
        "hovertemplate": f"%{{x}}, %{{customdata}} of {study.repeats} times<extra></extra>",
    }
    pass_at = study.judges[name].pass_at
    line: dict[str, Any] = {"type": "line", "x0": pass_at, "x1": pass_at, "yref": "paper", "y0": 0, "y1": 1}
    names = [f"{label(each.trace.case_id, 26)} #{each.trace.draw}" for each in traces]
    return figure(
        [ranges, scores],
        title=name if len(every) <= MOST_ROWS else f"{name}: the noisiest {MOST_ROWS} of {len(every):,}",
        height=120 + 20 * len(rows),
        showlegend=False,
        shapes=[line | {"line": {"color": INK, "width": 1, "dash": "dash"}, "layer": "below"}],
        xaxis={"range": [-0.05, 1.05], "dtick": 0.25, "title": {"text": "score"}},
        yaxis={"tickvals": list(range(len(rows))), "ticktext": names, "showgrid": False, "range": [-1, len(rows)]},
    )


def _sources(study: Study, names: list[str]) -> Figure:
    judges = [study.judges[name] for name in names]
    bars = {"type": "bar", "orientation": "h", "y": [label(name) for name in names], "texttemplate": "%{x:.3f}"}
    bars |= {"textposition": "outside"}
    judge = {"name": "judge, on one trace", "x": [noise.sd for noise in judges], "marker": {"color": BLUE}}
    agent = {"name": "agent, between draws", "x": [noise.agent_sd for noise in judges], "marker": {"color": AMBER}}
    widest = max(sd or 0.0 for noise in judges for sd in (noise.sd, noise.agent_sd))
    return figure(
        [bars | judge, bars | agent] if any(noise.agent_sd is not None for noise in judges) else [bars | judge],
        title="Judge noise beside agent noise",
        height=130 + 50 * len(names),
        showlegend=True,
        xaxis={"range": [0, 1.2 * widest or 0.1], "title": {"text": "standard deviation"}},
        yaxis={"autorange": "reversed", "showgrid": False, "type": "category"},
    )
