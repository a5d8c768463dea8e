"""The worker processes in which a user's code runs, seen from the run that owns them."""

import asyncio
import json
import pickle
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar, cast

from evalkit.agents import terminal
from evalkit.agents.process import ending, environment, kill_tree, with_tail
from evalkit.agents.user_code import Task, UserFunction, drive, load_problems
from evalkit.agents.worker_main import MARK, UNASKED, WORKER_ID, Reads, Variables, kill_marked
from evalkit.records.errors import EvalkitError, InputError, Unavailable
from evalkit.store.redaction import current_redactor

T = TypeVar("T")

LOAD_LIMIT_S = 600.0
TEARDOWN_LIMIT_S = 10.0
# Another worker is worth its start only once calls have queued for a while, and each has to wait for long.
QUEUED_S = 0.15
WAITED_S = 0.02

_LAUNCH = """\
import sys
sys.path[:] = {!r}
from evalkit.agents.worker_main import main
sys.path[:] = {!r}
main(is_shared={})"""
_FOR_THE_PARENT = re.compile(re.escape(MARK) + rb"(.*)\n")
_LONGEST_LINE = 2**20
_KILLED = -9
_CGROUP = Path("/sys/fs/cgroup")


class WorkerDied(EvalkitError):
    """The user's code ended its worker's process."""


class TimedOut(EvalkitError):
    """A call to the user's code took too long."""


class Host(Protocol):
    """A place where the user's code runs."""

    async def run(self, task: Callable[..., Task[T]], *arguments: object, timeout_s: float) -> T:
        """The task's result. It raises `TimedOut`, or `WorkerDied` if the user's code ended the process."""


class ThisProcess:
    """The host of functions that were handed to the Python API. One that times out is abandoned, not stopped."""

    async def run(self, task: Callable[..., Task[T]], *arguments: object, timeout_s: float) -> T:
        try:
            async with asyncio.timeout(timeout_s):
                return await drive(task(*arguments))
        except TimeoutError:
            raise TimedOut(f"it ran for over {timeout_s:g} s") from None


class Worker:
    """One worker process. Threads tend its pipes, so it can be called from any event loop or from none."""

    def __init__(self, pool: "Workers") -> None:
        launch = _LAUNCH.format([str(entry) for entry in sys.path], pool.path, pool.is_shared)
        pipe, self._id = subprocess.PIPE, secrets.token_hex(8)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", launch],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=pool.cwd,
            env=environment(pool.cwd, {**pool.env, **pool.env_for(self), WORKER_ID: self._id}),
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.is_alive = True
        self.pool = pool
        self._numbers = count()
        self._pending: dict[int, Future[Any]] = {}
        self._sending = threading.Lock()
        self._is_debugged = False
        self._last_words = ""
        self._printer = _in_background(self._pass_on_output)
        self._reader = _in_background(self._read_replies)

    async def run(self, task: Callable[..., Task[T]], *arguments: object, timeout_s: float) -> T:
        number, reply = self._request(task, arguments)
        timer = asyncio.get_running_loop().call_later(timeout_s, _after, 0, lambda: self._time_out(number, timeout_s))
        try:
            return cast(T, await asyncio.wrap_future(reply))
        finally:
            timer.cancel()
            if not reply.done():
                self.stop()

    def submit(self, function: Callable[..., object], *arguments: object, timeout_s: float) -> Future[Any]:
        """Like `run`, for a caller with no event loop."""
        number, reply = self._request(function, arguments)
        timer = _after(timeout_s, lambda: self._time_out(number, timeout_s))
        reply.add_done_callback(lambda _: timer.cancel())
        return reply

    def stop(self) -> None:
        """Ask it to clean up and end, which it does when its requests end."""
        self.is_alive = False
        with suppress(OSError):
            cast(IO[bytes], self._process.stdin).close()

    def wait(self) -> None:
        """Wait for it to end, and kill it if it will not."""
        self._reader.join(TEARDOWN_LIMIT_S)
        if self._reader.is_alive():
            self._kill()
            self._reader.join()

    def _kill(self) -> None:
        kill_tree(self.pid)
        kill_marked(self._id)

    def _learn(self, variables: Variables) -> None:
        for name, value in variables.items():
            self.pool.redactor.learn_dotenv(Path(name)) if value is None else self.pool.redactor.learn({name: value})

    def _request(self, task: Callable[..., object], arguments: tuple[object, ...]) -> tuple[int, Future[Any]]:
        number, reply, request = next(self._numbers), Future[Any](), pickle.dumps((task, arguments))
        reply.set_running_or_notify_cancel()
        self._pending[number] = reply
        if not self._send(number, request):
            self._settle(number, Unavailable("the worker was stopped"))
        return number, reply

    def _send(self, number: int, request: bytes) -> bool:
        requests = cast(IO[bytes], self._process.stdin)
        with self._sending, suppress(OSError, ValueError):
            requests.write(pickle.dumps((number, request)))
            requests.flush()
        return self.is_alive

    def _settle(self, number: int, result: object) -> None:
        if reply := self._pending.pop(number, None):
            reply.set_exception(result) if isinstance(result, EvalkitError) else reply.set_result(result)

    def _time_out(self, number: int, timeout_s: float) -> None:
        if not self._is_debugged and (reply := self._pending.pop(number, None)):
            self.stop()
            self.wait()
            reply.set_exception(TimedOut(f"it ran for over {timeout_s:g} s"))

    def _read_replies(self) -> None:
        with cast(IO[bytes], self._process.stdout) as replies, suppress(EOFError, pickle.UnpicklingError):
            while True:
                number, result, variables, opened = pickle.load(replies)
                for origin, path in opened:
                    self.pool.reads.setdefault(origin, set()).add(path)
                self._learn(variables)
                self.pool.listener(result) if number == UNASKED else self._settle(number, result)
        self._mourn(was_stopped=not self.is_alive)

    def _mourn(self, *, was_stopped: bool) -> None:
        """End whatever the process left behind, and fail the calls that it had not answered."""
        self.stop()
        if not was_stopped:
            with suppress(subprocess.TimeoutExpired):  # It may have become another program.
                self._process.wait(1)
            exit_code = self._process.returncode
            self._kill()
        self._process.wait()
        self._printer.join(1)
        fault: EvalkitError = Unavailable("the worker was stopped, for the sake of another draw")
        if not was_stopped:
            how = "was replaced by another program" if exit_code is None else ending(exit_code)
            message = with_tail(f"its process {how}", self._last_words)
            if exit_code == _KILLED:
                self.pool.may_grow = False
                fault = Unavailable(f"{message}; that is how a system ends a process when memory runs out")
            else:
                fault = WorkerDied(message) if len(self._pending) == 1 else Unavailable(message)
        for number in list(self._pending):
            self._settle(number, fault)

    def _pass_on_output(self) -> None:
        """It waits for the end of a line, because half a secret cannot be recognised."""
        unfinished = b""
        with cast(IO[bytes], self._process.stderr) as output:
            while chunk := output.read1():  # type: ignore[attr-defined]
                pieces = _FOR_THE_PARENT.split(unfinished + chunk)
                notes = [json.loads(note) for note in pieces[1::2]]
                for variables in filter(None, notes):
                    self._learn(variables)
                lines, newline, unfinished = b"".join(pieces[::2]).rpartition(b"\n")
                self._print(lines + newline)
                if None in notes:
                    self._answer_debugger(self.pool.redactor.text(unfinished.decode(errors="replace")))
                    unfinished = b""
                elif len(unfinished) > _LONGEST_LINE:
                    words, _, unfinished = unfinished.rpartition(b" ")
                    self._print(words)
        self._print(unfinished)

    def _print(self, output: bytes) -> None:
        if output:
            self._last_words = self.pool.redactor.text(output.decode(errors="replace"))
            terminal.echo(self._last_words)

    def _answer_debugger(self, prompt: str) -> None:
        if self.pool.is_debuggable:
            self._is_debugged = True
            line = terminal.ask(prompt)
        else:
            terminal.echo("The breakpoint was passed over. To stop at it, use evalkit try, or set concurrency = 1.")
            line = ""
        self._send(UNASKED, (line or "continue\n").encode())


class Workers:
    """A pool of workers that all import from one copy of the repository. They end when it is closed.

    A worker is started only for a call that has had to wait, and only while there is memory for it.

    Attributes:
        functions: What each worker loads as it starts.
        preparations: Tasks that each worker runs after that.
        env: Variables to add to each worker's environment.
        path: Where the user's modules are imported from.
        env_for: Gives further variables for one worker.
        listener: Receives what a worker sends with `notify`.
        reads: What the user's code has opened.
        folder: The suite's folder in their copy of the repository, if they belong to a variant.
    """

    def __init__(self, *, cwd: Path | None = None, is_shared: bool = False, is_debuggable: bool = False) -> None:
        self.cwd = cwd or Path.cwd()
        self.is_shared, self.is_debuggable = is_shared, is_debuggable
        self.functions: list[UserFunction] = []
        self.preparations: list[Callable[[], object]] = []
        self.env: Mapping[str, str] = {}
        self.path = [str(entry) for entry in sys.path]
        self.reads: Reads = {}
        self.env_for: Callable[[Worker], Mapping[str, str]] = lambda _: {}
        self.folder: Path | None = None
        self.listener: Callable[[Any], None] = lambda _: None
        self.redactor = current_redactor()
        self._lock = threading.RLock()
        self._started: list[Worker] = []
        self._loading: set[Worker] = set()
        self._idle: list[Worker] = []
        self._waiting: deque[tuple[float, Future[Worker]]] = deque()
        self._queued_since: float | None = None
        self._timer: threading.Timer | None = None
        self.may_grow = True
        self._first: Future[Worker] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End every worker. A later call gets a new one."""
        with self._lock:
            self._waiting.clear()
            for worker in self._started:
                worker.stop()
        for worker in self._started:
            worker.wait()

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Worker]:
        """A worker that does nothing else until the block ends, unless the pool is shared."""
        claim = self._claim()
        try:
            yield await asyncio.wrap_future(claim)
        finally:
            self._release(claim)

    async def run(self, task: Callable[..., Task[T]], *arguments: object, timeout_s: float) -> T:
        """Run one task on any worker."""
        async with self.lease() as worker:
            return await worker.run(task, *arguments, timeout_s=timeout_s)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call one of our own functions in a worker, and wait for it."""
        claim = self._claim()
        try:
            return cast(T, claim.result().submit(function, *arguments, timeout_s=LOAD_LIMIT_S).result())
        finally:
            self._release(claim)

    def warm(self) -> None:
        """Start the first worker now, so that it loads while other things are done."""
        self._first = self._first or self._claim()

    def problems(self) -> list[str]:
        """What keeps the functions from being loaded or called."""
        self.warm()
        assert self._first is not None
        first, self._first = self._first, None
        error = first.exception()
        self._release(first)
        return list(error.problems) if isinstance(error, InputError) else []

    def _claim(self) -> Future[Worker]:
        """Ask for a worker. The future fails with `InputError` if the functions cannot be loaded."""
        claim = Future[Worker]()
        with self._lock:
            self._waiting.append((time.monotonic(), claim))
            self._hand_out()
        return claim

    def _release(self, claim: Future[Worker]) -> None:
        with self._lock:
            if not (claim.cancel() or claim.exception() or self.is_shared):
                self._idle.append(claim.result())
            self._hand_out()

    def _hand_out(self) -> None:
        self._idle = [worker for worker in self._idle if worker.is_alive]
        while self._waiting and (self._idle or self._waiting[0][1].cancelled()):
            _, claim = self._waiting.popleft()
            if claim.set_running_or_notify_cancel():
                claim.set_result(self._idle[0] if self.is_shared else self._idle.pop())
        if not self._waiting:
            self._queued_since = None
        while self._needs_another():
            worker = Worker(self)
            self._started.append(worker)
            self._loading.add(worker)
            loaded = worker.submit(load_problems, self.functions, self.preparations, timeout_s=LOAD_LIMIT_S)
            loaded.add_done_callback(lambda reply, worker=worker: self._loaded(worker, reply))  # type: ignore[misc]

    def _needs_another(self) -> bool:
        """At most as many start as are already at work, so each step doubles them, and knows what they weigh."""
        working = self._working()
        if len(self._waiting) <= len(self._loading) or len(self._loading) >= max(len(working), 1):
            return False
        if not working:
            return True
        if self.is_shared or not self.may_grow:
            return False
        self._queued_since = self._queued_since or time.monotonic()
        if (early_s := max(self._queued_since + QUEUED_S, self._waiting[0][0] + WAITED_S) - time.monotonic()) > 0:
            self._timer = self._timer or _after(early_s, self._look_again)
            return False
        return _has_memory(working, for_more=len(self._loading) + 1)

    def _working(self) -> list[Worker]:
        return [worker for worker in self._started if worker.is_alive and worker not in self._loading]

    def _look_again(self) -> None:
        with self._lock:
            self._timer = None
            self._hand_out()

    def _loaded(self, worker: Worker, reply: Future[list[str]]) -> None:
        error = reply.exception()
        problems = [f"{self.functions[0].place}cannot be imported: {error}"] if error else reply.result()
        with self._lock:
            self._loading.discard(worker)
            if not problems:
                self._idle.append(worker)
            else:
                worker.stop()
                # A second copy may find its port or its lock file taken. Those that did start do the work.
                self.may_grow = False
                while self._waiting and not (self._working() or self._loading):
                    if (claim := self._waiting.popleft()[1]).set_running_or_notify_cancel():
                        claim.set_exception(InputError(*problems))
            self._hand_out()


def _has_memory(workers: Sequence[Worker], *, for_more: int) -> bool:
    """Whether that many more would fit, and leave room for each one to grow by half."""
    import psutil

    weights = [0]
    for worker in workers[:2]:
        with suppress(psutil.Error):
            weights.append(psutil.Process(worker.pid).memory_info().rss)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, TypeError):  # A container's own limit, where there is one.
        in_use = re.search(r"^anon (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(in_use[1]))  # type: ignore[index]
    return free > max(weights) * (for_more + (len(workers) + for_more) / 2)


def _in_background(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="evalkit", daemon=True)
    thread.start()
    return thread


def _after(seconds: float, function: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    return timer
