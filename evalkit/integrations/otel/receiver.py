"""An OTLP/HTTP server on loopback, which receives traces and logs in protobuf or JSON."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from socket import create_server, socket
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from evalkit.agents.event_loop import in_thread
from evalkit.integrations.otel.inbox import Inbox
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.errors import EvalkitError, InputError
from evalkit.store.parsing import parse_json

MAX_BODY_BYTES = 64 * 2**20
PROTOBUF = "application/x-protobuf"
JSON = "application/json"


@asynccontextmanager
async def open_receiver(inbox: Inbox, port: int) -> AsyncIterator[str]:
    """Yields its base URL. What is posted under `URL/SESSION_ID/` belongs to that session.

    It has a thread of its own: an async agent that flushes its exporter blocks our loop until it is answered.
    """
    try:
        listener = create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise EvalkitError(
            f"cannot receive spans on port {port}: {error.strerror}; stop what uses it, or change [agent.spans] port"
        ) from None
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    stop: Future[None] = Future()
    receiver = _Receiver(inbox, asyncio.get_running_loop())
    thread = threading.Thread(target=asyncio.run, args=(receiver.serve(listener, stop),), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        stop.set_result(None)
        await in_thread(thread.join)


class _Receiver:
    """The handler of an exporter's requests."""

    def __init__(self, inbox: Inbox, inbox_loop: asyncio.AbstractEventLoop) -> None:
        self._inbox = inbox
        self._inbox_loop = inbox_loop

    async def serve(self, listener: socket, stop: Future[None]) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for prefix in ("", "/{session}"):
            app.router.add_post(prefix + "/v1/{signal:traces|logs|metrics}", self._export)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(stop)
        await runner.cleanup()

    async def _export(self, request: web.Request) -> web.Response:
        signal, kind = request.match_info["signal"], request.content_type
        if kind not in (PROTOBUF, JSON):
            return self._refuse(415, f"send {PROTOBUF} or {JSON}", JSON)
        try:
            body = await request.read()
            spans = spans_from(_decode(body, signal, kind)) if body and signal != "metrics" else []
        except web.HTTPRequestEntityTooLarge:
            return self._refuse(413, "the request is too large", kind)
        except (DecodeError, InputError, UnicodeDecodeError, web.RequestPayloadError):
            return self._refuse(400, "the request is not OTLP", kind)
        self._inbox_loop.call_soon_threadsafe(self._inbox.deliver, spans, request.match_info.get("session", ""))
        return web.Response(body=b"{}" if kind == JSON else b"", content_type=kind)

    def _refuse(self, status: int, message: str, kind: str) -> web.Response:
        """The body is a google.rpc.Status. In protobuf that is field 2, a length and the short text."""
        self._inbox.unreadable += 1
        if kind == JSON:
            return web.json_response({"message": message}, status=status)
        return web.Response(body=bytes([0x12, len(message)]) + message.encode(), status=status, content_type=kind)


def _decode(body: bytes, signal: str, kind: str) -> Any:
    if kind == JSON:
        return parse_json(body.decode())
    message = ExportTraceServiceRequest if signal == "traces" else ExportLogsServiceRequest
    return MessageToDict(message.FromString(body))
