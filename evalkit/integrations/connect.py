"""Any kind of agent behind one interface. Each kind is imported only when a suite uses it."""

import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalkit.agents.command import invoke_command
from evalkit.agents.python import AgentFunction, invoke_function
from evalkit.agents.session import OWNER, RUN_ID, Clock, Invoker, Session, fill, resolved
from evalkit.agents.user_code import load_function
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace

if TYPE_CHECKING:
    from evalkit.integrations.otel.collection import Telemetry

AgentSource = AgentSettings | AgentFunction


class Agent:
    """The minutes and `findings` (warnings, such as a failed teardown) are final once `open_agent` has exited."""

    def __init__(self, drawer: Invoker, clock: Clock, findings: list[Finding]) -> None:
        self._drawer = drawer
        self._clock = clock
        self.findings = findings

    async def draw(self, case: Case, draw: int) -> Trace:
        """A crash or timeout is a trace with `error`. A fault of the infrastructure raises Unavailable."""
        started = time.perf_counter()
        trace = await self._drawer(Session(case, draw))
        if trace.unavailable:
            raise Unavailable(trace.error or "")
        latency_s = time.perf_counter() - started if trace.latency_s is None else trace.latency_s
        return replace(trace, case_id=case.id, draw=draw, latency_s=latency_s, prompt=None)

    @property
    def runtime_minutes(self) -> float | None:
        return self._clock.runtime_minutes

    @property
    def polling_minutes(self) -> float | None:
        return self._clock.polling_minutes


@asynccontextmanager
async def open_agent(
    source: AgentSource,
    *,
    folder: Path,
    dask: str | None = None,
    findings: list[Finding] | None = None,
    check_folder: Path | None = None,
) -> AsyncIterator[Agent]:
    """Deploy the agent and wait for it; tear it down on the way out.

    Pass a `findings` list to receive warnings even when the agent never becomes ready. `check_folder` is a base
    commit's copy of the suite, whose scripts `assert.command` runs in place of those in `folder`.
    """
    findings = [] if findings is None else findings
    clock = Clock()
    async with AsyncExitStack() as stack:
        telemetry = None
        if isinstance(source, AgentSettings):
            folder = folder.absolute()
            source, telemetry = await _set_up(stack, source, folder, clock, findings)
        if dask:
            from evalkit.integrations.dask.driver import open_cluster

            drawer = await stack.enter_async_context(open_cluster(dask, source, folder=folder))
        else:
            drawer = await stack.enter_async_context(open_drawer(source, folder, clock, telemetry, check_folder))
        yield Agent(drawer, clock, findings)


@asynccontextmanager
async def open_drawer(
    source: AgentSource,
    folder: Path,
    clock: Clock,
    telemetry: "Telemetry | None" = None,
    check_folder: Path | None = None,
) -> AsyncIterator[Invoker]:
    """Draws from an agent that is already up, with no deploy and no teardown."""
    if not isinstance(source, AgentSettings):
        yield lambda session: invoke_function(
            source, session.case.prompt, AgentSettings().timeout_s, trace_from_documents
        )
    elif source.is_coding_agent:
        from evalkit.integrations.coding.agent import open_coding_agent

        async with open_coding_agent(source, folder=folder, check_folder=check_folder) as drawer:
            yield drawer
    elif source.agentcore:
        from evalkit.integrations.aws.agent import open_agentcore

        async with open_agentcore(source, source.agentcore, clock) as drawer:
            yield drawer
    else:
        async with AsyncExitStack() as stack:
            invoke = await stack.enter_async_context(_open_invoker(source, folder))
            if telemetry and source.python:
                from evalkit.integrations.otel.in_process import capturing

                invoke = stack.enter_context(capturing(invoke, telemetry.inbox))
            yield partial(telemetry.draw, invoke) if telemetry else invoke


async def _set_up(
    stack: AsyncExitStack, written: AgentSettings, folder: Path, clock: Clock, findings: list[Finding]
) -> tuple[AgentSettings, "Telemetry | None"]:
    telemetry = None
    ports = {"port": str(_free_port())} if written.deploy or written.serve else {}
    added = {"EVALKIT_PORT": ports["port"]} if ports else {}
    if written.has_lifecycle:
        added[RUN_ID] = secrets.token_hex(6)
    if written.spans:
        from evalkit.integrations.otel.collection import open_telemetry

        telemetry = await stack.enter_async_context(open_telemetry(written.spans, folder, clock, findings))
        added |= telemetry.exporter_env()
    written = replace(written, env=added | fill(written.env, ports))
    settings = resolved(written, ports)
    if settings.has_lifecycle:
        from evalkit.integrations.deploy.lifecycle import deployed

        await stack.enter_async_context(
            deployed(settings, saved_env=written.env, folder=folder, clock=clock, findings=findings)
        )
    if settings.command or settings.preset:
        settings = replace(settings, env=settings.env | {OWNER: f"{os.getpid()} {folder.resolve()}"})
    return settings, telemetry


@asynccontextmanager
async def _open_invoker(settings: AgentSettings, folder: Path) -> AsyncIterator[Invoker]:
    if settings.http:
        from evalkit.agents.http import open_http_agent

        async with open_http_agent(settings.http, settings, trace_from_documents) as invoke:
            yield invoke
    elif settings.python:
        with _environment(settings.env):
            function = load_function(settings.python, folder)
            yield lambda session: invoke_function(
                function, session.case.prompt, settings.timeout_s, trace_from_documents
            )
    else:
        yield partial(invoke_command, settings, folder, trace_from_documents)


@contextmanager
def _environment(added: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in added if name in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
        os.environ.update(before)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
