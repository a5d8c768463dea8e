"""A judge turns traces into scores, with retries and their cost.

Its provider does the scoring. That is a Python function here, a chat model in `rubric`, or an outside service.
"""

import math
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from evalkit.agents.calls import Budget, Caller
from evalkit.agents.syntax import outline_of
from evalkit.agents.user_code import Outcome, UserFunction, call, load_problems
from evalkit.agents.workers import ThisProcess, WorkerDied, Workers
from evalkit.records.base import Record, fingerprint, total
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import ModelCall, Trace


class Grade(Record, frozen=True, kw_only=True):
    """One reply of a judge. Without a `value` it was unusable, `reason` says why, and the judge is asked again."""

    value: float | None
    reason: str = ""
    call: ModelCall = ModelCall()


class CannotGrade(Exception):
    """This trace can get no score however often the judge is asked. Other traces are not affected."""


Grader = Callable[[str, Case, Trace, int], Awaitable[Grade]]


class Provider(Protocol):
    """Whatever does a judge's scoring. Its grader makes one call, and may raise `Unavailable` or `CannotGrade`."""

    @property
    def model(self) -> str:
        """What reports call it."""

    def definition(self, name: str) -> object:
        """All that decides this judge's scores, as JSON values that are the same on every machine."""

    def problems(self, names: list[str]) -> list[str]:
        """What would stop it from scoring these judges, each with its way out."""

    def open(self) -> AbstractAsyncContextManager[Grader]: ...


Scorer = Callable[[str, Case, Trace, int], Awaitable[Score]]


class Judge:
    """A model or a function that scores traces under the names that cases give, such as `Helpfulness`."""

    def __init__(self, provider: Provider, settings: JudgeSettings) -> None:
        self._provider, self._settings = provider, settings

    def problems(self, names: Iterable[str]) -> list[str]:
        """Whatever can be known before a call: no key, no rubric, no such function."""
        return self._provider.problems(sorted(names))

    def identity(self, names: Iterable[str]) -> JudgeIdentity:
        """This needs no key and makes no call."""
        return JudgeIdentity(
            model=self._provider.model,
            fingerprints={name: fingerprint(self._provider.definition(name)) for name in sorted(names)},
            simulated=self._settings.simulated,
        )

    @asynccontextmanager
    async def open(self, concurrency: int, budget: Budget) -> AsyncIterator[Scorer]:
        """Gives the function from a judge's name, a case, a trace and the number of the repeat to a score."""
        async with self._provider.open() as grader:
            caller = Caller(concurrency=concurrency, budget=budget, timeout_s=self._settings.timeout_s)
            yield partial(_score, grader, caller, budget)


async def _score(
    grader: Grader, caller: Caller, budget: Budget, name: str, case: Case, trace: Trace, repeat: int = 0
) -> Score:
    """Always a fresh call. A fault gives a score with the status `error`; only `SpendCapReached` is raised."""
    grades: list[Grade] = []
    calls = 0

    async def attempt() -> Grade:
        nonlocal calls
        calls += 1
        grade = await grader(name, case, trace, repeat)
        grades.append(grade)
        budget.spend(grade.call.cost_usd)
        if grade.value is None:
            raise Unavailable(grade.reason)
        return grade

    try:
        grade = await caller.call(attempt)
    except (Unavailable, CannotGrade) as fault:
        grade = Grade(value=None, reason=str(fault))
    return Score(
        case_id=case.id,
        draw=trace.draw,
        evaluator=name,
        status="error" if grade.value is None else "scored",
        value=grade.value,
        repeat=repeat,
        reason=grade.reason,
        calls=calls,
        input_tokens=total([each.call.input_tokens for each in grades]),
        output_tokens=total([each.call.output_tokens for each in grades]),
        cost_usd=total([each.call.cost_usd for each in grades]),
        model=grade.call.model,
    )


class HostedFunction(NamedTuple):
    """A function that stands in for a model, as a judge or as a simulated user.

    It runs in `workers` if a suite names it, and else in this process.
    """

    function: UserFunction
    workers: Workers | None = None

    def problems(self) -> list[str]:
        return self.workers.problems() if self.workers else load_problems([self.function])

    def outline(self) -> object:
        return self.workers.call(outline_of, self.function) if self.workers else outline_of(self.function)

    async def call(self, arguments: list[object], extra: object = None) -> Outcome:
        """One call with no time limit, since the `Caller` around it has one. It may raise `WorkerDied`."""
        return await (self.workers or ThisProcess()).run(call, self.function, arguments, extra, timeout_s=math.inf)


class FunctionProvider:
    """The provider whose scores come from a Python function."""

    def __init__(self, hosted: HostedFunction) -> None:
        self._hosted = hosted
        target = hosted.function.target
        self.model = target if isinstance(target, str) else getattr(target, "__qualname__", type(target).__qualname__)

    def definition(self, name: str) -> object:
        return self._outline or self.model

    def problems(self, names: list[str]) -> list[str]:
        return self._hosted.problems()

    def open(self) -> AbstractAsyncContextManager[Grader]:
        return nullcontext(self._grade)

    @cached_property
    def _outline(self) -> object:
        return self._hosted.outline()

    async def _grade(self, name: str, case: Case, trace: Trace, repeat: int) -> Grade:
        # What one judge does to a trace must reach neither the next nor the saved run.
        own_trace = trace if self._hosted.workers else deepcopy(trace)
        try:
            outcome = await self._hosted.call([name, case, own_trace], repeat)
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
