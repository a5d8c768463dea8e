"""Any Python value as JSON values. Workers load this module, so it imports only the standard library."""

import base64
import dataclasses
import json
import math
from collections import UserString, deque
from collections.abc import Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

OPAQUE = "python_type"
MAX_DEPTH = 150
MAX_INTEGER_BITS = 14_000  # Python refuses to write a much longer integer as digits.


def plain(value: object) -> Any:
    """A copy of the value that holds only what JSON can. It never raises.

    Decimals and fractions become numbers, and a duration its seconds. Dates, paths, UUIDs, bytes, NaN and infinity
    become text, sets become sorted lists, and records of any library become objects. An object of another kind
    becomes its `str()`, unless it is the whole value: that gives `{OPAQUE: its type's name}`, so that it cannot be
    taken for an answer.
    """
    try:
        return _converted(value, ())
    except Exception:
        return {OPAQUE: type(value).__name__}


def _converted(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, Enum):
        return _member(value.value, parents)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, Real | Decimal):
        return _number(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, date | time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, PurePath | UUID | UserString):
        return _text(str(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return _bytes(bytes(value))
    if id(value) in parents:
        return "<circular reference>"
    if len(parents) >= MAX_DEPTH:
        return "<nested too deeply>"
    return _container(value, (*parents, id(value)))


def _container(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, Mapping):
        return {_key(key, parents): _member(member, parents) for key, member in value.items()}
    if isinstance(value, Set):
        members = [_member(member, parents) for member in value]
        return sorted(members, key=lambda each: (0, each) if isinstance(each, int | float) else (1, str(each)))
    if isinstance(value, Sequence | deque | ValuesView):
        return [_member(member, parents) for member in value]
    return _converted(_contents(value), parents)


def _member(value: Any, parents: tuple[int, ...]) -> Any:
    with suppress(Exception):
        return _converted(value, parents)
    with suppress(Exception):
        # The default text holds an address, which would differ from draw to draw.
        if " at 0x" not in (text := str(value)):
            return _text(text)
    return f"<{type(value).__name__}>"


def _key(key: Any, parents: tuple[int, ...]) -> str:
    name = _member(key, parents)
    return name if isinstance(name, str) else json.dumps(name, ensure_ascii=False)


def _contents(value: Any) -> Any:
    """What a record or an array holds. Each library is known by its attributes, so that none has to be imported."""
    kind = type(value)
    if hasattr(kind, "__struct_fields__"):
        return _struct_fields(value)
    if hasattr(kind, "model_dump"):
        try:
            return value.model_dump()
        except Exception:  # pydantic refuses a cycle
            return dict(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in kind.__attrs_attrs__}
    if hasattr(kind, "__fields__") or isinstance(value, SimpleNamespace):  # The first is pydantic 1.
        return vars(value)
    if hasattr(kind, "tolist"):
        is_time = getattr(getattr(value, "dtype", None), "kind", None) == "M"  # numpy would give bare nanoseconds
        return (value.astype(str) if is_time else value).tolist()
    if hasattr(kind, "to_dict"):
        return value.to_dict()
    raise TypeError(kind.__name__)


def _struct_fields(struct: Any) -> dict[str, Any]:
    config = struct.__struct_config__
    fields = {} if config.tag is None else {config.tag_field: config.tag}
    for name, key in zip(struct.__struct_fields__, struct.__struct_encode_fields__, strict=True):
        value = getattr(struct, name)
        if type(value).__name__ != "UnsetType" and not (value is None and config.omit_defaults):
            fields[key] = value
    return fields


def _number(value: Any) -> int | float | str:
    if isinstance(value, Integral):
        whole = int(value)
        return whole if whole.bit_length() <= MAX_INTEGER_BITS else f"{Decimal(whole):e}"
    number = float(value)
    if not math.isfinite(number):
        return json.dumps(number)
    is_exact = isinstance(value, Decimal) or hasattr(value, "denominator")
    return int(value) if is_exact and value == int(value) else number


def _text(text: str) -> str:
    """Exactly a `str`. Half a surrogate pair, which no file can hold, becomes "?"."""
    if text.isascii():
        return str.__str__(text)
    paired = str.encode(text, "utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return paired.encode(errors="replace").decode()


def _bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return base64.b64encode(data).decode()
