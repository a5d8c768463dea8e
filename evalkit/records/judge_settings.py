"""The `[judge]` table."""

from typing import Literal

from evalkit.records.base import Name, Positive, Record


class JudgeSettings(Record, frozen=True, kw_only=True):
    model: Name | None = None
    provider: Literal["openai", "anthropic", "bedrock", "agentcore"] = "openai"
    base_url: Name | None = None
    api_key_env: Name | None = None
    region: Name | None = None
    python: Name | None = None
    timeout_s: Positive = 120
    simulated: bool = False
