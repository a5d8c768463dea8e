"""Reading loosely typed JSON. Other tools' formats keep changing, so a value of the wrong type counts as absent."""

from collections.abc import Iterable, Mapping
from typing import Any

from evalkit.records.base import Number
from evalkit.records.errors import InputError
from evalkit.store.parsing import parse_json

Json = dict[str, Any]

LARGEST_AMOUNT = 1e15


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects_in(value: Any) -> list[Json]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def first_object(value: Any) -> Json:
    """The first object in a list, such as a reply's choices. It is empty if there is none."""
    return next(iter(objects_in(value)), {})


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def as_name(value: Any) -> str | None:
    """An id or a name as text, also when it was written as a whole number."""
    return str(value) if type(value) is int else as_text(value) or None


def as_amount(value: Any) -> float | None:
    try:
        amount = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return amount if 0 <= amount <= LARGEST_AMOUNT and not isinstance(value, bool) else None


def as_count(value: Any) -> int | None:
    amount = as_amount(value)
    return None if amount is None else int(amount)


def first(fields: Mapping[str, Any], *keys: str) -> Any:
    """The value under the first of these keys that has one."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def at(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        value = as_object(value).get(key)
    return value


def known_sum(numbers: Iterable[Number | None]) -> Number | None:
    """The sum of the known numbers, or None when none is known."""
    known = [number for number in numbers if number is not None]
    return sum(known) if known else None


def decoded(value: Any) -> Any:
    """The object, array or string that a text holds as JSON; anything else as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[", '"')):
        return value
    try:
        return parse_json(value)
    except InputError:
        return value
