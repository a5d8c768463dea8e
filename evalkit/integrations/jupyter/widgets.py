"""The parts that every widget is built from. Their look is in views/static/widgets.css.

A page keeps one state in the kernel, and has one method that draws all of it. Each control changes the state and then
calls that method, and so does `watch` when a file changes. So a page comes back whole after the browser is reloaded.
"""

import asyncio
import io
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, Protocol

import anywidget
import ipywidgets as w
import traitlets

from evalkit.records.errors import InputError
from evalkit.records.wording import shorten
from evalkit.running.errors import findings_for
from evalkit.store.files import EditedFile
from evalkit.store.redaction import redact, redacting
from evalkit.views.html import render, static
from evalkit.views.text import visible

Work = Callable[[], str | None]

WATCH_EVERY_S = 0.5

# Held while a page's state changes, because clicks, slow work and `watch` each have their own thread.
changing = threading.RLock()


class _PanelScript(anywidget.AnyWidget):
    """The part of a panel that runs in the browser. It carries the style, and has its messages echoed."""

    _esm = static("case_list.js") + static("panel.js")  # A script inside an HTML widget is never run.
    value = traitlets.Unicode(f"<style>{static('evalkit.css')}{static('widgets.css')}</style>").tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda *_: self.send({}))


def panel(*children: w.Widget) -> w.VBox:
    """The root of a widget. Inside it a double click is one press, and keys go to the controls, not to JupyterLab."""
    return column(with_look(_PanelScript(), "ek-style"), *children, look="ek ek-panel")


def stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """A value that changes whenever one of the files is written, made or removed."""
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = path.stat().st_mtime_ns, path.stat().st_size
    return found


def watch(
    paths: Callable[[], Iterable[Path]], on_change: Callable[[], object], notice: "Notice", *, every_s: float = math.inf
) -> None:
    """Until the kernel ends, call `on_change` whenever a file changes, and `every_s`. `notice` shows its errors."""

    def state() -> object:
        return stamps(paths()), time.time() // every_s

    def follow(seen: object) -> None:
        while True:
            time.sleep(WATCH_EVERY_S)
            with changing, notice.showing_errors():
                if (now := state()) != seen:
                    seen = now
                    on_change()

    threading.Thread(target=follow, args=(state(),), daemon=True).start()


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


def set_stale(widget: w.DOMWidget, is_stale: bool) -> None:
    """Dim what is out of date."""
    (widget.add_class if is_stale else widget.remove_class)("ek-stale")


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
    """A set of named controls that reports the user's changes, but not those made by `fill` or `offer`."""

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
            with changing:
                self._on_change(name, value)


class NumberField:
    """A number field counts as it is typed, and neither rounds nor clips. It reads "0,8" as 0.8 and "30%" as 0.3.

    Text that is no number from `low` to `high` is marked, and `read` refuses it.
    """

    def __init__(
        self, label: str, value: float, on_change: Callable[[], None], *, low: float = 0, high: float = math.inf
    ) -> None:
        self._low, self._high, self._on_change = low, high, on_change
        self.widget = with_look(w.Text(f"{value:.10g}", description=label), "ek-number")
        self._inputs = Inputs({label: self.widget}, lambda *_: self._typed())

    def show(self, value: float, text: str = "") -> None:
        """Set the number without reporting a change. Text that already says it stays as it was typed."""
        with suppress(InputError):
            if math.isclose(self.read(), value):
                return
        self._inputs.fill({self.widget.description: text or f"{value:.10g}"})
        self.widget.remove_class("ek-unread")

    def read(self) -> float:
        text = self.widget.value.strip().replace(",", ".")
        with suppress(ValueError):
            number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            if self._low <= number <= self._high and math.isfinite(number):
                return number
        allowed = f"from {self._low:g} to {self._high:g}" if self._high < math.inf else f"of at least {self._low:g}"
        raise InputError(f'{self.widget.description} is "{self.widget.value}"; write a number {allowed}')

    def _typed(self) -> None:
        self.widget.add_class("ek-unread")
        with suppress(InputError):
            self.read()
            self.widget.remove_class("ek-unread")
        self._on_change()


class Notice:
    """A notice shows what the buttons beside it did. JupyterLab would put their exceptions where nobody sees them."""

    def __init__(self) -> None:
        self.widget = html(look="ek-notice")

    def say(self, message: str | None, tone: str = "plain") -> None:
        self.widget.value = render("widget_notice.html", message=redact(message), tone=tone) if message else ""

    def run(self, work: Work) -> None:
        """Show what the work returns, or else its error."""
        with self.showing_errors():
            self.say(work(), "good")

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.say("\n".join(finding.message for finding in findings_for(error)), "bad")

    def button(self, label: str, work: Work, *, look: str = "", tooltip: str = "") -> w.Button:
        """With the look `ek-repeats`, a double click is two presses."""
        button = with_look(w.Button(description=label, tooltip=tooltip), look)

        def press(_: w.Button) -> None:
            with changing:
                self.run(work)

        button.on_click(press)
        return button

    def slow_button(self, label: str, prepare: Callable[[], Work], *, waiting: str, is_long: bool = False) -> w.Button:
        """A button that spends money. It takes no press until its work has ended, and typing goes on meanwhile.

        Args:
            label: Its text.
            prepare: Takes what the work needs at the click. The work must hold `changing` to change the page.
            waiting: What the notice says meanwhile.
            is_long: Whether the work shows its progress and stops when the kernel is interrupted. Make such a button
                in a cell, since only the kernel's main loop is interrupted.
        """
        main_loop = None
        with suppress(RuntimeError):
            main_loop = asyncio.get_running_loop() if is_long else None

        def finish(work: Work) -> None:
            try:
                self.run(work)
            except KeyboardInterrupt:
                self.say("Stopped.")
            finally:
                button.disabled = False

        def finish_with_progress(work: Work) -> None:
            with redirect_stderr(_Progress(lambda line: self.say(f"{waiting}\n{line}"))):
                finish(work)

        def start() -> None:
            work = prepare()
            button.disabled = True
            self.say(waiting)
            if main_loop:
                main_loop.call_soon_threadsafe(finish_with_progress, work)
            else:
                threading.Thread(target=finish, args=(work,), daemon=True).start()

        def press(_: w.Button) -> None:
            with changing, self.showing_errors():
                if not button.disabled:
                    start()

        button = w.Button(description=label)
        button.on_click(press)
        return button


class _Progress(io.StringIO):
    """A stream that passes on the lines of a progress bar, which outside a cell have nowhere to go."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def write(self, text: str) -> int:
        if text.strip():
            self._show(text.strip())
        return len(text)


class Edits(Protocol):
    """The unsaved changes to one file."""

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
        with redacting(self._edits.file.path.parent) as redactor:
            lines = [redactor.text(line) for line in self._edits.diff()]
        if (shown := render("widget_diff.html", lines=lines, path=self._edits.file.path)) != self.diff.value:
            self.diff.value = shown
            self.notice.say(None)

    def _save(self) -> str:
        before = self._edits.file.text
        self._edits.save()
        self._on_change()
        return "Nothing to save." if self._edits.file.text == before else f"Saved {self._edits.file.path.name}."

    def _reload(self) -> str:
        self._edits.reload()
        self._on_change()
        return f"Read {self._edits.file.path.name} again."
