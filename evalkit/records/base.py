"""What all records share."""

import hashlib
import json
from typing import Annotated, Any, TypeVar

import msgspec

FORMAT = 1
TOLERANCE = 1e-9  # A value this close to a threshold is on it.

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1)]
Number = TypeVar("Number", int, float)
Name = Annotated[str, msgspec.Meta(min_length=1)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, forbid_unknown_fields=True):
    """The base of all records: immutable, strict about unknown keys, and written without its defaults."""


def fingerprint(value: object) -> str:
    """A short hash of anything JSON can hold. Baselines store it, so it must never change."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def total(parts: list[Number | None]) -> Number | None:
    """Unknown unless there are parts, and every one is known."""
    known = [part for part in parts if part is not None]
    return round(sum(known), 10) if known and len(known) == len(parts) else None


def written(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def as_json(value: object) -> str:
    """Any value as JSON for a person or a model to read. What JSON cannot hold is shown as its `repr`."""
    return json.dumps(value, ensure_ascii=False, default=repr)
