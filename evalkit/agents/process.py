"""Running a program, never through a shell, so that nothing it started outlives it."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from evalkit.records.errors import Unavailable
from evalkit.records.wording import shorten
from evalkit.store.git import inherited_environment
from evalkit.store.redaction import redact

MAX_OUTPUT_BYTES = 32 * 2**20
GRACE_S = 1.0
TAIL_CHARACTERS = 1000
STDIN, STDOUT, STDERR = 0, 1, 2


@dataclass(frozen=True)
class Finished:
    """A negative `exit_code` is the signal that ended it. `overflowed` means it was killed for printing too much."""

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
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            _Child, *argv, cwd=cwd, env=environment(cwd, env or {}), start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise cannot_start(argv, error) from error
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(STDIN))
        pipe.write(stdin.encode(errors="replace"))
        pipe.close()
        in_time, _ = await asyncio.wait([child.exited], timeout=timeout_s)
    finally:
        await child.stop()
    stdout, stderr = (child.output[stream].decode("utf-8-sig", errors="replace") for stream in (STDOUT, STDERR))
    return Finished(child.exited.result(), stdout, stderr, timed_out=not in_time, overflowed=child.overflowed)


def environment(cwd: Path, added: Mapping[str, str]) -> dict[str, str]:
    # Some programs trust PWD over the real working directory.
    return {**inherited_environment(), "PWD": str(cwd.absolute()), **added}


def cannot_start(argv: Sequence[str], error: Exception) -> Unavailable:
    return Unavailable(f'could not start "{argv[0]}": {error}', retry=False)


def signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def groups_under(pid: int) -> set[int]:
    """The group that `pid` leads, and any that its descendants have made for themselves."""
    import psutil

    groups = {pid}
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(ProcessLookupError):
                groups.add(os.getpgid(descendant.pid))
    return groups


class _Child(asyncio.SubprocessProtocol):
    """A protocol and not streams, because those wait for every background child to let go of the pipes."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self.output = {STDOUT: bytearray(), STDERR: bytearray()}
        self.overflowed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.SubprocessTransport, transport)
        self.groups = {self.transport.get_pid()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output[fd]) + len(data) <= MAX_OUTPUT_BYTES:
            self.output[fd] += data
        else:
            self.overflowed = True
            self._signal(signal.SIGKILL)

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)
        self.exited.set_result(cast(int, self.transport.get_returncode()))

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set_result(None)

    async def stop(self) -> None:
        try:
            if not self.exited.done():
                self.groups = groups_under(self.transport.get_pid())
                self._signal(signal.SIGTERM)
                await asyncio.wait([self.exited], timeout=GRACE_S)
        finally:
            if not self.exited.done():
                self._signal(signal.SIGKILL)
        try:
            await asyncio.wait([self.exited])
            await asyncio.wait([self.drained], timeout=GRACE_S)
        finally:
            self.transport.close()

    def _signal(self, number: signal.Signals) -> None:
        for group in self.groups:
            signal_group(group, number)
