"""A worker's side of a draw: its fixture, and the agent's answer to each turn."""

import inspect
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from os import PathLike
from types import SimpleNamespace
from typing import Any

from evalkit.agents.user_code import Outcome, Task, UserFunction, attempt, extra_parameter, one_call
from evalkit.agents.worker_main import cleanups

_CONTEXT_METHODS = (("__enter__", "__exit__"), ("__aenter__", "__aexit__"))

# By session id: the fixture, and the memory in which a framework keeps its history.
_draws: dict[str, dict[str, Any]] = {}


def set_up(fixture: UserFunction, session_id: str, case: object) -> Task[Outcome]:
    """Enter the fixture. Its value is given back only if a program in another process could use it."""

    def steps() -> Task[object]:
        made = yield partial(fixture.load(), case)
        if inspect.isgenerator(made) or inspect.isasyncgen(made):
            made = (contextmanager if inspect.isgenerator(made) else asynccontextmanager)(lambda made=made: made)()
        names = next((names for names in _CONTEXT_METHODS if hasattr(made, names[0])), None)
        value = (yield getattr(made, names[0])) if names else made
        if names:
            cleanups[session_id] = partial(one_call, partial(getattr(made, names[1]), None, None, None))
        _draws[session_id] = {"fixture": value}
        return value if isinstance(value, str | int | float | PathLike | dict | list) else None

    return attempt(steps(), "fixture")


def answer(
    agent: UserFunction,
    prompt: object,
    session_id: str,
    session: bytes,
    around: Callable[[], AbstractContextManager[object]],
) -> Task[Outcome]:
    """One turn. `session` stays pickled unless the agent asks for it, which spares most workers loading our records."""
    function = partial(agent.load(), prompt)
    if extra_parameter(function.func, "agent"):
        kept = _draws.setdefault(session_id, {})
        fields = {"fixture": kept.get("fixture"), "memory": kept.setdefault("memory", {})}
        function = partial(function, session=SimpleNamespace(**pickle.loads(session), **fields))

    def steps() -> Task[object]:
        reply = yield function
        return agent.adapter.reply(reply) if agent.adapter else reply

    with around():
        return (yield from attempt(steps(), "agent"))


def end_state(session_id: str) -> Task[Outcome]:
    state = getattr(_draws[session_id]["fixture"], "state", None)
    return attempt(one_call(state if callable(state) else lambda: None), "fixture")


def tear_down(session_id: str) -> Task[Outcome]:
    _draws.pop(session_id, None)
    return attempt(cleanups.pop(session_id, partial(one_call, lambda: None))(), "fixture")
