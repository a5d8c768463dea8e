"""A noise study in words, tables and figures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from evalkit.noise.agreement import label_findings, study_agreement
from evalkit.noise.labels import Label, suite_labels
from evalkit.noise.study import (
    STUDY_FILE,
    Agreement,
    Interval,
    JudgeNoise,
    SavedStudy,
    StudiedTrace,
    gain_from_doubling,
    report_of,
    under_policy,
)
from evalkit.records.errors import InputError
from evalkit.records.policy import COST
from evalkit.records.run import Finding
from evalkit.records.settings import Suite
from evalkit.records.verdict import EXIT_CODES, Status, status_of
from evalkit.records.wording import amount, counted, listed, log_line, shorten
from evalkit.running.errors import findings_for
from evalkit.stats.noise import variance
from evalkit.views.figures import AMBER, BLUE, GREY, INK, Figure, figure, label, show
from evalkit.views.html import section, show_html

if TYPE_CHECKING:
    import pandas as pd

MOST_TRACES_LISTED = 10

MOST_ROWS = 30


@dataclass(repr=False)
class NoiseStudy:
    """A saved study beside its suite's settings and labels, as notebooks and Python users see it.

    Attributes:
        saved: What the file holds.
        path: The file.
        suite: None for the example that ships with evalkit, which is not the user's judge.
        changed_judges: Those that are no longer the judges that were studied.
        stale_traces: The ids of those whose case was edited or removed since. No label on them counts.
    """

    saved: SavedStudy
    path: Path
    suite: Suite | None
    changed_judges: Sequence[str] = ()
    stale_traces: frozenset[str] = frozenset()

    @property
    def current(self) -> SavedStudy:
        """What the file holds, by the suite's rules as they are now."""
        return under_policy(self.saved, self.suite.settings.policy, self.changed_judges) if self.suite else self.saved

    @property
    def labels(self) -> list[Label]:
        """As the file is now."""
        return suite_labels(self.suite) if self.suite else []

    @property
    def traces_to_label(self) -> list[StudiedTrace]:
        return [each for each in self.saved.traces if each.id not in self.stale_traces]

    @property
    def agreement(self) -> dict[str, Agreement]:
        if not (labels := self.labels):
            return {}
        return study_agreement(replace(self.current, traces=self.traces_to_label), labels)

    @property
    def findings(self) -> list[Finding]:
        findings = list(self.saved.findings)
        if self.changed_judges:
            message = f"{listed(self.changed_judges)} changed since this study, so these figures are of another judge."
            findings.append(Finding(code="study_stale", level="warning", message=message, remedy="Measure it again."))
        if edited := sorted({each.trace.case_id for each in self.saved.traces if each.id in self.stale_traces}):
            message = f"{listed(edited)} changed since this study, so no label on those traces is asked for or counted."
            remedy = "Measure the judge again."
            findings.append(Finding(code="cases_edited", level="warning", message=message, remedy=remedy))
        try:
            if self.suite and (labels := self.labels):
                findings += label_findings(self.suite, labels, self.agreement)
        except InputError as error:
            findings += findings_for(error)
        return findings

    @property
    def status(self) -> Status:
        """`error` if scores are missing, and `inconclusive` if a judge misses its `min_kappa`."""
        return status_of(finding.level for finding in self.findings)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    @property
    def judges(self) -> "pd.DataFrame":
        """A row for each judge."""
        import pandas as pd

        rows = [{"judge": name} | asdict(noise) for name, noise in self.current.judges.items()]
        return pd.DataFrame(rows).set_index("judge")

    @property
    def scores(self) -> "pd.DataFrame":
        """A row for each score."""
        import pandas as pd

        rows = [
            (each.trace.case_id, each.trace.draw, each.id, name, repeat, value)
            for each in self.saved.traces
            for name, values in each.scores.items()
            for repeat, value in enumerate(values)
        ]
        return pd.DataFrame(rows, columns=["case_id", "draw", "trace", "judge", "repeat", "value"])

    def show_spread(self) -> None:
        show_html(spread_html(self.saved))
        for each in noise_figures(self.current):
            show(each)

    def show_traces(self) -> None:
        show_html(traces_html(self.saved))

    def show_agreement(self) -> None:
        show_html(agreement_html(self.saved, self.agreement))

    def __repr__(self) -> str:
        return closing_lines(self.current, self.agreement, self.findings, self.path)

    def _repr_html_(self) -> str:
        study = self.current
        return section(
            "noise/templates/summary.html",
            study=study,
            origin=_origin(study),
            cost=_cost(study),
            findings=self.findings,
            is_example=self.suite is None,
            facts={name: _facts(noise) for name, noise in study.judges.items()},
            advice={name: list(_advice(noise)) for name, noise in study.judges.items()},
        )


def closing_lines(
    study: SavedStudy, agreement: Mapping[str, Agreement], findings: Sequence[Finding], path: Path
) -> str:
    lines = [f"{_origin(study)}{' The judge is simulated.' * study.judge.simulated}"]
    for name, noise in study.judges.items():
        lines += ["", f"{name}: {noise.scored:,} of {noise.planned:,} scored"]
        facts = _facts(noise) | (_agreement_facts(agreement[name]) if name in agreement else {})
        lines += [f"  {label + ':':<20}{value}" for label, value in facts.items()]
        lines += [f"  {sentence}" for sentence in _advice(noise)]
    lines += [""]
    for finding in findings:
        lines += [f"{finding.level}: {shorten(finding.message, 1000)}"]
        lines += [f"  Next: {finding.remedy}"] if finding.remedy else []
    if path.name != STUDY_FILE:
        lines.append(f"This study is incomplete, so the complete one in {STUDY_FILE} was kept.")
    report = report_of(path)
    lines += [f"Cost:   {_cost(study)}", f"Report: {report}" if report else f"Study:  {path}"]
    return "\n".join(map(log_line, lines))


def spread_html(study: SavedStudy) -> str:
    return section("noise/templates/spread.html", repeats=study.repeats)


def traces_html(study: SavedStudy) -> str:
    """The traces that each judge was least sure of, with its own words for either end."""
    unsteady = {
        name: [each for each in noisiest(study, name)[:MOST_TRACES_LISTED] if variance(each.scores[name])]
        for name in study.judges
    }
    return section(
        "noise/templates/traces.html", unsteady={name: traces for name, traces in unsteady.items() if traces}
    )


def agreement_html(study: SavedStudy, agreement: Mapping[str, Agreement]) -> str:
    studied = {each.id: each for each in study.traces}
    return section("noise/templates/agreement.html", agreement=agreement, studied=studied, facts=_agreement_facts)


def noisiest(study: SavedStudy, name: str) -> list[StudiedTrace]:
    scored = [each for each in study.traces if each.scores.get(name)]
    return sorted(scored, key=lambda each: variance(each.scores[name]) or 0.0, reverse=True)


def _origin(study: SavedStudy) -> str:
    traces = counted(len(study.traces), f"{study.source} trace")
    return f"{study.judge.model} scored {traces} {study.repeats} times each."


def _cost(study: SavedStudy) -> str:
    cost = study.cost
    parts = [counted(cost.judge_calls, "judge call")]
    if cost.judge_input_tokens is not None and cost.judge_output_tokens is not None:
        parts.append(f"{cost.judge_input_tokens:,} tokens in and {cost.judge_output_tokens:,} out")
    parts.append("price unknown" if cost.judge_usd is None else amount(cost.judge_usd, COST))
    agent = f"; {counted(cost.agent_calls, 'agent call')}" if cost.agent_calls else ""
    return ", ".join(parts) + agent


def _estimate(value: float | None, interval: Interval | None) -> str:
    if value is None or interval is None:
        return amount(value)
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


def _facts(noise: JudgeNoise) -> dict[str, str]:
    return {
        "Mean": amount(noise.mean),
        "Judge SD (95%)": _estimate(noise.sd, noise.sd_interval),
        "Flip rate": "unknown" if noise.flip_rate is None else f"{noise.flip_rate:.1%}",
        "Suite mean SD": amount(noise.suite_sd),
        "Agent SD (95%)": _estimate(noise.agent_sd, noise.agent_sd_interval),
        "Margin": f"{'none' if noise.margin is None else f'{noise.margin:g}'} proposed, {noise.current_margin:g} set",
    }


def _agreement_facts(agreement: Agreement) -> dict[str, str]:
    return {
        "Agrees with": f"{agreement.both_pass + agreement.both_fail} of {counted(agreement.labels, 'label')}",
        "Cohen's kappa": _estimate(agreement.kappa, agreement.kappa_interval),
        "True-positive rate": _estimate(agreement.true_positive_rate, agreement.true_positive_interval),
        "True-negative rate": _estimate(agreement.true_negative_rate, agreement.true_negative_interval),
    }


def _advice(noise: JudgeNoise) -> Iterator[str]:
    if noise.sd is None or noise.sd_interval is None or noise.suite_sd is None:
        yield "No trace was scored twice, so the noise is unknown."
        return
    if noise.sd == 0:
        yield f"No score varied, which is no proof that none will: the SD may be up to {noise.sd_interval[1]:.3f}."
    else:
        yield (
            f"The judge alone moves the mean of {counted(noise.cases, 'case')} by up to {2 * noise.suite_sd:.3f} "
            "in 19 runs of 20; keep a floor further than that below the usual mean."
        )
    if noise.agent_sd is None:
        yield "The agent's noise is unknown; it takes a baseline by this judge, or several draws a case in `--traces`."
    elif noise.agent_sd and noise.agent_sd_interval and not noise.agent_sd_interval[0]:
        yield "The agent's noise cannot be told from none: the judge's own may explain all that the draws differ by."
    elif noise.agent_sd or noise.sd:
        draws, repeats = gain_from_doubling(agent_sd=noise.agent_sd, judge_sd=noise.sd)
        gains = f"twice the draws cut the mean's noise by {draws:.0%}, and twice the repeats by {repeats:.0%}"
        if noise.agent_sd >= noise.sd:
            yield f"The agent is the noisier, so more draws buy more: {gains}."
        else:
            yield f"The judge is the noisier, so repeats buy nearly as much as draws, with no agent calls: {gains}."


def noise_figures(study: SavedStudy) -> list[Figure]:
    measured = [name for name, noise in study.judges.items() if noise.sd is not None]
    return [*(_spread(study, name) for name in measured), _sources(study, measured)] if measured else []


def _spread(study: SavedStudy, name: str) -> Figure:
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


def _sources(study: SavedStudy, names: list[str]) -> Figure:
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
