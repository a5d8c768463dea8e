"""These are the parts that every widget is built from. Their look is in static/widgets.css."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import ipywidgets as w

from evalkit.records.wording import shorten
from evalkit.running.errors import findings_for
from evalkit.store.files import EditedFile
from evalkit.store.redaction import redact, redacting
from evalkit.views.html import render, static
from evalkit.views.text import visible

Work = Callable[[], str | None]


def panel(*children: w.Widget) -> w.VBox:
    """The root of a widget, which carries the style."""
    style = html(f"<style>{static('evalkit.css')}{static('widgets.css')}</style>", "ek-style")
    return column(style, *children, look="ek ek-panel")


def column(*children: w.Widget, look: str = "") -> w.VBox:
    return with_look(w.VBox(children), f"ek-column {look}")


def row(*children: w.Widget, look: str = "") -> w.HBox:
    return with_look(w.HBox(children), f"ek-row {look}")


def html(value: str = "", look: str = "") -> w.HTML:
    """For trusted HTML. Unlike a label or a description, it is never typeset as math."""
    return with_look(w.HTML(value), look)


def with_look(widget: w.DOMWidget, classes: str) -> Any:
    for name in classes.split():
        widget.add_class(name)
    return widget


def set_shown(widget: w.DOMWidget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


def replace_children(box: w.Box, children: Sequence[w.Widget]) -> None:
    """A widget that is only taken out of its box lives on, in the kernel and in the browser."""
    old, box.children = box.children, children
    for child in old:
        if isinstance(child, w.Box):
            replace_children(child, [])
        child.close()


def option(text: str, limit: int = 80) -> str:
    """Untrusted text as one line of a list."""
    return visible(shorten(text, limit, one_line=True))


class Inputs:
    """This is a set of named controls that reports the user's changes, but not those made by `fill` or `offer`."""

    def __init__(self, controls: Mapping[str, w.ValueWidget], on_change: Callable[[str, Any], None]) -> None:
        self.controls = controls
        self._on_change = on_change
        self._filling = threading.local()
        for name, control in controls.items():
            control.observe(lambda change, name=name: self._changed(name, change.new), "value")

    def __getitem__(self, name: str) -> Any:
        return self.controls[name]

    def fill(self, values: Mapping[str, Any]) -> None:
        with self._quietly():
            for name, value in values.items():
                self.controls[name].value = value

    def offer(self, name: str, options: list[tuple[str, Any]], value: Any) -> None:
        with self._quietly():
            if tuple(options) != tuple(self.controls[name].options):
                self.controls[name].options = options
            self.controls[name].value = value

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        self._filling.now = True
        try:
            yield
        finally:
            self._filling.now = False

    def _changed(self, name: str, value: Any) -> None:
        if not getattr(self._filling, "now", False):
            self._on_change(name, value)


class Notice:
    """A notice shows what the buttons beside it did. JupyterLab would put their exceptions where nobody sees them."""

    def __init__(self) -> None:
        self.widget = html(look="ek-notice")

    def say(self, message: str | None, tone: str = "plain") -> None:
        self.widget.value = render("widget_notice.html", message=redact(message), tone=tone) if message else ""

    def run(self, work: Work) -> None:
        """Show what the work returns, or else its error."""
        try:
            self.say(work(), "good")
        except Exception as error:
            self.say("\n".join(finding.message for finding in findings_for(error)), "bad")

    def button(self, label: str, work: Work, *, look: str = "") -> w.Button:
        button = with_look(w.Button(description=label), look)
        button.on_click(lambda _: self.run(work))
        return button

    def slow_button(self, label: str, prepare: Callable[[], Work], *, waiting: str, look: str = "") -> w.Button:
        """`prepare` takes what the work needs at the click. The work has its own thread, so that typing goes on."""
        button = with_look(w.Button(description=label), look)

        def finish(work: Work) -> None:
            self.run(work)
            button.disabled = False

        def start(_: w.Button) -> None:
            button.disabled = True
            self.say(waiting)
            threading.Thread(target=finish, args=(prepare(),), daemon=True).start()

        button.on_click(start)
        return button


class Edits(Protocol):
    """These are the unsaved changes to one file."""

    file: EditedFile

    def diff(self) -> list[str]: ...

    def save(self) -> None: ...

    def reload(self) -> None: ...


class SaveBar:
    """A save bar shows the diff of a file's unsaved edits, and the buttons that save them.

    `on_change` is called once the file has been saved or read again.
    """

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
        with redacting(self._edits.file.path.parent) as redactor:
            lines = [redactor.text(line) for line in self._edits.diff()]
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
