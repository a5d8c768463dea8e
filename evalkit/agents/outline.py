"""The outline of a function's own code, which is a Python judge's fingerprint."""

import ast
import inspect
from functools import lru_cache, partial
from types import CodeType

from evalkit.agents.user_code import UserFunction


def outline_of(judge: UserFunction) -> object:
    """Only the function's own code: its file may also hold the agent, and the canary watches whatever it calls."""
    function = judge.load()
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(function, "__code__", None)
    return _written_code(code) if code else None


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
