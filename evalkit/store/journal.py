"""Files that grow by a line as each paid call ends, so that a killed run loses nothing."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from evalkit.store.documents import stamped, without_stamp
from evalkit.store.redaction import current_redactor

T = TypeVar("T")


def append_lines(path: Path, records: Iterable[object]) -> None:
    redactor = current_redactor()
    append_encoded(path, (redactor.encode(record)[0] for record in records))


def append_encoded(path: Path, records: Iterable[bytes]) -> None:
    """For records that a redactor has already encoded."""
    with path.open("ab") as file:
        file.write(b"".join(map(stamped, records)))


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
