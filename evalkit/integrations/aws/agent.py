"""An agent on an Amazon Bedrock AgentCore runtime: one session a draw, and its tool calls from CloudWatch."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from evalkit.agents.event_loop import in_thread
from evalkit.agents.http import TOO_LARGE, trace_from_body
from evalkit.agents.outages import http_fault
from evalkit.agents.process import MAX_OUTPUT_BYTES
from evalkit.agents.replies import timed_out
from evalkit.agents.session import Clock, Invoker, Session, expand_variables, fill, request_body, unset_variables
from evalkit.integrations.aws.client import AwsError, aws_client, aws_errors, aws_problems, call_aws
from evalkit.integrations.aws.runtimes import CONTROL_PLANE, REFERENCE, ready_runtime, region_of
from evalkit.integrations.aws.spans import SessionLogs, SpanWaiter
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentCoreSettings, AgentSettings
from evalkit.records.trace import Trace
from evalkit.store.parsing import raise_problems

TABLE = "[agent.agentcore]"
SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
CONTAINER_STATUS = re.compile(r"\((\d{3})\) from runtime")
STOP_TIMEOUT_S = 5


def check_agentcore(settings: AgentSettings) -> None:
    raise_problems(list(_problems(settings, settings.agentcore)) if settings.agentcore else [])


@asynccontextmanager
async def open_agentcore(settings: AgentSettings, table: AgentCoreSettings, clock: Clock) -> AsyncIterator[Invoker]:
    """Waits until the runtime is ready. `table` is the settings' `agentcore`."""
    with ExitStack() as stack:

        def client(service: str, **config: Any) -> Any:
            return stack.enter_context(closing(aws_client(service, region_of(table), **config)))

        described = await ready_runtime(client(CONTROL_PLANE), table, clock, cap_s=settings.ready_timeout_s)
        waiter = None
        if table.span_wait_s:
            group = f"/aws/bedrock-agentcore/runtimes/{described['agentRuntimeId']}-{table.endpoint}"
            logs = SessionLogs(client("logs"), group, table.poll_s)
            await logs.check_access()
            waiter = SpanWaiter(logs, clock, table.span_wait_s)
        if "authorizerConfiguration" in described and not settings.has_authorization:
            message = 'the runtime takes a bearer token; set [agent] headers = { Authorization = "Bearer ${TOKEN}" }'
            raise Unavailable(message, retry=False)
        data_plane = client("bedrock-agentcore", timeout_s=settings.timeout_s + 1, **_signing(settings))
        runtime = _Runtime(data_plane, settings, described["agentRuntimeArn"], table.endpoint)
        yield partial(_draw, runtime, waiter)


async def _draw(runtime: "_Runtime", waiter: SpanWaiter | None, session: Session) -> Trace:
    if not session.turn:
        # No sooner than the end of the draw, since the agent's memory and its last spans are in the container.
        session.cleanup.push_async_callback(runtime.stop, session)
    started = time.time()

    def timed(trace: Trace) -> Trace:
        return replace(trace, session_id=session.id, latency_s=time.time() - started)

    try:
        reply = timed(await runtime.invoke(session))
    except AwsError as error:
        # A 424 that names no status of the container's is a runtime that was not up.
        answered = CONTAINER_STATUS.search(str(error)) if error.status == 424 else None
        # A container answers 500 whenever the agent raises.
        if not answered or (answered[1] != "500" and http_fault(int(answered[1]), str(error))):
            raise
        crash = timed(Trace(error=f"the agent's container answered HTTP {answered[1]}: {error}"))
        return await waiter.explained(crash, session, started) if waiter and answered[1] == "500" else crash
    else:
        return await waiter.completed(reply, session, started) if waiter and not reply.error else reply


class _Runtime:
    """The deployed agent, on which each draw runs as a session."""

    def __init__(self, client: Any, settings: AgentSettings, arn: str, endpoint: str) -> None:
        self._client, self._settings = client, settings
        self._address = {"agentRuntimeArn": arn, "qualifier": endpoint}
        client.meta.events.register("before-sign", self._add_headers)

    async def invoke(self, session: Session) -> Trace:
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                return await in_thread(self._invoke, session)
        except TimeoutError:
            return timed_out(self._settings.timeout_s)

    async def stop(self, session: Session) -> None:
        """An idle session is billed until it expires. Failing to end it sooner is no fault of the draw."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                await call_aws(self._client.stop_runtime_session, runtimeSessionId=session.id, **self._address)

    def _invoke(self, session: Session) -> Trace:
        body = bytearray()
        with aws_errors():
            reply = self._client.invoke_agent_runtime(
                runtimeSessionId=session.id,
                traceParent=session.traceparent,
                contentType="application/json",
                payload=json.dumps(request_body(self._settings, session)),
                **self._address,
            )
            with closing(reply["response"]) as stream:
                for chunk in stream:
                    body += chunk
                    if len(body) > MAX_OUTPUT_BYTES:
                        return TOO_LARGE
        return trace_from_body(bytes(body), reply.get("contentType", ""), self._settings, trace_from_documents)

    def _add_headers(self, request: Any, **_: object) -> None:
        for name, value in fill(self._settings.headers, {"session_id": request.headers[SESSION_HEADER]}).items():
            del request.headers[name]
            request.headers[name] = value


def _signing(settings: AgentSettings) -> dict[str, Any]:
    """A request carries a bearer token or an IAM signature, never both."""
    from botocore import UNSIGNED

    return {"signature_version": UNSIGNED} if settings.has_authorization else {}


def _problems(settings: AgentSettings, table: AgentCoreSettings) -> Iterator[str]:
    if unset := unset_variables(table.runtime):
        yield f"{TABLE} runtime uses ${{{unset[0]}}}, but that environment variable is not set; set it"
    elif not REFERENCE.fullmatch(runtime := expand_variables(table.runtime)):
        yield (
            f'{TABLE} runtime "{runtime}" is not a name, an id or an ARN; '
            "a name has up to 48 letters, digits and underscores, and no hyphens"
        )
    if 0 < table.span_wait_s <= 2 * table.poll_s:
        yield f"{TABLE} span_wait_s leaves no time to read the spans twice; raise it, or lower poll_s"
    if settings.spans:
        yield f"AgentCore spans come from CloudWatch; remove [agent.spans], and set span_wait_s in {TABLE}"
    yield from aws_problems(region_of(table), TABLE)
