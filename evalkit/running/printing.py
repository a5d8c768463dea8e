"""What an agent, judge or check prints while it runs in our process."""

import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from evalkit.running.notebook import is_headless
from evalkit.store.redaction import redact
from evalkit.views.text import log_line


@contextmanager
def guarded_prints() -> Iterator[None]:
    """Pass it on redacted and harmless: to the terminal, and not into the notebook, unless someone is watching that."""
    is_watched = not is_headless()
    guard = _Guard(sys.stdout if is_watched else sys.__stderr__ or sys.stderr)
    stream = io.TextIOWrapper(guard, encoding="utf-8", errors="replace", write_through=True)
    try:
        # In JupyterLab, stderr carries the progress bar, which has no whole lines to wait for.
        with redirect_stdout(stream), redirect_stderr(sys.stderr if is_watched else stream):
            yield
    finally:
        guard.end_line()


class _Guard(io.RawIOBase):
    """Waits for the end of a line, because half a secret cannot be recognised."""

    name = "<agent output>"

    def __init__(self, target: TextIO) -> None:
        self._target = target
        self._pending = bytearray()
        self._lock = threading.RLock()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._target.fileno()

    def write(self, data: Any) -> int:
        with self._lock:
            self._pending += data
            if b"\n" in bytes(data):
                lines, _, self._pending = self._pending.rpartition(b"\n")
                text = redact(lines.decode(errors="replace"))
                print(*map(log_line, text.split("\n")), sep="\n", file=self._target, flush=True)
        return len(data)

    def end_line(self) -> None:
        if self._pending:
            self.write(b"\n")
