"""The proxy is an HTTP server on loopback that ties each model call to its draw, and forwards or replays it."""

import asyncio
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from socket import create_server, socket
from typing import Self

import aiohttp
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from evalkit.agents.http_client import connection_faults, open_client
from evalkit.agents.session import Invoker, Session
from evalkit.integrations.proxy.calls import Call, outage_among, seconds_waited, with_calls
from evalkit.integrations.proxy.credentials import Credentials
from evalkit.integrations.proxy.tape import Replaying, Tape
from evalkit.integrations.proxy.upstreams import PLACEHOLDER_KEY, find_upstreams, placeholder_keys
from evalkit.records.errors import Unavailable
from evalkit.records.run import Finding
from evalkit.records.trace import Trace
from evalkit.records.wording import counted
from evalkit.store.redaction import current_redactor
from evalkit.store.secrets import is_secret_name

# The lane of processes that serve several draws at once, whose calls must name their draw in a header.
SHARED = "shared"

# In place of a replayed draw's tape once it has ended, since what it sends too late must still be refused.
_REPLAYED = Tape()
_ID_HEADERS = ("X-Session-Id", "traceparent", "baggage")
_SESSION_ID = re.compile(r"[0-9a-f]{32}")
_RETRY_AFTER = re.compile("retry-after", re.IGNORECASE)
_FOR_ONE_HOP = re.compile(
    r"host|connection|keep-alive|transfer-encoding|content-length|te|trailer|upgrade|expect|proxy-.*|accept-encoding",
    re.IGNORECASE,
)


class Proxy:
    """The server. It answers `/TOKEN/LANE/VARIABLE/...` from a thread of its own, until its block ends.

    A lane is the address of one draw, or of one worker and so of the draw that the worker is making. The token is
    random, and a request goes only to where its variable pointed, so nobody else can use this as a relay.

    Args:
        variables: The environment that the agent would have without it.

    Attributes:
        model_calls: How many calls to a model it has forwarded.
        is_replaying: While this is true, a call that names no draw is refused.
        tapes: Each draw's tape by its session id. One that is put here beforehand is used in place of a live one.
        finished: Is told of each live draw as it ends.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.upstreams = find_upstreams(variables)
        self._keys = {name: value for name, value in variables.items() if is_secret_name(name)}
        self._redactor = current_redactor()
        self.model_calls = 0
        self.is_replaying = False
        self.tapes: dict[str, Tape] = {}
        self.finished: Callable[[Session, Tape], None] = lambda session, tape: None
        direct = ",".join(filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), "127.0.0.1"]))
        self._env = {} if direct.startswith("*,") else {"NO_PROXY": direct, "no_proxy": direct}
        self._token = secrets.token_hex(16)
        self._worker_lanes: dict[object, str] = {}
        self._lanes: dict[str, Tape | None] = {}
        self._untied = self._tied = self._answered_turns = 0
        self._stop: Future[None] = Future()

    def __enter__(self) -> Self:
        listener = create_server(("127.0.0.1", 0), backlog=1024)
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/{self._token}"
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(listener),), name="evalkit", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    def env(self, lane: str = SHARED) -> dict[str, str]:
        """The variables that send a process's calls down this lane."""
        return self._env | {name: f"{self._url}/{lane}/{name}" for name in self.upstreams}

    def worker_env(self, worker: object) -> dict[str, str]:
        """A worker's client is built at import, so its address must outlast a draw."""
        return self.env(self._worker_lanes.setdefault(worker, f"worker-{secrets.token_hex(4)}"))

    def shared_env(self, worker: object) -> dict[str, str]:
        return self.env()

    def stand_in_for_keys(self, variables: Collection[str]) -> None:
        """Give processes that start from now on a placeholder for each key of these upstreams that is not set."""
        self._env |= placeholder_keys(self.upstreams, variables)

    @contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        """Tie to this draw all that its agent, its fixture and its checks send."""
        tape = self._lanes[session.trace_id] = self.tapes.setdefault(session.id, Tape())
        if lane := self._worker_lanes.get(session.host):
            self._lanes[lane] = tape
        session.added_env.update(self.env(session.trace_id))
        try:
            yield
        finally:
            del self.tapes[session.id]
            for name in filter(None, [session.trace_id, lane]):
                self._lanes[name] = _REPLAYED if isinstance(tape, Replaying) else None
            if not isinstance(tape, Replaying):
                self.finished(session, tape)

    async def turn(self, invoke: Invoker, session: Session) -> Trace:
        """One turn's reply with what its calls show. An outage among them outranks whatever the agent made of it."""
        tape = self.tapes[session.id]
        before, started = len(tape.calls), time.monotonic()
        try:
            reply = await invoke(session)
        except Unavailable as guess:
            raise outage_among(tape.calls[before:], time.monotonic() - started) or guess from None
        calls, timed_out = tape.calls[before:], (reply.error or "").startswith("timed out")
        if isinstance(tape, Replaying):  # Its checks on latency must see the time that the model took.
            reply = replace(reply, latency_s=(reply.latency_s or time.monotonic() - started) + seconds_waited(calls))
        elif fault := outage_among(calls, time.monotonic() - started, timed_out=timed_out):
            raise fault
        self._answered_turns += reply.error is None
        return with_calls(reply, [call for call in calls if not call.outage()], are_all=tape.has_all)

    def warnings(self) -> Iterator[Finding]:
        if self._untied:
            yield Finding(
                code="proxy_calls_untied",
                level="warning",
                message=f"{counted(self._untied, 'model call')} named no draw, so the draws that were under way show "
                "no usage and cannot be replayed.",
                remedy="An agent that makes several draws at once must send each one's session id to its model, in "
                "the header X-Session-Id, or pass on the traceparent that it gets.",
            )
        elif self._answered_turns and not self._tied:
            yield Finding(
                code="proxy_unused",
                level="warning",
                message="The agent made no call through the proxy, so none was seen and none can be replayed.",
                remedy="Let its client read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or remove [agent.proxy].",
            )

    async def _serve(self, listener: socket) -> None:
        async with AsyncExitStack() as stack:
            self._clients = {
                name: await stack.enter_async_context(open_client(upstream.url, has_key=True))
                for name, upstream in self.upstreams.items()
            }
            server = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
            await asyncio.wrap_future(self._stop)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        target, _, query = request.raw_path.partition("?")
        _, token, lane, variable, *path = [*target.split("/"), *[""] * (3 - target.count("/"))]
        is_ours = secrets.compare_digest(token.encode(errors="replace"), self._token.encode())
        if not is_ours or variable not in self.upstreams or ".." in request.path.split("/"):
            return _refusal(404, "this is no address of evalkit's proxy")
        if "websocket" in request.headers.get("Upgrade", "").lower():
            return _refusal(426, "evalkit's proxy carries no WebSocket; use HTTP")
        body = await request.content.read()
        url = self.upstreams[variable].address("/".join(["", *path]), query)
        call = Call.of(variable, request.method, url, request.headers, body, taken := Credentials(list(self.tapes)))
        call.credentials = taken.sources(self._keys)
        for secret in taken.secrets:
            self._redactor.learn({"SECRET": secret})
        tape = self._tape_of(lane, request.headers, call)
        if isinstance(tape, Replaying) and (old := await tape.play(call)):
            if self._lost_a_credential(old, call):
                tape.doubt = "the credential that is sent"
            return web.Response(status=old.status, body=bytes(old.reply), headers={"Content-Type": old.content_type})
        if isinstance(tape, Replaying) or tape is _REPLAYED or (tape is None and lane == SHARED and self.is_replaying):
            return _refusal(400, "evalkit is replaying, and has no recording of this request")
        if tape:
            tape.calls.append(call)
        try:
            return await self._forward(request, url, body, call)
        finally:
            call.ended = time.monotonic()

    def _lost_a_credential(self, old: Call, call: Call) -> bool:
        """A key that is set must still be sent. Where none is, as in a fork, nothing can be asked."""
        for place, names in old.credentials.items():
            if are_set := self._keys.keys() & names:
                if are_set.isdisjoint(call.credentials.get(place, [])):
                    return True
            elif self.upstreams[call.variable].has_key and place not in call.credentials:
                return True
        return False

    def _tape_of(self, lane: str, headers: Mapping[str, str], call: Call) -> Tape | None:
        """A worker between draws is importing the agent, so only a shared process's call can be some unknown draw's."""
        told = " ".join(
            headers.get(name, "").replace("-", " " if name == "traceparent" else "") for name in _ID_HEADERS
        )
        names = _SESSION_ID.findall(told) if lane == SHARED else [lane]
        tape = next(filter(None, map(self._lanes.get, names)), None)
        self._tied += tape is not None
        if tape is None and lane == SHARED and call.is_to_a_model and (under_way := list(self.tapes.values())):
            self._untied += 1
            for each in under_way:
                each.add_untied()
        return tape

    async def _forward(self, request: web.BaseRequest, url: str, body: bytes, call: Call) -> web.StreamResponse:
        upstream = self.upstreams[call.variable]
        if upstream.is_providers_own and any(PLACEHOLDER_KEY in value for value in request.headers.values()):
            message = f"this change needs the model, and there is no key; set {upstream.provider.keys[0]}"
            call.broken = Unavailable(message, retry=False)
            return _refusal(401, message)
        self.model_calls += call.is_to_a_model
        response = web.StreamResponse()
        send = partial(self._clients[call.variable].request, call.method, URL(url, encoded=True), allow_redirects=False)
        try:
            with connection_faults("the connection to the model's provider failed"):
                async with send(data=body or None, headers=_passed_on(request.headers)) as reply:
                    call.status, call.content_type = reply.status, reply.headers.get("Content-Type", "")
                    response.set_status(reply.status)
                    response.headers.extend(_passed_on(reply.headers))
                    response.headers.popall("Content-Encoding", None)
                    call.retry_after = {
                        name: value for name, value in reply.headers.items() if _RETRY_AFTER.match(name)
                    }
                    await _relay(reply, call, request, response)
        except Unavailable as fault:
            call.broken = fault
            if not response.prepared:
                return _refusal(502, str(fault))
            if request.transport:  # A clean end would make half a reply look whole.
                request.transport.abort()
        return response


async def _relay(
    reply: aiohttp.ClientResponse, call: Call, request: web.BaseRequest, response: web.StreamResponse
) -> None:
    """Each piece is noted before it is passed on, so a draw cannot end before its tape has what it read."""
    with suppress(ConnectionError):
        await response.prepare(request)
    async for piece in reply.content.iter_any():
        call.reply += piece
        call.is_whole, call.heard = reply.content.at_eof(), time.monotonic()
        try:
            await response.write(piece)
        except ConnectionError:  # The agent hung up, which is no fault of the provider's.
            return
    call.is_whole = True


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if not _FOR_ONE_HOP.fullmatch(name)]


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"type": "error", "error": {"type": "evalkit_proxy", "message": message}}, status=status)
