"""A Python function as the judge."""

import ast
import inspect
import reprlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from copy import deepcopy
from functools import lru_cache, partial
from types import CodeType
from typing import Any, SupportsFloat

from evalkit.agents.event_loop import in_thread
from evalkit.agents.outages import infrastructure_fault
from evalkit.agents.user_code import describe_exception
from evalkit.records.case import Case
from evalkit.records.trace import Trace
from evalkit.scoring.judges.grade import CannotGrade, Grade, Grader


class FunctionProvider:
    def __init__(self, function: Callable[..., Any], reference: str | None = None) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self.model = reference or str(getattr(function, "__qualname__", type(function).__qualname__))

    def definition(self, name: str) -> object:
        """The function's own code. Its file may also hold the agent, and the canary watches whatever it calls."""
        function = self._function
        while isinstance(function, partial):
            function = function.func
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        code = getattr(function, "__code__", None)
        return (_written_code(code) if code else None) or self.model

    def problems(self, names: list[str]) -> list[str]:
        try:
            with suppress(ValueError):  # it does not tell its signature
                inspect.signature(self._function).bind("name", "case", "trace")
        except TypeError:
            return [f'the judge "{self.model}" must be a function of three arguments: (name, case, trace)']
        return []

    def open(self) -> AbstractAsyncContextManager[Grader]:
        return nullcontext(self._grade)

    async def _grade(self, name: str, case: Case, trace: Trace) -> Grade:
        trace = deepcopy(trace)  # what one judge does to it must reach neither the next nor the saved run
        try:
            if self._is_async:
                value = await self._function(name, case, trace)
            elif inspect.isawaitable(value := await in_thread(self._function, name, case, trace)):
                value = await value
            if isinstance(value, SupportsFloat) and 0 <= float(value) <= 1:
                return Grade(value=float(value))
        except (Exception, SystemExit) as error:
            raise infrastructure_fault(error) or CannotGrade(f"the judge raised {describe_exception(error)}") from None
        raise CannotGrade(f"the judge returned {reprlib.repr(value)}, which is not a number from 0 to 1")


@lru_cache(maxsize=64)
def _written_code(code: CodeType) -> object:
    """None if the source is not to be had, as at an interactive prompt."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            if (first_line, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                return _outline([node.args, node.body])
    return None


def _outline(node: object) -> object:
    """Like `ast.dump`, without the empty fields and strings that come and go between Python versions."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, ast.JoinedStr):
        return [_outline(part) for part in node.values if not isinstance(part, ast.Constant) or part.value]
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return ascii(node)
