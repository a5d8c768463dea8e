"""Draws on a Dask cluster. Planning, retries, scoring and the verdict stay in this process."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from evalkit.agents.fingerprint import snapshot
from evalkit.agents.session import Invoker, Session
from evalkit.integrations.dask.worker import AgentSource, Assignment, Connect, draw_on_worker
from evalkit.records.errors import EvalkitError, Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace
from evalkit.store.files import extra_problems
from evalkit.store.parsing import raise_problems

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_S = 10
HEADCOUNT_EVERY_S = 5.0


def check_cluster(source: AgentSource, *, has_own_fixture: bool) -> None:
    problems = extra_problems("dask", "distributed")
    if isinstance(source, AgentSettings) and source.agentcore:
        problems.append("an AgentCore runtime already runs its draws elsewhere; raise concurrency and remove dask")
    if isinstance(source, AgentSettings) and source.spans:
        problems.append("spans cannot be collected from Dask workers; remove [agent.spans] or dask")
    if has_own_fixture:
        problems.append("a fixture that is given as a function cannot be sent to workers; name it in an [agent] table")
    raise_problems([f"[run] dask: {problem}" for problem in problems])


@asynccontextmanager
async def open_cluster(address: str, source: AgentSource, folder: Path, connect: Connect) -> AsyncIterator[Invoker]:
    from distributed import Client

    files, patience_s = None, AgentSettings().ready_timeout_s
    if isinstance(source, AgentSettings):
        files = replace(snapshot(source, folder), checkout="")
        patience_s = source.ready_timeout_s
    assignment = Assignment(uuid.uuid4().hex, source, folder, files, time.time(), connect)
    try:
        client = await Client(address, asynchronous=True, set_as_default=False, timeout=CONNECT_TIMEOUT_S)
    except (OSError, ValueError) as error:
        message = f"[run] dask: no Dask scheduler answers at {address}: {error}; start it, or check the address"
        raise Unavailable(message, retry=False) from None
    try:
        yield partial(_draw, client, assignment, patience_s)
    finally:
        await client.close()


async def _draw(client: "Client", assignment: Assignment, patience_s: float, session: Session) -> Trace:
    """Dask itself gives a lost worker's draws to another."""
    from distributed import KilledWorker

    try:
        # Not pure: Dask would otherwise answer a retry, or another run, with the result it already has.
        return await _result(
            client, client.submit(draw_on_worker, assignment, session.case, session.draw, pure=False), patience_s
        )
    except EvalkitError:
        raise
    except KilledWorker:
        raise Unavailable("every Dask worker that took this draw died; see the workers' logs") from None
    except Exception as error:
        raise Unavailable(f"the Dask cluster failed: {type(error).__name__}: {error}", retry=False) from None


async def _result(client: "Client", future: "Future[Trace]", patience_s: float) -> Trace:
    """Without a cap, a draw would wait for ever on a cluster that has lost its last worker."""
    result = asyncio.ensure_future(future)
    last_staffed = time.monotonic()
    try:
        while not (await asyncio.wait([result], timeout=min(HEADCOUNT_EVERY_S, patience_s)))[0]:
            if await client.nthreads():
                last_staffed = time.monotonic()
            elif time.monotonic() - last_staffed >= patience_s:
                raise Unavailable(f"the Dask cluster had no worker for ready_timeout_s = {patience_s:g}", retry=False)
        trace: Trace = result.result()
        return trace
    finally:
        result.cancel()
        future.release()
