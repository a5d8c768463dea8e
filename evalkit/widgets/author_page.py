"""This module has the cells of author_cases.ipynb."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.authoring.suggestions import kind_coverage, tool_coverage
from evalkit.authoring.workbench import Authoring, case_fields
from evalkit.running.notebook import check_parameters, find_suite, text_parameter, texts_parameter
from evalkit.store.redaction import redacting
from evalkit.views.html import render, section, show_html, styled

if TYPE_CHECKING:
    import ipywidgets as w

    from evalkit.authoring.editor import CaseEditor

# Run All makes a new page, which must not cost the edits that the last one has not saved.
_pages: dict[Path, "AuthorPage"] = {}


class AuthorPage:
    """This is the page for writing cases. Headless, it shows the cases and their coverage, and loads no widget.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        traces: Files of traces to try the cases on.
        finds: The folder or the file that `evalkit discover` wrote. None is its default folder.
        tools: The agent's tools, so that coverage lists those that no trace has called.
    """

    def __init__(self, suite: object = None, *, traces: object = (), finds: object = None, tools: object = ()) -> None:
        check_parameters()
        self.authoring = Authoring(
            find_suite(suite),
            traces=[Path(path) for path in texts_parameter("traces", traces)],
            finds=None if finds is None else Path(text_parameter("finds", finds)),
            tools=texts_parameter("tools", tools),
        )
        if earlier := _pages.get(self.authoring.folder):
            self.authoring.book.take_edits(earlier.authoring.book.drafts)
        _pages[self.authoring.folder] = self

    def editor(self) -> "w.Widget | None":
        """The list of cases, and the form that edits and tries one."""
        if not is_headless():
            return self._editor.widget
        with redacting(self.authoring.folder) as redactor:
            cases = [redactor.record(case) for case in self.authoring.book.cases]
        show_html(section("authoring/templates/cases.html", cases=cases, fields=case_fields))
        return None

    def finds(self) -> "w.Widget | None":
        """The traces that have no case yet, and the buttons that make cases of them."""
        if self.authoring.finds and not is_headless():
            from evalkit.authoring.editor import FindPicker

            return FindPicker(self.authoring, self._editor).widget
        show_html(
            section(
                "authoring/templates/no_finds.html", count=len(self.authoring.finds) + self.authoring.finds_left_out
            )
        )
        return None

    def coverage(self) -> "w.Widget | None":
        """The tools and kinds of case that the suite covers. It follows the edits, saved or not."""
        if is_headless():
            show_html(styled(self._coverage_html()))
            return None
        from evalkit.views.widgets import html, panel

        view = html(self._coverage_html())
        self._editor.listeners.append(lambda: view.set_trait("value", self._coverage_html()))
        return panel(view)

    @cached_property
    def _editor(self) -> "CaseEditor":
        from evalkit.authoring.editor import CaseEditor

        return CaseEditor(self.authoring)

    def _coverage_html(self) -> str:
        cases = self.authoring.book.cases
        tools = tool_coverage(cases, self.authoring.tools)
        return render("authoring/templates/coverage.html", kinds=kind_coverage(cases), tools=tools)
