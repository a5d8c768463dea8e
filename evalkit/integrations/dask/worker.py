"""A Dask worker's side of a run. A worker outlives runs, so nothing of an earlier one may reach a later one."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.agents.agent import Agent
from evalkit.agents.fingerprint import changed_files, modified_at, snapshot
from evalkit.agents.session import Clock, Invoker, Session
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.run import Snapshot
from evalkit.records.settings import AgentSettings, RunSettings
from evalkit.records.trace import Trace
from evalkit.running.conversation import drawn

AgentSource = AgentSettings | Callable[..., Any]
Connect = Callable[[AgentSource, Path, ExitStack, RunSettings], Agent]

CANCEL_CHECK_S = 0.5
# A Dask worker is never told that a run has ended, so it closes an agent that has been idle this long.
IDLE_S = 5.0
_LIFECYCLE = ("deploy", "serve", "teardown", "ready_url", "ready_command", "ready_file")

_loops: list[asyncio.AbstractEventLoop] = []
_loop_lock = threading.Lock()


@dataclass(frozen=True)
class Assignment:
    """The agent that a run wants draws from.

    Attributes:
        files: The agent's, as the driver sees them. A function has none, since it travels with the assignment.
        started: When the driver saw them.
        connect: Makes the agent from its source.
    """

    run_id: str
    source: AgentSource
    folder: Path
    files: Snapshot | None
    started: float
    connect: Connect


class _SharedAgent:
    """The agent of one run, which is open while the run's draws keep coming."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._users = 0
        self._opened: tuple[Agent, Invoker] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def draw(self, assignment: Assignment, case: Case, number: int) -> Trace:
        async with self._turn:
            if self._closing:
                self._closing.cancel()
            agent, invoke = self._opened = self._opened or await self._open(assignment)
            self._users += 1
        try:
            if refusal := agent.refusal(case):
                raise Unavailable(refusal, retry=False)
            async with agent.lease() as host, drawn(agent, invoke, Session(case, number, host)) as trace:
                return trace
        finally:
            self._users -= 1
            if not self._users:
                self._closing = asyncio.create_task(self._close_when_idle())

    async def _open(self, assignment: Assignment) -> tuple[Agent, Invoker]:
        source, folder = assignment.source, assignment.folder
        if isinstance(source, AgentSettings):
            if not folder.is_dir() or _is_stale(assignment, source):
                raise Unavailable(
                    f"the Dask worker on {socket.gethostname()} does not have this version of the agent at {folder}; "
                    "give every worker the same checkout at the same path",
                    retry=False,
                )
            source = replace(source, **dict.fromkeys(_LIFECYCLE))  # The driver has deployed it.
        agent = assignment.connect(source, folder, self._stack.enter_context(ExitStack()), RunSettings())
        invoke = await self._stack.enter_async_context(agent.open(Clock(), []))
        agent.takes_session()
        return agent, invoke

    async def _close_when_idle(self) -> None:
        await asyncio.sleep(IDLE_S)
        async with self._turn:
            self._opened = self._closing = None
            await self._stack.aclose()


_agents: dict[str, _SharedAgent] = {}


def _is_stale(assignment: Assignment, settings: AgentSettings) -> bool:
    """Data that changed after the run began was written by the draws of other workers."""
    folder, wanted, found = assignment.folder, assignment.files or Snapshot(), snapshot(settings, assignment.folder)
    missing = [name for name in wanted.untracked if name.endswith(".py") and not (folder / name).exists()]
    changed = [*changed_files(wanted, found, folder), *(() if wanted.tracked else missing)]
    return any(name.endswith(".py") or modified_at(folder / name) < assignment.started for name in changed)


def draw_on_worker(assignment: Assignment, case: Case, number: int) -> Trace:
    """Stops the draw when the driver has gone, which Dask does not do for a task that has started."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    running = asyncio.run_coroutine_threadsafe(_draw(assignment, case, number), _agents_loop())
    while not futures.wait([running], timeout=CANCEL_CHECK_S).done:
        if task.state == "cancelled":
            running.cancel()
            break
    return running.result()


async def _draw(assignment: Assignment, case: Case, number: int) -> Trace:
    return await _agents.setdefault(assignment.run_id, _SharedAgent()).draw(assignment, case, number)


def _agents_loop() -> asyncio.AbstractEventLoop:
    """One loop for all draws, as in a local run, and not the worker's own, which an agent could hold up."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="evalkit", daemon=True).start()
    return _loops[0]
