"""From a `[judge]` table or a function to scores, with retries and their cost."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from evalkit.agents.calls import Budget, Caller
from evalkit.agents.user_code import load_function
from evalkit.records.base import fingerprint, total
from evalkit.records.case import Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Trace
from evalkit.scoring.judges.function import FunctionProvider
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader, Provider
from evalkit.scoring.judges.model_clients import HTTP_CLIENTS
from evalkit.scoring.judges.rubric import ChatProvider
from evalkit.store.parsing import raise_problems

JudgeSource = JudgeSettings | Callable[..., Any]


class Judge:
    def __init__(self, grader: Grader, caller: Caller, budget: Budget) -> None:
        self._grader, self._caller, self._budget = grader, caller, budget

    async def score(self, name: str, case: Case, trace: Trace, repeat: int = 0) -> Score:
        """Always a fresh call. A fault gives a score with the status `error`; only `SpendCapReached` is raised."""
        grades: list[Grade] = []
        calls = 0

        async def attempt() -> Grade:
            nonlocal calls
            calls += 1
            grade = await self._grader(name, case, trace)
            grades.append(grade)
            self._budget.spend(grade.call.cost_usd)
            if grade.value is None:
                raise Unavailable(grade.reason)
            return grade

        try:
            grade = await self._caller.call(attempt)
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


@asynccontextmanager
async def open_judge(
    source: JudgeSource, *, names: Iterable[str], folder: Path, concurrency: int, budget: Budget
) -> AsyncIterator[Judge]:
    provider = _provider(source, folder)
    raise_problems(provider.problems(sorted(names)))
    settings = source if isinstance(source, JudgeSettings) else JudgeSettings()
    async with provider.open() as grader:
        yield Judge(grader, Caller(concurrency=concurrency, budget=budget, timeout_s=settings.timeout_s), budget)


def check_judge(source: JudgeSource, *, names: Iterable[str], folder: Path) -> None:
    """Raise `InputError` for whatever can be known before a call: no key, no rubric, no such function."""
    raise_problems(_provider(source, folder).problems(sorted(names)))


def identify(source: JudgeSource, *, names: Iterable[str], folder: Path) -> JudgeIdentity:
    """Needs no key and makes no call."""
    provider = _provider(source, folder)
    return JudgeIdentity(
        model=provider.model,
        fingerprints={name: fingerprint(provider.definition(name)) for name in sorted(names)},
        simulated=isinstance(source, JudgeSettings) and source.simulated,
    )


def _provider(source: JudgeSource, folder: Path) -> Provider:
    if not isinstance(source, JudgeSettings):
        return FunctionProvider(source)
    if source.python and (source.model or source.base_url or source.provider != "openai"):
        raise InputError("[judge] names both a python function and a model or service; keep one")
    if source.python:
        return FunctionProvider(load_function(source.python, folder), source.python)
    if source.provider == "agentcore":
        from evalkit.integrations.aws.evaluate import AgentCoreProvider

        return AgentCoreProvider(source)
    if not source.model:
        raise InputError('[judge] names no judge; set model = "..." or python = "judge.py:score"')
    if source.provider == "bedrock":
        from evalkit.integrations.aws.bedrock import BedrockClient

        return ChatProvider(BedrockClient(source), folder)
    return ChatProvider(HTTP_CLIENTS[source.provider](source), folder)
