"""The launcher is the kernel's process: ipykernel, set up so that a run in it is the same as a run in the command."""

import _thread
import os
import shutil
import signal
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from evalkit.agents.process import identify, kill_tree

_POLL_S = 0.05
_TEARDOWN_S = 600


def launch(connection_file: str, command_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until a cell runs, there is nothing to interrupt
    from ipykernel.kernelapp import IPKernelApp

    search_path = list(sys.path)
    folder = Path(connection_file).parent
    idle = threading.Event()
    idle.set()
    threading.Thread(target=_follow, args=(command_pid, idle, folder), name="evalkit-launcher", daemon=True).start()
    app: Any = IPKernelApp.instance()
    app.initialize(
        [
            f"--f={connection_file}",
            f"--ipython-dir={folder}",
            "--HistoryManager.enabled=False",
            "--IPKernelApp.log_level=ERROR",
            "--IPKernelApp.capture_fd_output=False",
            # Turns off ipykernel's own watch on its parent, which would exit with the agent still deployed.
            "--IPKernelApp.parent_handle=1",
        ]
    )
    if app.poller:  # Windows has one all the same, which must go on listening for interrupts.
        app.poller.parent_handle = None
    # IPython has added the working directory, whose modules could shadow ours, and any other active virtualenv.
    sys.path[:] = search_path
    app.shell.events.register("pre_execute", idle.clear)
    app.shell.events.register("post_execute", idle.set)
    # The command is still importing papermill, so this time is free.
    import_module("evalkit.pipeline.gate_notebook")
    app.start()


def _follow(command_pid: int, idle: threading.Event, folder: Path) -> None:
    """If the command is killed: stop spending, let the cell tear the agent down, and exit."""
    # The command need not be our parent: in a Windows virtual environment, a redirector stands in between.
    while identify(command_pid):
        time.sleep(_POLL_S)
    if not idle.is_set():
        if os.name == "posix":
            os.kill(os.getpid(), signal.SIGINT)  # Only a real signal wakes a call that is waiting.
        else:
            _thread.interrupt_main()
        idle.wait(_TEARDOWN_S)
    shutil.rmtree(folder, ignore_errors=True)
    kill_tree(os.getpid())
