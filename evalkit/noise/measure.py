"""Measuring a judge's noise: the same traces, scored again and again with real calls."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from evalkit.agents.calls import Budget
from evalkit.agents.event_loop import finish_all, run_sync
from evalkit.agents.user_code import forget_user_code
from evalkit.noise.labels import suite_labels, trace_id
from evalkit.noise.study import (
    JudgeNoise,
    SavedStudy,
    StudiedTrace,
    TraceSource,
    agent_sd,
    claimed_study,
    scores_by_case,
    study_path,
    summarize,
    write_study,
)
from evalkit.noise.views import NoiseStudy
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError, SpendCapReached
from evalkit.records.run import Finding
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.settings import JudgeSettings, Suite
from evalkit.records.trace import Draw, Trace
from evalkit.running.canary import current_frozen
from evalkit.running.recording import Recording
from evalkit.running.run_log import cost_of
from evalkit.running.runner import progress
from evalkit.scoring.judges import check_judge, identify, open_judge
from evalkit.store.files import scratch_folder
from evalkit.store.redaction import current_redactor, redacted
from evalkit.store.suite import judge_names, read_suite, suite_folder

# The fewest that show the agent's noise beside the judge's.
FRESH_DRAWS = 2


@dataclass(frozen=True, kw_only=True)
class Subjects:
    source: TraceSource
    traces: list[tuple[Case, Trace]]
    findings: Sequence[Finding] = ()
    paid_draws: Sequence[Draw] = ()
    agent_calls: int = 0


def subjects_for(suite: Suite, paths: Iterable[Path | str]) -> Subjects:
    """The recorded traces if any are given, or else the frozen ones, or else fresh draws."""
    judged = [case for case in suite.cases if case.judge_names]
    recording = Recording(paths, suite.cases)
    if recording.sources:
        traces, findings = _answered(judged, recording)
        if not traces:
            raise InputError("none of the traces is an answer to a case that names a judge; check their case_id")
        if recording.unmatched:
            message = f"{len(recording.unmatched)} traces belong to no case, and were left out."
            findings.append(Finding(level="warning", message=message))
        return Subjects(source="recorded", traces=traces, findings=findings)
    frozen = [msgspec.convert(trace, Trace, from_attributes=True) for _, trace in current_frozen(judged, suite.frozen)]
    if frozen:
        return Subjects(source="frozen", traces=_answered(judged, frozen)[0])
    return _fresh(suite, judged)


def _fresh(suite: Suite, cases: list[Case]) -> Subjects:
    from evalkit.running.job import Job
    from evalkit.running.run_log import Ledger
    from evalkit.running.runner import gather

    draws = FRESH_DRAWS if suite.settings.run.draws == "auto" else suite.settings.run.draws
    ledger = Ledger(Job(suite=suite, cases=cases, agent=suite.settings.agent, judge=None, no_judges=True), None)
    gather(ledger, lambda gatherer: gatherer.draw_each((case, draw) for case in cases for draw in range(draws)))
    run = ledger.close()
    traces, findings = _answered(cases, ledger.traces())
    if not traces:
        causes = [*(finding.message for finding in run.findings), *(draw.error for draw in run.draws)]
        raise EvalkitError(f"the agent gave no answer to score: {causes[0]}")
    return Subjects(
        source="fresh",
        traces=traces,
        findings=[*run.findings, *findings],
        paid_draws=run.draws,
        agent_calls=run.cost.agent_calls,
    )


def _answered(cases: list[Case], traces: Iterable[Trace]) -> tuple[list[tuple[Case, Trace]], list[Finding]]:
    """In the order of the cases, and without secrets, as a gate gives them to the judge."""
    clean = current_redactor().record
    by_case: dict[str, list[Trace]] = {case.id: [] for case in cases}
    crashes = 0
    for trace in traces:
        if trace.case_id in by_case and (trace.error is not None or trace.unavailable):
            crashes += 1
        elif trace.case_id in by_case:
            by_case[trace.case_id].append(clean(trace))
    findings = [Finding(level="warning", message=f"{crashes} draws gave no answer, and were left out.")]
    return [(case, trace) for case in cases for trace in by_case[case.id]], findings if crashes else []


NOTEBOOK = "judge_noise"
DEFAULT_REPEATS = 10

# By a trace's place among the subjects, then by judge.
Scores = defaultdict[tuple[int, str], list[Score]]


def measure_noise(
    suite: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    repeats: int = DEFAULT_REPEATS,
    out: Path | str | None = None,
) -> NoiseStudy:
    """Score `traces`, or else the frozen ones, or else fresh draws, and write noise.json.

    A study that a fault, the spend cap or Ctrl-C cut short is saved too, with an error among its findings.
    """
    if type(repeats) is not int or repeats < 2:
        raise InputError(f"repeats is {repeats!r}; give 2 or more, as one score has no spread")
    forget_user_code()
    loaded = read_suite(suite)
    path = study_path(loaded.folder, out).absolute()
    judge, names = _judge_of(loaded), judge_names(loaded.cases)
    identity = identify(judge, names=names, folder=loaded.folder)
    suite_labels(loaded)  # a bad file is better found before the calls are paid for
    if out is None:
        scratch_folder(loaded.folder)
    with claimed_study(path):
        started = datetime.now(UTC).isoformat(timespec="seconds")
        subjects = subjects_for(loaded, traces)
        scores: Scores = defaultdict(list)
        findings = list(subjects.findings)
        try:
            run_sync(_score_all(loaded, judge, subjects, repeats, scores))
        except (SpendCapReached, KeyboardInterrupt) as stop:
            findings.append(Finding(level="error", message=str(stop) or "The study was interrupted."))
        studied = _studied(subjects, scores)
        every = [score for each in scores.values() for score in each]
        study = SavedStudy(
            started=started,
            suite=str(suite_folder(suite)),
            source=subjects.source,
            repeats=repeats,
            judge=identity,
            judges={name: _noise(name, loaded, identity, subjects, studied, repeats) for name in names},
            findings=[*findings, *_findings(names, every, studied)],
            cost=cost_of(subjects.paid_draws, every, agent_calls=subjects.agent_calls),
            traces=studied,
        )
        result = NoiseStudy(redacted(study), path=path, suite=loaded)
        path = write_study(path, replace(result.saved, agreement=result.agreement))
    return NoiseStudy(result.saved, path=path, suite=loaded)


def _judge_of(suite: Suite) -> JudgeSettings:
    if not (names := judge_names(suite.cases)):
        raise InputError(f'{suite.folder}: no case names a judge, so there is no noise to measure; add "judges" to one')
    if suite.settings.judge is None:
        raise InputError(f"{suite.folder}: no judge is set; add a [judge] table to evalkit.toml")
    check_judge(suite.settings.judge, names=names, folder=suite.folder)
    return suite.settings.judge


async def _score_all(suite: Suite, source: JudgeSettings, subjects: Subjects, repeats: int, scores: Scores) -> None:
    """Judge by judge, and a trace's repeats back to back, so that a server's prompt cache can serve them."""
    settings = suite.settings.run
    budget = Budget(settings.max_usd, settings.max_calls)
    budget.calls = subjects.agent_calls
    budget.spend(math.fsum(draw.cost_usd or 0 for draw in subjects.paid_draws))
    pairs = [(place, name) for place, (case, _) in enumerate(subjects.traces) for name in case.judge_names]
    pairs.sort(key=lambda pair: pair[1])
    queue = ((place, name, repeat) for place, name in pairs for repeat in range(repeats))

    async def work() -> None:
        for place, name, repeat in queue:
            score = await judge.score(name, *subjects.traces[place], repeat)
            scores[place, name].append(score)
            bar.update()

    names, concurrency = {name for _, name in pairs}, min(settings.concurrency, len(pairs) * repeats)
    async with open_judge(source, names=names, folder=suite.folder, concurrency=concurrency, budget=budget) as judge:
        with progress(len(pairs) * repeats, "judging") as bar:
            await finish_all(work() for _ in range(concurrency))


def _studied(subjects: Subjects, scores: Scores) -> list[StudiedTrace]:
    clean = current_redactor().record
    studied = []
    for place, (case, trace) in enumerate(subjects.traces):
        by_judge = {name: sorted(scores[place, name], key=attrgetter("repeat")) for name in case.judge_names}
        studied.append(
            StudiedTrace(
                id=trace_id(clean(case), trace),
                prompt=case.prompt,
                trace=trace,
                scores={name: [each.value for each in own if each.value is not None] for name, own in by_judge.items()},
                reasons={name: reasons for name, own in by_judge.items() if (reasons := _extreme_reasons(own))},
            )
        )
    return studied


def _extreme_reasons(scores: Sequence[Score]) -> list[str]:
    explained = sorted((score.value, score.reason) for score in scores if score.value is not None and score.reason)
    return [explained[0][1], explained[-1][1]] if explained else []


def _noise(
    name: str, suite: Suite, identity: JudgeIdentity, subjects: Subjects, studied: list[StudiedTrace], repeats: int
) -> JudgeNoise:
    rule, weights = suite.settings.policy.rule(name), {case.id: case.weight for case in suite.cases}
    noise = summarize(name, studied, repeats=repeats, rule=rule, weights=weights, judges=len(identity.fingerprints))
    if noise.sd is None:
        return noise
    # Frozen traces were picked for passing or failing, so their spread says nothing about the agent.
    drawn = [] if subjects.source == "frozen" else scores_by_case(name, studied).values()
    spread = agent_sd([list(map(fmean, draws)) for draws in drawn], judge_sd=noise.sd, repeats=repeats)
    if spread is None:
        spread = agent_sd(_baseline_scores(name, suite, identity), judge_sd=noise.sd, repeats=1)
    return replace(noise, agent_sd=spread)


def _baseline_scores(name: str, suite: Suite, identity: JudgeIdentity) -> list[list[float]]:
    """Each case's draws, if this same judge scored them."""
    baseline = suite.baseline
    if not baseline or not baseline.judge or baseline.judge.fingerprints.get(name) != identity.fingerprints[name]:
        return []
    entries = [entry for case in suite.cases if (entry := baseline.cases.get(case.id))]
    return [[score for score in entry.judges.get(name, []) if score is not None] for entry in entries]


def _findings(names: list[str], scores: list[Score], studied: list[StudiedTrace]) -> Iterable[Finding]:
    for name in names:
        own = [score for score in scores if score.evaluator == name]
        if failed := [score for score in own if score.value is None]:
            yield Finding(
                level="error",
                message=f"{name} gave no score {len(failed)} of {len(own)} times: {failed[0].reason}",
                remedy="Check the judge and run the study again.",
                case_ids=list(dict.fromkeys(score.case_id for score in failed)),
            )
        if not any(name in each.scores for each in studied):
            yield Finding(level="warning", message=f"No trace belongs to a case that names {name}.")
