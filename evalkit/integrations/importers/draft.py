"""A draft is a case being put together from another tool's test, with notes on what did not carry over."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from evalkit.agents.values import Json, objects_in
from evalkit.records.base import as_json, written
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.wording import shorten
from evalkit.store.cases import parse_case
from evalkit.store.redaction import redact

MAX_SLUG = 48
MAX_QUOTED = 80
TURN_CHECKS = ("expected_trajectory", "trajectory_match", "assertions", "assert", "limits", "forbidden_tools")
CHECKS = {*TURN_CHECKS, "judges", "rubric"} - {"trajectory_match"}
NO_CHECK = "nothing was left to check, so the judge Helpfulness grades the answer; add checks of your own"
ONLY_REFERENCE = "the judge Correctness compares the answer with the expected one"
UNCHECKED_REFERENCE = 'the expected answer is kept as "reference" but not checked; add "judges": ["Correctness"]'


class Note(NamedTuple):
    """Something that was left out or changed. `case_id` is empty when it concerns no imported case."""

    place: str
    case_id: str
    text: str


class Converted(NamedTuple):
    """What one file gave."""

    cases: list[Case]
    notes: list[Note]


class Draft:
    """A case in the making.

    Attributes:
        fields: Its keys so far, in our case format.
        requirements: The lines of its rubric.
        why_left_out: Set when the case would mean something other than the original test, so is not imported.
    """

    def __init__(self, place: str, *, case_id: str | None = None, title: str | None = None) -> None:
        self.place = place
        self.case_id = case_id
        self.title = title
        self.prompt: str | None = None
        self.fields: Json = {}
        self.requirements: list[str] = []
        self.notes: list[str] = []
        self.why_left_out: str | None = None

    def lose(self, what: str) -> None:
        self.notes.append(f"left out {what}")

    def lose_keys(self, fields: Json, known: Collection[str]) -> None:
        for key, value in fields.items():
            if key not in known and value not in (None, "", [], {}):
                self.lose(quoted(key))

    def keep_as_context(self, values: Json, what: str) -> None:
        if values := {key: value for key, value in values.items() if value is not None}:
            self.fields["context"] = self.fields.get("context", {}) | values
            self.notes.append(f'kept {what} in "context", which the agent or its fixture has to read')

    def simulate(self, instructions: Iterable[Any]) -> None:
        """Have a simulated user follow these, and open unless there is a prompt."""
        if text := "\n\n".join(written(each).strip() for each in instructions if each):
            self.fields["user"] = text

    def converse(self, turns: "list[Draft]") -> None:
        """Take each turn with its code checks. Judges read the whole case, so what is for them names its turn."""
        self.prompt, self.fields["turns"], references = turns[0].prompt, [], []
        for number, turn in enumerate(turns, 1):
            checks = {key: turn.fields.pop(key) for key in TURN_CHECKS if key in turn.fields}
            message = turn.fields.pop("input", turn.prompt)
            self.fields["turns"].append({"input": message, **checks} if checks or message != turn.prompt else message)
            references += [f"Turn {number}: {turn.fields.pop('reference')}"] if "reference" in turn.fields else []
            self.requirements += [f"In turn {number}: {each}" for each in turn.requirements]
            self.notes += [note for note in turn.notes if note not in self.notes]
            self.add(turn.fields, f"a part of turn {number}")
            is_blank = not (turn.prompt or "").strip()
            self.why_left_out = self.why_left_out or turn.why_left_out or (f"turn {number} has no text" * is_blank)
        if references:
            self.add({"reference": "\n".join(references)}, "the expected answers")

    def add(self, fields: Json, what: str) -> None:
        """Add fields of our own case format, unless they are invalid or contradict what is there."""
        try:
            parse_case(_plain({"id": "-", "prompt": "-", "rubric": "-"} | fields))
            merged = _merged(self.fields, fields)
        except InputError as error:
            self.lose(f"{what}: {error.problems[0]}")
        else:
            self.fields = merged


def finish(drafts: Iterable[Draft], notes: list[Note]) -> Converted:
    """The drafts as cases with unique ids. Their notes are added to `notes`."""
    cases = []
    taken: dict[str, int] = {}
    for draft in drafts:
        try:
            cases.append(_case(draft, taken))
        except InputError as error:
            name = draft.case_id or draft.title or draft.prompt
            which = f"a whole case, {quoted(name)}" if name else "a whole case"
            notes.append(Note(draft.place, "", f"left out {which}: {error.problems[0]}"))
        else:
            notes += [Note(draft.place, cases[-1].id, text) for text in draft.notes]
    return Converted(cases, notes)


def quoted(value: Any) -> str:
    return shorten(redact(as_json(value)), MAX_QUOTED)


def _case(draft: Draft, taken: dict[str, int]) -> Case:
    opening = draft.prompt or draft.fields.get("user", "")
    if draft.why_left_out or not opening.strip():
        raise InputError(draft.why_left_out or "it has no prompt as text")
    first = {} if "turns" in draft.fields else {"input": draft.prompt}
    return parse_case(_plain({"id": _free_id(draft, opening, taken)} | first | _with_a_check(draft)))


def _plain(fields: Json) -> Any:
    """Without the subclasses of str and dict that YAML is read into."""
    return json.loads(json.dumps(fields))


def _merged(old: Json, new: Json) -> Json:
    merged = dict(old)
    for key, value in new.items():
        if key in ("assert", "limits"):
            merged[key] = _merged(old.get(key, {}), value)
        elif isinstance(value, list) and key != "expected_trajectory":
            merged[key] = old.get(key, []) + [item for item in value if item not in old.get(key, [])]
        elif merged.setdefault(key, value) != value:
            raise InputError(f'a case has one "{key}"')
    return merged


def _free_id(draft: Draft, prompt: str, taken: dict[str, int]) -> str:
    """An id made of the title or the prompt, unlike a row number, survives a change of order."""
    title = unicodedata.normalize("NFC", redact(draft.title or prompt).lower())
    words = re.findall(r"\w+", re.sub("['’]", "", title))
    case_id = wanted = draft.case_id or "-".join(words)[:MAX_SLUG].rstrip("-") or "case"
    while case_id in taken:
        taken[wanted] += 1
        case_id = f"{wanted}-{taken[wanted]}"
    taken[case_id] = 1
    if draft.case_id and case_id != wanted:
        draft.notes.append(f"renamed, because the id {quoted(wanted)} is used twice")
    return case_id


def _with_a_check(draft: Draft) -> Json:
    """Judges cost money, so one is added unasked only to a case that would otherwise check nothing."""
    fields = dict(draft.fields)
    if draft.requirements:
        fields["rubric"] = "\n".join(draft.requirements)
    has_reference = "reference" in fields
    turns = objects_in(fields.get("turns"))
    if all(CHECKS.isdisjoint(each) for each in (fields, *turns)):
        draft.notes.append(ONLY_REFERENCE if has_reference else NO_CHECK)
        fields["judges"] = ["Correctness" if has_reference else "Helpfulness"]
    elif has_reference and not fields.keys() & {"judges", "rubric"}:
        draft.notes.append(UNCHECKED_REFERENCE)
    return fields
