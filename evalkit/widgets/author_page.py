"""The cells of author_cases.ipynb."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.agents.terminal import is_headless
from evalkit.authoring.marked_rules import MarkedRules
from evalkit.authoring.suggestions import kind_coverage, tool_coverage
from evalkit.authoring.workbench import Authoring, case_fields
from evalkit.integrations.jupyter.notebook import check_parameters, find_suite, text_parameter, texts_parameter
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacting
from evalkit.views.html import render, section, show_html, styled

if TYPE_CHECKING:
    import ipywidgets as w

    from evalkit.authoring.editor import CaseEditor

# A suite has one editor in a kernel, so that a cell that is run again shows the very form that is already in use.
_editors: "dict[Path, CaseEditor]" = {}


class AuthorPage:
    """The page for writing cases. Headless, it shows the cases and their coverage, and loads no widget.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        traces: Files of traces to try the cases on.
        finds: The folder or the file that `evalkit discover` wrote. None is its default folder.
        tools: The agent's tools, so that coverage lists those that no trace has called.
    """

    def __init__(self, suite: object = None, *, traces: object = (), finds: object = None, tools: object = ()) -> None:
        check_parameters()
        folder = find_suite(suite).resolve()
        given: dict[str, Any] = {
            "traces": [Path(path) for path in texts_parameter("traces", traces)],
            "finds": None if finds is None else Path(text_parameter("finds", finds)),
            "tools": texts_parameter("tools", tools),
        }
        self._editor = None if is_headless() else _editor_of(folder, given)
        self.authoring = self._editor.authoring if self._editor else Authoring(folder, **given)
        raise_problems([] if self._editor else self.authoring.problems)

    def editor(self) -> "w.Widget | None":
        """The list of cases, and the form that edits and tries one."""
        if self._editor:
            return self._editor.widget
        with redacting(self.authoring.folder) as redactor:
            cases = [redactor.record(case) for case in self.authoring.book.cases]
        show_html(section("authoring/templates/cases.html", cases=cases, fields=case_fields))
        return None

    def finds(self) -> "w.Widget | None":
        """The traces that have no case yet, and the buttons that make cases of them."""
        if self._editor:
            from evalkit.authoring.editor import FindPicker

            return FindPicker(self._editor).widget
        show_html(
            section(
                "authoring/templates/no_finds.html", count=len(self.authoring.finds) + self.authoring.finds_left_out
            )
        )
        return None

    def coverage(self) -> "w.Widget | None":
        """The tools, kinds of case and rules that the suite covers. It follows the edits, saved or not."""
        if not self._editor:
            show_html(
                styled(self._coverage_html() + MarkedRules(self.authoring.folder).html(self.authoring.book.cases))
            )
            return None
        from evalkit.authoring.gap_picker import gap_picker
        from evalkit.integrations.jupyter.widgets import html, panel

        view = html(self._coverage_html())
        self._editor.listeners.append(lambda: view.set_trait("value", self._coverage_html()))
        return panel(view, gap_picker(self._editor).widget)

    def _coverage_html(self) -> str:
        cases = self.authoring.book.cases
        tools = tool_coverage(cases, self.authoring.tools)
        return render("authoring/templates/coverage.html", kinds=kind_coverage(cases), tools=tools)


def _editor_of(folder: Path, given: dict[str, Any]) -> "CaseEditor":
    from evalkit.authoring.editor import CaseEditor
    from evalkit.integrations.jupyter.widgets import changing

    with changing:
        if editor := _editors.get(folder):
            editor.read_cases()
            editor.authoring.use(**given)
            editor.refresh()
        else:
            editor = _editors[folder] = CaseEditor(Authoring(folder, **given, restore=True))
            editor.follow_files()
    return editor
