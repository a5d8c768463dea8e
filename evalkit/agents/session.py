"""The `{placeholders}` and `${VARIABLES}` that `[agent]` may hold."""

import asyncio
import os
import re
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from evalkit.agents.workers import Host, ThisProcess
from evalkit.records.case import Case
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import Trace
from evalkit.store.redaction import map_text

T = TypeVar("T")

FIRST_PAUSE_S = 0.05


class Clock:
    """Wall time from deploy to teardown, and wall time spent polling. `None` means that there was none."""

    def __init__(self) -> None:
        self.runtime_minutes: float | None = None
        self.polling_minutes: float | None = None
        self._polls = 0
        self._polling_since = 0.0

    async def poll(self, probe: Callable[[], Awaitable[T | None]], *, cap_s: float, every_s: float) -> T | None:
        """The first value of `probe` that is not None, or None after `cap_s`. Pauses grow to `every_s`."""
        pause = min(FIRST_PAUSE_S, every_s)
        with self._polling():
            try:
                async with asyncio.timeout(cap_s) as cap:
                    while (found := await probe()) is None:
                        await asyncio.sleep(pause)
                        pause = min(pause * 2, every_s)
                    return found
            except TimeoutError:
                if not cap.expired():
                    raise
                return None

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.runtime_minutes = (time.monotonic() - started) / 60

    @contextmanager
    def _polling(self) -> Iterator[None]:
        """Polls that overlap count once: eight draws waiting together for a minute cost one CI minute."""
        if not self._polls:
            self._polling_since = time.monotonic()
        self._polls += 1
        try:
            yield
        finally:
            self._polls -= 1
            if not self._polls:
                self.polling_minutes = (self.polling_minutes or 0) + (time.monotonic() - self._polling_since) / 60


RUN_ID = "EVALKIT_RUN_ID"
# The pid of the run and its suite's folder, by which `evalkit teardown` finds the draws that a killed run left.
OWNER = "EVALKIT_OWNER"


@dataclass(frozen=True)
class Session:
    """`exporter_env` tells the OpenTelemetry SDK of a process started for this session where to send its spans."""

    case: Case
    draw: int
    host: Host = field(default_factory=ThisProcess)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    exporter_env: dict[str, str] = field(default_factory=dict)

    @property
    def trace_id(self) -> str:
        return self.id.replace("-", "")

    @property
    def span_id(self) -> str:
        """The span that stands for evalkit's call. It is never exported, so its children are the trace's roots."""
        return self.trace_id[16:]

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-01"

    @property
    def placeholders(self) -> dict[str, str]:
        return {"prompt": self.case.prompt, "session_id": self.id, "case_id": self.case.id, "draw": str(self.draw)}

    @property
    def env(self) -> dict[str, str]:
        ids = {"EVALKIT_CASE_ID": self.case.id, "EVALKIT_DRAW": str(self.draw), "EVALKIT_SESSION_ID": self.id}
        return ids | self.exporter_env

    @property
    def headers(self) -> dict[str, str]:
        return {"traceparent": self.traceparent, "baggage": f"session.id={self.id}", "X-Session-Id": self.id}


Invoker = Callable[[Session], Awaitable[Trace]]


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
