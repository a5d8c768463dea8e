"""This is the adapter for LangGraph and LangChain."""

from collections.abc import Callable
from typing import Any

from evalkit.agents.messages import trace_from_messages
from evalkit.agents.plain import plain


def as_function(agent: Any) -> Callable[..., Any] | None:
    async def turn(prompt: Any, session: Any) -> object:
        asked = {"messages": [*session.messages, {"role": "user", "content": prompt}]}
        context = session.context if session.fixture is None else session.fixture
        config = {"configurable": {"thread_id": session.id}}
        return await agent.ainvoke(asked if isinstance(prompt, str) else prompt, config, context=context)

    return turn if hasattr(agent, "ainvoke") else None


def as_reply(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or "structured_response" not in value:
        return None
    return {"events": plain(trace_from_messages(value["messages"]).events), "output": value["structured_response"]}
