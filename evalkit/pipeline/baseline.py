"""Recording a baseline, the only act that moves one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from evalkit.noise.agreement import labelled_traces
from evalkit.pipeline.gate import suite_job
from evalkit.pipeline.run import raise_unless_complete
from evalkit.policy import baseline_entries, draw_outcomes, lowered_cases
from evalkit.records.baseline import Baseline, Lowering
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.policy import Policy, reaches
from evalkit.records.run import Run
from evalkit.records.score import JudgeIdentity
from evalkit.records.settings import Suite
from evalkit.records.trace import FrozenTrace
from evalkit.records.wording import listed
from evalkit.running.canary import freeze
from evalkit.running.job import Job
from evalkit.running.run_log import Ledger
from evalkit.running.runner import Gatherer, gather
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.store.suite import write_baseline

BASELINE_DRAWS = 10
MAX_FAILING_FROZEN = 12


class WouldLower(EvalkitError):
    """The ratchet would block the new baseline against the old one."""


@dataclass(frozen=True, kw_only=True)
class Measured:
    """`passes` holds the passes and draws of each case that `run` measured."""

    baseline: Baseline
    frozen: list[FrozenTrace]
    run: Run
    passes: dict[str, tuple[int, int]]


def update_baseline(
    suite: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    draws: int = BASELINE_DRAWS,
    new: bool = False,
    lower: str | None = None,
    resume: bool = False,
) -> Measured | None:
    """Measure the suite and write `baseline.json` and `frozen.jsonl`. None if `new` finds nothing to measure."""
    if lower is not None and not lower.strip():
        raise InputError('--lower needs a reason, such as --lower "the refund tool was retired"')
    folder = RunFolder(default_out(suite, "baseline"))
    with folder.claimed(), suite_job(suite, traces=traces) as whole:
        job = replace(whole, cases=unmeasured_cases(whole.suite)) if new else whole
        if not job.cases:
            return None
        judge = _one_judge(job) if new else job.judge_identity
        measured = measure(job, folder, draws=draws, resume=resume)
        if new:
            measured = _joined(measured, job.suite, judge)
        measured = replace(measured, baseline=_accepted(measured.baseline, job, lower))
        write_baseline(job.suite.folder, measured.baseline, measured.frozen)
        return measured


def measure(job: Job, folder: RunFolder | None, *, draws: int, resume: bool = False) -> Measured:
    ledger = Ledger(job, folder, resume=resume)
    policy = job.suite.settings.policy

    async def steps(gatherer: Gatherer) -> list[FrozenTrace]:
        if job.recording:
            await gatherer.judge_recording()
        else:
            await gatherer.draw_each((case, draw) for draw in range(draws) for case in job.cases)
        raise_unless_complete(ledger.run(), policy)
        candidates = _to_freeze(ledger)
        if not job.judge_names:
            return candidates
        candidates += labelled_traces(replace(job.suite, cases=job.cases), candidates) if folder else []
        return await freeze(partial(gatherer.score, on_frozen=True), job.cases, candidates, policy)

    if job.recording:
        ledger.check_recording()
    frozen = gather(ledger, steps)
    run = ledger.close()
    raise_unless_complete(run, policy)
    baseline = Baseline(
        recorded=run.info.started, commit=run.info.commit, judge=run.info.judge, cases=baseline_entries(run)
    )
    outcomes = {case_id: list(each.values()) for case_id, each in draw_outcomes(run, policy).items()}
    passes = {case_id: (each.count("pass"), len(each)) for case_id, each in outcomes.items()}
    return Measured(baseline=baseline, frozen=frozen or [], run=run, passes=passes)


def unmeasured_cases(suite: Suite) -> list[Case]:
    entries = suite.baseline.cases if suite.baseline else {}
    return [case for case in suite.cases if case.id not in entries or entries[case.id].fingerprint != case.fingerprint]


def _to_freeze(ledger: Ledger) -> list[FrozenTrace]:
    """A passing trace for each case, and a failing one for some."""
    run, policy = ledger.run(), ledger.job.suite.settings.policy
    firsts = {
        (case_id, outcome): draw
        for case_id, outcomes in draw_outcomes(run, policy).items()
        for draw, outcome in sorted(outcomes.items(), reverse=True)
    }
    failing = _failed_by_each_judge(run, policy)
    failing += [(case_id, draw) for (case_id, outcome), draw in firsts.items() if outcome == "fail"]
    passed = dict.fromkeys(list(dict.fromkeys(failing))[:MAX_FAILING_FROZEN], False)
    passed |= {(case_id, draw): True for (case_id, outcome), draw in firsts.items() if outcome == "pass"}
    return [
        FrozenTrace(**msgspec.structs.asdict(trace), passed=passed[trace.case_id, trace.draw])
        for trace in ledger.traces()
        if (trace.case_id, trace.draw) in passed
    ]


def _failed_by_each_judge(run: Run, policy: Policy) -> list[tuple[str, int]]:
    """Each judge's lowest draw. One that only failed its code checks cannot show a judge turning lenient."""
    failed = [
        score
        for score in run.scores
        if score.calls and score.value is not None and not reaches(score.value, policy.rule(score.evaluator).pass_at)
    ]
    lowest = {score.evaluator: score for score in sorted(failed, key=lambda score: score.value or 0, reverse=True)}
    return [(score.case_id, score.draw) for score in lowest.values()]


def _one_judge(job: Job) -> JudgeIdentity | None:
    """The identity for a baseline that holds both the old entries and the new."""
    old, new = job.suite.baseline.judge if job.suite.baseline else None, job.judge_identity
    if not (old and new):
        return old or new
    if changed := [name for name, each in new.fingerprints.items() if old.fingerprints.get(name, each) != each]:
        raise InputError(
            f"the judge {changed[0]} changed since the baseline, so new entries would not match the old ones; "
            "run evalkit baseline without --new"
        )
    return msgspec.structs.replace(old, fingerprints=old.fingerprints | new.fingerprints)


def _joined(measured: Measured, suite: Suite, judge: JudgeIdentity | None) -> Measured:
    if suite.baseline is None:
        return measured
    entries = suite.baseline.cases | measured.baseline.cases
    cases = {case.id: entries[case.id] for case in suite.cases}
    kept = [trace for trace in suite.frozen if trace.case_id in cases and trace.case_id not in measured.passes]
    baseline = msgspec.structs.replace(suite.baseline, judge=judge, cases=cases)
    return replace(measured, baseline=baseline, frozen=[*kept, *measured.frozen])


def _accepted(baseline: Baseline, job: Job, reason: str | None) -> Baseline:
    old = job.suite.baseline
    if old is None:
        return baseline
    lowerings = list(old.lowerings)
    if lowered := lowered_cases(baseline, old, job.suite.cases, job.suite.settings.policy):
        if reason is None:
            raise WouldLower(
                f"The baseline was not moved: the ratchet would block it against the old one ({listed(lowered)}).\n"
                'Fix the agent, or accept the drop by adding --resume --lower "the reason", which reuses these draws.'
            )
        lowerings.append(Lowering(date=baseline.recorded[:10], reason=reason, case_ids=lowered))
    return msgspec.structs.replace(baseline, lowerings=lowerings)
