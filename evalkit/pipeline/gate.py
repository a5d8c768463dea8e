"""The gate: from a suite to a verdict."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from evalkit.agents.user_code import forget_user_code
from evalkit.pipeline.result import GateResult, conclude, write_verdict
from evalkit.pipeline.saved import decide_again
from evalkit.policy import decide, preflight
from evalkit.records.errors import EvalkitError
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run, RunInfo, SuiteChange
from evalkit.records.settings import Suite
from evalkit.running.errors import findings_for
from evalkit.running.job import Job, cases_in_tier
from evalkit.running.recording import Recording
from evalkit.running.run_log import Ledger, holds_input
from evalkit.store.redaction import redacted, redacting
from evalkit.store.run_folder import RunFolder, SavedRun, default_out
from evalkit.store.suite import read_suite, suite_folder


def gate(
    suite: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    out: Path | str | None = None,
    base: str | None = None,
    accept_suite_change: bool = False,
    tier: str | None = None,
    resume: bool = False,
    no_judges: bool = False,
    saved: Path | str | None = None,
) -> GateResult:
    """Gate a suite and write the result to `out`. Whatever goes wrong is a result with the status `error`.

    With `saved`, decide that folder's run again under the suite's present rules, with no calls.
    """
    paths = [Path(path) for path in traces]

    def decide_in(folder: RunFolder) -> GateResult:
        if not (resume or saved):
            folder.forget_run(keep_traces=holds_input(folder, paths))
        with suite_job(
            suite, traces=paths, base=base, accept_suite_change=accept_suite_change, tier=tier, no_judges=no_judges
        ) as job:
            return decide_again(job, RunFolder(saved), folder) if saved else gate_job(job, folder, resume=resume)

    with redacting(suite):
        return in_folder(RunFolder(out or saved or default_out(suite)), decide_in, suite=str(suite))


def could_not_run(message: str, *, suite: Path | str, out: Path | str) -> GateResult:
    """Write an `error` verdict, leaving what the run had saved for `--resume`."""

    def fail(_: RunFolder) -> GateResult:
        raise EvalkitError(message)

    return in_folder(RunFolder(out), fail, suite=str(suite))


def in_folder(folder: RunFolder, work: Callable[[RunFolder], GateResult], *, suite: str) -> GateResult:
    """Do the work as the folder's only writer, and leave a verdict there even if the work fails."""
    try:
        with folder.claimed():
            folder.forget_verdict()
            try:
                return work(folder)
            except BaseException as error:
                return _written(error_result(findings_for(error), suite=suite, out=folder.path), folder)
    except (EvalkitError, OSError) as error:
        return error_result(findings_for(error), suite=suite, out=None)


@contextmanager
def suite_job(
    folder: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    base: str | None = None,
    accept_suite_change: bool = False,
    tier: str | None = None,
    no_judges: bool = False,
) -> Iterator[Job]:
    forget_user_code()
    # Undoes any change of directory that the user's code makes.
    with (
        chdir("."),
        _suite(suite_folder(folder), base, accept_suite_change) as (suite, changes, findings),
        redacting(suite),
    ):
        recording = Recording(traces, suite.cases)
        yield Job(
            suite=suite,
            cases=cases_in_tier(suite, tier),
            agent=suite.settings.agent,
            judge=suite.settings.judge,
            recording=recording if recording.sources else None,
            no_judges=no_judges,
            name=str(suite_folder(folder)),
            tier=tier,
            base=base,
            suite_changes=tuple(changes),
            findings=tuple(findings),
        )


def gate_job(job: Job, folder: RunFolder | None, *, resume: bool = False) -> GateResult:
    baseline, policy = job.suite.baseline, job.suite.settings.policy
    if not job.recording:
        list(job.suite.frozen)  # a damaged file is better found before the draws are paid for
    ledger = Ledger(job, folder, resume=resume)
    if job.recording:
        ledger.check_recording()
    if any(rule.min_kappa is not None for rule in policy.rules.values()) and not job.no_judges:
        from evalkit.noise.agreement import agreement_findings

        ledger.findings += agreement_findings(job.suite)
    if not job.recording and (obstacles := preflight(ledger.run(), baseline, policy)):
        return _written(error_result(obstacles, suite=job.name, out=folder.path if folder else None), folder)
    if job.judge_names or not job.recording:
        from evalkit.running.runner import Gatherer, gather

        gather(ledger, Gatherer.follow_policy)
    result = conclude(job, ledger.close(), ledger.traces(), folder)
    if folder:
        folder.write_run(SavedRun(run=result.run, baseline=baseline, policy=policy, inputs=ledger.inputs))
        write_verdict(folder, result)
    return result


def error_result(findings: list[Finding], *, suite: str, out: Path | None) -> GateResult:
    info = RunInfo(started=datetime.now(UTC).isoformat(timespec="seconds"), suite=suite)
    run = redacted(Run(info=info, findings=findings))
    return GateResult(run=run, baseline=None, policy=Policy(), verdict=decide(run, None, Policy()), out=out)


def _written(result: GateResult, folder: RunFolder | None) -> GateResult:
    if folder:
        with suppress(OSError):  # on a full disk, the exit code and the terminal still tell
            write_verdict(folder, result)
    return result


@contextmanager
def _suite(folder: Path, base: str | None, accept: bool) -> Iterator[tuple[Suite, list[SuiteChange], list[Finding]]]:
    if base is None:
        yield read_suite(folder), [], []
        return
    from evalkit.suite_guard.base_suite import suite_at_base

    with suite_at_base(folder, base, accept_change=accept) as at_base:
        yield at_base
