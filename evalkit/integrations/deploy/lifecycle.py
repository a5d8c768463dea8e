"""The life of a deployed agent: it is started, asked whether it is ready, and torn down after the run."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from evalkit.agents.process import Background, run_process, start_process
from evalkit.agents.session import RUN_ID, Clock
from evalkit.integrations.deploy.deployment import Deployment, saved_deployments, tear_down
from evalkit.records.errors import EvalkitError
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings

READY_EVERY_S = 2.0
PROBE_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Probe:
    """One way to ask whether the agent is ready.

    `obstacle` says why it is not, to follow `name` in a sentence, or gives None once it is.
    """

    name: str
    obstacle: Callable[[], Awaitable[str | None]]
    is_address: bool = False


class NeverReady(EvalkitError):
    """The agent could not be deployed or did not answer in time."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The agent never became ready, so nothing was measured. This is not a regression: {reason}")


@asynccontextmanager
async def deployed(
    settings: AgentSettings, *, saved_env: dict[str, str], folder: Path, clock: Clock, findings: list[Finding]
) -> AsyncIterator[None]:
    """Keep the agent deployed. `saved_env` has its `${VARIABLES}` unexpanded, and warnings go to `findings`."""
    if not (settings.deploy or settings.serve or settings.teardown):
        await _wait_until_ready(readiness_probe(settings, folder), settings, clock, server=None)
        yield
        return
    # A server that a killed run left behind would answer in place of the one under test.
    for leftover in saved_deployments(folder):
        if leftover.is_abandoned:
            _tear_down_or_warn(leftover, folder, findings)
    probe = readiness_probe(settings, folder)
    if settings.serve and probe and probe.is_address and not await probe.obstacle():
        raise NeverReady(f"{probe.name} answers before serve was started; stop that server, or use {{port}}")
    deployment = Deployment(
        run_id=settings.env[RUN_ID],
        owner=(os.getpid(), psutil.Process().create_time()),
        teardown=settings.teardown,
        timeout_s=settings.deploy_timeout_s,
        env=saved_env,
    )
    with clock.running(), ExitStack() as commands, _saved(deployment, folder, findings):
        server = None
        if settings.deploy:
            deploy = commands.enter_context(start_process(settings.deploy, cwd=folder, env=deployment.variables))
            deployment.deploy_group = deploy.process.pid
            deployment.save(folder)
            await _wait_for_deploy(deploy, settings.deploy_timeout_s)
        if settings.serve:
            server = commands.enter_context(start_process(settings.serve, cwd=folder, env=deployment.variables))
            deployment.serve_group = server.process.pid
            deployment.save(folder)
        await _wait_until_ready(probe, settings, clock, server)
        try:
            yield
        finally:
            if server and (death := server.failure("serve")):
                findings.append(Finding(level="warning", code="server_died", message=f"During the run, {death}"))


@contextmanager
def _saved(deployment: Deployment, folder: Path, findings: list[Finding]) -> Iterator[None]:
    deployment.save(folder)
    try:
        yield
    finally:
        _tear_down_or_warn(deployment, folder, findings)


def _tear_down_or_warn(deployment: Deployment, folder: Path, findings: list[Finding]) -> None:
    try:
        tear_down(deployment, folder)
    except EvalkitError as error:
        message = f"The agent may still be deployed: {error}"
        remedy = "Run `evalkit teardown` on the suite."
        findings.append(Finding(level="warning", code="teardown_failed", message=message, remedy=remedy))


async def _wait_for_deploy(deploy: Background, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            while deploy.process.poll() is None:
                await asyncio.sleep(0.05)
    except TimeoutError:
        advice = "a command that keeps running belongs in serve"
        raise NeverReady(deploy.report(f"deploy took over deploy_timeout_s = {timeout_s:g} ({advice})")) from None
    if failure := deploy.failure("deploy"):
        raise NeverReady(failure)


async def _wait_until_ready(
    probe: Probe | None, settings: AgentSettings, clock: Clock, server: Background | None
) -> None:
    if probe is None:
        return
    obstacle: str | None = "gave no answer"

    async def ready() -> bool | None:
        nonlocal obstacle
        # Exit code 0 is no failure, because the command may have put its server in the background.
        if server and (death := server.failure("serve")):
            raise NeverReady(death)
        obstacle = await probe.obstacle()
        return None if obstacle else True

    if not await clock.poll(ready, cap_s=settings.ready_timeout_s, every_s=READY_EVERY_S):
        reason = f"after ready_timeout_s = {settings.ready_timeout_s:g}, {probe.name} {obstacle}"
        raise NeverReady(server.report(f"{reason}; serve is still running") if server else reason)


def readiness_probe(settings: AgentSettings, folder: Path) -> Probe | None:
    """Call this before the deploy: it notes the sentinel file that an earlier one may have left."""
    starts_it = bool(settings.deploy or settings.serve)
    if settings.ready_url:
        return Probe("ready_url", partial(_url_obstacle, settings.ready_url, settings), is_address=True)
    if settings.ready_command:
        return Probe("ready_command", partial(_command_obstacle, settings.ready_command, settings, folder))
    if settings.ready_file:
        path = folder / settings.ready_file
        return Probe(settings.ready_file, partial(_file_obstacle, path, _changed_at(path) if starts_it else None))
    if settings.http and starts_it:
        return Probe("the agent's port", partial(_port_obstacle, settings.http), is_address=True)
    return None


async def _url_obstacle(url: str, settings: AgentSettings) -> str | None:
    import aiohttp

    from evalkit.agents.http_client import open_client

    # The agent's credentials go to the agent's own host only.
    headers = settings.headers if urlsplit(url).netloc == urlsplit(settings.http or "").netloc else {}
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S), open_client(url, has_key=bool(headers)) as client:
            response = await client.get(url, headers=headers, allow_redirects=False)
            response.close()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"could not be reached: {str(error) or 'timed out'}"
    return None if 200 <= response.status < 300 else f"answered HTTP {response.status}"


async def _command_obstacle(argv: list[str], settings: AgentSettings, folder: Path) -> str | None:
    return (await run_process(argv, cwd=folder, env=settings.env, timeout_s=settings.ready_timeout_s)).failure


async def _file_obstacle(path: Path, stale: int | None) -> str | None:
    changed = _changed_at(path)
    if changed is None:
        return "does not exist"
    return "was not written again since before the deploy" if changed == stale else None


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_ctime_ns
    except FileNotFoundError:
        return None


async def _port_obstacle(url: str) -> str | None:
    address = urlsplit(url)
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            _, writer = await asyncio.open_connection(address.hostname, address.port or address.scheme)
    except OSError as error:
        return f"could not be reached: {str(error) or 'timed out'}"
    writer.close()
    return None
