"""What every kind of agent looks like to a run."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from evalkit.agents.session import Clock, Invoker, Session
from evalkit.agents.user_code import UserFunction
from evalkit.agents.workers import Host, ThisProcess, Workers
from evalkit.records.case import Case
from evalkit.records.run import Finding


class ModelProxy(Protocol):
    """What sees an agent's calls to its model. `model_calls` counts those that reached one."""

    model_calls: int

    def watching(self, session: Session) -> AbstractContextManager[None]:
        """Ties the calls to this draw until the block ends."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """An agent whose settings have been checked, and which has not been deployed or called yet.

    Attributes:
        description: What reports call it.
        fingerprint: Gives a hash of its settings, or of its source if it is a function. A run's snapshot has its files.
        open: Deploys it and waits for it, gives the function that calls it, and tears it down on the way out.
            It adds the minutes that this takes to the clock, and its warnings to the findings.
        workers: Where it runs, or its fixture does, if that is Python code that a suite names.
        function: Its code, if it is Python that runs here.
        fixture: What is set up for each draw.
        proxy: What sees its model calls, if the suite has `[agent.proxy]`.
        takes_session: Says whether it is Python code that is given the session.
        refusal: Gives the reason why it cannot take a case, with the line to write, or None if it can.
        is_remote: Whether one call to it makes a whole draw, on another machine.
        needs_opening: Whether its code can be imported only once it is open, as when it reads a deployed address.
        doubt: For a control that has been drawn, gives the reason why it may share something with the change, or None.
            It is told whether some of the draws were made by an earlier process.
    """

    description: str
    fingerprint: Callable[[], str]
    open: Callable[[Clock, list[Finding]], AbstractAsyncContextManager[Invoker]]
    is_simulated: bool = False
    workers: Workers | None = None
    function: UserFunction | None = None
    fixture: UserFunction | None = None
    proxy: ModelProxy | None = None
    takes_session: Callable[[], bool] = lambda: False
    refusal: Callable[[Case], str | None] = lambda case: None
    is_remote: bool = False
    needs_opening: bool = False
    doubt: Callable[[bool], str | None] = lambda is_resumed: None

    def lease(self) -> AbstractAsyncContextManager[Host]:
        """The host of one draw."""
        return self.workers.lease() if self.workers else nullcontext(ThisProcess())
