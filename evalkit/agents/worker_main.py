"""A worker's own side: the process that runs the user's code for one run.

Requests come pickled on standard input and replies go out on standard output. Both are moved aside at the start, so
all that the user's code prints goes to standard error, which the parent redacts. The end of the requests is the signal
to stop, whether the run ended, a call timed out or the parent was killed.
"""

import _thread
import atexit
import importlib
import inspect
import io
import json
import os
import pickle
import re
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import source_from_cache
from pathlib import Path
from queue import SimpleQueue
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from evalkit.agents.user_code import (
    NAMES_BY_FILE,
    Outcome,
    Task,
    UserFunction,
    call,
    describe_exception,
    drive,
    is_project_file,
    module_of,
)
from evalkit.records.errors import EvalkitError

if TYPE_CHECKING:
    import asyncio

# A line of the output that starts so is for the parent. It travels with the output so that it keeps its place in it.
MARK = b"\0evalkit:"
# In place of a request's number: a line that was typed for the debugger, or something sent to the pool's listener.
UNASKED = -1
# The variable that marks a worker and all that it starts, even a daemon that has left its family and its group.
WORKER_ID = "EVALKIT_WORKER_ID"
_INTERRUPT_WAIT_S = 1.0
_DOTENV = re.compile(r"\.env([._-].*)?|.*\.env")
_SPAWNING_EVENTS = frozenset({"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"})
_READING_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"})

# The file and line of the project's code on whose behalf something was opened, and whether that file was loading.
Origin = tuple[str, int, bool]
# The files and folders that were opened for each origin.
Reads = dict[Origin, set[str]]
# Where there may be keys: variables with their values, and the paths of dotenv files, which have none.
Variables = dict[str, str | None]

# What must still run if the worker is stopped in the middle of a draw, such as a fixture's teardown.
cleanups: dict[str, Callable[[], Task[object]]] = {}


def main(*, is_shared: bool) -> NoReturn:
    """Serve the parent's requests: one at a time on the main thread, or side by side if the worker is shared."""
    server = _server()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ProjectFinder())
    importlib.import_module = _import_module
    try:
        # This thread interrupts the main one as soon as the requests end, which may be at once.
        threading.Thread(target=server.read_requests, name="evalkit", daemon=True).start()
        server.serve_together() if is_shared else server.serve_in_turn()
    finally:
        server.stop()


def notify(message: object) -> None:
    """Send something to the pool's listener, from any thread and at any time."""
    _server().send(UNASKED, message)


def watched_call(
    function: UserFunction, arguments: Sequence[object], extra: object
) -> Task[tuple[Outcome, list[tuple[Origin, str]]]]:
    """Call the function, and also give all that was opened meanwhile."""
    opened: list[tuple[Origin, str]] = []
    _server().watchers[id(opened)] = opened
    try:
        return (yield from call(function, arguments, extra)), opened
    finally:
        del _server().watchers[id(opened)]


def kill_marked(worker_id: str) -> None:
    """Kill every other process that has this worker's mark."""
    import psutil

    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(WORKER_ID) == worker_id and process.pid != os.getpid():
            with suppress(psutil.Error):
                process.kill()


class _Server:
    """The loop that takes tasks from the parent and sends back their results."""

    def __init__(self) -> None:
        pipes, self._output = (os.dup(0), os.dup(1)), os.dup(2)
        self._requests, self._replies = os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")
        self._waiting: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self._typed: SimpleQueue[bytes] = SimpleQueue()
        self._sending, self._stopping = threading.Lock(), threading.Lock()
        self._variables: Variables = {}
        self._id = os.environ[WORKER_ID]
        self._has_spawned = False
        self._opened: list[tuple[Origin, str]] = []
        self.watchers: dict[int, list[tuple[Origin, str]]] = {}

        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(2, 1)
        sys.stdin = _DebuggerInput(self._ask_for_a_line)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        if hasattr(os, "register_at_fork"):  # A forked child that held the pipes would hide this process's death.
            os.register_at_fork(after_in_child=lambda: [os.dup2(nothing, pipe, inheritable=False) for pipe in pipes])
        sys.addaudithook(self._audit)

    def serve_in_turn(self) -> None:
        while True:
            number, request = self._waiting.get()
            try:
                self.send(number, _drive_here(_started(request)))
            except Exception as error:
                self.send(number, _as_ours(error))

    def serve_together(self) -> None:
        from evalkit.agents.event_loop import in_thread

        async def answer(number: int, task: Task[object]) -> None:
            try:
                self.send(number, await drive(task))
            except Exception as error:
                self.send(number, _as_ours(error))

        running: set[asyncio.Task[None]] = set()

        async def serve() -> None:
            while True:
                number, request = await in_thread(self._waiting.get)
                running.add(task := _loop().create_task(answer(number, _lazily(request))))
                task.add_done_callback(running.discard)

        # The first request loads the user's modules, which may themselves call asyncio.run.
        number, request = self._waiting.get()
        self.send(number, _started(request))
        serving = _loop().create_task(serve())
        try:
            _loop().run_until_complete(serving)
        finally:
            # An async fixture's teardown runs this loop again, and none of these may go on beside it.
            for task in (serving, *running):
                task.cancel()

    def send(self, number: int, result: object) -> None:
        with self._sending:
            variables, self._variables = self._variables, {}
            opened, self._opened = self._opened, []
            self._replies.write(pickle.dumps((number, result, variables, set(opened))))
            self._replies.flush()

    def stop(self) -> NoReturn:
        """Clean up, and end together with every process that the user's code started."""
        if not self._stopping.acquire(blocking=False):
            threading.Event().wait()
        try:
            while cleanups:
                with suppress(Exception):
                    _drive_here(cleanups.popitem()[1]())
            atexit._run_exitfuncs()
            if self._has_spawned:
                import psutil

                for descendant in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
                kill_marked(self._id)
        finally:
            if hasattr(os, "killpg"):
                os.killpg(0, signal.SIGKILL)
            os._exit(1)

    def read_requests(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                number, request = pickle.load(self._requests)
                if number == UNASKED:
                    self._typed.put(request)
                else:
                    self._waiting.put((number, request))
        # The main thread should clean up, since a database connection belongs to the thread that opened it.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            _thread.interrupt_main()
        self._waiting.put((UNASKED, b""))
        threading.Event().wait(_INTERRUPT_WAIT_S)
        self.stop()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A key that the user's code sets, or reads from a file, must be known to the parent before it is printed."""
        if event == "os.putenv":
            name, value = map(os.fsdecode, arguments)
            self._report({name: value})
        elif event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            if _DOTENV.fullmatch((path := Path(os.fsdecode(arguments[0]))).name):
                self._report({str(path.absolute()): None})
        elif event in _SPAWNING_EVENTS:
            self._has_spawned = True
        if event in _READING_EVENTS:
            with suppress(OSError, TypeError, ValueError):  # What is opened may be no path at all.
                found = list(_reads_in(event, arguments, sys._getframe(1)))
                for opened in (self._opened, *self.watchers.values()):
                    opened += found

    def _report(self, variables: Variables) -> None:
        """The output and the replies are read apart, so it goes ahead of both."""
        self._variables |= variables
        self._tell_parent(variables)

    def _ask_for_a_line(self) -> str:
        self._tell_parent(None)
        return self._typed.get().decode()

    def _tell_parent(self, variables: Variables | None) -> None:
        with suppress(OSError):
            os.write(self._output, MARK + json.dumps(variables).encode() + b"\n")


_server = cache(_Server)


def _import_module(
    name: str, package: str | None = None, original: Callable[..., ModuleType] = importlib.import_module
) -> ModuleType:
    """A module that is imported by a computed name counts as read, even if the agent had already loaded it."""
    module = original(name, package)
    if isinstance(file := getattr(module, "__file__", None), str):
        sys.audit("open", file, "r", os.O_RDONLY)
    return module


def _reads_in(event: str, arguments: tuple[Any, ...], frame: FrameType) -> Iterator[tuple[Origin, str]]:
    """The project's files that an audit event is about to read. A program may read any that its arguments name."""
    if event == "subprocess.Popen":
        words = [word for argument in arguments[1] for word in [os.fsdecode(argument), *os.fsdecode(argument).split()]]
        paths = list(filter(os.path.isfile, (str(Path(arguments[2] or "", word)) for word in words)))
    elif event == "open":
        paths = [] if arguments[2] & (os.O_WRONLY | os.O_CREAT) else [os.fsdecode(arguments[0])]
    else:
        paths = [] if "importlib._bootstrap" in frame.f_code.co_filename else [os.fsdecode(arguments[0] or ".")]
    sources = (source_from_cache(path) if path.endswith(".pyc") else path for path in map(os.path.abspath, paths))
    for source in filter(is_project_file, sources):
        if origin := _origin(frame):
            yield from ((origin, each) for each in {source, os.path.realpath(source)})


def _origin(frame: FrameType | None) -> Origin | None:
    """The statement of the project's module that is loading, or else the outermost of the project's calls."""
    outermost = None
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith("<") and is_project_file(file):
            outermost = os.path.realpath(file), frame.f_lineno, frame.f_code.co_name == "<module>"
            if outermost[2]:
                break
        frame = frame.f_back
    return outermost


def _started(request: bytes) -> object:
    if not request:
        raise KeyboardInterrupt
    function, arguments = pickle.loads(request)
    return function(*arguments)


def _lazily(request: bytes) -> Task[object]:
    started = _started(request)
    return (yield from started) if isinstance(started, Generator) else started


def _drive_here(task: object) -> object:
    """Run a task on this thread, and its async calls on one lasting loop, to which a client may be bound."""
    if not isinstance(task, Generator):
        return task
    step, result = task.send, None
    try:
        while True:
            function = step(result)
            try:
                result = function()
                step, result = task.send, _loop().run_until_complete(result) if inspect.isawaitable(result) else result
            except BaseException as error:
                step, result = task.throw, error
    except StopIteration as end:
        return end.value


@cache
def _loop() -> "asyncio.AbstractEventLoop":
    import asyncio

    return asyncio.new_event_loop()


def _as_ours(error: Exception) -> EvalkitError:
    return error if isinstance(error, EvalkitError) else EvalkitError(f"a worker failed: {describe_exception(error)}")


class _DebuggerInput(io.TextIOWrapper):
    """A standard input that is empty, except to pdb, which gets what is typed at the parent's terminal."""

    def __init__(self, ask: Callable[[], str]) -> None:
        super().__init__(os.fdopen(0, "rb", closefd=False), encoding="utf-8")
        self._ask = ask

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._ask() if sys._getframe(1).f_globals.get("__name__") in ("cmd", "pdb") else ""


class _ProjectFinder:
    """A finder that imports each of the project's files once, and from its present source.

    An agent named as "bot.py" and imported by a check as `shop.bot` would otherwise be two modules, and the check
    would read the state of a copy that never ran.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and spec.cached and is_project_file(spec.origin)):
            return spec
        source = Path(spec.origin).resolve()
        # Python trusts cached bytecode after an edit of the same size within the same second.
        with suppress(OSError):
            if Path(spec.cached).stat().st_mtime_ns < source.stat().st_mtime_ns:
                Path(spec.cached).unlink()
        if module_of(str(source)) and not (target or spec.submodule_search_locations):
            return ModuleSpec(name, self, origin=str(source))  # type: ignore[arg-type]
        NAMES_BY_FILE[str(source)] = name
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = module_of(module.__spec__.origin) or module
