"""The `[agent]` table."""

from typing import Literal

from evalkit.records.agentcore_settings import AgentCoreSettings
from evalkit.records.base import Name, Positive, Record


class AgentSettings(Record, frozen=True, kw_only=True):
    python: Name | None = None
    command: list[str] | None = None
    http: Name | None = None
    preset: Literal["claude", "codex", "opencode", "gemini"] | None = None
    agentcore: AgentCoreSettings | None = None
    timeout_s: Positive = 300
    simulated: bool = False
