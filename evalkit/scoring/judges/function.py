"""A Python function as the judge."""

import math
import reprlib
from contextlib import AbstractAsyncContextManager, nullcontext
from copy import deepcopy
from functools import cached_property

from evalkit.agents.syntax import outline_of
from evalkit.agents.user_code import UserFunction, call, load_problems
from evalkit.agents.workers import ThisProcess, WorkerDied, Workers
from evalkit.records.case import Case
from evalkit.records.trace import Trace
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader


class FunctionProvider:
    """A judge that is a function. It runs in `workers` if a suite names it, and else in this process."""

    def __init__(self, function: UserFunction, workers: Workers | None = None) -> None:
        self._function, self._workers = function, workers
        target = function.target
        self.model = target if isinstance(target, str) else getattr(target, "__qualname__", type(target).__qualname__)

    def definition(self, name: str) -> object:
        return self._outline or self.model

    def problems(self, names: list[str]) -> list[str]:
        return self._workers.problems() if self._workers else load_problems([self._function])

    def open(self) -> AbstractAsyncContextManager[Grader]:
        return nullcontext(self._grade)

    @cached_property
    def _outline(self) -> object:
        return self._workers.call(outline_of, self._function) if self._workers else outline_of(self._function)

    async def _grade(self, name: str, case: Case, trace: Trace, repeat: int) -> Grade:
        # What one judge does to a trace must reach neither the next nor the saved run.
        host, arguments = self._workers or ThisProcess(), [name, case, trace if self._workers else deepcopy(trace)]
        try:  # The caller has the time limit.
            outcome = await host.run(call, self._function, arguments, repeat, timeout_s=math.inf)
        except WorkerDied as death:
            raise CannotGrade(f"the judge gave no score: {death}") from None
        if outcome.error:
            raise outcome.outage or CannotGrade(f"the judge raised {outcome.error}")
        match outcome.value:
            case int(value) | float(value) if 0 <= value <= 1:
                return Grade(value=float(value))
            case [int(value) | float(value), str(reason)] if 0 <= value <= 1:
                return Grade(value=float(value), reason=reason)
        raise CannotGrade(f"the judge returned {reprlib.repr(outcome.value)}, which is not a number from 0 to 1")
