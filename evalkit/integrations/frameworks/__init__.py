"""This package runs the agent objects of other frameworks, and reads their results.

Every worker imports it, so it imports no framework. An object's classes say which one it is from, and only then is
that framework's adapter loaded.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def as_function(agent: Any) -> Callable[..., Any]:
    """A framework's agent object as a function `f(prompt, session)` that runs one turn. Anything else is unchanged."""
    adapter = _adapter(agent)
    function: Callable[..., Any] = (adapter and adapter.as_function(agent)) or agent
    return function


def as_reply(value: object) -> object:
    """A framework's result, state or messages as the fields of a trace. Anything else is unchanged."""
    is_state = isinstance(value, dict) and not value.keys() & {"output", "tool_calls"}
    inner = value.get("messages") if isinstance(value, dict) and is_state else value
    adapter = _adapter(inner[-1] if isinstance(inner, list | tuple) and inner else inner)
    return (adapter and adapter.as_reply(value)) or value


def _adapter(value: object) -> ModuleType | None:
    packages = {str(kind.__module__).partition(".")[0] for kind in type(value).__mro__}
    if packages & {"langgraph", "langchain_core"}:
        from evalkit.integrations.frameworks import langchain

        return langchain
    return None
