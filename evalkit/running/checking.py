"""Running a suite's code checks on its traces: the built-in ones here, and the user's own in workers."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.agents.fingerprint import code_fingerprint, function_fingerprint
from evalkit.agents.user_code import Outcome, UserFunction, call
from evalkit.agents.workers import Host, ThisProcess, TimedOut, WorkerDied, Workers
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.score import CHECKS, Score
from evalkit.records.settings import Suite
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, OriginalChecks, Trace
from evalkit.scoring.checks import CannotCheck, Checker, outcome_key, turn_of
from evalkit.store.redaction import Redactor, current_redactor, map_text

CHECK_LIMIT_S = 60.0
_STALE = "a secret was redacted from this trace before its checks were edited; run the agent again"


class CheckedTrace(NamedTuple):
    """A trace without its secrets, and its scores on the code checks. `encoded` is the trace as JSON."""

    trace: Trace
    bookkeeping: Bookkeeping
    scores: list[Score]
    encoded: bytes


def unchecked(trace: Trace, bookkeeping: Bookkeeping) -> CheckedTrace:
    """A trace whose checks did not get to run. If it held a secret, they can no longer clear it."""
    shown, encoded = current_redactor().record_and_json(trace)
    if shown is not trace:
        bookkeeping = replace(bookkeeping, original_checks=OriginalChecks(fingerprint="", scores=[]))
    return CheckedTrace(shown, bookkeeping, [], encoded)


class Checks:
    """The code checks of a run's cases.

    A Python check runs in the worker that made the draw, before that worker makes another, so it sees the state that
    the agent left. It has workers of its own where the agent has none, or comes from another copy of the repository.
    """

    def __init__(
        self, suite: Suite, cases: Sequence[Case], agent_workers: Workers | None, new_workers: Callable[[Path], Workers]
    ) -> None:
        self.checkers = {case.id: Checker(case) for case in cases}
        self._agent_workers = agent_workers
        self._functions: dict[str, list[tuple[int, UserFunction]]] = {}
        self._pools = {suite.agent_folder: agent_workers} if agent_workers else {}
        self._code_fingerprint = cache(code_fingerprint)
        for case in cases:
            parts = case.parts.items()
            if names := [(turn, each) for turn, part in parts if part.asserts for each in part.asserts.python]:
                folder, place = suite.agent_folder if case.id in suite.added else suite.folder, f"{suite.place(case)}: "
                self._functions[case.id] = [
                    (turn, UserFunction(suite.functions.get((case.id, name), name), "check", folder, place))
                    for turn, name in names
                ]
                if named := [function for _, function in self._functions[case.id] if isinstance(function.target, str)]:
                    self._pools[folder] = self._pools.get(folder) or new_workers(folder)
                    self._pools[folder].functions += named

    @property
    def pools(self) -> list[Workers]:
        return list(self._pools.values())

    def has_python(self, case_id: str) -> bool:
        return case_id in self._functions

    async def score(
        self,
        trace: Trace,
        bookkeeping: Bookkeeping = NO_BOOKKEEPING,
        *,
        host: Host | None = None,
        redactor: Redactor | None = None,
    ) -> CheckedTrace:
        """Check the trace, or recall how it did if the checks are the same.

        Args:
            trace: The trace, with its secrets unless it has been stored before.
            bookkeeping: What was stored beside it.
            host: The host of the draw, if that has only just ended.
            redactor: The run's redactor, which a caller with many traces need look up only once.
        """
        case, original = self.checkers[trace.case_id].case, bookkeeping.original_checks
        shown, encoded = (redactor or current_redactor()).record_and_json(trace)
        if original and original.fingerprint == self._fingerprint(case):
            scores = [replace(score, case_id=case.id, draw=trace.draw) for score in original.scores]
            return CheckedTrace(shown, bookkeeping, scores, encoded)

        outcomes = await self.python_outcomes(trace, host) if case.id in self._functions else None
        scores = self.checkers[case.id](trace, shown, outcomes)
        if original and original.is_redacted:
            scores = [self._unless_blinded(case, score) for score in scores]
        elif shown is not trace or (host and outcomes):
            # Neither the secret nor the state that the checks saw can be had again.
            kept = OriginalChecks(fingerprint=self._fingerprint(case), scores=scores, is_redacted=shown is not trace)
            bookkeeping = replace(bookkeeping, original_checks=kept)
        return CheckedTrace(shown, bookkeeping, scores, encoded)

    async def python_outcomes(self, trace: Trace, host: Host | None = None) -> dict[str, Outcome]:
        """How each of the case's Python checks ended on the trace."""
        outcomes = {}
        case, redactor = self.checkers[trace.case_id].case, current_redactor()
        for turn, function in self._functions.get(case.id, []) if trace.error is None and not trace.unavailable else ():
            pool: Host = self._pools[function.folder] if isinstance(function.target, str) else ThisProcess()
            runner = host if host and pool is self._agent_workers else pool
            try:
                outcome = await runner.run(call, function, [turn_of(case, trace, turn)], case, timeout_s=CHECK_LIMIT_S)
            except CannotCheck:
                outcome = Outcome()  # The checker will find the turn missing too, and say so.
            except TimedOut as late:
                raise InputError(f"{function.place}its Python check is too slow: {late}; make it faster") from None
            except (WorkerDied, Unavailable) as death:
                outcome = Outcome(error=f"no exception, but {death}")
            value, error = map_text([outcome.value, outcome.error], redactor.text)
            outcomes[outcome_key(turn, function.name)] = outcome._replace(value=value, error=error)
        return outcomes

    def _fingerprint(self, case: Case) -> str:
        code = [
            self._code_fingerprint(each.target, each.folder)
            if isinstance(each.target, str)
            else function_fingerprint(each.target)
            for _, each in self._functions.get(case.id, ())
        ]
        return fingerprint([case.fingerprint, code]) if code else case.fingerprint

    def _unless_blinded(self, case: Case, score: Score) -> Score:
        """What a check forbids may be the very text that was redacted, so its pass means nothing."""
        may_forbid = any(each.must_not_match or each.not_contains or each.python for each in case.all_asserts)
        if score.evaluator == CHECKS and score.value and may_forbid:
            return replace(score, status="error", value=None, reason=_STALE)
        return score
