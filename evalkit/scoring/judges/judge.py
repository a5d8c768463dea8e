"""From a `[judge]` table or a function to scores, with retries and their cost."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from evalkit.agents.calls import Budget, Caller
from evalkit.records.base import fingerprint, total
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Trace
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader, Provider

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
