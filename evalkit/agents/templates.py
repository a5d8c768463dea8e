"""The `{placeholders}` and `${VARIABLES}` that `[agent]` may hold."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.agents.session import Session
from evalkit.records.agent_settings import AgentSettings
from evalkit.store.redaction import map_text, treat_as_secret

PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
VARIABLE = re.compile(r"\$\{(\w+)\}")
TAKE_VARIABLES = ("http", "ready_url", "headers", "env")
TAKE_PORT = (*TAKE_VARIABLES, "command", "deploy", "serve", "ready_command", "teardown")


def fill(template: Any, values: Mapping[str, str]) -> Any:
    """Fill the known placeholders in every string of `template`, in one pass, so that a prompt's braces stay."""
    return map_text(template, lambda text: PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text))


def request_body(settings: AgentSettings, session: Session) -> Any:
    return fill(settings.request or {"prompt": "{prompt}"}, session.placeholders)


def resolved(settings: AgentSettings, ports: Mapping[str, str]) -> AgentSettings:
    """With its variables read and `{port}` filled in. What is left to fill belongs to a draw."""
    queries = [(url or "").partition("?")[2] for url in (settings.http, settings.ready_url)]
    for variable in VARIABLE.findall(" ".join([*settings.headers.values(), *queries])):
        treat_as_secret(variable)
    filled = {name: fill(getattr(settings, name), ports) for name in TAKE_PORT}
    expanded = {name: map_text(filled[name], expand_variables) for name in TAKE_VARIABLES}
    return replace(settings, **(filled | expanded))


def expand_variables(text: str) -> str:
    return VARIABLE.sub(lambda match: os.environ.get(match[1], "").strip(), text)


def find_program(program: str | Path, settings: AgentSettings) -> str | None:
    """On the PATH that the agent's commands will have."""
    return shutil.which(program, path=expand_variables(settings.env["PATH"]) if "PATH" in settings.env else None)


def unset_variables(text: str) -> list[str]:
    """An empty variable counts as unset, since that is how CI hands over a secret it does not have."""
    return [name for name in VARIABLE.findall(text) if not os.environ.get(name)]
