"""Reading text, writing it atomically, and locking."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evalkit.records.errors import EvalkitError, InputError

MAX_TEXT_BYTES = 256 * 2**20
BUFFER_BYTES = 2**18


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what can go wrong in reading a user's file into a message."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it again with the encoding UTF-8") from None


def read_text(path: Path | str) -> str:
    path = Path(path)
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB; split it")
        return path.read_text(encoding="utf-8-sig")


def write_atomic(path: Path | str, content: str | bytes | Iterable[bytes]) -> None:
    """Replace the file whole, or leave it as it was."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        content = content.encode(errors="replace")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb", buffering=BUFFER_BYTES) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def scratch_folder(folder: Path) -> Path:
    """The folder's `.evalkit`, which git ignores."""
    scratch = folder / ".evalkit"
    if not (scratch / ".gitignore").exists():
        write_atomic(scratch / ".gitignore", "*\n")
    return scratch


class Busy(EvalkitError):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path | str, *, wait_s: float = 30) -> Iterator[None]:
    """Keep other evalkit processes from changing the file. The lock dies with its process."""
    import filelock

    path = Path(path)
    try:
        lock = filelock.FileLock(scratch_folder(path.parent) / f"{path.name}.lock").acquire(timeout=wait_s)
    except filelock.Timeout:
        raise Busy(f"{path}: another evalkit process is writing it; wait for that one to end") from None
    with lock:
        yield
