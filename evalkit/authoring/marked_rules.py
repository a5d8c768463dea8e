"""The rules as `evalkit mutate` last marked them, for the authoring notebook."""

from collections.abc import Sequence
from pathlib import Path

from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.store.documents import read_document
from evalkit.store.run_folder import default_out
from evalkit.variants.mutation import Mutation
from evalkit.variants.mutation_views import rows
from evalkit.views.html import render, static


class MarkedRules:
    """The suite's `mutate.json`, if it has one. `files` are those whose change would make it stale."""

    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, default_out(folder, "mutate") / "mutate.json"
        self.result: Mutation | None = None
        self._problem = ""
        try:
            self.result = read_document(path, Mutation) if path.exists() else None
        except InputError as error:
            self._problem = error.problems[0]
        self.files = [path, *(folder / name for name in (self.result.sources if self.result else ()))]

    def html(self, cases: Sequence[Case]) -> str:
        result = self.result
        values = {"rows": rows(result), "changes": result.changes(self._folder, cases)} if result else {}
        body = render("authoring/templates/marked_rules.html", result=result, problem=self._problem, **values)
        return f"<style>{static('variants.css')}</style>{body}"
