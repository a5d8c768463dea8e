"""Finding, and on request deleting, the AgentCore runtimes that closed pull requests left behind."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from evalkit.integrations.aws.client import AwsError, aws_client, aws_errors, aws_problems
from evalkit.integrations.aws.runtime import CONTROL_PLANE, Description, all_runtimes, region_of
from evalkit.integrations.github.api import open_pull_requests
from evalkit.records.errors import Unavailable
from evalkit.records.settings import AgentCoreSettings, Sweep
from evalkit.store.parsing import raise_problems
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import suite_folder

TAG = "evalkit:pull-request"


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
