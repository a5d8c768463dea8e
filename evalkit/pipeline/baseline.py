"""Recording a baseline, the only act that moves one."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from evalkit.integrations.connect import prepared
from evalkit.noise.agreement import labelled_traces
from evalkit.pipeline.run import raise_unless_complete
from evalkit.policy import baseline_entries, draw_outcomes, lowered_cases
from evalkit.policy.rules import changed_judges
from evalkit.records.baseline import Baseline, Lowering
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.policy import Policy, reaches
from evalkit.records.run import Run, RunInfo
from evalkit.records.settings import Suite
from evalkit.records.trace import FrozenTrace
from evalkit.records.wording import listed
from evalkit.running.canary import freeze
from evalkit.running.run_log import RunLog
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions, RunSetup
from evalkit.store.git import top_level
from evalkit.store.run_folder import RunFolder, is_ours
from evalkit.store.suite import (
    BASELINE_FILE,
    FROZEN_FILE,
    read_baseline,
    read_frozen,
    read_suite,
    write_addition,
    write_baseline,
)

BASELINE_DRAWS = 10
MAX_FAILING_FROZEN = 12


class WouldLower(EvalkitError):
    """The ratchet would block the new baseline against the old one."""


@dataclass(frozen=True, kw_only=True)
class Measured:
    """A baseline that has just been measured.

    `passes` holds the passes and draws of each case that `run` measured, and `folder` is where it was written.
    """

    baseline: Baseline
    frozen: list[FrozenTrace]
    run: Run
    log: RunLog
    passes: dict[str, tuple[int, int]]
    folder: Path = Path()


def update_baseline(
    options: RunOptions, *, draws: int = BASELINE_DRAWS, new: bool = False, lower: str | None = None
) -> Measured | None:
    """Measure the suite and write its baseline, or with `new` add to it. None if `new` finds nothing to measure."""
    if lower is not None and not lower.strip():
        raise InputError('--lower needs a reason, such as --lower "the refund tool was retired"')
    suite, folder = read_suite(options.name), options.folder("baseline")
    require_own_baseline(suite.folder)
    if not (cases := unmeasured_cases(suite) if new else suite.cases):
        return None
    with folder.claimed("baseline", reading=options.read_paths), prepared(suite, options, cases=cases) as setup:
        if new and suite.baseline:
            _require_comparable(setup.run.info, suite.baseline)
        measured, home = measure(setup, folder, draws=draws), Path(options.name)
        if new and suite.baseline:
            home = _add(home, measured)
        else:
            measured = replace(measured, baseline=_accepted(measured.baseline, suite, lower))
            write_baseline(home, measured.baseline, measured.frozen)
        if setup.replay:
            setup.replay.save_baseline(measured.log, measured.baseline, home)
        return replace(measured, folder=home)


def describe(options: RunOptions, *, draws: int, new: bool) -> str:
    """The calls that measuring would make."""
    from evalkit.views.dry_run import describe_baseline

    suite = read_suite(options.name)
    with prepared(suite, options, cases=unmeasured_cases(suite) if new else suite.cases) as setup:
        return describe_baseline(setup, draws)


def require_own_baseline(folder: Path) -> None:
    """A `frozen.jsonl` with no baseline beside it may be the user's own file of that name."""
    path = folder / FROZEN_FILE
    if path.exists() and not (is_ours(path) or (folder / BASELINE_FILE).exists()):
        raise InputError(f"{path}: evalkit did not write it, and a baseline would replace it; move it away")


def measure(setup: RunSetup, folder: RunFolder | None, *, draws: int) -> Measured:
    runner = Runner(setup, folder, "baseline")
    cases, policy = setup.cases, runner.policy

    async def steps() -> list[FrozenTrace]:
        if setup.recording:
            await runner.judge_recording()
        else:
            await runner.draw_each((case, draw) for draw in range(draws) for case in cases)
        raise_unless_complete(runner.log.run(), policy)
        candidates = _to_freeze(runner.log, policy)
        if not setup.judge:
            return candidates
        candidates += labelled_traces(replace(setup.suite, cases=cases), candidates) if folder else []
        return await freeze(partial(runner.score, on_frozen=True), cases, candidates, policy)

    if setup.replay and folder:
        setup.replay.start_recording(folder.path)
    runner.check_recording()
    frozen = runner.complete(steps)
    run = runner.log.close()
    raise_unless_complete(run, policy)
    baseline = Baseline(
        recorded=run.info.started,
        commit=run.info.commit,
        judge=run.info.judge,
        user=run.info.user,
        cases=baseline_entries(run),
    )
    outcomes = {case_id: list(each.values()) for case_id, each in draw_outcomes(run, policy).items()}
    passes = {case_id: (each.count("pass"), len(each)) for case_id, each in outcomes.items()}
    return Measured(baseline=baseline, frozen=frozen or [], run=run, log=runner.log, passes=passes)


def unmeasured_cases(suite: Suite) -> list[Case]:
    entries = suite.baseline.cases if suite.baseline else {}
    return [case for case in suite.cases if case.id not in entries or entries[case.id].fingerprint != case.fingerprint]


def _to_freeze(log: RunLog, policy: Policy) -> list[FrozenTrace]:
    """A passing trace for each case, and a failing one for some."""
    run = log.run()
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
        FrozenTrace(**msgspec.structs.asdict(trace), passed=passed[key], original_checks=log.redacted_checks.get(key))
        for trace in log.traces()
        if (key := (trace.case_id, trace.draw)) in passed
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


def _require_comparable(new: RunInfo, old: Baseline) -> None:
    changed = [f"the judge {name}" for name in sorted(changed_judges(new.judge, old.judge))]
    changed += ["the simulated user"] if new.user and old.user and new.user != old.user else []
    if changed:
        raise InputError(
            f"{changed[0]} changed since the baseline, so new entries would not match the old ones; "
            "run evalkit baseline without --new"
        )


def _add(home: Path, measured: Measured) -> Path:
    """Add the entries, and return the folder that has them. Outside git nothing is merged, so one file will do."""
    addition = write_addition(home, measured.baseline, measured.frozen)
    if top_level(home.resolve()):
        return addition
    write_baseline(home, read_baseline(home / BASELINE_FILE), read_frozen(home / FROZEN_FILE))
    return home


def _accepted(baseline: Baseline, suite: Suite, reason: str | None) -> Baseline:
    old = suite.baseline
    if old is None:
        return baseline
    lowerings = list(old.lowerings)
    if lowered := lowered_cases(baseline, old, suite.cases, suite.settings.policy):
        if reason is None:
            raise WouldLower(
                f"The baseline was not moved: the ratchet would block it against the old one ({listed(lowered)}).\n"
                'Fix the agent, or accept the drop by adding --resume --lower "the reason", which reuses these draws.'
            )
        lowerings.append(Lowering(date=baseline.recorded[:10], reason=reason, case_ids=lowered))
    return msgspec.structs.replace(baseline, lowerings=lowerings)
