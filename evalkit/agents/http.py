"""An agent behind a URL, sent one POST for each draw."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote, urlsplit

import aiohttp
from msgspec.structs import replace

from evalkit.agents.http_replies import TOO_LARGE, trace_from_body
from evalkit.agents.outages import http_fault
from evalkit.agents.process import MAX_OUTPUT_BYTES, with_tail
from evalkit.agents.replies import DocumentReader, timed_out
from evalkit.agents.session import Invoker, Session, fill, request_body
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
CONNECT_TIMEOUT_S = 15


def open_client(url: str) -> aiohttp.ClientSession:
    """No cookies, which would carry one draw's session into the next, and no proxy for this machine."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
        trust_env=urlsplit(url).hostname not in LOOPBACK_HOSTS,
    )


@asynccontextmanager
async def open_http_agent(url: str, settings: AgentSettings, read: DocumentReader) -> AsyncIterator[Invoker]:
    async with open_client(url) as client:
        yield partial(_invoke, client, url, settings, read)


async def _invoke(
    client: aiohttp.ClientSession, url: str, settings: AgentSettings, read: DocumentReader, session: Session
) -> Trace:
    try:
        async with asyncio.timeout(settings.timeout_s):
            trace = await _post(client, url, settings, read, session)
    except aiohttp.ClientError as error:
        retry = not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
        raise Unavailable(f"the connection to the agent failed: {error}", retry=retry) from None
    except TimeoutError:
        trace = timed_out(settings.timeout_s)
    return replace(trace, session_id=trace.session_id or session.id)


async def _post(
    client: aiohttp.ClientSession, url: str, settings: AgentSettings, read: DocumentReader, session: Session
) -> Trace:
    url = fill(url, {name: quote(value, safe="") for name, value in session.placeholders.items()})
    headers = session.headers | fill(settings.headers, {"session_id": session.id})
    body = request_body(settings, session)
    async with client.post(url, json=body, headers=headers, allow_redirects=False) as response:
        reply = bytearray()
        async for chunk in response.content.iter_any():
            reply += chunk
            if len(reply) > MAX_OUTPUT_BYTES:
                return TOO_LARGE
    if response.status < 300:
        return trace_from_body(bytes(reply), response.headers.get("Content-Type", ""), settings, read)
    if response.status < 400:
        place = response.headers.get("Location")
        raise Unavailable(f"the agent's URL redirects to {place}; set [agent] http to the final address", retry=False)
    message = with_tail(f"the agent answered HTTP {response.status}", reply.decode(errors="replace"))
    if fault := http_fault(response.status, message, response.headers):
        raise fault
    return Trace(error=message)
