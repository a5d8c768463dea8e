"""The shape that the chat services share, and what their HTTP errors mean."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from evalkit.agents.calls import Rejected
from evalkit.agents.outages import http_fault
from evalkit.records.base import Record
from evalkit.records.errors import Unavailable
from evalkit.records.wording import shorten
from evalkit.scoring.judges.grade import CannotGrade
from evalkit.store.redaction import redact

MAX_QUOTED_CHARS = 500

_TOO_LONG = re.compile(r"context.(length|size|window)|too long|too large|too many (input )?tokens", re.I)


class Completion(Record, frozen=True, kw_only=True):
    """`stop` is the service's own word for why the reply ended. `input_tokens` includes the cached ones."""

    text: str
    stop: str | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    model: str | None = None


Complete = Callable[[str, str], Awaitable[Completion]]


class Service(Protocol):
    """`open` yields a function from the instructions and the transcript to the model's reply."""

    @property
    def url(self) -> str: ...

    def problems(self) -> list[str]: ...

    def open(self) -> AbstractAsyncContextManager[Complete]: ...


def quoted(text: str) -> str:
    """A reply or an error body on one line, for a message."""
    return shorten(redact(text), MAX_QUOTED_CHARS, one_line=True)


def http_error(status: int, body: str, headers: Mapping[str, str]) -> Exception:
    message = f"HTTP {status}: {quoted(body)}".removesuffix(": ")
    if status == 413 or (status in (400, 422) and _TOO_LONG.search(body)):
        return CannotGrade(f"the trace is too long for the judge; choose a model with a longer context ({message})")
    if status == 400 and "content_filter" in body:
        return CannotGrade(f"the judge's content filter refused the trace ({message})")
    if status in (404, 405) or status < 400:
        return Unavailable(f"{message}; check model and base_url in [judge]", retry=False)
    if status in (401, 403):
        message += "; check the judge's key"
    return http_fault(status, message, headers) or Rejected(message)


def with_options(request: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The request without its unset keys. An option adds a key or replaces it, and an empty table removes it."""
    return {key: value for key, value in {**request, **options}.items() if value not in (None, {})}
