"""An agent behind a URL, sent one POST for each turn."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote

import aiohttp
from msgspec.structs import replace

from evalkit.agents.http_client import connection_faults, open_client
from evalkit.agents.http_replies import TOO_LARGE, trace_from_body
from evalkit.agents.outages import http_fault
from evalkit.agents.process import MAX_OUTPUT_BYTES, with_tail
from evalkit.agents.replies import DocumentReader, timed_out
from evalkit.agents.session import Invoker, Session, fill, request_body
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace


@asynccontextmanager
async def open_http_agent(url: str, settings: AgentSettings, read: DocumentReader) -> AsyncIterator[Invoker]:
    async with open_client(url, has_key=bool(settings.headers)) as client:
        yield partial(_invoke, client, url, settings, read)


async def _invoke(
    client: aiohttp.ClientSession, url: str, settings: AgentSettings, read: DocumentReader, session: Session
) -> Trace:
    try:
        with connection_faults("the connection to the agent failed"):
            async with asyncio.timeout(settings.timeout_s):
                trace = await _post(client, url, settings, read, session)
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
