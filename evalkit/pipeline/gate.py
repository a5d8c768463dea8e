"""The gate: from a suite to a verdict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from evalkit.integrations.connect import prepared
from evalkit.leakage.signs import cases_to_run
from evalkit.pipeline.result import GateResult, conclude, error_result, write_verdict
from evalkit.policy import preflight
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.run import Finding, Run
from evalkit.records.settings import Suite
from evalkit.running.errors import findings_for
from evalkit.running.runner import Runner
from evalkit.running.saved import copy_run, restated
from evalkit.running.setup import RunOptions, RunSetup, chosen
from evalkit.store.redaction import redacting
from evalkit.store.run_folder import RunFolder
from evalkit.store.suite import read_suite

if TYPE_CHECKING:
    from evalkit.trends.history import Entry

History = Path | str | Sequence["Entry"] | None


def gate(
    suite: Path | str,
    *,
    traces: Iterable[Path | str] = (),
    out: Path | str | None = None,
    base: str | None = None,
    accept_suite_change: bool = False,
    history: Path | str | None = None,
    replay: Path | str | None = None,
    no_replay: bool = False,
    tier: str | None = None,
    cases: Iterable[str] = (),
    resume: bool = False,
    no_judges: bool = False,
    saved: Path | str | None = None,
) -> GateResult:
    """Gate a suite and write the result. Whatever goes wrong is a result with the status `error`.

    Args:
        suite: The suite's folder.
        traces: Files of recorded traces, to use in place of the agent.
        out: The folder to write to. By default it is the suite's `.evalkit/gate`.
        base: The git ref to take the suite from, all but its agent.
        accept_suite_change: Run the change's own suite in spite of `base`.
        history: A history of runs on main, to pool with the baseline.
        replay: A recording of main's model calls, to replay in place of the suite's `replay.jsonl`.
        no_replay: Draw every case live.
        tier: The one tier of cases to run.
        cases: The ids of the only cases to run, which may be globs. The run is then marked as partial.
        resume: Reuse the calls that an interrupted run paid for.
        no_judges: Run the code checks alone.
        saved: The folder of a run to decide again under the suite's present rules, with no calls.
    """
    return gate_with(
        RunOptions(
            suite=Path(suite),
            traces=list(traces),
            out=None if out is None else Path(out),
            base=base,
            accept_suite_change=accept_suite_change,
            history=history,
            replay=replay,
            no_replay=no_replay,
            tier=tier,
            cases=[cases] if isinstance(cases, str) else list(cases),
            resume=resume,
            no_judges=no_judges,
            saved=None if saved is None else Path(saved),
        )
    )


def gate_with(options: RunOptions) -> GateResult:
    with redacting(options.name):
        return in_folder(options, partial(_decide_again if options.saved else _gate, options))


def describe(options: RunOptions) -> str:
    """The calls that the gate would make."""
    from evalkit.views.dry_run import describe_gate

    with set_up(options) as setup:
        return describe_gate(setup)


@contextmanager
def set_up(options: RunOptions) -> Iterator[RunSetup]:
    with (
        _suite(options) as suite,
        prepared(
            suite,
            options,
            cases=chosen(cases_to_run(suite, options.tier), options.cases),
            replays=not options.no_replay,
        ) as setup,
    ):
        if suite.base:
            from evalkit.integrations.variant import add_control

            add_control(setup)
        follow_main(setup, options.history)
        yield setup


def follow_main(setup: RunSetup, history: History) -> None:
    """Hold the run to main's recent runs too. Its control, if it has one, must be connected by now."""
    setup.suite, setup.run = _with_history(
        setup.suite, setup.run, history, base=setup.options.base, has_control=setup.control is not None
    )


def _with_history(
    suite: Suite, run: Run, history: History, *, base: str | None, has_control: bool
) -> tuple[Suite, Run]:
    """The suite with main's recent runs pooled into its baseline, and the run with findings that say so."""
    if history is None and not run.findings:
        return suite, run
    from evalkit.trends.history import read_mains_history
    from evalkit.trends.pooling import HISTORY_CODES, pooled

    findings = [finding for finding in run.findings if finding.code not in HISTORY_CODES]
    try:
        if isinstance(history, Path | str):
            history = read_mains_history(Path(history), suite.agent_folder, base)
        if history is not None:
            baseline, found = pooled(suite.baseline, history, run, suite.settings.policy, has_control=has_control)
            suite, findings = replace(suite, baseline=baseline), findings + found
    except InputError as error:
        # No part of a damaged history is used: the line that is lost may be the one on which main recovered.
        message = f"The history was not used, so this run was held to the baseline alone: {error.problems[0]}."
        findings.append(Finding(code="history_unreadable", level="warning", message=message))
    return suite, msgspec.structs.replace(run, findings=findings)


def run_and_decide(setup: RunSetup, folder: RunFolder | None) -> GateResult:
    suite, policy = setup.suite, setup.suite.settings.policy
    setup.leave_out_changed_user()
    if not setup.cases:
        return _refusal(setup.run.findings, setup.options, folder)
    if not setup.recording:
        list(suite.frozen)  # A damaged file is better found before the draws are paid for.
        if obstacles := preflight(setup.run, suite.baseline, policy):
            return _refusal(obstacles, setup.options, folder)
    agreement = _agreement_findings(setup)
    runner = Runner(setup, folder)
    runner.check_recording()
    runner.log.findings += agreement
    if setup.replay and folder:
        setup.replay.start_recording(folder.path)
    if setup.agent or setup.judge:
        runner.complete(runner.follow_policy)
    if suite.fork:
        from evalkit.suite_guard.base_suite import add_data_changes

        add_data_changes(setup, runner.log.findings)
    result = conclude(suite, runner.log.close(), runner.log.traces(), folder)
    runner.log.save(result.run)
    if setup.replay and folder:
        setup.replay.save_run(runner.log, folder.path, failed=result.status != "pass")
    if folder:
        write_verdict(folder, result)
    return result


def could_not_run(message: str, options: RunOptions) -> GateResult:
    """Write an `error` verdict, leaving what the run had saved for `--resume`."""

    def fail(_: RunFolder) -> GateResult:
        raise EvalkitError(message)

    return in_folder(options, fail)


def in_folder(options: RunOptions, work: Callable[[RunFolder], GateResult]) -> GateResult:
    """Do the work as the folder's only writer. If it fails, an `error` takes the place of any earlier verdict.

    The exception is a saved run that could not be decided again in its own folder, which stays as it was.
    """
    folder = options.folder()
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(folder.claimed(reading=options.read_paths))
            except InputError:
                if not options.is_in_place:
                    folder.forget_verdict()
                raise
            if not options.is_in_place:
                folder.forget_verdict()
            try:
                return work(folder)
            except BaseException as error:
                return _refusal(findings_for(error), options, None if options.is_in_place else folder)
    except (EvalkitError, OSError) as error:
        return _refusal(findings_for(error), options, None)


def _gate(options: RunOptions, folder: RunFolder) -> GateResult:
    with set_up(options) as setup:
        return run_and_decide(setup, folder)


def _decide_again(options: RunOptions, folder: RunFolder) -> GateResult:
    source = RunFolder(options.saved or "")
    saved = source.read_run()
    with _suite(options) as suite, redacting(suite):
        tier = options.tier or saved.run.info.tier
        picked = options.cases or [case.id for case in saved.run.cases if saved.run.info.is_partial]
        cases = chosen(cases_to_run(suite, tier, saved.run.info.started), picked)
        run = restated(saved, suite, cases, replace(options, tier=tier, cases=picked))
        suite, run = _with_history(suite, run, options.history, base=options.base, has_control=run.control is not None)
        result = conclude(suite, run, folder.read_traces() if run.draws else (), folder)
        folder.forget_verdict()
        copy_run(saved, suite, source, folder)
        write_verdict(folder, result)
    return result


@contextmanager
def _suite(options: RunOptions) -> Iterator[Suite]:
    if options.base is None:
        yield read_suite(options.name)
        return
    if options.cases:
        raise InputError("--case cannot be combined with --base, which holds a change to the whole suite; drop one")
    from evalkit.suite_guard.base_suite import suite_at_base

    with suite_at_base(Path(options.name), options.base, accept_change=options.accept_suite_change) as at_base:
        suite, changes, findings = at_base
        yield replace(suite, changes=changes, findings=findings)


def _agreement_findings(setup: RunSetup) -> list[Finding]:
    if setup.options.no_judges or all(rule.min_kappa is None for rule in setup.suite.settings.rules.values()):
        return []
    from evalkit.noise.agreement import agreement_findings

    return agreement_findings(setup.suite)


def _refusal(findings: list[Finding], options: RunOptions, folder: RunFolder | None) -> GateResult:
    result = error_result(findings, suite=options.name, out=folder.path if folder else None)
    if folder:
        with suppress(OSError):  # On a full disk, the exit code and the terminal still tell.
            write_verdict(folder, result)
    return result
