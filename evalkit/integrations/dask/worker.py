"""A Dask worker's side of a run. A worker outlives runs, so nothing of an earlier one may reach a later one."""

import asyncio
import socket
import sys
import sysconfig
import threading
from collections import defaultdict
from concurrent import futures
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from evalkit.agents.fingerprint import checkout_fingerprint
from evalkit.agents.session import Clock
from evalkit.agents.user_code import forget_user_code
from evalkit.integrations.connect import Agent, AgentSource, open_drawer
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace

CANCEL_CHECK_S = 0.5

_PRELOADED = frozenset(sys.modules)
_loops: list[asyncio.AbstractEventLoop] = []
_loop_lock = threading.Lock()


@dataclass(frozen=True)
class Job:
    """`fingerprint` is the agent's as the driver sees it. A function has none, since it travels with the job."""

    run_id: str
    source: AgentSource
    folder: Path
    fingerprint: str | None


class _SharedAgent:
    """Open while any draw of the run uses it. A worker is never told that a run has ended."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._users = 0
        self._is_checked = False

    async def draw(self, job: Job, case: Case, draw: int) -> Trace:
        async with self._turn:
            if not self._is_checked:
                _start_run(job)
                self._is_checked = True
            if not self._users:
                clock = Clock()
                drawer = await self._stack.enter_async_context(open_drawer(job.source, job.folder, clock))
                self._agent = Agent(drawer, clock, [])
            self._users += 1
        try:
            return await self._agent.draw(case, draw)
        finally:
            async with self._turn:
                self._users -= 1
                if not self._users:
                    await self._stack.aclose()


_agents: defaultdict[str, _SharedAgent] = defaultdict(_SharedAgent)


def draw_on_worker(job: Job, case: Case, draw: int) -> Trace:
    """Stops the draw when the driver has gone, which Dask does not do for a task that has started."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    running = asyncio.run_coroutine_threadsafe(_draw(job, case, draw), _agents_loop())
    while not futures.wait([running], timeout=CANCEL_CHECK_S).done:
        if task.state == "cancelled":
            running.cancel()
            break
    return running.result()


async def _draw(job: Job, case: Case, draw: int) -> Trace:
    return await _agents[job.run_id].draw(job, case, draw)


def _agents_loop() -> asyncio.AbstractEventLoop:
    """One loop for all draws, as in a local run, and not the worker's own, which an agent could hold up."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="evalkit", daemon=True).start()
    return _loops[0]


def _start_run(job: Job) -> None:
    if not isinstance(job.source, AgentSettings):
        return
    if not job.folder.is_dir() or checkout_fingerprint(job.source, job.folder) != job.fingerprint:
        raise Unavailable(
            f"the Dask worker on {socket.gethostname()} does not have this version of the agent at {job.folder}; "
            "give every worker the same checkout at the same path",
            retry=False,
        )
    forget_user_code()
    for name in sys.modules.keys() - _PRELOADED:
        if name.partition(".")[0] != "evalkit" and _is_project_code(getattr(sys.modules[name], "__file__", None)):
            del sys.modules[name]


def _is_project_code(file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    is_standard = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not is_standard and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
