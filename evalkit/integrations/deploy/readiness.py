"""The ways to ask whether a deployed agent is ready."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from evalkit.agents.process import run_process
from evalkit.records.settings import AgentSettings

PROBE_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Probe:
    """`obstacle` says why the agent is not ready, to follow `name` in a sentence, or gives None once it is."""

    name: str
    obstacle: Callable[[], Awaitable[str | None]]
    is_address: bool = False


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

    from evalkit.agents.http import open_client

    # The agent's credentials go to the agent's own host only.
    headers = settings.headers if urlsplit(url).netloc == urlsplit(settings.http or "").netloc else {}
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S), open_client(url) as client:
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
