"""What a run has started, saved before it starts, so that even a killed run can be torn down."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from evalkit.agents.process import cannot_start, ending, environment, groups_under, signal_group, with_tail
from evalkit.agents.session import OWNER, RUN_ID, expand_variables
from evalkit.records.base import FORMAT
from evalkit.records.errors import EvalkitError
from evalkit.store.documents import read_document
from evalkit.store.files import scratch_folder, write_atomic

STOP_GRACE_S = 3.0
LOG_TAIL_BYTES = 2**16


class Deployment(msgspec.Struct, kw_only=True):
    """`env` keeps its `${VARIABLES}` unexpanded, so that no secret is saved. `owner` is a pid and its start time."""

    format: int = FORMAT
    run_id: str
    owner: tuple[int, float]
    teardown: list[str] | None
    timeout_s: float
    env: dict[str, str]
    deploy_group: int | None = None
    serve_group: int | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {name: expand_variables(value) for name, value in self.env.items()} | {RUN_ID: self.run_id}

    @property
    def is_abandoned(self) -> bool:
        return identify(self.owner[0]) != self.owner

    def path(self, folder: Path) -> Path:
        return scratch_folder(folder) / f"deployment-{self.run_id}.json"

    def save(self, folder: Path) -> None:
        write_atomic(self.path(folder), msgspec.json.encode(self))


class Job:
    """A lifecycle command. It writes to a file and not a pipe, since what it starts may outlive it, and us."""

    def __init__(self, argv: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        self.log, name = tempfile.mkstemp(prefix="evalkit-")
        Path(name).unlink()
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=folder,
                env=environment(folder, env),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            os.close(self.log)
            raise cannot_start(argv, error) from error

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.poll()
        os.close(self.log)

    def report(self, message: str) -> str:
        """The message, then the last of what the command printed."""
        start = max(0, os.fstat(self.log).st_size - LOG_TAIL_BYTES)
        return with_tail(message, os.pread(self.log, LOG_TAIL_BYTES, start).decode(errors="replace"))


def identify(pid: int) -> tuple[int, float] | None:
    """The pid with its start time, which tells it from a later process of that number. None if it has ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return pid, process.create_time()
    return None


def saved_deployments(folder: Path) -> list[Deployment]:
    """Those not torn down yet. A process group whose number has since gone to a stranger is left out."""
    deployments = [read_document(path, Deployment) for path in sorted(folder.glob(".evalkit/deployment-*.json"))]
    for deployment in deployments:
        deployment.deploy_group = _if_started_by(deployment.run_id, deployment.deploy_group)
        deployment.serve_group = _if_started_by(deployment.run_id, deployment.serve_group)
    return deployments


def tear_down(deployment: Deployment, folder: Path) -> None:
    """Run the teardown command and stop every process. On failure the state is kept for another try.

    This blocks on purpose: a cancellation, which is the usual reason to be here, cannot cut it short.
    """
    try:
        if deployment.deploy_group and identify(deployment.deploy_group):
            _stop(deployment.deploy_group)
        if deployment.teardown:
            _run_teardown(deployment.teardown, deployment, folder)
    finally:
        for group in filter(None, (deployment.serve_group, deployment.deploy_group)):
            _stop(group)
    deployment.path(folder).unlink(missing_ok=True)


def stop_abandoned_draws(folder: Path) -> int:
    """Stop the commands that killed runs of this suite had in flight. Returns how many there were."""
    groups = set()
    for process in psutil.process_iter(["environ"]):
        owner, _, suite = (process.info["environ"] or {}).get(OWNER, "").partition(" ")
        if suite == str(folder.resolve()) and owner.isdecimal() and not identify(int(owner)):
            with suppress(ProcessLookupError):
                groups.add(os.getpgid(process.pid))
    groups.discard(os.getpgrp())
    for group in groups:
        _stop(group)
    return len(groups)


def _run_teardown(argv: list[str], deployment: Deployment, folder: Path) -> None:
    with Job(argv, folder, deployment.variables) as job:
        try:
            exit_code = job.process.wait(deployment.timeout_s)
        except subprocess.TimeoutExpired:
            _stop(job.process.pid)
            raise EvalkitError(job.report(f"the teardown command took over {deployment.timeout_s:g} s")) from None
        if exit_code:
            raise EvalkitError(job.report(f"the teardown command {ending(exit_code)}"))


def _stop(leader: int) -> None:
    groups = groups_under(leader)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for group in groups:
            signal_group(group, number)
        deadline = time.monotonic() + STOP_GRACE_S
        while any(_members(groups)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _members(groups: set[int]) -> Iterator[int]:
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getpgid(pid) in groups and identify(pid):
                yield pid


def _if_started_by(run_id: str, group: int | None) -> int | None:
    for pid in _members({group}) if group else ():
        with suppress(psutil.Error):
            if psutil.Process(pid).environ().get(RUN_ID) == run_id:
                return group
    return None
