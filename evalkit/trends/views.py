"""A history's signals as text, Markdown, HTML and figures, and its runs as a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.records.wording import counted, log_line, shorten
from evalkit.stats.estimates import Floats
from evalkit.trends.history import Entry, Grid, Timeline
from evalkit.trends.signals import Signal
from evalkit.trends.stats import breaks, known_mean
from evalkit.views.figures import AMBER, BAND, BLUE, GREY, GRID, RED, Figure, figure, label
from evalkit.views.html import section
from evalkit.views.markdown import literal
from evalkit.views.text import moment

if TYPE_CHECKING:
    import pandas as pd

_STATES = ("fired", "quiet", "unchecked")

MOST_ROWS = 10
_COST_TITLES = {"agent": "Agent cost a draw", "tokens": "Agent tokens a draw", "judge": "Cost of a judge call"}


def signals_text(timeline: Timeline, signals: Sequence[Signal]) -> str:
    lines = [_period(timeline), ""]
    for signal in _ordered(signals):
        lines.append(f"{signal.state.upper() if signal.state == 'fired' else signal.state:<10} {signal.title}")
        lines += [f"{'':<10} {log_line(text)}" for text in (signal.message, signal.remedy) if text]
    return "\n".join([*lines, "", _headline(signals)])


def signals_markdown(timeline: Timeline, signals: Sequence[Signal]) -> str:
    lines = [
        f"- **{signal.title}: {signal.state}.** {literal(signal.message)} {signal.remedy}".rstrip()
        for signal in _ordered(signals)
    ]
    return "\n".join(["", "## Trends", "", f"{_headline(signals)} {literal(_period(timeline))}", "", *lines, ""])


def signals_html(timeline: Timeline, signals: Sequence[Signal], *, is_example: bool) -> str:
    return section(
        "trends/templates/signals.html",
        headline=_headline(signals),
        period=_period(timeline),
        signals=_ordered(signals),
        entries=timeline.entries,
        is_example=is_example,
    )


def runs_table(history: Sequence[Entry]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {
            "started": entry.started,
            "commit": entry.commit,
            "status": entry.status,
            "score": entry.score,
            "k": entry.k,
            "cases": len(entry.cases),
            "flaky": sum(case.flaky for case in entry.cases.values()),
            "agent_usd": entry.cost.agent_usd,
            "judge_usd": entry.cost.judge_usd,
        }
        for entry in history
    )


def _ordered(signals: Sequence[Signal]) -> list[Signal]:
    return sorted(signals, key=lambda signal: _STATES.index(signal.state))


def _headline(signals: Sequence[Signal]) -> str:
    states = Counter(signal.state for signal in signals)
    fired = f"{states['fired']} of {len(signals)} signals fired" if states["fired"] else "No signal fired"
    return f"{fired}; {states['unchecked']} could not be checked." if states["unchecked"] else f"{fired}."


def _period(timeline: Timeline) -> str:
    entries = timeline.entries
    statuses = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in entries).items())
    simulated = " They are simulated." * any(entry.simulated for entry in entries)
    return f"The last {counted(len(entries), 'run')}, {entries[0].day} to {entries[-1].day}: {statuses}.{simulated}"


def trend_figures(timeline: Timeline, signals: Sequence[Signal]) -> Iterator[Figure]:
    for name in dict.fromkeys([*timeline.judges, *timeline.floors]):
        yield _scores(timeline, name)
    for name in timeline.canary_judges:
        yield _canary(timeline, name)
    if np.nansum(timeline.failures.values):
        yield _failures(timeline, next(signal.case_ids for signal in signals if signal.name == "flakiness"))
    if timeline.toolless.ids:
        shares = known_mean(timeline.toolless.values, axis=1)
        axis = {"tickformat": ".0%", "range": [-0.05, 1.05]}
        yield _over_runs(timeline, [_line(timeline, shares)], "Judged well with no tool call", yaxis=axis)
    for kind, grid in timeline.costs.items():
        axis = {"range": [0, float(np.nanmax(grid.means)) * 1.1], "tickprefix": "" if kind == "tokens" else "&#36;"}
        yield _over_runs(timeline, _means(timeline, grid), _COST_TITLES[kind], yaxis=axis, showlegend=False)
    if any(entry.sweep for entry in timeline.entries):
        yield _runtimes(timeline)


def _scores(timeline: Timeline, name: str) -> Figure:
    grid = timeline.scores[name]
    rows = [row[~np.isnan(row)] for row in grid.values]
    low, high = np.array([np.quantile(row, [0.25, 0.75]) if len(row) else [np.nan] * 2 for row in rows]).T
    scored = np.flatnonzero(~np.isnan(low))
    parts = [part.tolist() for part in np.split(scored, np.searchsorted(scored, breaks(grid.values)))]
    band = {
        "type": "scatter",
        "mode": "none",
        "name": "middle half of the cases",
        "x": [x for part in parts for x in (*part, *part[::-1], None)],
        "y": [y for part in parts for y in (*low[part].tolist(), *high[part[::-1]].tolist(), None)],
        "fill": "toself",
        "fillcolor": BAND,
        "hoverinfo": "skip",
    }
    data = [band, *_means(timeline, grid)]
    if (floor := timeline.floors.get(name)) is not None:
        style = {"color": RED, "width": 1, "dash": "dash"}
        ends = [-0.5, len(rows) - 0.5]
        data.append({"type": "scatter", "mode": "lines", "name": "floor", "x": ends, "y": [floor] * 2, "line": style})
    shown = np.array([*low, *high, *grid.means, np.nan if floor is None else floor])
    axis = {"tickformat": ".2f", "range": [float(np.nanmin(shown)) - 0.04, min(float(np.nanmax(shown)) + 0.04, 1.01)]}
    return _over_runs(timeline, data, name, showlegend=True, yaxis=axis)


def _means(timeline: Timeline, grid: Grid) -> list[dict[str, Any]]:
    """The runs' own means, as one line for each stretch of runs that can be compared."""
    places, edges = np.arange(len(timeline.runs)), [0, *breaks(grid.values), len(timeline.runs)]
    return [
        _line(timeline, np.where((start <= places) & (places < stop), grid.means, np.nan))
        | {"name": "mean", "showlegend": start == 0}
        for start, stop in pairwise(edges)
    ]


def _canary(timeline: Timeline, name: str) -> Figure:
    data = []
    for group, colour in (("passing", BLUE), ("failing", AMBER)):
        found = timeline.canary(name, group)
        if any(found):
            now, then = np.array([(each.after, each.before) if each else (np.nan, np.nan) for each in found]).T
            style = {"color": colour, "width": 1, "dash": "dash", "shape": "hvh"}
            data.append(_line(timeline, now, colour) | {"name": group})
            data.append(
                {"type": "scatter", "mode": "lines", "name": "at the baseline", "y": _plain(then), "line": style}
            )
    title = f"{shorten(name, 35)} on the frozen traces"
    return _over_runs(timeline, data, title, showlegend=True, yaxis={"tickformat": ".2f", "range": [-0.03, 1.03]})


def _failures(timeline: Timeline, flaky: list[str]) -> Figure:
    values, ids, _ = timeline.failures
    totals = np.nansum(values, axis=0)
    columns = sorted(np.flatnonzero(totals), key=lambda at: (ids[at] not in flaky, -totals[at]))[:MOST_ROWS]
    cells = {
        "type": "heatmap",
        "z": [_plain(values[:, column]) for column in columns],
        "text": [[label(moment(run.started)) for run in timeline.runs]] * len(columns),
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, GRID], [0.01, "rgba(220, 71, 71, 0.25)"], [1, RED]],
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hovertemplate": "%{text}: %{z:.0%} of draws failed<extra></extra>",
    }
    names = [label(ids[column], 24) for column in columns]
    axis = {"tickvals": list(range(len(names))), "ticktext": names, "autorange": "reversed", "showgrid": False}
    return _over_runs(timeline, [cells], "Failed draws, for the cases with most", yaxis=axis)


def _runtimes(timeline: Timeline) -> Figure:
    sweeps = [entry.sweep for entry in timeline.entries]
    runtimes = [sweep and sweep.runtimes for sweep in sweeps]
    allowed = [sweep and sweep.open_pull_requests for sweep in sweeps]
    colours = [AMBER if sweep and sweep.runtimes > sweep.open_pull_requests else GREY for sweep in sweeps]
    data = [
        {"type": "bar", "name": "runtimes", "y": runtimes, "marker": {"color": colours}},
        {"type": "scatter", "name": "open pull requests", "y": allowed, "line": {"color": BLUE, "shape": "hvh"}},
    ]
    days = _time_axis(timeline.entries)
    return figure(data, title="Runtimes and open pull requests", xaxis=days, showlegend=True)


def _line(timeline: Timeline, values: Floats, colour: str = BLUE) -> dict[str, Any]:
    unmerged = {run for stretch in timeline.stretches for run in stretch[1:]}
    symbols = ["circle-open" if run in unmerged else "circle" for run in range(len(values))]
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "y": _plain(values),
        "text": [label(f"{moment(run.started)} {run.commit or '':.7}") for run in timeline.runs],
        "line": {"color": colour, "width": 1},
        "marker": {"symbol": symbols, "size": 7, "color": colour},
        "hovertemplate": "%{text}: %{y}<extra></extra>",
    }


def _over_runs(timeline: Timeline, data: list[dict[str, Any]], title: str, **layout: Any) -> Figure:
    return figure(data, title=title, xaxis=_time_axis(timeline.runs), **layout)


def _time_axis(runs: Sequence[Entry]) -> dict[str, Any]:
    """Runs are evenly spaced, since a day may have several or none. Ticks are as exact as it takes to differ."""
    ticks = list(range(0, len(runs), max(1, len(runs) // 5)))
    for end in (10, 16, 19):
        names = [label(runs[tick].started[5:end]).replace("T", "<br>") for tick in ticks]
        if len(set(names)) == len(names):
            break
    return {"tickvals": ticks, "ticktext": names, "range": [-0.7, len(runs) - 0.3], "showgrid": False}


def _plain(values: Floats) -> list[float | None]:
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]
