"""A tape takes the calls of one draw. A live one forwards them, and a replaying one answers them from a recording."""

import asyncio
import json
import re
from collections.abc import Sequence
from concurrent.futures import Future
from math import inf
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from evalkit.integrations.proxy.calls import Call, seconds_shared
from evalkit.store.patterns import without_matches
from evalkit.store.redaction import Redactor, map_text

# Calls that shared less time than this may only have followed each other closely.
LEAST_OVERLAP_S = 0.05
# How much later than on main a call may come, and still count as made together with another.
LATE_S = 1.0
# A timeout that was cut is in doubt unless it allows this many times what the recorded call took.
TIMEOUT_MARGIN = 2

_PLACE_IN_CODE = re.compile(r" \(\S+:\d+\)$")


class Matching:
    """What two requests or traces must share to be the same: all but credentials and what the suite ignores."""

    def __init__(self, ignore: Sequence[str], redactor: Redactor) -> None:
        self._ignore, self.redactor = ignore, redactor

    def stored(self, value: Any, session_id: str) -> Any:
        """JSON values as a recording holds them."""
        encoded, has_secret = self.redactor.encode(value)
        if has_secret:
            encoded = json.dumps(map_text(to_builtins(value, enc_hook=repr), self.redactor.text_with_digests)).encode()
        return json.loads(encoded.decode().replace(session_id, "{session_id}"))

    def stored_call(self, call: Call, session_id: str) -> Call:
        url, headers, request = self.stored([call.url, call.headers, call.request], session_id)
        return replace(call, url=url, headers=headers, request=request)

    def compared(self, stored: Any) -> Any:
        for pattern in self._ignore:
            stored = map_text(stored, lambda text, pattern=pattern: without_matches(pattern, text))  # type: ignore[misc]
        return _ordered(stored)

    def request(self, call: Call, session_id: str = "{session_id}") -> dict[str, Any]:
        """Everything about a call that may change its answer."""
        parts = {"address": f"{call.method} {call.url}", "headers": call.headers, "body": call.request}
        compared: dict[str, Any] = self.compared(self.stored(parts, session_id))
        return compared

    def trace(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A stored trace, less what differs between two runs of the same code or with where a line of it stands."""
        varying = ("draw", "latency_s", "session_id", "traceback", "span_count")
        kept = {name: value for name, value in fields.items() if name not in varying}
        kept["error"] = _PLACE_IN_CODE.sub("", kept.get("error") or "")
        kept["turn_ends"] = [end | {"latency_s": None} for end in kept.get("turn_ends", [])]
        compared: dict[str, Any] = self.compared(kept)
        return compared


def _ordered(value: Any, key: str = "") -> Any:
    """The order of keys means nothing, except in a schema, where it is the order in which a model writes them."""
    if isinstance(value, dict):
        return {name: _ordered(value[name], name) for name in (value if key == "properties" else sorted(value))}
    return [_ordered(item) for item in value] if isinstance(value, list) else value


class Tape:
    """The calls of a live draw, in the order in which they came.

    Attributes:
        has_all: False once a call came that could not be tied to any draw, and so may have been this one's.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.has_all = True

    def add_untied(self) -> None:
        self.has_all = False


class Replaying(Tape):
    """A tape that answers from a recording.

    Each recorded call answers one equal request, in any order, since calls that are made together have none.

    Attributes:
        unplayed: The recorded calls that have not been asked for, by their place, each with its compared request.
        played: The places of the others, in the order in which they were.
        miss: Gets the first request that no recorded call fits, or None for a call that was tied to no draw.
        doubt: What differs about a call that fits its recording, but may not go as well live.
        is_timed: Whether it matters that calls overlap as they did.
    """

    def __init__(self, recorded: Sequence[Call], matching: Matching, session_id: str, *, is_timed: bool) -> None:
        super().__init__()
        self.doubt, self.is_timed = "", is_timed
        self._asked = [asyncio.Event() for _ in recorded]
        self._recorded, self._matching, self._session_id = recorded, matching, session_id
        self.unplayed = {place: json.dumps(matching.request(call)) for place, call in enumerate(recorded)}
        self.played: list[int] = []
        self.miss: Future[dict[str, Any] | None] = Future()
        self.miss.set_running_or_notify_cancel()  # No waiter can cancel it now.

    async def play(self, call: Call) -> Call | None:
        """The recorded call that answers this one, if there is one."""
        request = self._matching.request(call, self._session_id)
        text = json.dumps(request)
        place = next((place for place, recorded in self.unplayed.items() if recorded == text), None)
        if place is None or self.miss.done():
            self._note_miss(request)
            return None
        del self.unplayed[place]
        self.played.append(place)
        self.calls.append(old := self._recorded[place])
        self._asked[place].set()
        needed_s = min(old.timeout_s or inf, TIMEOUT_MARGIN * seconds_shared(old))
        if call.timeout_s is not None and call.timeout_s < needed_s and call.timeout_s != old.timeout_s:
            self.doubt = "the time allowed for a model call"
        if self.is_timed:
            await self._wait_for_those_beside(old)
        return old

    async def _wait_for_those_beside(self, old: Call) -> None:
        """Calls that are still made together come without this one's answer, so only a change has to wait."""
        for other, asked in zip(self._recorded, self._asked, strict=True):
            if seconds_shared(old, other) > LEAST_OVERLAP_S and not (self.doubt or self.miss.done()):
                try:
                    await asyncio.wait_for(asked.wait(), max(other.started - old.started, 0) + LATE_S)
                except TimeoutError:
                    self.doubt = "the overlap of the model calls"

    def add_untied(self) -> None:
        self._note_miss(None)

    def _note_miss(self, request: dict[str, Any] | None) -> None:
        if not self.miss.done():
            self.miss.set_result(request)
