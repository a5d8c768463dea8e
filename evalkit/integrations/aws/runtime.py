"""Finding an AgentCore runtime, and waiting until its endpoint serves the version that was deployed."""

import re
from collections.abc import Iterator
from typing import Any

from evalkit.agents.event_loop import in_thread
from evalkit.agents.session import Clock, expand_variables
from evalkit.integrations.aws.client import AwsError, aws_errors, call_aws
from evalkit.integrations.deploy.lifecycle import NeverReady
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentCoreSettings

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
