"""The `[agent]` table."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from evalkit.records.agentcore_settings import AgentCoreSettings
from evalkit.records.base import Amount, Name, Positive, Record

Command = Annotated[list[str], Meta(min_length=1)]


class SpanSettings(Record, frozen=True, kw_only=True):
    """Spans are read from a collector's `file`, or else received on loopback. Port 0 is any free one."""

    file: Name | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    wait_s: Positive = 60
    quiet_s: Amount = 2


class AgentSettings(Record, frozen=True, kw_only=True):
    # The kind: exactly one.
    python: Name | None = None
    command: Command | None = None
    http: Name | None = None
    preset: Literal["claude", "codex", "opencode", "gemini"] | None = None
    agentcore: AgentCoreSettings | None = None

    timeout_s: Positive = 300
    simulated: bool = False
    env: dict[str, str] = {}
    spans: SpanSettings | None = None

    # HTTP agents.
    request: dict[str, Any] | None = None
    headers: dict[str, str] = {}
    answer: Name | None = None
    tool_calls: Name | None = None

    # Coding agents.
    workspace: bool = False
    repository: Name | None = None
    setup: list[str] = []
    args: list[str] = []
    model: Name | None = None

    # The lifecycle. `deploy` ends by itself; `serve` runs until evalkit stops it.
    deploy: Command | None = None
    serve: Command | None = None
    ready_url: Name | None = None
    ready_command: Command | None = None
    ready_file: Name | None = None
    teardown: Command | None = None
    deploy_timeout_s: Positive = 1800
    ready_timeout_s: Positive = 600

    @property
    def is_coding_agent(self) -> bool:
        return self.preset is not None or self.workspace

    @property
    def has_lifecycle(self) -> bool:
        return any((self.deploy, self.serve, self.teardown, self.ready_url, self.ready_command, self.ready_file))

    @property
    def has_authorization(self) -> bool:
        return "authorization" in map(str.lower, self.headers)
