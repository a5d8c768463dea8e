"""A preset runs a coding agent's command line without a person, and with none of that person's own settings."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evalkit.records.settings import AgentSettings


@dataclass(frozen=True)
class Preset:
    """How to install, start and configure one coding agent.

    `defaults` give way to the same flag in `args`. `configure` fills a scratch folder and says how to use it.
    `retry_notice` matches what the program prints when a call to its model has failed and it will try again.
    """

    package: str
    command: list[str]
    defaults: dict[str, str]
    retry_notice: str
    configure: Callable[[Path], dict[str, str]]

    def argv(self, settings: AgentSettings) -> list[str]:
        given = {argument.partition("=")[0] for argument in settings.args}
        flags = self.defaults | ({"--model": settings.model} if settings.model else {})
        return [
            *self.command,
            *(f"{flag}={value}" for flag, value in flags.items() if flag not in given),
            *settings.args,
        ]


def _claude(config: Path) -> dict[str, str]:
    return {"CLAUDE_CONFIG_DIR": str(config), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}


def _codex(config: Path) -> dict[str, str]:
    (config / "config.toml").write_text('sandbox_mode = "workspace-write"\n')
    key = os.environ.get("CODEX_API_KEY") or os.environ.get("OPENAI_API_KEY")
    return {"CODEX_HOME": str(config)} | ({"CODEX_API_KEY": key} if key else {})


def _opencode(config: Path) -> dict[str, str]:
    folders = {f"XDG_{kind}_HOME": str(config / kind.lower()) for kind in ("CONFIG", "DATA", "STATE")}
    return folders | {"OPENCODE_DISABLE_AUTOUPDATE": "1"}


def _gemini(config: Path) -> dict[str, str]:
    auth = "vertex-ai" if os.environ.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "gemini-api-key"
    settings = {
        "context": {"fileName": ["GEMINI.md", "AGENTS.md"]},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": auth}},
    }
    (config / ".gemini").mkdir()
    (config / ".gemini/settings.json").write_text(json.dumps(settings))
    return {"GEMINI_CLI_HOME": str(config)}


PRESETS = {
    "claude": Preset(
        package="@anthropic-ai/claude-code",
        command=["claude", "--print", "--output-format=stream-json", "--verbose", "--no-session-persistence"],
        defaults={"--permission-mode": "acceptEdits", "--setting-sources": "project"},
        retry_notice=r'"subtype": ?"api_retry".*',
        configure=_claude,
    ),
    "codex": Preset(
        package="@openai/codex",
        command=["codex", "exec", "--json", "--ephemeral"],
        defaults={},
        retry_notice=r'"message": ?"Reconnecting.*',
        configure=_codex,
    ),
    "opencode": Preset(
        package="opencode-ai",
        command=["opencode", "run", "--format=json", "--print-logs", "--log-level=ERROR"],
        defaults={"--title": "evalkit"},  # Without a title it pays a model to write one.
        retry_notice=r"(?m)^(?!\{).*AI_APICallError.*",
        configure=_opencode,
    ),
    "gemini": Preset(
        package="@google/gemini-cli",
        command=["gemini", "--output-format=stream-json", "--skip-trust"],
        defaults={"--approval-mode": "auto_edit"},
        retry_notice=r"(?m)^Attempt \d+ failed.*",
        configure=_gemini,
    ),
}
