"""What one code check is."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from evalkit.records.trace import Trace
from evalkit.records.wording import shorten

T = TypeVar("T")

MAX_QUOTE = 200


class Fault(NamedTuple):
    """What happened instead, worded to follow "expected ..., but"."""

    actual: str
    call: int | None = None
    param: str | None = None


class CannotCheck(Exception):
    """The check has no answer for this trace. That is an error, never a pass."""


class Check(NamedTuple):
    name: str
    expected: str
    find_fault: Callable[[Trace], Fault | None]


def recorded(value: T | None, what: str) -> T:
    if value is None:
        raise CannotCheck(f"the trace did not record {what}; have the agent report it, or remove the check")
    return value


def quote(value: Any) -> str:
    text = json.dumps(value[: MAX_QUOTE + 1] if isinstance(value, str) else value, ensure_ascii=False, default=repr)
    return shorten(text, MAX_QUOTE)
