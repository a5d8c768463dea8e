"""AgentCore's runtimes: finding one, waiting until it is ready, and sweeping those of closed pull requests."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from evalkit.agents.event_loop import in_thread
from evalkit.agents.session import Clock, expand_variables
from evalkit.integrations.aws.client import AwsError, aws_client, aws_errors, aws_problems, call_aws
from evalkit.integrations.deploy.lifecycle import NeverReady
from evalkit.integrations.github.api import open_pull_requests
from evalkit.records.base import Record
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentCoreSettings
from evalkit.store.parsing import raise_problems
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import suite_folder

CONTROL_PLANE = "bedrock-agentcore-control"
REFERENCE = re.compile(
    r"(?:arn:[\w-]+:bedrock-agentcore:(?P<region>[\w-]+):\d+:runtime/)?"
    r"(?P<id>(?P<name>[a-zA-Z][a-zA-Z0-9_]{0,47})(?:-[a-zA-Z0-9]{10})?)"
)

Description = dict[str, Any]


def region_of(settings: AgentCoreSettings) -> str | None:
    reference = REFERENCE.fullmatch(expand_variables(settings.runtime))
    return (reference and reference["region"]) or settings.region


def all_runtimes(control: Any) -> Iterator[Description]:
    with aws_errors():
        for page in control.get_paginator("list_agent_runtimes").paginate(PaginationConfig={"PageSize": 100}):
            yield from page["agentRuntimes"]


async def ready_runtime(control: Any, settings: AgentCoreSettings, clock: Clock, *, cap_s: float) -> Description:
    watch = _Watch(control, settings)
    runtime = await clock.poll(watch.ready, cap_s=cap_s, every_s=settings.poll_s)
    if runtime is None:
        raise NeverReady(f"after ready_timeout_s = {cap_s:g}, {watch.obstacle}")
    return runtime


class _Watch:
    """The polling of one runtime, which remembers what last kept it from being ready."""

    def __init__(self, control: Any, settings: AgentCoreSettings) -> None:
        self._control = control
        self._endpoint = settings.endpoint
        self._runtime = expand_variables(settings.runtime).rpartition("/")[2]
        self.obstacle = "AWS had not answered"

    async def ready(self) -> Description | None:
        try:
            return await self._look()
        except Unavailable as fault:
            if not fault.retry:
                raise NeverReady(f"runtime {self._runtime}: {fault}") from None
            self.obstacle = str(fault)
            return None

    async def _look(self) -> Description:
        if "-" not in self._runtime:
            self._runtime = await in_thread(self._id_of, self._runtime)
        runtime = await call_aws(self._control.get_agent_runtime, agentRuntimeId=self._runtime)
        _require_ready("the runtime", runtime)
        endpoint = await self._describe_endpoint()
        _require_ready(f"endpoint {self._endpoint}", endpoint)
        # Only the default endpoint follows the newest version. Another may be held at an older one on purpose.
        wanted = runtime["agentRuntimeVersion"] if self._endpoint == "DEFAULT" else endpoint.get("targetVersion")
        if wanted and (live := endpoint.get("liveVersion")) != wanted:
            raise Unavailable(f"endpoint {self._endpoint} still served version {live}, not {wanted}")
        return runtime

    def _id_of(self, name: str) -> str:
        for runtime in all_runtimes(self._control):
            if runtime["agentRuntimeName"] == name:
                return str(runtime["agentRuntimeId"])
        region = self._control.meta.region_name
        raise Unavailable(f"there is none of that name in {region}; deploy it, or check name and region", retry=False)

    async def _describe_endpoint(self) -> Description:
        request = {"agentRuntimeId": self._runtime, "endpointName": self._endpoint}
        try:
            return await call_aws(self._control.get_agent_runtime_endpoint, **request)
        except AwsError as error:
            if error.is_not_found and self._endpoint == "DEFAULT":
                raise Unavailable("the runtime had no DEFAULT endpoint yet") from None
            raise


def _require_ready(what: str, description: Description) -> None:
    status = description["status"]
    if status.endswith("_FAILED") or status == "DELETING":
        raise Unavailable(f"{what} is {status}: {description.get('failureReason', 'no reason given')}", retry=False)
    if status != "READY":
        raise Unavailable(f"{what} was still {status}")


TAG = "evalkit:pull-request"


class Sweep(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What `evalkit sweep` found. `runtimes` counts those made for a pull request, before any was deleted."""

    runtimes: int
    open_pull_requests: int
    leftover: list[str] = []
    deleted: list[str] = []
    failed: dict[str, str] = {}


def sweep(suite: Path | str, *, delete: bool = False) -> Sweep | None:
    """None if the suite has no AgentCore runtime. Nothing is deleted unless every open pull request is known."""
    agent = read_settings(suite_folder(suite) / SETTINGS_FILE).agent
    if not (agent and (settings := agent.agentcore)):
        return None
    region = region_of(settings)
    raise_problems(aws_problems(region, "[agent.agentcore]"))
    with closing(aws_client(CONTROL_PLANE, region, retries={"mode": "standard"})) as control:
        live = [runtime for runtime in all_runtimes(control) if runtime["status"] != "DELETING"]
        ours = [(runtime, number) for runtime in live if (number := _pull_request(control, runtime, settings))]
        # Read second, so that the runtime of a pull request opened meanwhile is not taken for a leftover.
        still_open = _open_pull_requests()
        leftover = [runtime for runtime, number in ours if number not in still_open]
        faults = {runtime["agentRuntimeName"]: _delete(control, runtime) for runtime in leftover if delete}
    return Sweep(
        runtimes=len(ours),
        open_pull_requests=len(still_open),
        leftover=[runtime["agentRuntimeName"] for runtime in leftover],
        deleted=[name for name, fault in faults.items() if fault is None],
        failed={name: fault for name, fault in faults.items() if fault},
    )


def _open_pull_requests() -> set[int]:
    try:
        return open_pull_requests()
    except Unavailable as fault:
        raise Unavailable(f"The open pull requests could not be read, so nothing was deleted: {fault}") from None


def _pull_request(control: Any, runtime: Description, settings: AgentCoreSettings) -> int | None:
    """The number that a runtime of ours belongs to. A tag outranks the name, since it also says which repository."""
    if settings.runtime in (runtime["agentRuntimeName"], runtime["agentRuntimeId"], runtime["agentRuntimeArn"]):
        return None
    named = re.fullmatch(rf"{settings.prefix}(\d+)(_\w*)?", runtime["agentRuntimeName"]) if settings.prefix else None
    try:
        with aws_errors():
            tag = control.list_tags_for_resource(resourceArn=runtime["agentRuntimeArn"]).get("tags", {}).get(TAG)
    except AwsError as error:
        # It went meanwhile, or it is a stranger's, which a narrow role may not look at.
        if error.is_not_found or (error.status == 403 and settings.prefix and not named):
            return None
        raise
    repository = re.escape(os.environ.get("GITHUB_REPOSITORY", ""))
    match = re.fullmatch(rf"{repository}/(\d+)", tag, re.IGNORECASE) if tag else named
    return int(match[1]) if match else None


def _delete(control: Any, runtime: Description) -> str | None:
    """Why it could not be deleted, or None."""
    try:
        with aws_errors():
            control.delete_agent_runtime(agentRuntimeId=runtime["agentRuntimeId"])
    except Unavailable as fault:
        return None if isinstance(fault, AwsError) and fault.is_not_found else str(fault)
    return None
