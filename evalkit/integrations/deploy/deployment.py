"""A deployment is what a run has started. It is saved first, so that even a killed run can be torn down."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from evalkit.agents.process import group_members, group_of, identify, kill_tree, start_process
from evalkit.agents.session import OWNER, RUN_ID, expand_variables
from evalkit.records.base import FORMAT
from evalkit.records.errors import EvalkitError
from evalkit.store.documents import read_document
from evalkit.store.files import scratch_folder, write_atomic

STOP_GRACE_S = 3.0


class Deployment(msgspec.Struct, kw_only=True):
    """All that is needed to tear an agent down.

    `env` keeps its `${VARIABLES}` unexpanded, so that no secret is saved. `owner` is a pid and its start time.
    """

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
            kill_tree(deployment.deploy_group, grace_s=STOP_GRACE_S)
        if deployment.teardown:
            _run_teardown(deployment.teardown, deployment, folder)
    finally:
        for group in filter(None, (deployment.serve_group, deployment.deploy_group)):
            kill_tree(group, grace_s=STOP_GRACE_S)
    deployment.path(folder).unlink(missing_ok=True)


def stop_abandoned_draws(folder: Path) -> int:
    """Stop the commands that killed runs of this suite had in flight. Returns how many there were."""
    groups = set()
    for process in psutil.process_iter(["environ"]):
        owner, _, suite = (process.info["environ"] or {}).get(OWNER, "").partition(" ")
        if suite == str(folder.resolve()) and owner.isdecimal() and not identify(int(owner)):
            groups.add(group_of(process.pid))
    abandoned = [group for group in groups if group and group != group_of(os.getpid())]
    for group in abandoned:
        kill_tree(group, grace_s=STOP_GRACE_S)
    return len(abandoned)


def _run_teardown(argv: list[str], deployment: Deployment, folder: Path) -> None:
    with start_process(argv, cwd=folder, env=deployment.variables) as command:
        try:
            command.process.wait(deployment.timeout_s)
        except subprocess.TimeoutExpired:
            kill_tree(command.process.pid, grace_s=STOP_GRACE_S)
            raise EvalkitError(command.report(f"the teardown command took over {deployment.timeout_s:g} s")) from None
        if failure := command.failure("the teardown command"):
            raise EvalkitError(failure)


def _if_started_by(run_id: str, group: int | None) -> int | None:
    for pid in group_members(group) if group else ():
        with suppress(psutil.Error):
            if psutil.Process(pid).environ().get(RUN_ID) == run_id:
                return group
    return None
