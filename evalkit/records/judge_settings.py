"""The `[judge]` table."""

from typing import Annotated, Any, Literal

import msgspec

from evalkit.records.base import Amount, Name, Positive, PositiveCount, Record


class JudgeSettings(Record, frozen=True, kw_only=True):
    """`options` are added to each request as they are. No sampling parameter is sent unless it is set here."""

    model: Name | None = None
    provider: Literal["openai", "anthropic", "bedrock", "agentcore"] = "openai"
    base_url: Name | None = None
    api_key_env: Name | None = None
    headers: dict[str, str] = {}
    region: Name | None = None
    python: Name | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    max_tokens: PositiveCount | None = None
    options: dict[str, Any] = {}
    max_input_chars: PositiveCount = 400_000
    input_usd_per_million: Amount | None = None
    output_usd_per_million: Amount | None = None
    timeout_s: Positive = 120
    simulated: bool = False
