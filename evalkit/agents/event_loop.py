"""The event loop's plumbing: running a coroutine from plain code, and plain code from a coroutine."""

import asyncio
import atexit
import contextvars
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# By process id, because a forked child inherits neither its parent's threads nor the right to use its loops.
_idle_loops: defaultdict[int, list[asyncio.AbstractEventLoop]] = defaultdict(list)
_idle_threads: defaultdict[int, list[SimpleQueue[Callable[[], None]]]] = defaultdict(list)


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


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _SecondInterrupt(KeyboardInterrupt):
    """The user interrupted again, and will not wait for the run to wind down."""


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
