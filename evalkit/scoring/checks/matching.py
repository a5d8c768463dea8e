"""Pairing what was expected with what happened, one to one."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import UNSET

from evalkit.records.trace import ToolCall
from evalkit.scoring.checks.check import quote, recorded


class Difference(NamedTuple):
    """The first place where two values part. UNSET stands for a key that is not there."""

    path: str
    expected: Any
    actual: Any

    def __str__(self) -> str:
        name = self.path or "the arguments"
        if self.actual is UNSET:
            return f"no {name}"
        instead = "" if self.expected is UNSET else f" instead of {quote(self.expected)}"
        return f"{name} = {quote(self.actual)}{instead}"


def arguments_of(call: ToolCall) -> Any:
    """Some agents record arguments as JSON text. Text that is not JSON is the model's own mistake, and stays text."""
    arguments = recorded(call.arguments, f"the arguments of {call.name}")
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def value_at(value: Any, path: str) -> Any:
    """Follow `items.0.sku` or `items[0].sku`; UNSET if it leads nowhere."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for key in re.findall(r"[^.\[\]]+", path):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key, UNSET) if isinstance(value, dict) else UNSET
    return value


def difference(expected: Any, actual: Any, *, subset: bool, path: str = "") -> Difference | None:
    """With `subset`, objects at any depth may hold further keys. `true` is not 1, and "1" is not 1."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = expected if subset else expected | actual
        pairs = [(key, expected.get(key, UNSET), actual.get(key, UNSET)) for key in keys]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = list(zip(range(len(expected)), expected, actual, strict=True))
    elif expected == actual and isinstance(expected, bool) == isinstance(actual, bool):
        return None
    else:
        return Difference(path, expected, actual)
    inner = (difference(one, other, subset=subset, path=f"{path}.{key}".removeprefix(".")) for key, one, other in pairs)
    return next(filter(None, inner), None)


Wanted = TypeVar("Wanted")
Found = TypeVar("Found")


def count_paired(wanted: Sequence[Wanted], found: Sequence[Found], fits: Callable[[Wanted, Found], bool]) -> int:
    """How many of `wanted`, from the first on, can each have a partner of their own in `found`.

    Taking the first fit is not enough: a loose expectation may take the only partner of a strict one.
    """
    partners: dict[int, Wanted] = {}

    def pair(one: Wanted, tried: set[int]) -> bool:
        free_first = sorted((index for index, other in enumerate(found) if fits(one, other)), key=partners.__contains__)
        for index in free_first:
            if index not in tried:
                tried.add(index)
                if index not in partners or pair(partners[index], tried):
                    partners[index] = one
                    return True
        return False

    return next((count for count, one in enumerate(wanted) if not pair(one, set())), len(wanted))
