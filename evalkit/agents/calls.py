"""Calls to an agent or a judge, made within limits on concurrency, time, retries and spend."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evalkit.records.errors import SpendCapReached, Unavailable

T = TypeVar("T")

TRIES = 7
TRIES_DURING_OUTAGE = 3
TRIES_WHEN_THROTTLED = 30
FIRST_WAIT_S = 0.2
LONGEST_WAIT_S = 4.0
LONGEST_RETRY_AFTER_S = 120.0
PATIENCE_S = 15.0
PATIENCE_WITH_A_QUOTA_S = 75.0
LOST_CALLS_WHEN_DOWN = 50
LOST_CALLS_AFTER_PATIENCE = 3
HUNG_CALLS_WHEN_DOWN = 3
LAST_CHANCE = 0.2  # of one timeout

# Its own generator, so that jitter never disturbs a seed that the user has set.
_jitter = random.Random()


class Rejected(Unavailable):
    """The service will never take this one request, though it may take others."""


class Budget:
    """A run's spend cap. Calls already in flight when it is reached still finish."""

    def __init__(self, max_usd: float | None = None, max_calls: int | None = None) -> None:
        self.max_usd, self.max_calls = max_usd, max_calls
        self.usd = 0.0
        self.calls = 0

    def start_call(self) -> None:
        if self.max_calls is not None and self.calls >= self.max_calls:
            raise SpendCapReached(f"The spend cap of {self.max_calls} calls (run.max_calls) was reached.")
        if self.max_usd is not None and round(self.usd, 9) >= self.max_usd:
            raise SpendCapReached(f"The spend cap of ${self.max_usd:g} (run.max_usd) was reached at ${self.usd:.4g}.")
        self.calls += 1

    def spend(self, usd: float | None) -> None:
        self.usd += usd or 0.0


class Caller:
    """The way to one service, which tries each call again after a fault that can pass.

    A call keeps its place while it waits to try again, so an outage meets `concurrency` calls and not the whole queue.
    """

    def __init__(self, *, concurrency: int, budget: Budget, timeout_s: float | None = None) -> None:
        self._places = asyncio.Semaphore(concurrency)
        self._window = _Window(concurrency)
        self._budget = budget
        self._timeouts = None if timeout_s is None else _Timeouts(timeout_s)
        self._failing_since: float | None = None
        self._has_answered = False
        self._lost_in_a_row = 0
        self._stopped: str | None = None

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try `attempt` until it stops raising `Unavailable`, within bounds."""
        async with self._places:
            faults: list[Unavailable] = []
            while not self._stopped:
                try:
                    return await self._try(attempt)
                except Unavailable as fault:
                    faults.append(fault)
                if not self._may_retry(faults):
                    raise self._give_up(faults)
                await asyncio.sleep(_wait_s(faults))
            raise Unavailable(self._stopped, retry=False)

    async def _try(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self._window.enter()
        try:
            if self._stopped:
                raise Unavailable(self._stopped, retry=False)
            self._budget.start_call()
            result = await (self._timeouts.run(attempt) if self._timeouts else attempt())
        except Unavailable as fault:
            self._failing_since = self._failing_since or time.monotonic()
            if fault.throttled:
                self._window.narrow()
            raise
        else:
            self._failing_since, self._lost_in_a_row, self._has_answered = None, 0, True
            self._window.widen()
            return result
        finally:
            self._window.leave()

    def _out_of_patience(self, fault: Unavailable) -> bool:
        """A service that answered and now throttles has most likely met a quota that refills within the minute."""
        patience_s = PATIENCE_WITH_A_QUOTA_S if fault.throttled and self._has_answered else PATIENCE_S
        return self._failing_since is not None and time.monotonic() - self._failing_since > patience_s

    def _may_retry(self, faults: list[Unavailable]) -> bool:
        if _stops_everything(faults[-1]) or isinstance(faults[-1], Rejected):
            return False
        if self._lost_in_a_row or self._out_of_patience(faults[-1]):
            return len(faults) < TRIES_DURING_OUTAGE
        return sum(not fault.throttled for fault in faults) < TRIES and len(faults) < TRIES_WHEN_THROTTLED

    def _give_up(self, faults: list[Unavailable]) -> Unavailable:
        fault = faults[-1]
        message = str(fault) or "unavailable"
        if _asks_too_long_a_wait(fault):
            message += f" (asked to wait {fault.retry_after_s:.0f} s)"
        self._lost_in_a_row += 1
        proof_of_outage = LOST_CALLS_AFTER_PATIENCE if self._out_of_patience(fault) else LOST_CALLS_WHEN_DOWN
        if _stops_everything(fault) or self._lost_in_a_row >= proof_of_outage:
            self._stopped = self._stopped or message
        return Unavailable(message, retry=False)


class _Window:
    """How many calls may be in flight: one fewer for each 429, one more for two windows of successes."""

    def __init__(self, widest: int) -> None:
        self._widest = widest
        self._width = float(widest)
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def enter(self) -> None:
        while self._in_flight >= int(self._width):
            self._waiting.append(asyncio.get_running_loop().create_future())
            await self._waiting[-1]
        self._in_flight += 1

    def leave(self) -> None:
        self._in_flight -= 1
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)

    def narrow(self) -> None:
        self._width = max(1, min(self._width, self._in_flight) - 1)

    def widen(self) -> None:
        self._width = min(self._widest, self._width + 0.5 / self._width)


class _Timeouts:
    """The time limit of each call, which is cut short when the service has gone silent.

    A service is silent when a call timed out and nothing came back meanwhile, provided that it has never answered or
    that several calls hang. It then has one last chance, so that a dead one costs little more than one timeout.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._answered_at = -math.inf
        self._last_chance_ends = math.inf

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        now = asyncio.get_running_loop().time
        started = now()
        limit = asyncio.timeout_at(min(started + self._timeout_s, self._last_chance_ends))
        self._deadlines[limit] = started + self._timeout_s
        try:
            async with limit:
                return await attempt()
        except TimeoutError:
            if not limit.expired():
                raise
            is_down = limit.when() == self._last_chance_ends
            is_telling = self._answered_at == -math.inf or len(self._deadlines) >= HUNG_CALLS_WHEN_DOWN
            if self._answered_at < started and is_telling:
                self._end_all_by(min(self._last_chance_ends, now() + LAST_CHANCE * self._timeout_s))
            raise Unavailable(f"no answer within {self._timeout_s:g} s", retry=not is_down) from None
        finally:
            del self._deadlines[limit]
            if not limit.expired():
                self._answered_at = now()
                self._end_all_by(math.inf)

    def _end_all_by(self, moment: float) -> None:
        if moment != self._last_chance_ends:
            self._last_chance_ends = moment
            for limit, deadline in self._deadlines.items():
                if not limit.expired():
                    limit.reschedule(min(deadline, moment))


def _asks_too_long_a_wait(fault: Unavailable) -> bool:
    return (fault.retry_after_s or 0) > LONGEST_RETRY_AFTER_S


def _stops_everything(fault: Unavailable) -> bool:
    return not fault.retry or _asks_too_long_a_wait(fault)


def _wait_s(faults: list[Unavailable]) -> float:
    backoff = min(LONGEST_WAIT_S, FIRST_WAIT_S * 2.0 ** (len(faults) - 1)) * _jitter.uniform(0.5, 1)
    return max(backoff, faults[-1].retry_after_s or 0)
