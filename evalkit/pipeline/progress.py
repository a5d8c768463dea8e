"""The progress bar."""

import sys
import threading
from typing import Any, NoReturn

from tqdm import tqdm

from evalkit.pipeline.notebook import is_headless


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0


_Bar.set_lock(threading.RLock())  # the default lock starts multiprocessing's machinery


def progress(total: int, label: str) -> "tqdm[NoReturn]":
    """Quiet for runs that end at once, and sparing in a log that is not a terminal."""
    # Under papermill, sys.stderr goes into the notebook, where nobody is watching.
    stream: Any = sys.__stderr__ if is_headless() else sys.stderr
    is_watched = stream.isatty() or (stream is sys.stderr and "ipykernel" in sys.modules)
    return _Bar(total=total, desc=label, unit="", file=stream, delay=0.5, mininterval=0.1 if is_watched else 5)
