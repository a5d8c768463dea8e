"""The cases of one file while they are edited, and the merging of those edits with other people's."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from evalkit.authoring.case_file import CaseKeys, case_table, edit_cases, same_json
from evalkit.authoring.form import TURNS, Form, form_of, table_of
from evalkit.discover.inputs import is_blank
from evalkit.records.base import written
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case, read_cases
from evalkit.store.files import EditedFile, packaged, scratch_folder, write_atomic
from evalkit.store.parsing import raise_problems

_WORDS_IN_AN_ID = 5
_ORDERED_LISTS = ("expected_trajectory", "turns", "history", "command", "state", "context", "input", "equals")
_TURN_INDEX = re.compile(r"turns\[(\d+)\]")


class Conflict(NamedTuple):
    """A key that both the form and the file changed. The empty key is the whole case, and None is absent."""

    key: str
    mine: Any
    theirs: Any


def merged(base: Any, mine: Any, theirs: Any, settle: Callable[[Conflict], Any], key: str = "") -> Any:
    """Both sides' changes to `base`, key by key. `settle` gives the value of each key that they disagree on."""
    if same_json(base, mine) or same_json(mine, theirs):
        return theirs
    if same_json(base, theirs):
        return mine
    if isinstance(mine, dict) and isinstance(theirs, dict) and isinstance(base or {}, dict):
        table, base = {}, base or {}
        for name in mine | theirs:
            value = merged(base.get(name), mine.get(name), theirs.get(name), settle, f"{key}.{name}")
            if value is not None or merged(name in base, name in mine, name in theirs, settle):
                table[name] = value
        return table
    if key == ".turns" and base and mine and theirs and _are_same_turns(*(sides := _as_tables(base, mine, theirs))):
        tables = [merged(b, m, t, settle, f".turn {n}") for n, (b, m, t) in enumerate(zip(*sides, strict=False), 1)]
        tables += max(sides, key=len)[len(tables) :]
        return [each["input"] if each == {"input": str(each["input"])} else each for each in tables]
    if isinstance(mine, list) and isinstance(theirs, list) and isinstance(base or [], list):
        is_rewritten = any(item not in mine and item not in theirs for item in base or [])
        if not is_rewritten and set(key.split(".")).isdisjoint(_ORDERED_LISTS):
            kept = [item for item in mine if item in theirs or item not in (base or [])]
            return kept + [item for item in theirs if item not in kept and item not in (base or [])]
    return settle(Conflict(key.removeprefix("."), mine, theirs))


def _merged_case(sides: list[CaseKeys | None], settle: Callable[[Conflict], Any]) -> Any:
    """`input` and `turns` are two spellings of one thing, so they merge as one key, where `input` is not a list."""
    if not any(TURNS in side for side in sides if side):
        return merged(sides[0], sides[1], sides[2], settle)
    base, mine, theirs = (side and _renamed(side, "input", TURNS) for side in sides)
    table = merged(base, mine, theirs, settle)
    return _renamed(table, TURNS, "input") if table and not isinstance(table.get(TURNS), list) else table


def _renamed(table: CaseKeys, old: str, new: str) -> CaseKeys:
    return table if new in table else {new if key == old else key: value for key, value in table.items()}


def _are_same_turns(*sides: list[CaseKeys]) -> bool:
    """Whether a place means the same turn on each side. None was removed or moved, and one side at most added any."""
    before, *after = ([turn.get("input") for turn in side] for side in sides)
    edited = [side for side in after if len(side) == len(before)]
    return (
        bool(edited)
        and all(side in edited or side[: len(before)] == before for side in after)
        and all(new == old or new not in before for side in edited for old, new in zip(before, side, strict=True))
    )


def _as_tables(*sides: Any) -> list[list[CaseKeys]]:
    lists = (side if isinstance(side, list) else [{"input": side}] for side in sides)
    return [[turn if isinstance(turn, dict) else {"input": turn} for turn in turns] for turns in lists]


class EditedCase:
    """A case as it stands in the form.

    Attributes:
        saved: The case in the file, if it is there.
        base: The case that the form started from. It lags behind `saved` until the two can be merged.
        case: What would be saved. It is None while the form has `problems`.
        conflicts: The keys that both the form and the file changed, in different ways.
    """

    def __init__(self, saved: Case | None) -> None:
        self.saved = saved
        self.revert()

    def revert(self) -> None:
        self.case = self.base = self.saved
        self.problems: list[str] = []
        self.conflicts: list[Conflict] = []
        self.is_changed = self.is_deleted = False
        self._form: Form | None = None

    @property
    def form(self) -> Form:
        if self._form is None:
            self._form = form_of(_table(self.base) or {})
        return self._form

    @property
    def id(self) -> str:
        return self.case.id if self.case else self.form["id"].strip()

    @property
    def prompt(self) -> str:
        return self.case.prompt if self.case else self.form[TURNS][0]["input"] or self.form["user"]

    @property
    def is_unsaved(self) -> bool:
        return self.is_changed or self.is_deleted

    def conversation(self) -> Case:
        """The case, or while that is invalid, as much of it as the agent needs. Raises `InputError` if even that is."""
        if self.case:
            return self.case
        kept = {name: self.form[name] for name in ("user", "max_turns", "history", "context")}
        blank = form_of({"id": self.id or "new-case", "expected_trajectory": []})
        turns = [blank[TURNS][0] | {name: turn[name] for name in ("input", "is_object")} for turn in self.form[TURNS]]
        return parse_case(table_of(blank | kept | {TURNS: turns}))

    def edit(self, **values: Any) -> None:
        self._form = self.form | values
        self.settle()

    def add_checks(self, checks: Iterable[CaseKeys]) -> None:
        table = table_of(self.form)
        for check in checks:
            table = merged({}, table, check, lambda conflict: conflict.theirs)
        self.edit(**form_of(table))

    def follow(self, saved: Case | None) -> None:
        """Take what the file now has for this case, and keep any edits on top of it."""
        self.saved = saved
        if self.is_unsaved:
            self.settle()
        else:
            self.revert()

    def settle(self, side: str | None = None) -> None:
        """Read the form, and merge the file's changes into it. `side` is `mine` or `theirs`, and wins each conflict."""
        self.conflicts = []
        table = self._read()
        if same_json(_table(self.base), _table(self.saved)) or not (table or self.is_deleted):
            return

        def choose(conflict: Conflict) -> Any:
            self.conflicts += [] if side else [conflict]
            return getattr(conflict, side or "mine")

        table = _merged_case([_table(self.base), None if self.is_deleted else table, _table(self.saved)], choose)
        if not self.conflicts:
            self.base, self.is_deleted = self.saved, table is None
            self._form = form_of(table or _table(self.saved) or {})
            self._read()

    def _read(self) -> CaseKeys | None:
        """The form's table, or None while a field cannot be read."""
        table, self.case, self.problems = None, None, []
        try:
            table = table_of(self.form)
            self.case = parse_case(table)
            table = case_table(self.case)
        except InputError as error:
            self.problems = [_for_the_form(problem) for problem in error.problems]
        is_blank = self.base is None and table is not None and set(table) <= {"id"}
        self.is_changed = not (is_blank or (table and same_json(table, _table(self.base))))
        return table


class _Unsaved(msgspec.Struct):
    """The edits to one case that are not yet in the file."""

    base: CaseKeys | None
    form: Form
    is_deleted: bool


class CaseBook:
    """A case file with its unsaved edits. The file may be empty or missing, so that a suite can start here.

    Attributes:
        unreadable: Why the file cannot be read now, if it cannot. The drafts then stay as they were.
        doubts: Gives the problems of a case that only the rest of the suite can show.
        restored: How many cases an earlier kernel had edited and not saved. Without `restore`, they are left alone.
    """

    def __init__(self, path: Path, doubts: Callable[[Case], Iterable[str]], *, restore: bool) -> None:
        self.path, self.doubts = path.absolute(), doubts
        self.drafts: list[EditedCase] = []
        self.unreadable: InputError | None = None
        self._kept_at = self.path.parent / ".evalkit" / f"{path.name}.unsaved"
        self._kept = b"[]"
        self.file = EditedFile(self.path)
        if restore:
            with suppress(OSError, ValueError, InputError):
                self._restore_edits()
        with suppress(InputError):
            self.reload()
        self.restored = sum(draft.is_unsaved for draft in self.drafts)

    @property
    def cases(self) -> list[Case]:
        """The valid cases, as they would be saved."""
        return [draft.case for draft in self.drafts if draft.case and not draft.is_deleted]

    def add(self, table: CaseKeys) -> EditedCase:
        """A new case, with an id of its own: after the one in `table`, or else after its first message."""
        words = re.findall(r"\w+", written(table.get("input") or table.get(TURNS, [""])[0]).lower())[:_WORDS_IN_AN_ID]
        stem = table.get("id") or "-".join(words)[:40] or "new-case"
        self.drafts = [draft for draft in self.drafts if draft.saved or draft.is_changed]
        taken = {draft.id for draft in self.drafts}
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        draft = EditedCase(None)
        draft.edit(**form_of(table | {"id": next(name for name in names if name not in taken)}))
        self.drafts.append(draft)
        return draft

    def problems(self) -> dict[EditedCase, list[str]]:
        """For each draft that could not be saved, why not. A new one that is still blank is not saved at all."""
        uses = Counter(draft.id for draft in self.drafts if not draft.is_deleted and (draft.saved or draft.is_changed))
        found = {}
        for draft in (each for each in self.drafts if each.is_unsaved):
            problems = [f"the file changed {each.key or 'it'} too; choose a side" for each in draft.conflicts]
            if not draft.is_deleted:
                problems += self.doubts(draft.case) if draft.case else draft.problems
                problems += ["another case has this id; give each its own"] * (uses[draft.id] > 1)
            found[draft] = problems
        return {draft: problems for draft, problems in found.items() if problems}

    def diff(self) -> list[str]:
        """Without the drafts that are not yet valid."""
        return [] if self.unreadable else self.file.diff(self._edited_text())

    def save(self) -> None:
        if self.unreadable:
            self.reload()
        raise_problems([f'case "{draft.id}": {each}' for draft, found in self.problems().items() for each in found])
        if not self.cases:
            raise InputError("A suite needs at least one case; add or restore one.")
        self.file.save(self._edited_text())
        self.drafts = [draft for draft in self.drafts if draft.case and not draft.is_deleted]
        for draft in self.drafts:
            draft.saved = draft.base = draft.case
            draft.is_changed = False

    def reload(self) -> None:
        """Read the file again, and put the unsaved edits on top of it."""
        try:
            self.file = EditedFile(self.path)
            cases = [] if is_blank(self.file.text) else read_cases(self.path)
        except InputError as error:
            self.unreadable = error
            raise
        self.unreadable = None
        self._follow(cases)

    def is_behind(self) -> bool:
        """Whether the file has changed since it was read or saved."""
        with suppress(InputError):
            return EditedFile(self.path).text != self.file.text
        return True

    def keep_edits(self) -> None:
        """Note the unsaved edits where git ignores them, so that they outlive the kernel."""
        unsaved = [_Unsaved(_table(each.base), each.form, each.is_deleted) for each in self.drafts if each.is_unsaved]
        text = json.dumps(msgspec.to_builtins(unsaved)).encode()
        if text != self._kept and not self.path.resolve().is_relative_to(packaged("")):
            scratch_folder(self.path.parent)
            write_atomic(self._kept_at, text)
            self._kept = text

    def _restore_edits(self) -> None:
        self._kept = self._kept_at.read_bytes()
        for each in msgspec.convert(json.loads(self._kept), list[_Unsaved]):
            self.drafts.append(draft := EditedCase(parse_case(each.base) if each.base else None))
            draft.is_deleted = each.is_deleted
            draft.edit(**each.form)

    def _follow(self, cases: list[Case]) -> None:
        """A draft goes with the case of its id. Failing that, a case with its prompt is it, renamed or just saved."""
        ids = {case.id for case in cases}
        by_id = {known.id: draft for draft in self.drafts if (known := draft.saved or draft.base)}
        renamed = {draft.base.prompt: draft for key, draft in by_id.items() if key not in ids and draft.base}
        new = {(draft.id, draft.prompt): draft for draft in self.drafts if not (draft.saved or draft.base)}
        placed = {}
        for case in cases:
            draft = by_id.get(case.id) or renamed.pop(case.prompt, None) or new.get((case.id, case.prompt))
            placed[draft or EditedCase(None)] = case
        others = [draft for draft in self.drafts if draft not in placed and (draft.is_unsaved or not draft.base)]
        for draft in [*placed, *(each for each in others if each.base or each.saved)]:
            draft.follow(placed.get(draft))
        self.drafts = [*placed, *(draft for draft in others if draft.base or not draft.is_deleted)]

    def _edited_text(self) -> str:
        ready = [draft for draft in self.drafts if draft.is_unsaved and not draft.conflicts]
        changed = {
            draft.saved.id: None if draft.is_deleted else draft.case
            for draft in ready
            if draft.saved and (draft.is_deleted or draft.case)
        }
        added = [draft.case for draft in ready if draft.case and not (draft.saved or draft.is_deleted)]
        return edit_cases(self.file.text, changed, added) if changed or added else self.file.text


def _table(case: Case | None) -> CaseKeys | None:
    return case_table(case) if case else None


def _for_the_form(problem: str) -> str:
    """A regex is typed here as it is, without JSON's doubled backslashes, and turns count from 1."""
    problem = problem.replace("put \\\\ before", "put \\ before")
    return _TURN_INDEX.sub(lambda found: f"turn {int(found[1]) + 1}", problem)
