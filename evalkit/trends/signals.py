"""A signal is one of six ways in which a gate misleads, looked for in a history and told in plain words.

A trend fires only if it is both unlikely by chance and large enough to matter.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec.structs import replace

from evalkit.records.base import Record
from evalkit.records.policy import COST
from evalkit.records.wording import amount, counted, listed
from evalkit.stats.estimates import Flags, Floats
from evalkit.trends.history import Timeline
from evalkit.trends.stats import LEAST_RUNS, burst, known_mean, late_rise, ranks, steps

_UNLIKELY = 0.003
_LEAST_SCORE_MOVE = 0.025
_LEAST_HEADROOM_LOST = 1 / 3
_LEAST_COST_RISE = 0.15
_LEAST_FAILURE_RISE = 0.2
_LEAST_WAVERINGS = 4
_END_RUNS = 7  # a trend's size is the gap between the medians of this many runs at each end
_TOO_FEW = f"It takes {LEAST_RUNS} runs with results to tell a trend."
_COST_NAMES = {
    "agent": "The agent's cost a draw",
    "tokens": "The agent's tokens a draw",
    "judge": "A judge call's cost",
}


class Signal(Record, frozen=True, kw_only=True, omit_defaults=False):
    """One way in which a gate misleads. It is `unchecked` when the history lacks what it needs."""

    name: str = ""
    title: str = ""
    state: Literal["fired", "quiet", "unchecked"]
    message: str
    remedy: str = ""
    case_ids: list[str] = []


def judge_drift(timeline: Timeline) -> Signal:
    tests = [
        (name, step) for name in timeline.judges for step in steps(timeline.scores[name].values, timeline.stretches)
    ]
    said = _canary_drifts(timeline)
    for name, step in sorted(tests, key=lambda test: -test[1].sharpness):
        # The median ignores the odd bad draw, but misses a pass-or-fail judge that turned on a minority of cases.
        move = float(np.median(step.changes) or step.changes.mean())
        if (
            _matters(move)
            and step.chance * len(tests) <= _UNLIKELY
            and name not in said
            and step.run > timeline.since_baseline(name)
        ):
            run = timeline.runs[step.run]
            said[name] = (
                f"{name} {'rose' if move > 0 else 'fell'} by about {abs(move):.2f} across "
                f"{counted(len(step.changes), 'case')} on {run.day}, with main still at commit {run.commit:.7}."
            )
    if said := _canary_slides(timeline) | said:
        return Signal(state="fired", message=" ".join(said.values()))
    if not tests:
        return Signal(state="unchecked", message="It takes two judged runs in a row on the same git commit.")
    days = len({step.run for _, step in tests})
    return Signal(
        state="quiet", message=f"No judge moved beyond its noise in {counted(days, 'run')} that followed no merge."
    )


def _matters(move: float) -> bool:
    return abs(move) >= _LEAST_SCORE_MOVE - 1e-9


def _canary_slides(timeline: Timeline) -> dict[str, str]:
    """Over many runs, the frozen traces show a move that is within the margin of each single one."""
    groups = {
        name: timeline.canary(name, "passing")[timeline.since_baseline(name) :] for name in timeline.canary_judges
    }
    series = {name: np.array([group.after for group in each if group]) for name, each in groups.items()}
    series = {name: values for name, values in series.items() if len(values) >= LEAST_RUNS}
    said = {}
    for name, values in series.items():
        before, after = _ends(values)
        if _matters(after - before) and _rises(values * np.sign(after - before), among=2 * len(series)):
            said[name] = f"{name} went from {before:.2f} to {after:.2f} on the frozen traces, which no merge changes."
    return said


def _canary_drifts(timeline: Timeline) -> dict[str, str]:
    """A drifted judge scores no cases, so this is all there is to see of it. One past alarm may have been chance."""
    said = {}
    for name in timeline.canary_judges:
        runs = timeline.runs[timeline.since_baseline(name) :]
        if name in runs[-1].drifted or any(name in a.drifted and name in b.drifted for a, b in pairwise(runs)):
            drifted = [run for run in runs if name in run.drifted]
            last = next(group for group in drifted[-1].canary if group.judge == name and group.drifted)
            said[name] = (
                f"{name} {'rose' if last.after > last.before else 'fell'} from {last.before:.2f} to {last.after:.2f} "
                f"on the {last.group} frozen traces. "
                f"It drifted in {counted(len(drifted), 'run')}, first on {drifted[0].day}."
            )
    return said


def missing_tool_spans(timeline: Timeline) -> Signal:
    shares, ids, _ = timeline.toolless
    if not ids:
        return Signal(state="unchecked", message="No case that may call a tool was judged.")
    found = burst(shares)
    if found.chance <= _UNLIKELY:
        rise = known_mean(shares[found.start : found.stop]) - known_mean(shares[: found.start])
        cases = _ranked(ids, rise, least=np.nanmax(rise) / 2)
        first, last = timeline.runs[found.start].day, timeline.runs[found.stop - 1].day
        when = f"Since {first}" if found.stop == len(shares) else f"From {first} to {last}"
        message = f"{when}, the judges passed traces with no tool call on {counted(len(cases), 'case')} that had them"
        return Signal(state="fired", message=f"{message} before: {listed(cases)}.", case_ids=cases)
    needy = {case_id: case.toolless for case_id, case in timeline.runs[-1].cases.items() if case.needs_tools}
    blind = [case_id for case_id, share in needy.items() if share == 1]
    if len(blind) > len(needy) / 2:
        message = f"In the last run, a judge of tool use passed {counted(len(blind), 'case')} with no tool call"
        return Signal(state="fired", message=f"{message}: {listed(blind)}.", case_ids=blind)
    return Signal(state="quiet", message="Passing scores on traces with no tool call have not become commoner.")


def compression(timeline: Timeline) -> Signal:
    series = {name: _known(timeline.scores[name].levels) for name in timeline.floors}
    series = {name: values for name, values in series.items() if len(values) >= LEAST_RUNS}
    if not series:
        return Signal(state="unchecked", message=_TOO_FEW if timeline.floors else "No rule has a floor.")
    said = []
    for name, values in series.items():
        floor, (before, after) = timeline.floors[name], _ends(values)
        is_large = _matters(before - after) and before - after >= _LEAST_HEADROOM_LOST * (before - floor) > 0
        # The levels tell whether the same cases slid. The figures that are quoted are the runs' own.
        before, after = _ends(_known(timeline.scores[name].means))
        if is_large and after < before and _rises(-values, among=len(series)):
            place = "now below" if after < floor else "closing on"
            said.append(f"{name} sank from {before:.2f} to {after:.2f}, {place} its floor of {floor:.2f}.")
    if said:
        return Signal(state="fired", message=" ".join(said))
    return Signal(state="quiet", message="No mean is closing on its floor.")


def flakiness(timeline: Timeline) -> Signal:
    if len(timeline.runs) < LEAST_RUNS:
        return Signal(state="unchecked", message=_TOO_FEW)
    failures, ids, _ = timeline.failures
    # A case that broke and stayed broken is a regression, which is the gate's to report.
    mixed = timeline.grid(lambda case: case.flaky).values == 1
    flipped = np.abs(np.diff(failures, axis=0, prepend=np.nan)) == 1
    wavers = _wavers(failures, mixed | flipped)
    rise = late_rise(failures[:, wavers])
    before, after = (known_mean(part[:, wavers]) for part in np.split(failures, [rise.start]))
    still_wavers = _wavers(failures[rise.start :], (mixed | flipped)[rise.start :])[wavers]
    worse = np.where((after - before >= _LEAST_FAILURE_RISE) & still_wavers, rise.scores, 0)
    least = max(2.0, worse.max(initial=0) * 2 / 3)
    cases = _ranked([ids[column] for column in np.flatnonzero(wavers)], worse, least=least)
    if rise.chance > _UNLIKELY or not cases:
        return Signal(state="quiet", message="No case wavers more than it used to.")
    message = (
        f"Since about {timeline.runs[rise.start].day}, {counted(len(cases), 'case')} failed "
        f"{after[worse >= least].mean():.0%} of the time, up from {before[worse >= least].mean():.0%}: {listed(cases)}."
    )
    return Signal(state="fired", message=message, case_ids=cases)


def _wavers(failures: Floats, unsteady: Flags) -> Flags:
    often: Flags = np.minimum((failures > 0).sum(0), unsteady.sum(0)) >= _LEAST_WAVERINGS
    return often


def cost_creep(timeline: Timeline) -> Signal:
    series = {kind: known for kind, grid in timeline.costs.items() if len(known := _known(grid.levels)) >= LEAST_RUNS}
    if not series:
        return Signal(
            state="unchecked", message=_TOO_FEW if timeline.costs else "The traces record no cost and no tokens."
        )
    said = []
    for kind, values in series.items():
        before, after = _ends(values)
        if after >= before * (1 + _LEAST_COST_RISE) > 0 and _rises(values, among=len(series)):
            shown = [f"{value:,.0f}" if kind == "tokens" else amount(value, COST) for value in (before, after)]
            scope = (
                " on the latest run's cases" if np.isnan(timeline.costs[kind].values).any() and kind != "judge" else ""
            )
            said.append(f"{_COST_NAMES[kind]} rose by {after / before - 1:.0%}, from {shown[0]} to {shown[1]}{scope}.")
    if said:
        return Signal(state="fired", message=" ".join(said))
    return Signal(state="quiet", message=f"No cost has risen steadily by {_LEAST_COST_RISE:.0%} or more.")


def leftover_runtimes(timeline: Timeline) -> Signal:
    sweeps = [(entry.day, entry.sweep) for entry in timeline.entries if entry.sweep]
    if not sweeps:
        return Signal(
            state="unchecked", message="No run has the counts of `evalkit sweep`, which only AgentCore suites need."
        )
    excess = [(day, sweep) for day, sweep in sweeps if sweep.runtimes > sweep.open_pull_requests or sweep.leftover]
    if not excess:
        return Signal(state="quiet", message="Every runtime belonged to an open pull request.")
    day, sweep = excess[-1]
    message = (
        f"On {day} the sweep found {counted(sweep.runtimes, 'runtime')} for "
        f"{counted(sweep.open_pull_requests, 'open pull request')}. Runtimes were left over in {len(excess)} of "
        f"{counted(len(sweeps), 'sweep')}."
    )
    return Signal(state="fired" if len(excess) > 1 or sweep is sweeps[-1][1] else "quiet", message=message)


_SIGNALS: list[tuple[Callable[[Timeline], Signal], str, str]] = [
    (
        judge_drift,
        "Judge scores moving with no merge",
        "If the frozen traces moved too, the judge changed: pin its model and run `evalkit baseline`. "
        "If not, look at the model or a tool behind the agent.",
    ),
    (
        missing_tool_spans,
        "Healthy scores with no tool spans",
        "Check the agent's exporter, and give these cases `min_spans` or an `expected_trajectory`.",
    ),
    (
        compression,
        "Scores compressing toward the floor",
        "Unless the judge moved, changes that each passed have added up. Review them, and tighten the rule's `delta`.",
    ),
    (
        flakiness,
        "Cases turning flaky",
        "Set a failing trace beside a passing one in a nightly report, and fix the agent or the check.",
    ),
    (
        cost_creep,
        "Cost creeping up",
        "Look for longer prompts, extra steps or a more expensive model. `[rules.cost]` can give the agent a ceiling.",
    ),
    (
        leftover_runtimes,
        "More runtimes than open pull requests",
        "Find the jobs that skip `evalkit teardown`, and remove what they left with `evalkit sweep --delete`.",
    ),
]


def read_signals(timeline: Timeline) -> list[Signal]:
    signals = []
    for read, title, remedy in _SIGNALS:
        signal = read(timeline)
        signals.append(
            replace(signal, name=read.__name__, title=title, remedy=remedy if signal.state == "fired" else "")
        )
    return signals


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _ends(values: Floats) -> tuple[float, float]:
    runs = min(_END_RUNS, len(values) // 3)
    return float(np.median(values[:runs])), float(np.median(values[-runs:]))


def _rises(values: Floats, *, among: int) -> bool:
    return late_rise(ranks(values[:, None])).chance * among <= _UNLIKELY


def _ranked(ids: list[str], values: Floats, *, least: float) -> list[str]:
    return list(dict.fromkeys(ids[column] for column in np.argsort(-values, kind="stable") if values[column] >= least))
