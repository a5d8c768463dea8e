"""What every kind of agent looks like to a run."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from evalkit.agents.session import Clock, Invoker, Session
from evalkit.agents.workers import Host, ThisProcess, Workers
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Agent:
    """An agent whose settings have been checked, and which has not been deployed or called yet.

    Attributes:
        description: What reports call it.
        fingerprint: Gives a hash that changes whenever the agent may have.
        open: Deploys it and waits for it, gives the function that calls it, and tears it down on the way out.
            It adds the minutes that this takes to the clock, and its warnings to the findings.
        workers: Where it runs, if it is Python code that a suite names.
        needs_opening: Whether its code can be imported only once it is open, as when it reads a deployed address.
    """

    description: str
    fingerprint: Callable[[], str]
    open: Callable[[Clock, list[Finding]], AbstractAsyncContextManager[Invoker]]
    is_simulated: bool = False
    workers: Workers | None = None
    needs_opening: bool = False

    def lease(self) -> AbstractAsyncContextManager[Host]:
        """The host of one draw."""
        return self.workers.lease() if self.workers else nullcontext(ThisProcess())


async def draw(invoke: Invoker, session: Session) -> Trace:
    """One draw. A crash or a timeout is a trace with `error`, and a fault of the infrastructure raises Unavailable."""
    started = time.perf_counter()
    trace = await invoke(session)
    if trace.unavailable:
        raise Unavailable(trace.error or "")
    latency_s = time.perf_counter() - started if trace.latency_s is None else trace.latency_s
    return replace(trace, case_id=session.case.id, draw=session.draw, latency_s=latency_s, prompt=None)
