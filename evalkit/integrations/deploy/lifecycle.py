"""Deploy the agent, wait until it is ready, and tear it down whatever happens."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import psutil

from evalkit.agents.process import ending
from evalkit.agents.session import RUN_ID, Clock
from evalkit.integrations.deploy.deployment import Deployment, Job, saved_deployments, tear_down
from evalkit.integrations.deploy.readiness import Probe, readiness_probe
from evalkit.records.errors import EvalkitError
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings

READY_EVERY_S = 2.0


class NeverReady(EvalkitError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The agent never became ready, so nothing was measured. This is not a regression: {reason}")


@asynccontextmanager
async def deployed(
    settings: AgentSettings, *, saved_env: dict[str, str], folder: Path, clock: Clock, findings: list[Finding]
) -> AsyncIterator[None]:
    """`saved_env` is the commands' environment with its `${VARIABLES}` unexpanded. Warnings go to `findings`."""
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
    with clock.running(), ExitStack() as jobs, _saved(deployment, folder, findings):
        server = None
        if settings.deploy:
            job = jobs.enter_context(Job(settings.deploy, folder, deployment.variables))
            deployment.deploy_group = job.process.pid
            deployment.save(folder)
            await _wait_for_deploy(job, settings.deploy_timeout_s)
        if settings.serve:
            server = jobs.enter_context(Job(settings.serve, folder, deployment.variables))
            deployment.serve_group = server.process.pid
            deployment.save(folder)
        await _wait_until_ready(probe, settings, clock, server)
        try:
            yield
        finally:
            if server and (death := _death_of(server)):
                findings.append(Finding(level="warning", message=f"During the run, {death}"))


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
        findings.append(Finding(level="warning", message=message, remedy="Run `evalkit teardown` on the suite."))


async def _wait_for_deploy(job: Job, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            while (exit_code := job.process.poll()) is None:
                await asyncio.sleep(0.05)
    except TimeoutError:
        advice = "a command that keeps running belongs in serve"
        raise NeverReady(job.report(f"deploy took over deploy_timeout_s = {timeout_s:g} ({advice})")) from None
    if exit_code:
        raise NeverReady(job.report(f"deploy {ending(exit_code)}"))


async def _wait_until_ready(probe: Probe | None, settings: AgentSettings, clock: Clock, server: Job | None) -> None:
    if probe is None:
        return
    obstacle: str | None = "gave no answer"

    async def ready() -> bool | None:
        nonlocal obstacle
        if server and (death := _death_of(server)):
            raise NeverReady(death)
        obstacle = await probe.obstacle()
        return None if obstacle else True

    if not await clock.poll(ready, cap_s=settings.ready_timeout_s, every_s=READY_EVERY_S):
        reason = f"after ready_timeout_s = {settings.ready_timeout_s:g}, {probe.name} {obstacle}"
        raise NeverReady(server.report(f"{reason}; serve is still running") if server else reason)


def _death_of(server: Job) -> str | None:
    """Exit code 0 is no death: the command may have put its server in the background."""
    exit_code = server.process.poll()
    return server.report(f"serve {ending(exit_code)}") if exit_code else None
