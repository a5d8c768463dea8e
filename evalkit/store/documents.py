"""The files we write: JSON or JSON Lines, redacted, and stamped with their format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from evalkit.records.base import FORMAT
from evalkit.records.errors import InputError
from evalkit.store.files import read_merged_text, write_atomic
from evalkit.store.parsing import convert, json_texts, parse_json, raise_problems
from evalkit.store.redaction import current_redactor

T = TypeVar("T")


def append_lines(path: Path, records: Iterable[object]) -> None:
    """Add to a file that grows as each paid call ends, so that a killed run loses nothing."""
    redactor = current_redactor()
    with path.open("ab") as file:
        file.write(b"".join(stamped(redactor.encode(record)[0]) for record in records))


def whole_lines(path: Path, kind: type[T]) -> Iterator[T]:
    """Skip the lines that a kill or a full disk cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield msgspec.convert(without_stamp(msgspec.json.decode(line)), kind)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue


_STAMP = b'{"format":%d' % FORMAT


def stamped(encoded: bytes) -> bytes:
    """An encoded record as a line of one of our files."""
    return b"%s%s%s\n" % (_STAMP, b"," * (encoded != b"{}"), encoded[1:])


def without_stamp(value: Any) -> Any:
    """Refuse a newer format by name, before its new keys can be taken for mistakes."""
    if not isinstance(value, dict) or type(value.get("format")) is not int:
        return value
    if value["format"] > FORMAT:
        raise InputError(
            f"format {value['format']} is newer than format {FORMAT}, which this evalkit reads; upgrade evalkit"
        )
    return {key: item for key, item in value.items() if key != "format"}


def write_document(path: Path, record: object, *, indent: int = 2) -> None:
    encoded = stamped(current_redactor().encode(record)[0])
    write_atomic(path, msgspec.json.format(encoded, indent=indent) + b"\n" if indent else encoded)


def read_document(path: Path, kind: type[T]) -> T:
    return _parse(read_merged_text(path), kind, str(path))


def write_lines(path: Path, records: Iterable[object]) -> None:
    redactor = current_redactor()
    write_atomic(path, (stamped(redactor.encode(record)[0]) for record in records))


def read_lines(path: Path, kind: type[T]) -> Iterator[T]:
    for line, text in json_texts(path):
        yield _parse(text, kind, f"{path}:{line}")


@dataclass(frozen=True)
class Reread(Generic[T]):
    """Records that are read afresh on each pass, so that they need not all be in memory."""

    read: Callable[[], Iterable[T]]

    def __iter__(self) -> Iterator[T]:
        return iter(self.read())


def _parse(text: str, kind: type[T], place: str) -> T:
    try:
        return convert(without_stamp(parse_json(text, unique_keys=True)), kind)
    except InputError as error:
        raise_problems([f"{place}: {problem}" for problem in error.problems])
        raise
