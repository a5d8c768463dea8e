"""Polling with a cap, and the minutes that it adds to a run's cost."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

FIRST_PAUSE_S = 0.05


class Clock:
    """Wall time from deploy to teardown, and wall time spent polling. `None` means that there was none."""

    def __init__(self) -> None:
        self.runtime_minutes: float | None = None
        self.polling_minutes: float | None = None
        self._polls = 0
        self._polling_since = 0.0

    async def poll(self, probe: Callable[[], Awaitable[T | None]], *, cap_s: float, every_s: float) -> T | None:
        """The first value of `probe` that is not None, or None after `cap_s`. Pauses grow to `every_s`."""
        pause = min(FIRST_PAUSE_S, every_s)
        with self._polling():
            try:
                async with asyncio.timeout(cap_s) as cap:
                    while (found := await probe()) is None:
                        await asyncio.sleep(pause)
                        pause = min(pause * 2, every_s)
                    return found
            except TimeoutError:
                if not cap.expired():
                    raise
                return None

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.runtime_minutes = (time.monotonic() - started) / 60

    @contextmanager
    def _polling(self) -> Iterator[None]:
        """Polls that overlap count once: eight draws waiting together for a minute cost one CI minute."""
        if not self._polls:
            self._polling_since = time.monotonic()
        self._polls += 1
        try:
            yield
        finally:
            self._polls -= 1
            if not self._polls:
                self.polling_minutes = (self.polling_minutes or 0) + (time.monotonic() - self._polling_since) / 60
