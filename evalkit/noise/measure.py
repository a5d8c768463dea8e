"""Measuring a judge's noise: the same traces, scored again and again with real calls."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from evalkit.agents.workers import Workers
from evalkit.integrations.connect import connect_judge, prepared
from evalkit.integrations.traces import iter_saved_traces
from evalkit.noise.agreement import keep_labelled, kept_traces
from evalkit.noise.labels import read_labels, suite_labels, trace_id
from evalkit.noise.study import (
    STUDY_FILE,
    TO_LABEL_FILE,
    JudgeNoise,
    SavedStudy,
    StudiedTrace,
    TraceSource,
    agent_sd,
    agent_sd_interval,
    claimed_study,
    read_study,
    study_path,
    summarize,
    write_study,
)
from evalkit.noise.views import NoiseStudy
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.run import Finding
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.settings import Suite
from evalkit.records.trace import Trace
from evalkit.running.canary import current_frozen
from evalkit.running.recording import Recording
from evalkit.running.runner import Runner, together
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged, scratch_folder
from evalkit.store.redaction import current_redactor, redacted, redacting
from evalkit.store.suite import judge_names, read_suite

# The fewest that show the agent's noise beside the judge's.
FRESH_DRAWS = 2
RECORDING = "data/noise"


@dataclass(frozen=True, kw_only=True)
class Subjects:
    """The traces that a study scores, each with its case, and what was found in gathering them."""

    source: TraceSource
    traces: list[tuple[Case, Trace]]
    findings: Sequence[Finding] = ()


def recorded_study() -> NoiseStudy:
    """The example that ships with evalkit."""
    path = packaged(RECORDING) / STUDY_FILE
    return NoiseStudy(read_study(path), path, None)


def last_study(folder: Path, out: Path | str | None = None) -> NoiseStudy:
    """The suite's last study beside today's settings and judge, or else the example. It makes no call."""
    if not (path := study_path(folder, out).absolute()).exists():
        return recorded_study()
    saved, suite = read_study(path), read_suite(folder)
    today: dict[str, str] = {}
    with suppress(EvalkitError), ExitStack() as stack:  # a judge that cannot be loaded is not the one that was studied
        if suite.settings.judge:
            judge = connect_judge(suite.settings.judge, suite.folder, lambda: stack.enter_context(Workers()))
            today = judge.identity(set(saved.judges) & set(judge_names(suite.cases))).fingerprints
    changed = [name for name in saved.judges if today.get(name) != saved.judge.fingerprints.get(name)]
    with redacting(suite) as redactor:
        cases = {case.id: redactor.record(case) for case in suite.cases}
    ids = {trace_id(case, each.trace) for each in saved.traces if (case := cases.get(each.trace.case_id))}
    return NoiseStudy(saved, path, suite, changed, frozenset(each.id for each in saved.traces) - ids)


def planned_calls(suite: Suite, traces: Iterable[Path | str]) -> tuple[int, int]:
    """How many draws of the agent a study would make, and how many judge calls for each repeat."""
    judged = _judged_cases(suite)
    with redacting(suite):
        at_hand = _subjects_at_hand(suite, traces)
        scored = [case for case, _ in at_hand.traces] if at_hand else judged * _fresh_draws(suite)
        draws = 0 if at_hand else len(scored)
        scored += [case for case, _ in _labelled_besides(suite, at_hand or Subjects(source="fresh", traces=[]))]
    return draws, sum(len(case.judge_names) for case in scored)


def _judged_cases(suite: Suite) -> list[Case]:
    if not (judged := [case for case in suite.cases if case.judge_names]):
        raise InputError(f'{suite.folder}: no case names a judge, so there is no noise to measure; add "judges" to one')
    if suite.settings.judge is None:
        raise InputError(f"{suite.folder}: no judge is set; add a [judge] table to evalkit.toml")
    return judged


def _fresh_draws(suite: Suite) -> int:
    return FRESH_DRAWS if suite.settings.run.draws == "auto" else suite.settings.run.draws


def _keep_labelled_of(path: Path, suite: Suite) -> None:
    """Labels may have been typed into a file, which has only the hashes of the study that is about to be replaced."""
    labels = suite_labels(suite)
    with suppress(InputError):
        labels += read_labels(path.with_name(TO_LABEL_FILE))
    labelled, studied = {label.trace for label in labels}, []
    with suppress(InputError):
        studied = read_study(path).traces
    keep_labelled(suite, [each for each in studied if each.id in labelled])


def _labelled_besides(suite: Suite, subjects: Subjects) -> list[tuple[Case, Trace]]:
    """The labelled traces that the subjects lack. Traces that the user named are scored alone."""
    if subjects.source == "recorded":
        return []
    clean = current_redactor().record
    cases = {case.id: case for case in suite.cases if case.judge_names}
    wanted = {label.trace for label in suite_labels(suite)}
    wanted -= {trace_id(clean(case), trace) for case, trace in subjects.traces}
    kept = ((cases.get(each.trace.case_id), each) for each in kept_traces(suite) if each.id in wanted)
    return [(case, each.trace) for case, each in kept if case and trace_id(clean(case), each.trace) == each.id]


def _subjects_at_hand(suite: Suite, paths: Iterable[Path | str]) -> Subjects | None:
    """The recorded traces if any are given, or else the frozen ones if there are any."""
    judged = [case for case in suite.cases if case.judge_names]
    recording = Recording(paths, suite.cases, iter_saved_traces)
    if recording.sources:
        traces, findings = _answered(judged, (saved.trace for saved in recording))
        if not traces:
            raise InputError("none of the traces is an answer to a case that names a judge; check their case_id")
        if recording.unmatched:
            message = f"{len(recording.unmatched)} traces belong to no case, and were left out."
            findings.append(Finding(code="traces_unmatched", level="warning", message=message))
        return Subjects(source="recorded", traces=traces, findings=findings)
    frozen = [msgspec.convert(trace, Trace, from_attributes=True) for _, trace in current_frozen(judged, suite.frozen)]
    return Subjects(source="frozen", traces=_answered(judged, frozen)[0]) if frozen else None


def _fresh_subjects(runner: Runner) -> Subjects:
    suite, log = runner.setup.suite, runner.log
    wanted = [(case, draw) for case in runner.setup.cases for draw in range(_fresh_draws(suite))]
    runner.complete(lambda: runner.draw_each(wanted, judged=False))
    traces, findings = _answered([case for case in suite.cases if case.judge_names], log.traces())
    if not traces:
        causes = [*(finding.message for finding in log.findings), *(draw.error for draw in log.draws)]
        raise EvalkitError(f"the agent gave no answer to score: {causes[0]}")
    return Subjects(source="fresh", traces=traces, findings=findings)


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
    findings = [
        Finding(code="draws_unanswered", level="warning", message=f"{crashes} draws gave no answer, and were left out.")
    ]
    return [(case, trace) for case in cases for trace in by_case[case.id]], findings if crashes else []


NOTEBOOK = "judge_noise"
DEFAULT_REPEATS = 10
# These advise --resume, which a study does not have.
_RESUMABLE = ("spend_cap", "interrupted")

# By a trace's place among the subjects, then by judge.
Scores = defaultdict[tuple[int, str], list[Score]]


def measure_noise(
    suite: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    repeats: int = DEFAULT_REPEATS,
    out: Path | str | None = None,
) -> NoiseStudy:
    """Score the same traces again and again, and write noise.json.

    A study that a fault, the spend cap or Ctrl-C cut short is saved too, with an error among its findings.

    Args:
        suite: The suite's folder.
        traces: Files of the traces to score. By default they are the frozen ones, or else fresh draws.
        repeats: How often each trace is scored.
        out: The folder to write to. By default it is the suite's `.evalkit/noise`.
    """
    if type(repeats) is not int or repeats < 2:
        raise InputError(f"repeats is {repeats!r}; give 2 or more, as one score has no spread")
    loaded = read_suite(suite)
    path, names = study_path(loaded.folder, out).absolute(), judge_names(loaded.cases)
    judged = _judged_cases(loaded)
    suite_labels(loaded)  # A bad file is better found before the calls are paid for.
    if out is None:
        scratch_folder(loaded.folder)
    with redacting(loaded):
        at_hand = _subjects_at_hand(loaded, traces)
    # A study has no use for the code checks, so it does not load them.
    cases = [replace(case, asserts=None) for case in judged]
    options = RunOptions(suite=Path(suite))
    with prepared(loaded, options, cases=cases, traces=() if at_hand else None) as setup, claimed_study(path):
        runner, identity = Runner(setup), setup.run.info.judge
        assert identity is not None
        _keep_labelled_of(path, loaded)
        own = at_hand or _fresh_subjects(runner)
        subjects = Subjects(source=own.source, traces=own.traces + _labelled_besides(loaded, own))
        scores: Scores = defaultdict(list)
        runner.complete(partial(_score_all, runner, subjects, repeats, scores), with_agent=False)
        run = runner.log.close()
        studied = _studied(subjects, scores)
        every = [score for each in scores.values() for score in each]
        study = SavedStudy(
            started=run.info.started,
            suite=options.name,
            source=subjects.source,
            repeats=repeats,
            judge=identity,
            judges={name: _noise(name, loaded, identity, own, studied, repeats) for name in names},
            findings=[
                *own.findings,
                *(replace(each, remedy="") if each.code in _RESUMABLE else each for each in run.findings),
                *_findings(names, every, studied),
            ],
            cost=run.cost,
            traces=studied,
        )
        result = NoiseStudy(redacted(study), path=path, suite=loaded)
        path = write_study(path, replace(result.current, agreement=result.agreement))
    return NoiseStudy(result.current, path=path, suite=loaded)


async def _score_all(runner: Runner, subjects: Subjects, repeats: int, scores: Scores) -> None:
    """Judge by judge, and a trace's repeats back to back, so that a server's prompt cache can serve them."""

    async def score(place: int, name: str, repeat: int) -> None:
        scores[place, name].append(await runner.score(name, *subjects.traces[place], repeat))

    pairs = [(place, name) for place, (case, _) in enumerate(subjects.traces) for name in case.judge_names]
    pairs.sort(key=lambda pair: pair[1])
    await together([score(place, name, repeat) for place, name in pairs for repeat in range(repeats)], "judging")


def _studied(subjects: Subjects, scores: Scores) -> list[StudiedTrace]:
    clean = current_redactor().record
    studied = []
    for place, (case, trace) in enumerate(subjects.traces):
        by_judge = {name: sorted(scores[place, name], key=attrgetter("repeat")) for name in case.judge_names}
        studied.append(
            StudiedTrace(
                id=trace_id(clean(case), trace),
                prompt=case.prompt,
                history=case.history,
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
    if noise.sd is None or noise.sd_interval is None:
        return noise
    # Frozen and labelled traces were picked, so their spread says nothing about the agent.
    by_case = defaultdict(list)
    for each in [] if subjects.source == "frozen" else studied[: len(subjects.traces)]:
        if each.scores.get(name):
            by_case[each.trace.case_id].append(each)
    drawn = [draws for draws in by_case.values() if len(draws) > 1]
    if drawn and all(len({each.id for each in draws}) == 1 for draws in drawn):
        return replace(noise, agent_sd=0.0, agent_sd_interval=(0.0, 0.0))  # whatever differs is the judge's doing
    means = [[fmean(each.scores[name]) for each in draws] for draws in drawn] or _baseline_scores(name, suite, identity)
    repeats = repeats if drawn else 1
    return replace(
        noise,
        agent_sd=agent_sd(means, judge_sd=noise.sd, repeats=repeats),
        agent_sd_interval=agent_sd_interval(means, judge_sd=noise.sd_interval, repeats=repeats),
    )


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
                code="judge_unscored",
                level="error",
                message=f"{name} gave no score {len(failed)} of {len(own)} times: {failed[0].reason}",
                remedy="Check the judge and run the study again.",
                case_ids=list(dict.fromkeys(score.case_id for score in failed)),
            )
        if not any(name in each.scores for each in studied):
            yield Finding(
                code="judge_unused", level="warning", message=f"No trace belongs to a case that names {name}."
            )
