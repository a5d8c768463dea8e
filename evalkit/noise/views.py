"""A noise study in words and tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from evalkit.noise.records import Agreement, Interval, JudgeNoise, StudiedTrace, Study
from evalkit.noise.summary import gain_from_doubling
from evalkit.records.policy import COST
from evalkit.records.run import Finding
from evalkit.stats.noise import variance
from evalkit.views.html import section
from evalkit.views.text import amount, counted, log_line, shorten

if TYPE_CHECKING:
    import pandas as pd

MOST_TRACES_LISTED = 10


def closing_lines(study: Study, agreement: Mapping[str, Agreement], findings: Sequence[Finding], path: Path) -> str:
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
    report = path.with_name("report.html")
    lines += [f"Cost:   {_cost(study)}", f"Report: {report}" if report.exists() else f"Study:  {path}"]
    return "\n".join(map(log_line, lines))


def summary_html(study: Study, findings: Sequence[Finding], *, is_example: bool) -> str:
    return section(
        "noise.html",
        study=study,
        origin=_origin(study),
        cost=_cost(study),
        findings=findings,
        is_example=is_example,
        facts={name: _facts(noise) for name, noise in study.judges.items()},
        advice={name: list(_advice(noise)) for name, noise in study.judges.items()},
    )


def spread_html(study: Study) -> str:
    return section("noise_spread.html", repeats=study.repeats)


def traces_html(study: Study) -> str:
    """The traces that each judge was least sure of, with its own words for either end."""
    unsteady = {
        name: [each for each in noisiest(study, name)[:MOST_TRACES_LISTED] if variance(each.scores[name])]
        for name in study.judges
    }
    return section("noise_traces.html", unsteady={name: traces for name, traces in unsteady.items() if traces})


def agreement_html(study: Study, agreement: Mapping[str, Agreement]) -> str:
    traces = {each.id: each for each in study.traces}
    return section("noise_agreement.html", agreement=agreement, traces=traces, facts=_agreement_facts)


def noisiest(study: Study, name: str) -> list[StudiedTrace]:
    scored = [each for each in study.traces if each.scores.get(name)]
    return sorted(scored, key=lambda each: variance(each.scores[name]) or 0.0, reverse=True)


def judges_table(study: Study) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([{"judge": name} | asdict(noise) for name, noise in study.judges.items()]).set_index("judge")


def scores_table(study: Study) -> "pd.DataFrame":
    import pandas as pd

    rows = [
        (each.trace.case_id, each.trace.draw, each.id, name, repeat, value)
        for each in study.traces
        for name, values in each.scores.items()
        for repeat, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["case_id", "draw", "trace", "judge", "repeat", "value"])


def _origin(study: Study) -> str:
    traces = counted(len(study.traces), f"{study.source} trace")
    return f"{study.judge.model} scored {traces} {study.repeats} times each."


def _cost(study: Study) -> str:
    cost = study.cost
    parts = [counted(cost.judge_calls, "judge call")]
    if cost.judge_input_tokens is not None and cost.judge_output_tokens is not None:
        parts.append(f"{cost.judge_input_tokens:,} tokens in and {cost.judge_output_tokens:,} out")
    parts.append("price unknown" if cost.judge_usd is None else amount(cost.judge_usd, COST))
    agent = f"; {counted(cost.agent_calls, 'agent call')}" if cost.agent_calls else ""
    return ", ".join(parts) + agent


def _estimate(value: float | None, interval: Interval | None) -> str:
    if value is None or interval is None:
        return "unknown"
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


def _facts(noise: JudgeNoise) -> dict[str, str]:
    return {
        "Mean": amount(noise.mean),
        "Judge SD (95%)": _estimate(noise.sd, noise.sd_interval),
        "Flip rate": "unknown" if noise.flip_rate is None else f"{noise.flip_rate:.1%}",
        "Suite mean SD": amount(noise.suite_sd),
        "Agent SD": amount(noise.agent_sd),
        "Margin": "unknown" if noise.margin is None else f"{noise.margin:g} proposed, {noise.current_margin:g} set",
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
    elif noise.agent_sd or noise.sd:
        draws, repeats = gain_from_doubling(agent_sd=noise.agent_sd, judge_sd=noise.sd)
        gains = f"twice the draws cut the mean's noise by {draws:.0%}, and twice the repeats by {repeats:.0%}"
        if noise.agent_sd >= noise.sd:
            yield f"The agent is the noisier, so more draws buy more: {gains}."
        else:
            yield f"The judge is the noisier, so repeats buy nearly as much as draws, with no agent calls: {gains}."
