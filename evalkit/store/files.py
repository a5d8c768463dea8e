"""Reading text, writing it atomically, and locking."""

import difflib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from evalkit.records.errors import EvalkitError, InputError

_PACKAGE = Path(__file__).resolve().parents[1]


def packaged(relative: str) -> Path:
    """A wheel holds them inside the package, and a checkout beside it."""
    inside = _PACKAGE / relative
    return inside if inside.exists() else _PACKAGE.parent / relative


def extra_problems(extra: str, module: str) -> list[str]:
    """What to tell a user who lacks `module`, which `extra` brings. Nothing if it is there."""
    if find_spec(module):
        return []
    return [
        f'{module} is not installed; add the {extra} extra: pip install ".[{extra}]" in a checkout of evalkit, '
        f'or pip install "agent-evalkit[{extra}] @ git+URL" with the URL of its repository'
    ]


class EditedFile:
    """A file that is saved only if nobody else has changed it meanwhile.

    `text` is the file as it was last read or saved, with its byte order mark and its own line endings.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.text = self._on_disk()

    def diff(self, edited: str) -> list[str]:
        """The lines of a unified diff, without the two that name the file."""
        lines = difflib.unified_diff(self.text.splitlines(), edited.splitlines(), lineterm="", n=1)
        return list(lines)[2:]

    def save(self, edited: str) -> None:
        if self.path.resolve().is_relative_to(_PACKAGE):
            raise EvalkitError("This example is part of evalkit itself. `evalkit init DIR` makes a copy that is yours.")
        with locked(self.path, wait_s=5):
            if self._on_disk() != self.text:
                raise EvalkitError(
                    f"{self.path.name} changed on disk since it was opened, so nothing was saved. "
                    "Reload puts your edits on top of the new file; read the diff, then save again."
                )
            write_atomic(self.path, edited)
        self.text = edited

    def _on_disk(self) -> str:
        with reading(self.path):
            return self.path.read_bytes().decode() if self.path.exists() else ""


MAX_TEXT_BYTES = 256 * 2**20
BUFFER_BYTES = 2**18
_CONFLICT_MARKER = re.compile(r"\n(?:(<{7}|>{7})(?: .*)?|={7})$", re.MULTILINE)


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


def read_merged_text(path: Path | str) -> str:
    """The text of a file that git may have left with a conflict in it."""
    text = read_text(path)
    refuse_conflict(path, text)
    return text


def refuse_conflict(path: Path | str, text: str, first_line: int = 1) -> None:
    for marker in _CONFLICT_MARKER.finditer(f"\n{text}"):
        if marker[1] or Path(path).suffix not in (".md", ".txt"):  # In prose, equals signs underline a heading.
            line = first_line + text.count("\n", 0, marker.start())
            raise InputError(
                f"{path}:{line}: a git conflict marker; finish the merge by keeping the lines that you want from "
                "each side, and deleting those that start with <<<<<<<, ======= or >>>>>>>"
            )


def write_atomic(path: Path | str, content: str | bytes | Iterable[bytes]) -> None:
    """Replace the file whole, or leave it as it was."""
    if isinstance(content, str):
        content = content.encode(errors="replace")
    with replacing(path) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


@contextmanager
def replacing(path: Path | str) -> Iterator[BinaryIO]:
    """A file to write, which takes this one's place only if the block ends well."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb", buffering=BUFFER_BYTES) as file:
            yield file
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
