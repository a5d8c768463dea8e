"""The `[agent.agentcore]` table."""

from evalkit.records.base import Record


class AgentCoreSettings(Record, frozen=True, kw_only=True):
    runtime: str
    region: str | None = None
