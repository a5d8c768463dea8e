"""The diff of a file's unsaved edits, and the buttons that save them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import ipywidgets as w

from evalkit.store.files import EditedFile
from evalkit.store.redaction import redact
from evalkit.views.html import render
from evalkit.views.widgets import Notice, column, html, row


class Edits(Protocol):
    """Unsaved changes to one file."""

    file: EditedFile

    def diff(self) -> list[str]: ...

    def save(self) -> None: ...

    def reload(self) -> None: ...


class SaveBar:
    """`on_change` is called once the file has been saved or read again."""

    def __init__(
        self,
        edits: Edits,
        on_change: Callable[[], None],
        *,
        label: str = "Save",
        beside: Sequence[w.Button] = (),
    ) -> None:
        self._edits, self._on_change = edits, on_change
        self.notice, self.diff = Notice(), html()
        self.save = self.notice.button(label, self._save, look="ek-primary")
        self.reload = self.notice.button("Reload", self._reload)
        self.reload.tooltip = "Read the file again, and keep the unsaved edits"
        self.widget = column(row(self.save, *beside, self.reload, self.notice.widget), self.diff, look="ek-section")

    def refresh(self) -> None:
        self.notice.say(None)
        lines = [redact(line) for line in self._edits.diff()]
        self.diff.value = render("widget_diff.html", lines=lines, path=self._edits.file.path)

    def _save(self) -> str:
        before = self._edits.file.text
        self._edits.save()
        self._on_change()
        return "Nothing to save." if self._edits.file.text == before else f"Saved {self._edits.file.path.name}."

    def _reload(self) -> str:
        self._edits.reload()
        self._on_change()
        return f"Read {self._edits.file.path.name} again."
