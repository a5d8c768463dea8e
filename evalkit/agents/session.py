"""One session a draw: the ids by which an agent, and later its spans, know which draw they belong to."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from evalkit.records.case import Case
from evalkit.records.trace import Trace

RUN_ID = "EVALKIT_RUN_ID"
# The pid of the run and its suite's folder, by which `evalkit teardown` finds the draws that a killed run left.
OWNER = "EVALKIT_OWNER"


@dataclass(frozen=True)
class Session:
    """`exporter_env` tells the OpenTelemetry SDK of a process started for this session where to send its spans."""

    case: Case
    draw: int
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


Drawer = Callable[[Case, int], Awaitable[Trace]]
Invoker = Callable[[Session], Awaitable[Trace]]
