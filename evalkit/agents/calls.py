"""Concurrency, timeouts, retries and the spend cap, for agents and judges alike."""

import asyncio
import atexit
import contextvars
import math
import os
import random
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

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

_OUT_OF_CREDIT = (
    "insufficient_quota",
    "billing_hard_limit_reached",
    "credit_balance_exhausted",
    "credit balance is too low",
    "spend_limit_exceeded",
    "usage_limit_exceeded",
)

# By process id, because a forked child inherits neither its parent's threads nor the right to use its loops.
_idle_loops: defaultdict[int, list[asyncio.AbstractEventLoop]] = defaultdict(list)
_idle_threads: defaultdict[int, list[SimpleQueue[Callable[[], None]]]] = defaultdict(list)
# Its own generator, so that jitter never disturbs a seed that the user has set.
_jitter = random.Random()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it to its end, from a script or from inside a running loop.

    Ctrl-C, SIGTERM or SIGHUP cancels it, lets its `finally` blocks finish, and raises `KeyboardInterrupt`.
    """
    # Loops are kept, because an agent's module-level client or lock is bound to the loop it first ran on.
    idle = _idle_loops[os.getpid()]
    try:
        loop = idle.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with _cancelled_by_signals(task):
        if _inside_a_loop():
            thread = threading.Thread(target=contextvars.copy_context().run, args=(_drive, task), daemon=True)
            thread.start()
            thread.join()
        else:
            _drive(task)
        idle.append(loop)
    return task.result()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Call it on a daemon thread. One that hangs keeps its thread, and nothing waits for it."""
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
    idle = _idle_threads[os.getpid()]
    try:
        jobs = idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="evalkit", daemon=True).start()

    def deliver(value: T | None, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((value, error))

    def job() -> None:
        value, error = None, None
        try:
            value = context.run(function, *args)
        except BaseException as raised:
            error = raised
        idle.append(jobs)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, value, error)

    jobs.put(job)
    value: T
    value, error = await outcome
    if error is not None:
        raise error
    return value


async def finish_all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Their results in order. If one raises, the others still finish first: they are already paid for."""
    results = []
    for result in await asyncio.gather(*awaitables, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def http_fault(status: int, message: str, headers: Mapping[str, str] | None = None) -> Unavailable | None:
    """What an HTTP status says about the service, or None if the fault lies with the request."""
    if status in (401, 402, 403) or (status in (400, 429) and any(code in message for code in _OUT_OF_CREDIT)):
        return Unavailable(message, retry=False)
    if status in (408, 409, 424, 429) or status >= 500:
        return Unavailable(message, throttled=status == 429, retry_after_s=_retry_after_s(headers or {}))
    return None


class Rejected(Unavailable):
    """The service will never take this one request, though it may take others."""


class Budget:
    """The spend cap. Calls already in flight when it is reached still finish."""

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
    """Makes the calls to one service.

    A call keeps its place while it waits to try again, so an outage meets `concurrency` calls and not the whole queue.
    """

    def __init__(self, *, concurrency: int, budget: Budget, timeout_s: float | None = None) -> None:
        self._places = asyncio.Semaphore(concurrency)
        self._window = _Window(concurrency)
        self._budget = budget
        self._timeout_s = timeout_s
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
            result = await (attempt() if self._timeout_s is None else _within(self._timeout_s, attempt))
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
    """How many requests may be in flight: one fewer for each 429, one more for each two windows of successes."""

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


async def _within(timeout_s: float, attempt: Callable[[], Awaitable[T]]) -> T:
    try:
        async with asyncio.timeout(timeout_s) as limit:
            return await attempt()
    except TimeoutError:
        if limit.expired():
            raise Unavailable(f"no answer within {timeout_s:g} s") from None
        raise


def _asks_too_long_a_wait(fault: Unavailable) -> bool:
    return (fault.retry_after_s or 0) > LONGEST_RETRY_AFTER_S


def _stops_everything(fault: Unavailable) -> bool:
    return not fault.retry or _asks_too_long_a_wait(fault)


def _wait_s(faults: list[Unavailable]) -> float:
    backoff = min(LONGEST_WAIT_S, FIRST_WAIT_S * 2.0 ** (len(faults) - 1)) * _jitter.uniform(0.5, 1)
    return max(backoff, faults[-1].retry_after_s or 0)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    values = {name.lower(): value for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(values[name]) / per_second):
                return seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(values["retry-after"]).timestamp() - time.time()
    return None


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _SecondInterrupt(KeyboardInterrupt):
    pass


def _drive(task: asyncio.Task[Any]) -> None:
    """Run the task, then cancel and await whatever it left behind."""
    loop = task.get_loop()
    while not task.done():
        try:
            loop.run_until_complete(asyncio.wait([task]))
        except _SecondInterrupt:
            raise
        except (SystemExit, KeyboardInterrupt):
            pass  # raised in a task, these leave through the loop and also reach whoever awaits that task
    if left := asyncio.all_tasks(loop):
        for other in left:
            other.cancel()
        loop.run_until_complete(asyncio.wait(left))


@contextmanager
def _cancelled_by_signals(task: asyncio.Task[Any]) -> Iterator[None]:
    """A second Ctrl-C stops at once. A later SIGTERM does not: CI sends one while teardown is still running."""
    interrupted = False

    def interrupt(number: int, _frame: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif number == signal.SIGINT:
            raise _SecondInterrupt

    previous = {number: signal.signal(number, interrupt) for number in _stop_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if interrupted:
        raise KeyboardInterrupt


def _stop_signals() -> list[signal.Signals]:
    """Only the main thread can handle any, and under nohup a closed terminal must not stop the run."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _work(jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()


@atexit.register
def _close_idle_loops() -> None:
    for loop in _idle_loops[os.getpid()]:
        loop.close()
