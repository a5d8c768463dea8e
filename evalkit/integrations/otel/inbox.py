"""Arriving spans, sorted by the draw that they belong to. They come from our receiver or from a file."""

import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from evalkit.agents.session import Session
from evalkit.integrations.otel.spans import Span, spans_from
from evalkit.records.errors import InputError
from evalkit.store.files import reading
from evalkit.store.parsing import parse_json

SESSION_RESOURCE = "evalkit.session_id"


@dataclass
class Arrivals:
    """One session's spans and log records so far. `tangled` means that one of its traces is another session's too."""

    session: Session
    records: dict[Hashable, Span] = field(default_factory=dict)
    changed_at: float = 0.0
    tangled: bool = False

    def add(self, span: Span) -> None:
        # Exporters send a batch again when unsure that it arrived. Log records have no id of their own.
        key = repr(span) if span.is_log else (span.trace_id, span.span_id)
        if key not in self.records:
            self.records[key] = span
            self.changed_at = time.monotonic()

    @property
    def spans(self) -> list[Span]:
        return list(self.records.values())

    @property
    def is_whole(self) -> bool:
        """Nothing refers to a span that has not arrived. A root ends last, so this includes every root."""
        arrived = {(span.trace_id, span.span_id) for span in self.spans if not span.is_log}
        wanted = {(span.trace_id, span.span_id if span.is_log else span.parent_id) for span in self.spans}
        return bool(arrived) and all(span_id in ("", self.session.span_id) for _, span_id in wanted - arrived)


class Inbox:
    """The place where spans wait for their draw.

    `unclaimed` holds spans by trace id until a span of that trace names a session, as often only the root does.
    """

    def __init__(self) -> None:
        self.unclaimed: defaultdict[str, list[Span]] = defaultdict(list)
        self.unreadable = 0
        self._sessions: dict[str, Arrivals] = {}
        self._owners: dict[str, Arrivals] = {}

    @contextmanager
    def expecting(self, session: Session) -> Iterator[Arrivals]:
        """Afterwards the session's ids stay known, so that its stragglers are not taken for strangers."""
        arrivals = self._sessions[session.id] = self._owners[session.trace_id] = Arrivals(session)
        try:
            yield arrivals
        finally:
            arrivals.records.clear()

    def deliver(self, spans: Iterable[Span], session_id: str = "") -> None:
        """`session_id` is given when the spans came from a process that served that session alone."""
        for span in spans:
            sender = session_id or str(span.resource.get(SESSION_RESOURCE))
            if arrivals := self._sessions.get(sender) or self._owner_of(span):
                arrivals.add(span)
            else:
                self.unclaimed[span.trace_id].append(span)

    def _owner_of(self, span: Span) -> Arrivals | None:
        """A session's id is unique enough to be recognised under whatever name an agent records it."""
        values = [value for value in span.attributes.values() if isinstance(value, str)]
        for named in filter(None, map(self._sessions.get, values)):
            owner = self._owners.setdefault(span.trace_id, named)
            if owner is not named:
                owner.tangled = named.tangled = True
            for earlier in self.unclaimed.pop(span.trace_id, ()):
                owner.add(earlier)
        return self._owners.get(span.trace_id)


BOOKMARK_BYTES = 4096


class SpanFile:
    """The JSON Lines file that a collector writes, followed from where it ended when the run began.

    The bookmark is the bytes before that place. When they are no longer there, the file has been started afresh.
    """

    def __init__(self, path: Path, inbox: Inbox) -> None:
        self._path = path
        self._inbox = inbox
        self._place, self._bookmark = 0, b""
        with reading(path), suppress(FileNotFoundError), path.open("rb") as file:
            self._place = file.seek(0, os.SEEK_END)
            file.seek(max(0, self._place - BOOKMARK_BYTES))
            self._bookmark = file.read(min(self._place, BOOKMARK_BYTES))

    def deliver_new_lines(self) -> None:
        with reading(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._place - len(self._bookmark))
            if file.read(len(self._bookmark)) != self._bookmark:
                self._place, self._bookmark = file.seek(0), b""
            for line in file:
                try:
                    text = line.decode("utf-8-sig", errors="replace")
                    self._inbox.deliver(spans_from(parse_json(text)) if text.strip() else [])
                except InputError:
                    if not line.endswith(b"\n"):
                        break  # still being written
                    self._inbox.unreadable += 1
                self._place += len(line)
                self._bookmark = (self._bookmark + line)[-BOOKMARK_BYTES:]
