"""Following the JSON Lines file that a collector writes."""

import os
from contextlib import suppress
from pathlib import Path

from evalkit.integrations.otel.exports import spans_from
from evalkit.integrations.otel.inbox import Inbox
from evalkit.records.errors import InputError
from evalkit.store.files import reading
from evalkit.store.parsing import parse_json

BOOKMARK_BYTES = 4096


class SpanFile:
    """Starts at the file's present end, since nothing written before the run can carry one of its ids.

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
