"""The `{placeholders}` and `${VARIABLES}` that `[agent]` may hold."""

import asyncio
import os
import re
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from evalkit.agents.workers import Host, ThisProcess
from evalkit.records.base import written
from evalkit.records.case import Case, Input
from evalkit.records.run import Finding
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
    """One draw as the agent's side sees it, at one of its turns.

    Attributes:
        host: Where its Python code runs.
        input: What the user says in this turn, if that is not the case's own input.
        messages: The case's history and the earlier turns, as chat messages.
        fixture: What the fixture yielded, if that is plain data.
        added_env: Tells a process that is started for this session where to send its spans and its model calls.
        cleanup: What is to be closed when the draw ends.
        warnings: Takes what goes wrong without harming the draw.
        count_call: Is told of each call before it is made, with the number of its turn.
        spend: Is told what each call cost.
    """

    case: Case
    draw: int
    host: Host = field(default_factory=ThisProcess)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    turn: int = 0
    input: Input = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    fixture: Any = None
    added_env: dict[str, str] = field(default_factory=dict)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    warnings: list[Finding] = field(default_factory=list)
    count_call: Callable[[int], None] = lambda turn: None
    spend: Callable[[float | None], None] = lambda usd: None

    def __post_init__(self) -> None:
        if self.input == "" and not self.turn:
            object.__setattr__(self, "input", next(iter(self.case.inputs), ""))

    @property
    def prompt(self) -> str:
        return written(self.input)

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
    def values(self) -> dict[str, Any]:
        """What each placeholder stands for."""
        return {
            "prompt": self.input,
            "messages": [*self.messages, {"role": "user", "content": self.prompt}],
            "context": self.case.context,
            "fixture": self.fixture,
            "session_id": self.id,
            "case_id": self.case.id,
            "draw": str(self.draw),
        }

    @property
    def placeholders(self) -> dict[str, str]:
        return {name: written(value) for name, value in self.values.items()}

    @property
    def env(self) -> dict[str, str]:
        given = {"case_id": self.case.id, "draw": self.draw, "session_id": self.id, "turn": self.turn}
        given |= {name: value for name, value in (("context", self.case.context), ("fixture", self.fixture)) if value}
        return {f"EVALKIT_{name.upper()}": written(value) for name, value in given.items()} | self.added_env

    @property
    def headers(self) -> dict[str, str]:
        return {"traceparent": self.traceparent, "baggage": f"session.id={self.id}", "X-Session-Id": self.id}


Invoker = Callable[[Session], Awaitable[Trace]]


PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
VARIABLE = re.compile(r"\$\{(\w+)\}")
TAKE_VARIABLES = ("http", "ready_url", "headers", "env")
TAKE_PORT = (*TAKE_VARIABLES, "command", "deploy", "serve", "ready_command", "teardown")


def fill(template: Any, values: Mapping[str, Any]) -> Any:
    """Fill the known placeholders in every string of `template`, in one pass, so that a prompt's braces stay.

    A string that is one placeholder and nothing else becomes its value, whatever its type.
    """

    def filled(text: str) -> Any:
        if (whole := PLACEHOLDER.fullmatch(text)) and whole[1] in values:
            return values[whole[1]]
        return PLACEHOLDER.sub(lambda match: written(values.get(match[1], match[0])), text)

    return map_text(template, filled)


def request_body(settings: AgentSettings, session: Session) -> Any:
    default = {"prompt": "{prompt}"} | ({"context": "{context}"} if session.case.context else {})
    return fill(settings.request or default, session.values)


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
