"""The cases of one file while they are being edited."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from evalkit.authoring.case_edits import Table, case_table, edit_cases, same_json
from evalkit.authoring.case_form import Form, form_of, table_of
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case, read_cases
from evalkit.store.files import EditedFile
from evalkit.store.parsing import raise_problems

_WORDS_IN_AN_ID = 5


class Draft:
    """A case as it stands in the form. `case` is None while there are `problems`, and `saved` is None if it is new."""

    def __init__(self, saved: Case | None) -> None:
        self.saved = saved
        self.revert()

    def revert(self) -> None:
        self.case = self.saved
        self.problems: list[str] = []
        self.is_changed = self.is_deleted = False
        self._form: Form | None = None

    @property
    def form(self) -> Form:
        if self._form is None:
            self._form = form_of(case_table(self.saved) if self.saved else {})
        return self._form

    @property
    def id(self) -> str:
        return self.case.id if self.case else self.form["id"].strip()

    @property
    def prompt(self) -> str:
        return self.case.prompt if self.case else self.form["input"]

    def edit(self, **values: Any) -> None:
        self._form = self.form | values
        try:
            self.case, self.problems = parse_case(table_of(self._form)), []
        except InputError as error:
            self.case, self.problems = None, [_for_the_form(problem) for problem in error.problems]
        self.is_changed = not (self.case and self.saved and same_json(case_table(self.case), case_table(self.saved)))

    def add_checks(self, checks: Iterable[Table]) -> None:
        table = table_of(self.form)
        for check in checks:
            table = _merged(table, check)
        self.edit(**form_of(table))


class CaseBook:
    """Nothing reaches the file before `save`. It may be empty or missing, so that a suite can start here."""

    def __init__(self, path: Path) -> None:
        self.file = EditedFile(path)
        self.drafts = [Draft(case) for case in read_cases(path)] if self.file.text.strip() else []

    @property
    def cases(self) -> list[Case]:
        """The valid cases, as they would be saved."""
        return [draft.case for draft in self.drafts if draft.case and not draft.is_deleted]

    def add(self, table: Table) -> Draft:
        """A new case, with an id of its own: after the one in `table`, or else after its prompt."""
        words = re.findall(r"\w+", table.get("input", "").lower())[:_WORDS_IN_AN_ID]
        stem = table.get("id") or "-".join(words)[:40] or "new-case"
        taken = {draft.id for draft in self.drafts}
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        draft = Draft(None)
        draft.edit(**form_of(table | {"id": next(name for name in names if name not in taken)}))
        self.drafts.append(draft)
        return draft

    def problems(self) -> dict[Draft, list[str]]:
        """For each draft that could not be saved, why not."""
        kept = [draft for draft in self.drafts if not draft.is_deleted]
        uses = Counter(draft.id for draft in kept)
        clash = ["another case has this id; give each its own"]
        found = {draft: draft.problems + clash * (uses[draft.id] > 1) for draft in kept}
        return {draft: problems for draft, problems in found.items() if problems}

    def diff(self) -> list[str]:
        """Without the drafts that are not yet valid."""
        return self.file.diff(self._edited_text())

    def save(self) -> None:
        raise_problems([f'case "{draft.id}": {each}' for draft, found in self.problems().items() for each in found])
        if not self.cases:
            raise InputError("A suite needs at least one case; add or restore one.")
        self.file.save(self._edited_text())
        self.drafts = [draft for draft in self.drafts if not draft.is_deleted]
        for draft in self.drafts:
            draft.saved, draft.is_changed = draft.case, False

    def reload(self) -> None:
        """Read the file again, and put the unsaved edits on top of it."""
        fresh = CaseBook(self.file.path)
        fresh.take_edits(self.drafts)
        self.file, self.drafts = fresh.file, fresh.drafts

    def take_edits(self, drafts: Iterable[Draft]) -> None:
        """Take over the unsaved edits that were made to an earlier reading of the file."""
        own = {draft.id: draft for draft in self.drafts}
        for draft in drafts:
            if draft.saved and draft.saved.id in own:
                if draft.is_changed or draft.is_deleted:
                    _carry_over(draft, own[draft.saved.id])
            elif draft.is_changed and not draft.is_deleted:
                draft.saved = None
                self.drafts.append(draft)

    def _edited_text(self) -> str:
        changed = {
            draft.saved.id: None if draft.is_deleted else draft.case
            for draft in self.drafts
            if draft.saved and (draft.is_deleted or (draft.is_changed and draft.case))
        }
        added = [draft.case for draft in self.drafts if draft.case and not (draft.saved or draft.is_deleted)]
        return edit_cases(self.file.text, changed, added) if changed or added else self.file.text


def _carry_over(draft: Draft, fresh: Draft) -> None:
    """Field by field, so that someone else's edit to another field of the same case survives."""
    before = Draft(draft.saved).form
    fresh.edit(**{name: value for name, value in draft.form.items() if value != before[name]})
    fresh.is_deleted = draft.is_deleted


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return old + [item for item in new if item not in old]
    return new


def _for_the_form(problem: str) -> str:
    """A regex is typed here as it is, without JSON's doubled backslashes."""
    return problem.replace("put \\\\ before", "put \\ before")
