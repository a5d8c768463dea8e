"""The terminal or notebook that a run reports to, and takes a debugger's commands from."""

import os
import sys
from contextlib import suppress
from io import UnsupportedOperation
from typing import Any, TextIO

from evalkit.records.wording import log_line


def is_headless() -> bool:
    """Whether nobody is at a notebook. JupyterLab lets a cell ask for input; papermill and nbconvert do not."""
    kernel = getattr(ipython_shell(), "kernel", None)
    return kernel is None or not kernel.get_parent("shell").get("content", {}).get("allow_stdin", True)


def ipython_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def stream() -> TextIO:
    """Standard error. Under papermill that goes into the notebook, where nobody looks, so it is the one behind."""
    if type(sys.stderr).__module__ != "ipykernel.iostream" or not is_headless():
        return sys.stderr
    with suppress(UnsupportedOperation):  # It has a descriptor only while it copies the process's own.
        return os.fdopen(sys.stderr.fileno(), "w", errors="backslashreplace", closefd=False)
    return sys.__stderr__ or sys.stderr


def echo(text: str) -> None:
    """Show lines that a user's code printed, and that are already redacted, so that they stay text."""
    with suppress(OSError, ValueError):
        print(*map(log_line, text.removesuffix("\n").split("\n")), sep="\n", file=stream(), flush=True)


def ask(prompt: str) -> str:
    """A line that the user types, with its line break. It is empty if there is nobody to ask."""
    with suppress(OSError, EOFError, RuntimeError):
        if not is_headless():
            return input(prompt) + "\n"
        print(log_line(prompt), end="", file=stream(), flush=True)
        # Unbuffered, because Python cannot exit while a thread waits inside sys.stdin.
        with os.fdopen(0, "rb", buffering=0, closefd=False) as keyboard:
            return keyboard.readline().decode(errors="replace")
    return ""
