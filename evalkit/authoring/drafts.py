"""This module holds the cases of one file while they are edited, each as the values of a form's fields.

Nothing is lost on the way to the form and back. A field shows a value only if it would read it back the same, and all
other values stay in `REST`, as JSON.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import UNSET

from evalkit.authoring.case_file import CaseKeys, case_table, edit_cases, same_json
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case, read_cases
from evalkit.store.files import EditedFile
from evalkit.store.parsing import parse_json, raise_problems
from evalkit.views.text import visible

Form = dict[str, Any]

REST = "rest"

_STEP = re.compile(r"(?P<name>[^{]+?)\s*(?P<arguments>\{.*)")
_ASSERTION = re.compile(r"(?P<tool>\S+)\s+(?P<param>\S+)\s+(?P<sign>[=~])\s*(?P<value>.+)")

_WORDS_IN_AN_ID = 5


@dataclass(frozen=True)
class Field:
    """A field of the form shows and reads the value at `key`, a dotted path in the case.

    One that holds `blank`, or reads as UNSET, leaves the key out.
    """

    key: str
    show: Callable[[Any], Any]
    read: Callable[[Any], Any]
    blank: Any = ""


def form_of(table: CaseKeys) -> Form:
    rest = json.loads(json.dumps(table))
    form = {name: _take(rest, field) for name, field in FIELDS.items()}
    text = json.dumps(rest, ensure_ascii=False) if rest else ""
    return form | {REST: text if text == visible(text) else json.dumps(rest)}


def table_of(form: Form) -> CaseKeys:
    """`InputError` lists each field that cannot be read. Whether the table is a valid case is for `parse_case`."""
    rest = _json(form[REST], "the other keys") if form[REST].strip() else {}
    if not isinstance(rest, dict):
        raise InputError('the other keys are not an object; write them as {"limits": {"steps": 5}}')
    table: CaseKeys = {}
    problems: list[str] = []
    for name, field in FIELDS.items():
        try:
            if form[name] != field.blank and (value := field.read(form[name])) is not UNSET:
                table = _joined(table, nested(field.key, value))
        except InputError as error:
            problems += error.problems
    raise_problems(problems)
    return _joined(table, rest)


def nested(key: str, value: object) -> CaseKeys:
    outer, _, inner = key.partition(".")
    return {outer: {inner: value} if inner else value}


def _joined(table: CaseKeys, more: Mapping[str, Any]) -> CaseKeys:
    joined = dict(table)
    for key, value in more.items():
        if isinstance(joined.get(key), dict) and isinstance(value, dict):
            joined[key] = _joined(joined[key], value)
        elif key in joined:
            raise InputError(f'two fields both set "{key}"; clear one')
        else:
            joined[key] = value
    return joined


def _take(rest: CaseKeys, field: Field) -> Any:
    outer, _, key = field.key.rpartition(".")
    holder = rest.get(outer) if outer else rest
    if not isinstance(holder, dict) or key not in holder:
        return field.blank
    with suppress(InputError, KeyError, TypeError):
        shown = field.show(holder[key])
        if shown != field.blank and _can_be_typed(shown) and same_json(field.read(shown), holder[key]):
            del holder[key]
            if outer and not holder:
                del rest[outer]
            return shown
    return field.blank


def _can_be_typed(shown: object) -> bool:
    """A browser turns a carriage return into a line feed."""
    return not isinstance(shown, str) or (shown == visible(shown) and "\r" not in shown)


def _json(text: str, place: str) -> Any:
    try:
        return parse_json(text, unique_keys=True, finite=True)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _text(key: str) -> Field:
    return Field(key, str, lambda text: text if text.strip() else UNSET)


def _word(key: str) -> Field:
    return Field(key, str, lambda text: " ".join(text.split()) or UNSET)


def _names(key: str) -> Field:
    return Field(
        key, ", ".join, lambda text: [name for part in re.split("[,\n]", text) if (name := part.strip())] or UNSET
    )


def _lines(key: str, show: Callable[[Any], str] = str, read: Callable[[str], Any] = str) -> Field:
    return Field(
        key,
        lambda items: "\n".join(map(show, items)),
        lambda text: [read(line) for line in text.split("\n") if line.strip()] or UNSET,
    )


def _show_step(step: Any) -> str:
    return step if isinstance(step, str) else f"{step['name']} {json.dumps(step['arguments'], ensure_ascii=False)}"


def _read_step(line: str) -> Any:
    if pinned := _STEP.fullmatch(line.strip()):
        return {"name": pinned["name"], "arguments": _json(pinned["arguments"], f"the arguments of {pinned['name']}")}
    if "," in line or "{" in line:
        raise InputError(f'"{line}" is not one expected call; write one a line, such as: find_order {{"id": 7}}')
    return line.strip()


def _show_assertion(table: CaseKeys) -> str:
    condition = f"~ {table['regex']}" if "regex" in table else f"= {json.dumps(table['equals'], ensure_ascii=False)}"
    return f"{table['tool']} {table['param']} {condition}"


def _read_assertion(line: str) -> CaseKeys:
    if not (found := _ASSERTION.fullmatch(line.strip())):
        raise InputError(f'"{line}" is not an argument check; write TOOL ARGUMENT ~ REGEX, or TOOL ARGUMENT = "JSON"')
    table = {"tool": found["tool"], "param": found["param"]}
    if found["sign"] == "~":
        return table | {"regex": found["value"]}
    return table | {"equals": _json(found["value"], f"the value of {found['param']}")}


FIELDS = {
    "id": _word("id"),
    "input": _text("input"),
    "expected_trajectory": _lines("expected_trajectory", _show_step, _read_step),
    "no_tools": Field("expected_trajectory", lambda steps: steps == [], lambda _: [], blank=False),
    "trajectory_match": Field("trajectory_match", str, str, blank="in_order"),
    "assertions": _lines("assertions", _show_assertion, _read_assertion),
    "must_call": _names("assert.must_call"),
    "must_not_call": _names("assert.must_not_call"),
    "must_match": _lines("assert.must_match"),
    "must_not_match": _lines("assert.must_not_match"),
    "forbidden_tools": _names("forbidden_tools"),
    "judges": _names("judges"),
    "rubric": _text("rubric"),
    "reference": _text("reference"),
    "critical": Field("critical", bool, bool, blank=False),
    "tags": _names("tags"),
    "weight": Field("weight", float, float, blank=1.0),
    "tier": _word("tier"),
}


class EditedCase:
    """This is a case as it stands in the form. `case` is None while it has `problems`, and `saved` if it is new."""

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

    def add_checks(self, checks: Iterable[CaseKeys]) -> None:
        table = table_of(self.form)
        for check in checks:
            table = _merged(table, check)
        self.edit(**form_of(table))


class CaseBook:
    """This is a case file with its unsaved edits. The file may be empty or missing, so that a suite can start here."""

    def __init__(self, path: Path) -> None:
        self.file = EditedFile(path)
        self.drafts = [EditedCase(case) for case in read_cases(path)] if self.file.text.strip() else []

    @property
    def cases(self) -> list[Case]:
        """The valid cases, as they would be saved."""
        return [draft.case for draft in self.drafts if draft.case and not draft.is_deleted]

    def add(self, table: CaseKeys) -> EditedCase:
        """A new case, with an id of its own: after the one in `table`, or else after its prompt."""
        words = re.findall(r"\w+", table.get("input", "").lower())[:_WORDS_IN_AN_ID]
        stem = table.get("id") or "-".join(words)[:40] or "new-case"
        taken = {draft.id for draft in self.drafts}
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        draft = EditedCase(None)
        draft.edit(**form_of(table | {"id": next(name for name in names if name not in taken)}))
        self.drafts.append(draft)
        return draft

    def problems(self) -> dict[EditedCase, list[str]]:
        """For each draft that could not be saved, why not."""
        kept = [draft for draft in self.drafts if not draft.is_deleted]
        uses = Counter(draft.id for draft in kept)
        found = {draft: list(draft.problems) for draft in kept}
        for draft in kept:
            if uses[draft.id] > 1:
                found[draft].append("another case has this id; give each its own")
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

    def take_edits(self, drafts: Iterable[EditedCase]) -> None:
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


def _carry_over(draft: EditedCase, fresh: EditedCase) -> None:
    """Field by field, so that someone else's edit to another field of the same case survives."""
    before = EditedCase(draft.saved).form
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
