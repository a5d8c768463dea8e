"""Adapters that run the agent objects of other frameworks, and read their results.

Every worker imports it, so it imports no framework. An object's classes say which one it is from, and only then is
that framework's adapter loaded. An adapter's `as_function` and `as_reply` give None for an object of any other kind.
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
    inner = value.get("messages") if isinstance(value, dict) and not value.keys() & {"output", "tool_calls"} else value
    adapter = _adapter(inner[-1] if isinstance(inner, list) and inner else inner)
    return (adapter and adapter.as_reply(value)) or value


def _adapter(value: object) -> ModuleType | None:
    # A project may have a package named `agents` of its own, so that SDK is known by two of its classes.
    classes = [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__]

    def is_from(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in classes)

    if is_from("langgraph.", "langchain_core."):
        from evalkit.integrations.frameworks import langchain

        return langchain
    if {"agents.agent.AgentBase", "agents.result.RunResultBase"}.intersection(classes):
        from evalkit.integrations.frameworks import openai_agents

        return openai_agents
    if is_from("pydantic_ai."):
        from evalkit.integrations.frameworks import pydantic_ai

        return pydantic_ai
    if is_from("strands."):
        from evalkit.integrations.frameworks import strands

        return strands
    if is_from("google.adk."):
        from evalkit.integrations.frameworks import adk

        return adk
    return None
