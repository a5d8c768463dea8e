"""The `[agent.agentcore]` table."""

from typing import Annotated

import msgspec

from evalkit.records.base import Name, Record

RuntimePrefix = Annotated[str, msgspec.Meta(pattern="^[a-zA-Z][a-zA-Z0-9_]*$")]


class AgentCoreSettings(Record, frozen=True, kw_only=True):
    """`runtime` is a name, an id or an ARN. A runtime named `prefix` and a number belongs to that pull request."""

    runtime: Name
    region: Name | None = None
    endpoint: Name = "DEFAULT"
    prefix: RuntimePrefix | None = None
