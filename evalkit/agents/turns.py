"""A worker's side of a draw: its fixture, and the agent's answer to each turn."""

import inspect
import os
import pickle
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

from evalkit.agents.user_code import Outcome, Task, UserFunction, attempt, extra_parameter, one_call
from evalkit.agents.worker_main import cleanups

_DATA = (str, int, float, dict, list)


class _Draw:
    """What a draw keeps between its turns.

    Where draws share a process, it also keeps its fixture on the thread of its agent, as a SQLite connection needs:
    the event loop's for an async agent, and else one of its own.

    Attributes:
        memory: Where a framework keeps its history.
    """

    def __init__(self, *, is_async: bool = False) -> None:
        self.fixture: Any = None
        self.memory: dict[str, Any] = {}
        self._is_async = is_async
        self._calls: SimpleQueue[Callable[[], None] | None] | None = None
        self._is_busy = False

    def call(self, function: Callable[[], Any]) -> Task[Any]:
        result = yield function if inspect.iscoroutinefunction(function) else partial(self._on_its_thread, function)
        return (yield lambda: result) if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._calls:
            self._calls.put(None)

    def _on_its_thread(self, function: Callable[[], Any]) -> Any:
        # A worker with one draw has only its main thread, and a teardown must not wait for an agent that hangs.
        if self._is_busy or (threading.current_thread() is threading.main_thread() and not self._calls):
            return function()
        if self._is_async:
            return _on_the_loop(function)
        from concurrent.futures import Future

        def call() -> None:
            try:
                result.set_result(context.run(function))
            except BaseException as error:
                result.set_exception(error)

        if not self._calls:
            self._calls = SimpleQueue()
            threading.Thread(target=_serve, args=(self._calls,), name="evalkit", daemon=True).start()
        result, context, self._is_busy = Future[Any](), copy_context(), True
        self._calls.put(call)
        try:
            return result.result()
        finally:
            self._is_busy = False


_draws: dict[str, _Draw] = {}


def set_up(fixture: UserFunction, agent: UserFunction | None, session_id: str, case: object) -> Task[Outcome]:
    """Enter the fixture. The value given back is what an agent in another process is told of it."""
    draw = _draws[session_id] = _Draw(is_async=bool(agent and inspect.iscoroutinefunction(agent.load())))

    def steps() -> Task[object]:
        made = yield from draw.call(partial(fixture.load(), pickle.loads(pickle.dumps(case))))
        if inspect.isgenerator(made) or inspect.isasyncgen(made):
            made = (contextmanager if inspect.isgenerator(made) else asynccontextmanager)(lambda made=made: made)()
        if hasattr(made, "__aenter__"):
            draw.fixture, leave = yield partial(_hold, made)
            cleanups[session_id] = partial(one_call, leave)
        elif hasattr(made, "__enter__"):
            draw.fixture = yield from draw.call(made.__enter__)
            cleanups[session_id] = partial(draw.call, partial(made.__exit__, None, None, None))
        else:
            draw.fixture = made
        return None if agent else _as_data(draw.fixture)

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
        draw = _draws.setdefault(session_id, _Draw())
        fields = {"fixture": draw.fixture, "memory": draw.memory}
        function = partial(function, session=SimpleNamespace(**pickle.loads(session), **fields))

    def steps() -> Task[object]:
        reply = yield from (_draws[session_id].call if session_id in _draws else one_call)(function)
        return agent.adapter.reply(reply) if agent.adapter else reply

    with around():
        return (yield from attempt(steps(), "agent"))


def end_state(session_id: str) -> Task[Outcome]:
    draw = _draws[session_id]
    state = getattr(draw.fixture, "state", None)
    return attempt(draw.call(state if callable(state) else lambda: None), "fixture")


def tear_down(session_id: str) -> Task[Outcome]:
    try:
        return (yield from attempt(cleanups.pop(session_id)(), "fixture")) if session_id in cleanups else Outcome()
    finally:
        _draws.pop(session_id, _Draw()).close()


async def _hold(manager: Any) -> tuple[object, Callable[[], Awaitable[None]]]:
    """Enter and leave it in one task, which a task group needs, and so an MCP client."""
    import asyncio

    entered, may_leave = asyncio.Future[object](), asyncio.Event()

    async def hold() -> None:
        async with manager as value:
            entered.set_result(value)
            await may_leave.wait()

    async def leave() -> None:
        may_leave.set()
        await holding

    holding: asyncio.Future[Any] = asyncio.create_task(hold())
    await asyncio.wait([entered, holding], return_when=asyncio.FIRST_COMPLETED)
    return entered.result() if entered.done() else holding.result(), leave


async def _on_the_loop(function: Callable[[], Any]) -> Any:
    return function()


def _serve(calls: "SimpleQueue[Callable[[], None] | None]") -> None:
    while call := calls.get():
        call()


def _as_data(fixture: object) -> object:
    """A path or plain data as it is, and of any other object its public attributes that are."""
    if isinstance(fixture, os.PathLike):
        return os.fspath(fixture)
    if fixture is None or isinstance(fixture, _DATA):
        return fixture
    fields = getattr(fixture, "__dict__", {}).items()
    return {name: value for name, value in fields if name[0] != "_" and isinstance(value, (*_DATA, os.PathLike))}
