"""Programs, started without a shell and killed together with everything that they started."""

import asyncio
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from evalkit.records.errors import Unavailable
from evalkit.records.wording import shorten
from evalkit.store.git import inherited_environment
from evalkit.store.redaction import redact

MAX_OUTPUT_BYTES = 32 * 2**20
GRACE_S = 1.0
LOG_TAIL_BYTES = 2**16
TAIL_CHARACTERS = 1000
STDIN, STDOUT, STDERR = 0, 1, 2
HAS_GROUPS = hasattr(os, "killpg")


@dataclass(frozen=True)
class Finished:
    """How a program ended and what it printed.

    A negative `exit_code` is the signal that ended it. `overflowed` means that it was killed for printing too much.
    """

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    overflowed: bool = False

    @property
    def failure(self) -> str | None:
        """How it went wrong, with its last words, as the end of a sentence. None if it went well."""
        if self.overflowed:
            return f"printed more than {MAX_OUTPUT_BYTES // 2**20} MiB"
        if self.timed_out:
            return with_tail("timed out", self.stderr)
        if self.exit_code:
            return with_tail(ending(self.exit_code), self.stderr.strip() or self.stdout)
        return None


def ending(exit_code: int) -> str:
    return f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"


def with_tail(message: str, output: str) -> str:
    tail = shorten(redact(output.strip()), TAIL_CHARACTERS, keep_end=True)
    return f"{message}: {tail}" if tail else message


async def run_process(
    argv: Sequence[str], *, cwd: Path, env: Mapping[str, str] | None = None, stdin: str = "", timeout_s: float
) -> Finished:
    """Run `argv` in its own process group, which is killed on exit, timeout and cancellation.

    `env` is added to our own environment. A program that cannot be started raises Unavailable.
    """
    with _starting(argv, cwd, env or {}) as options:
        transport, child = await asyncio.get_running_loop().subprocess_exec(_Child, *argv, **options)
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(STDIN))
        pipe.write(stdin.encode(errors="replace"))
        pipe.close()
        in_time, _ = await asyncio.wait([child.exited], timeout=timeout_s)
    finally:
        await child.stop()
    stdout, stderr = (child.output[stream].decode("utf-8-sig", errors="replace") for stream in (STDOUT, STDERR))
    return Finished(child.exited.result(), stdout, stderr, timed_out=not in_time, overflowed=child.overflowed)


@dataclass(frozen=True)
class Background:
    """A program that prints to a file and not to a pipe, because what it starts may outlive it, and us."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def report(self, message: str) -> str:
        """The message, then the last of what the program printed."""
        start = max(0, os.fstat(self.log.fileno()).st_size - LOG_TAIL_BYTES)
        return with_tail(message, os.pread(self.log.fileno(), LOG_TAIL_BYTES, start).decode(errors="replace"))

    def failure(self, name: str) -> str | None:
        """How it went wrong, in a sentence about `name`. None while it runs, and after exit code 0."""
        exit_code = self.process.poll()
        return self.report(f"{name} {ending(exit_code)}") if exit_code else None


@contextmanager
def start_process(argv: Sequence[str], *, cwd: Path, env: Mapping[str, str]) -> Iterator[Background]:
    """Start `argv` as `run_process` does, and leave it running until the caller calls `kill_tree`."""
    with tempfile.TemporaryFile() as log:
        with _starting(argv, cwd, env) as options:
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        try:
            yield Background(process, log)
        finally:
            process.poll()


def environment(cwd: Path, added: Mapping[str, str]) -> dict[str, str]:
    # Some programs trust PWD over the real working directory.
    return {**inherited_environment(), "PWD": str(cwd.absolute()), **added}


@contextmanager
def _starting(argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Give the options that every program starts with, and turn a failure to start into Unavailable."""
    if not HAS_GROUPS:
        raise Unavailable(f'"{argv[0]}" was not started: commands do not run on Windows; use WSL', retry=False)
    try:
        yield {"cwd": cwd, "env": environment(cwd, env), "start_new_session": True}
    except (OSError, ValueError) as error:
        raise Unavailable(f'could not start "{argv[0]}": {error}', retry=False) from error


def kill_tree(pid: int, *, grace_s: float = 0) -> None:
    """Kill a process, the group that it leads and its descendants, and wait until they have ended.

    With `grace_s`, they are first asked to stop and given that long. Nothing is reaped here, so the parent of
    `pid` can still read its exit code. Where there are no groups, as on Windows, the descendants are all there is.
    """
    tree = _Tree(pid)
    if grace_s:
        tree.send(force=False)
        tree.wait(grace_s)
    tree.send(force=True)
    tree.wait(max(grace_s, GRACE_S))


def identify(pid: int) -> tuple[int, float] | None:
    """The pid with its start time, which tells it from a later process of that number. None if it has ended."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return pid, process.create_time()
    return None


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid) if HAS_GROUPS else None
    return None


def group_members(*groups: int) -> Iterator[int]:
    import psutil

    return (pid for pid in psutil.pids() if group_of(pid) in groups and identify(pid))


def _signal_group(group: int, *, force: bool) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL if force else signal.SIGTERM)


class _Tree:
    """A process with all that it started, noted at once because a parent's death hides its children."""

    def __init__(self, pid: int) -> None:
        import psutil

        family = []
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            family = [*root.children(recursive=True), root]
        groups = {process: group_of(process.pid) for process in family}
        # A group that `pid` merely belongs to is its parent's. Its own comes last, since it may be the caller.
        spared = (None, pid, group_of(pid), group_of(os.getpid()))
        self.groups = [*{group for group in groups.values() if group and group not in spared}, *[pid] * HAS_GROUPS]
        self.ungrouped = [process for process in family if groups[process] not in self.groups]

    def send(self, *, force: bool) -> None:
        import psutil

        for group in self.groups:
            _signal_group(group, force=force)
        for process in self.ungrouped:
            with suppress(psutil.Error):
                (process.kill if force else process.terminate)()

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and (
            any(identify(process.pid) for process in self.ungrouped) or any(group_members(*self.groups))
        ):
            time.sleep(0.005)


class _Child(asyncio.SubprocessProtocol):
    """The collector of a program's output. Streams would wait for every background child to let go of the pipes."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self.output = {STDOUT: bytearray(), STDERR: bytearray()}
        self.overflowed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output[fd]) + len(data) <= MAX_OUTPUT_BYTES:
            self.output[fd] += data
        else:
            self.overflowed = True
            _signal_group(self.transport.get_pid(), force=True)

    def process_exited(self) -> None:
        _signal_group(self.transport.get_pid(), force=True)
        self.exited.set_result(cast(int, self.transport.get_returncode()))

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set_result(None)

    async def stop(self) -> None:
        if not self.exited.done():
            tree = _Tree(self.transport.get_pid())
            tree.send(force=False)
            try:
                await asyncio.wait([self.exited], timeout=GRACE_S)
            finally:
                tree.send(force=True)
        try:
            await asyncio.wait([self.exited])
            await asyncio.wait([self.drained], timeout=GRACE_S)
        finally:
            self.transport.close()
