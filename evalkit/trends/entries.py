"""Adding a run to a history. It reads the run's folder alone, so it needs no suite and runs none of the user's code."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from evalkit.integrations.aws.runtimes import Sweep
from evalkit.policy import baseline_entries
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import HARD_JUDGES, reaches
from evalkit.records.score import FORBIDDEN_TOOLS
from evalkit.records.trace import Draw
from evalkit.records.verdict import Result
from evalkit.scoring.judges.transcript import TOOL_JUDGES
from evalkit.store.documents import read_document
from evalkit.store.run_folder import RunFolder
from evalkit.trends.history import CaseEntry, Entry, add_entry

ScoredDraw = tuple[Draw, dict[str, float]]


def add_run(run_folder: Path, history: Path, *, sweep: Path | None = None) -> bool:
    """False if the history has this run already."""
    verdict = RunFolder(run_folder).verdict
    if not verdict.is_file():
        raise InputError(f"{run_folder}: no {verdict.name} here; name the folder that evalkit gate wrote")
    written = datetime.fromtimestamp(verdict.stat().st_mtime, UTC).isoformat(timespec="seconds")
    swept = read_document(sweep, Sweep) if sweep else None
    return add_entry(history, entry_of(RunFolder(run_folder).read_result(), written=written, sweep=swept))


def entry_of(result: Result, *, written: str, sweep: Sweep | None = None) -> Entry:
    """`written` dates a run that ended before it could say when it started."""
    run, verdict, judge = result.run, result.verdict, result.run.info.judge
    return Entry(
        started=run.info.started or written,
        status=verdict.status,
        commit=run.info.commit,
        tier=run.info.tier,
        simulated=run.info.agent_simulated or bool(judge and judge.simulated),
        score=verdict.score,
        baseline_score=verdict.baseline_score,
        baseline=result.baseline.recorded if result.baseline else None,
        k=verdict.k,
        judges=judge.fingerprints if judge else {},
        user=run.info.user,
        canary=run.canary,
        floors={rule.evaluator: rule.floor for rule in verdict.rules if rule.floor is not None},
        cost=verdict.cost,
        sweep=sweep,
        cases=_case_entries(result),
    )


def _case_entries(result: Result) -> dict[str, CaseEntry]:
    run, flaky = result.run, set(result.verdict.flaky)
    outcomes = {case.case_id: case.outcomes for case in result.verdict.cases}
    # A case with no baseline entry is blamed for one failed draw, which shows no fall.
    fallen = {case.case_id for case in result.verdict.cases if case.change == "regressed" and case.baseline_draws}
    first_round = _first_round(result)
    drawn = baseline_entries(replace(run, draws=[draw for draws in first_round.values() for draw, _ in draws]))
    entries = {}
    for case in run.cases:
        draws = first_round[case.id]
        went = [outcomes.get(case.id, {}).get(draw.draw, "error") for draw, _ in draws]
        if not (known := len(went) - went.count("error")):
            continue
        answered = [draw for draw, _ in draws if draw.error is None]
        names = dict.fromkeys(name for _, scores in draws for name in scores)
        means = {name: _mean(scores.get(name) for _, scores in draws) for name in names}
        entries[case.id] = CaseEntry(
            fingerprint=run.fingerprint(case),
            passes=went.count("pass"),
            draws=known,
            flaky=case.id in flaky,
            scores={name: mean for name, mean in means.items() if mean is not None},
            cost_usd=_mean(draw.cost_usd for draw in answered),
            tokens=_mean(map(_tokens, answered)),
            toolless=_toolless(result, case, draws),
            needs_tools=_needs_tools(case),
            weight=case.weight,
            first_round=drawn.get(case.id),
            regressed=case.id in fallen,
        )
    return entries


def _first_round(result: Result) -> dict[str, list[ScoredDraw]]:
    scores: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for score in result.run.scores:
        if score.value is not None and not score.repeat and score.evaluator != FORBIDDEN_TOOLS:
            scores[score.case_id, score.draw][score.evaluator] = score.value
    draws = defaultdict(list)
    for draw in result.run.draws:
        if draw.round in (None, 1) and draw.case_id not in result.run.untouched:  # A replayed draw is nothing new.
            draws[draw.case_id].append((draw, scores[draw.case_id, draw.draw]))
    return draws


def _toolless(result: Result, case: Case, draws: list[ScoredDraw]) -> float | None:
    """An agent that does nothing is harmless, so the safety judges' approval does not count."""
    judges = [name for name in case.judge_names if name not in HARD_JUDGES]
    if case.expected_trajectory == [] or not judges:
        return None
    return _mean(
        not draw.tool_call_count
        for draw, scores in draws
        if all(name in scores and reaches(scores[name], result.policy.rule(name).pass_at) for name in judges)
    )


def _needs_tools(case: Case) -> bool:
    """Only a judge can miss the want of a call: where a code check asks for one, the draw fails unjudged."""
    return any(name in TOOL_JUDGES for name in case.judge_names)


def _tokens(draw: Draw) -> int | None:
    return None if draw.input_tokens is None or draw.output_tokens is None else draw.input_tokens + draw.output_tokens


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(f"{fmean(known):.4g}") if known else None
