"""Checks that are the user's own code: a Python function, or a command run in the draw's repository."""

import asyncio
import inspect
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from evalkit.agents.event_loop import in_thread, run_sync
from evalkit.agents.user_code import describe_exception, load_function
from evalkit.records.case import Asserts
from evalkit.records.errors import InputError
from evalkit.records.score import Miss
from evalkit.records.trace import Trace
from evalkit.scoring.checks.check import MAX_QUOTE, CannotCheck, Check, quote, recorded

FUNCTION_LIMIT_S = 60.0


def custom_checks(asserts: Asserts, folder: Path) -> Iterator[Check]:
    for reference in asserts.python:
        yield Check("python", f"{reference} to hold", partial(_function_fault, load_function(reference, folder)))
    if asserts.command:
        yield Check("command", f"{shlex.join(asserts.command)} to succeed", _command_fault)


def _function_fault(function: Callable[[Trace], Any], trace: Trace) -> Miss | None:
    outcome = run_sync(_call_in_time(function, trace))
    if isinstance(outcome, AssertionError):
        return Miss(actual=f"it raised {describe_exception(outcome)}")
    if isinstance(outcome, BaseException):
        raise CannotCheck(f"it raised {describe_exception(outcome)}; fix the function")
    if isinstance(outcome, str) and outcome:
        return Miss(actual=outcome)
    if outcome is not None and outcome in (True, False):
        return None if outcome else Miss(actual="it returned False")
    raise CannotCheck(f"it returned {quote(outcome)}; return True, False, or a sentence that says what is wrong")


async def _call_in_time(function: Callable[[Trace], Any], trace: Trace) -> Any:
    limit = asyncio.timeout(FUNCTION_LIMIT_S)
    try:
        async with limit:
            outcome = await in_thread(function, trace)
            return await outcome if inspect.isawaitable(outcome) else outcome
    except (Exception, SystemExit) as error:
        if limit.expired():
            raise InputError(f"its Python check ran for over {FUNCTION_LIMIT_S:g} s; make it faster") from None
        return error


def _command_fault(trace: Trace) -> Miss | None:
    result = recorded(trace.command, "the command's result, which only an agent with a workspace gives")
    ending = quote(result.output.strip()[-MAX_QUOTE // 2 :])
    return Miss(actual=f"it exited with {result.exit_code}: {ending}") if result.exit_code else None
