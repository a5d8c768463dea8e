"""The spans and log records of AgentCore sessions, from CloudWatch Logs Insights."""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evalkit.integrations.aws.client import AwsError, call_aws
from evalkit.integrations.otel.spans import Span, spans_from
from evalkit.records.errors import Unavailable

SHARED_GROUP = "aws/spans"
CLOCK_SKEW_S = 300
SESSIONS_A_QUERY = 50
MAX_ROWS = 100_000


class SessionLogs:
    """Draws that wait at the same time share their queries, which AWS bills for and limits."""

    def __init__(self, client: Any, runtime_group: str, poll_s: float) -> None:
        self.groups = (SHARED_GROUP, runtime_group)
        self._client = client
        self._poll_s = poll_s
        self._started: dict[str, float] = {}
        self._turn = asyncio.Lock()
        self._read_at = -math.inf
        self._found: dict[str, list[Span]] | Unavailable = {}

    @contextmanager
    def watching(self, session_id: str, started: float) -> Iterator[None]:
        self._started[session_id] = started
        try:
            yield
        finally:
            del self._started[session_id]

    async def next_read(self, session_id: str) -> list[Span]:
        """All that has arrived for a watched session. Two calls never get the same reading."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._read_at < asked_at:
                await asyncio.sleep(max(0, self._read_at + self._poll_s - time.monotonic()))
                try:
                    self._found = await self._read(dict(self._started))
                except Unavailable as fault:
                    self._found = fault
                self._read_at = time.monotonic()
        if isinstance(self._found, Unavailable):
            raise self._found
        return self._found.get(session_id, [])

    async def check_access(self) -> None:
        """Find out that the logs may not be read before any draw is paid for."""
        try:
            await self._read({"none": time.time()})
        except Unavailable as fault:
            if not fault.retry:
                raise

    async def _read(self, started: dict[str, float]) -> dict[str, list[Span]]:
        found = defaultdict(list)
        sessions = list(started)
        for first in range(0, len(sessions), SESSIONS_A_QUERY):
            for group in self.groups:
                rows = await self._query(group, sessions[first : first + SESSIONS_A_QUERY], min(started.values()))
                for span in spans_from(rows):
                    found[str(span.attributes.get("session.id"))].append(span)
        return found

    async def _query(self, group: str, sessions: list[str], since: float) -> list[Any]:
        query = (
            f"fields @message | filter attributes.session.id in {json.dumps(sessions)}"
            " and ispresent(scope.name) and ispresent(traceId) and ispresent(spanId)"
        )
        window = {"startTime": int(since - CLOCK_SKEW_S), "endTime": int(time.time() + CLOCK_SKEW_S)}
        try:
            started = await call_aws(
                self._client.start_query, logGroupName=group, queryString=query, limit=MAX_ROWS, **window
            )
        except AwsError as error:
            # Which of the two groups exists depends on how the runtime delivers its spans.
            if error.is_not_found:
                return []
            raise
        rows = await self._results(started["queryId"])
        if len(rows) >= MAX_ROWS:
            raise Unavailable(f"the sessions have more than {MAX_ROWS:,} records; lower [run] concurrency", retry=False)
        return rows

    async def _results(self, query_id: str) -> list[Any]:
        while True:
            page = await call_aws(self._client.get_query_results, queryId=query_id)
            if page["status"] not in ("Scheduled", "Running"):
                break
            await asyncio.sleep(self._poll_s / 10)
        if page["status"] != "Complete":
            raise Unavailable(f"the CloudWatch query ended as {page['status']}")
        rows: list[Any] = page["results"]
        while token := page.get("nextToken"):
            page = await call_aws(self._client.get_query_results, queryId=query_id, nextToken=token)
            rows += page["results"]
        return rows
