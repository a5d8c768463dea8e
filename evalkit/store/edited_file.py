"""A user's file that is open for editing."""

import difflib
from pathlib import Path

from evalkit.records.errors import EvalkitError
from evalkit.store.files import locked, reading, write_atomic

_PACKAGE = Path(__file__).resolve().parents[1]


class EditedFile:
    """`text` is the file as it was last read or saved, with its byte order mark and its own line endings."""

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
