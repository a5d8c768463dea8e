"""The `[agent.agentcore]` table, and the result of sweeping the runtimes that it names."""

from typing import Annotated

import msgspec

from evalkit.records.base import Amount, Name, Positive, Record

RuntimePrefix = Annotated[str, msgspec.Meta(pattern="^[a-zA-Z][a-zA-Z0-9_]*$")]


class AgentCoreSettings(Record, frozen=True, kw_only=True):
    """`runtime` is a name, an id or an ARN. A runtime named `prefix` and a number belongs to that pull request."""

    runtime: Name
    region: Name | None = None
    endpoint: Name = "DEFAULT"
    prefix: RuntimePrefix | None = None
    span_wait_s: Amount = 600
    poll_s: Positive = 10


class Sweep(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What `evalkit sweep` found. `runtimes` counts those made for a pull request, before any was deleted."""

    runtimes: int
    open_pull_requests: int
    leftover: list[str] = []
    deleted: list[str] = []
    failed: dict[str, str] = {}
