"""The kernel runs on this interpreter, in this working directory, and never outlives the command."""

import os
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Self

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from jupyter_client.win_interrupt import send_interrupt
from jupyter_core.utils import run_sync

# Optional imports of nbformat and papermill: a grammar that takes over a second to load, and boto3.
_SLOW_AND_UNUSED = ("rfc3987_syntax", "papermill.s3")
_LONGEST_SOCKET_FOLDER = 80
_LAUNCH = "import sys; sys.path[:] = {!r}; from evalkit.headless.launcher import launch; launch({!r}, {})"


class Kernel:
    """The Jupyter kernel that runs the gate's notebook.

    While it is open, Ctrl-C and SIGTERM interrupt the running cell, which then has time to tear the agent down.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self.manager = KernelManager(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        for module in _SLOW_AND_UNUSED:
            sys.modules.setdefault(module, None)  # type: ignore[arg-type]
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._interrupt))
        # If it cannot start now, papermill tries again at a point where the failure becomes a verdict.
        with suppress(OSError):
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            if self.manager.has_kernel:
                self.manager.shutdown_kernel(now=True)

    def kill(self) -> None:
        """End the kernel and whatever it left running, without the wait, which can overlap the export."""
        if self.manager.has_kernel and self.manager.provisioner:
            run_sync(self.manager.provisioner.kill)()

    def _start(self) -> None:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="evalkit-", ignore_cleanup_errors=True))
        self.manager.connection_file = f"{folder}/kernel.json"
        launch = _LAUNCH.format([str(entry) for entry in sys.path], self.manager.connection_file, os.getpid())
        if spec := self.manager.kernel_spec:
            spec.argv = [sys.executable, "-c", launch]
        if os.name == "posix" and len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER:
            self.manager.transport = "ipc"
            self.manager.ip = f"{folder}/socket"
        self.manager.start_kernel()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        # A second interrupt abandons the teardown. That is the user's to ask for, not a CI runner's later SIGTERM.
        if self.interrupted and number != signal.SIGINT:
            return
        self.interrupted = True
        # Only the kernel, not its process group: it stops the agent's processes itself, in order.
        process = getattr(self.manager.provisioner, "process", None)
        if process and os.name == "posix":
            process.send_signal(signal.SIGINT)
        elif process:
            send_interrupt(process.win32_interrupt_event)
