"""Trying one case, saved or not, outside any gate. Nothing here writes a file."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from evalkit.agents.event_loop import run_sync
from evalkit.agents.user_code import Outcome
from evalkit.integrations.connect import prepared
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.policy import reaches
from evalkit.records.score import Miss, Score
from evalkit.records.settings import Suite
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, SavedTrace, Trace
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions
from evalkit.scoring.checks import CannotCheck, Check, Checker, outcome_key
from evalkit.store.parsing import raise_problems
from evalkit.store.settings import SETTINGS_FILE, read_settings

Went = Literal["pass", "fail", "unknown", "skipped"]

_NO_TURN_STATE = "a turn's state is kept only if the turn has such a check at the time; run the agent again"


class Tried(NamedTuple):
    """How one check or judge went. `miss` points to the call and the argument at fault."""

    name: str
    expected: str
    outcome: Went
    detail: str = ""
    miss: Miss | None = None


def draw_once(folder: Path, case: Case) -> SavedTrace:
    """One call to the agent as it is on disk now, deployed and torn down as for a gate. The trace is redacted."""
    with prepared(_suite(folder, case), RunOptions(no_judges=True)) as setup:
        runner = Runner(setup)
        _complete(runner, lambda: runner.draw_each([(case, 0)]))
    trace, _ = saved = runner.log.kept[case.id, 0]
    if trace.unavailable:
        raise Unavailable(f"The agent could not be reached: {trace.error}")
    return saved


def try_checks(folder: Path, case: Case, trace: Trace, bookkeeping: Bookkeeping = NO_BOOKKEEPING) -> list[Tried]:
    """Each code check on its own. The misses are those that the gate would find."""
    trace = replace(trace, case_id=case.id)
    with prepared(_suite(folder, case), RunOptions(no_judges=True), traces=[trace]) as setup:
        return listed_checks(case, trace, run_sync(setup.checks.score(trace, bookkeeping)).scores)


def listed_checks(case: Case, trace: Trace, scores: list[Score]) -> list[Tried]:
    """How each code check went, given the trace's scores on them all."""
    if trace.error is not None or trace.unavailable:
        return [Tried("agent", "an answer", "unknown" if trace.unavailable else "fail", "there was none")]
    misses = {(miss.check, miss.expected): _missed(miss) for score in scores for miss in score.misses}
    python = [outcome_key(n, each) for n, part in case.parts.items() if part.asserts for each in part.asserts.python]
    checks = Checker(case).checks(dict.fromkeys(python, Outcome(value=True)))
    tried = [misses.get((check.name, check.expected)) or _not_missed(check, trace) for check in checks]
    # An error that no row accounts for, such as lost spans, leaves every pass in doubt.
    named = tuple(f"{each.name} (" for each in tried if each.outcome == "unknown")
    if errors := [score for score in scores if score.status == "error" and not score.reason.startswith(named)]:
        unknown = [Tried(score.evaluator, "a complete trace", "unknown", score.reason) for score in errors]
        return unknown + [_missed(miss) for score in scores for miss in score.misses]
    # An error names only the first check with no answer, so a Python check may have had none either.
    has_error = any(score.status == "error" for score in scores)
    return [each for each in tried if not (has_error and each.name == "python" and each.outcome == "pass")]


def try_judges(folder: Path, case: Case, trace: Trace) -> list[Tried]:
    """One call to each of the case's judges. As in a gate, only a hard one sees a trace that failed its checks."""
    with prepared(_suite(folder, case), traces=[replace(trace, case_id=case.id)]) as setup:
        runner = Runner(setup)
        runner.check_recording()
        _complete(runner, runner.judge_recording)
    scores = [score for score in runner.log.scores if score.evaluator in case.judge_names]
    return [judged(score, runner.policy.rule(score.evaluator).pass_at) for score in scores]


def _suite(folder: Path, case: Case) -> Suite:
    """The suite as it is on disk now, with this case alone."""
    settings = read_settings(folder / SETTINGS_FILE)
    settings = replace(settings, rules={name: settings.policy.rule(name) for name in case.judge_names})
    return Suite(folder=folder, agent_folder=folder, settings=settings, cases=[case])


def _complete(runner: Runner, steps: Callable[[], Awaitable[None]]) -> None:
    runner.complete(steps)
    raise_problems([finding.message for finding in runner.log.findings if finding.level == "error"])


def _missed(miss: Miss) -> Tried:
    return Tried(miss.check, miss.expected, "fail", miss.actual, miss)


def _not_missed(check: Check, trace: Trace) -> Tried:
    """Beside a miss, the gate has no need to say that another check had no answer."""
    try:
        check.find_miss(trace)
    except CannotCheck as error:
        is_older = check.name == "state" and trace.state is not None and bool(trace.turn_ends)
        return Tried(check.name, check.expected, "unknown", _NO_TURN_STATE if is_older else str(error))
    return Tried(check.name, check.expected, "pass")


def judged(score: Score, pass_at: float) -> Tried:
    expected = f"a score of at least {pass_at:g}"
    if score.value is None:
        return Tried(score.evaluator, expected, "skipped" if score.status == "skipped" else "unknown", score.reason)
    outcome: Went = "pass" if reaches(score.value, pass_at) else "fail"
    return Tried(score.evaluator, expected, outcome, f"it gave {score.value:g}. {score.reason}".strip())
