"""A form is a case as the values of text fields and check boxes.

Nothing is lost on the way to the form and back. A field shows a value only if it would read it back the same, and all
other values stay in `REST`, as JSON.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import UNSET

from evalkit.authoring.case_file import CaseKeys, same_json
from evalkit.records.base import as_json
from evalkit.records.errors import InputError
from evalkit.store.parsing import parse_json, raise_problems
from evalkit.views.text import visible

Form = dict[str, Any]

REST = "rest"
TURNS = "turns"

_STAYS_NESTED = "stays_nested"
_MESSAGE = re.compile(r"(?P<role>system|user|assistant):\s*(?P<content>.*)")
_STEP = re.compile(r"(?P<name>[^{]+?)\s*(?P<arguments>\{.*)")
_ASSERTION = re.compile(r"(?P<tool>\S+)\s+(?P<param>\S+)\s+(?P<sign>[=~])\s*(?P<value>.+)")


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
    """`TURNS` holds a form for each of the user's messages. A case with `input` has one, and so has a blank case."""
    rest = dict(table)
    written = rest.pop(TURNS) if isinstance(rest.get(TURNS), list) and rest[TURNS] and "input" not in rest else None
    turns = written or [rest.pop("input", "")]
    forms = [turn_form(each if written and isinstance(each, dict) else {"input": each}) for each in turns]
    # How a turn is spelt is part of the case's fingerprint, so the form keeps that too.
    for form, each in zip(forms, written or [], strict=False):
        form[_STAYS_NESTED] = isinstance(each, dict) and list(each) == ["input"]
    return _fields_of(rest, FIELDS) | {TURNS: forms, _STAYS_NESTED: len(written or []) == 1}


def turn_form(table: CaseKeys) -> Form:
    message = table.get("input")
    is_object = isinstance(message, dict)
    rest = table | {"input": as_json(message)} if is_object else dict(table)
    if is_object and not _can_be_typed(rest["input"]):
        rest["input"] = json.dumps(message)
    if message == "":
        del rest["input"]
    return _fields_of(rest, TURN_FIELDS) | {"is_object": is_object}


def table_of(form: Form) -> CaseKeys:
    """`InputError` lists each field that cannot be read. Whether the table is a valid case is for `parse_case`."""
    problems: list[str] = []
    table = _read_fields(form, FIELDS, problems)
    turns = [_read_turn(turn, number, problems) for number, turn in enumerate(form[TURNS], 1)]
    if len(turns) == 1 and set(turns[0]) <= {"input"} and not (turns[0] and form[_STAYS_NESTED]):
        conversation = turns[0]
    else:
        problems += [f"turn {n} is empty; write it or remove it" for n, t in enumerate(turns, 1) if "input" not in t]
        conversation = {TURNS: [_spelt(turn, own) for turn, own in zip(turns, form[TURNS], strict=True)]}
    raise_problems(problems)
    return _joined({key: table.pop(key) for key in ["id"] if key in table} | conversation, table)


def _read_turn(form: Form, number: int, problems: list[str]) -> CaseKeys:
    found: list[str] = []
    table = _read_fields(form, TURN_FIELDS | ({"input": _object("input")} if form["is_object"] else {}), found)
    problems += [f"turn {number}: {problem}" for problem in found]
    return table


def _spelt(turn: CaseKeys, form: Form) -> object:
    is_plain = list(turn) == ["input"] and isinstance(turn["input"], str) and not form.get(_STAYS_NESTED)
    return turn["input"] if is_plain else turn


def _fields_of(table: CaseKeys, fields: Mapping[str, Field]) -> Form:
    rest = json.loads(json.dumps(table))
    form = {name: _take(rest, field) for name, field in fields.items()}
    text = as_json(rest) if rest else ""
    return form | {REST: text if text == visible(text) else json.dumps(rest)}


def _read_fields(form: Form, fields: Mapping[str, Field], problems: list[str]) -> CaseKeys:
    table: CaseKeys = {}
    for name, field in {**fields, REST: _object("the other keys")}.items():
        try:
            if form[name] != field.blank and (value := field.read(form[name])) is not UNSET:
                table = _joined(table, value if name == REST else _nested(field.key, value))
        except InputError as error:
            problems += error.problems
    return table


def _nested(key: str, value: object) -> CaseKeys:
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


def _object(key: str) -> Field:
    def read(text: str) -> Any:
        value = _json(text, key) if text.strip() else UNSET
        if value is not UNSET and not isinstance(value, dict):
            raise InputError(f'{key}: not an object; write it as {{"name": "value"}}')
        return value

    return Field(key, partial(json.dumps, ensure_ascii=False), read)


def _number(key: str, kind: Callable[[str], float]) -> Field:
    def read(text: str) -> Any:
        with suppress(ValueError):
            if math.isfinite(number := kind(text.replace(",", "."))):
                return number
        raise InputError(f'{key} is "{text}"; write a {"whole " * (kind is int)}number')

    return Field(key, lambda number: str(number).removesuffix(".0"), read)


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
    return step if isinstance(step, str) else f"{step['name']} {as_json(step['arguments'])}"


def _read_step(line: str) -> Any:
    if pinned := _STEP.fullmatch(line.strip()):
        return {"name": pinned["name"], "arguments": _json(pinned["arguments"], f"the arguments of {pinned['name']}")}
    if "," in line or "{" in line:
        raise InputError(f'"{line}" is not one expected call; write one a line, such as: find_order {{"id": 7}}')
    return line.strip()


def _show_assertion(table: CaseKeys) -> str:
    condition = f"~ {table['regex']}" if "regex" in table else f"= {as_json(table['equals'])}"
    return f"{table['tool']} {table['param']} {condition}"


def _read_assertion(line: str) -> CaseKeys:
    if not (found := _ASSERTION.fullmatch(line.strip())):
        raise InputError(f'"{line}" is not an argument check; write TOOL ARGUMENT ~ REGEX, or TOOL ARGUMENT = "JSON"')
    table = {"tool": found["tool"], "param": found["param"]}
    if found["sign"] == "~":
        return table | {"regex": found["value"]}
    return table | {"equals": _json(found["value"], f"the value of {found['param']}")}


def _show_message(message: CaseKeys) -> str:
    with suppress(InputError, KeyError):
        line = f"{message['role']}: {message['content']}"
        if _read_message(line) == message:
            return line
    return as_json(message)


def _read_message(line: str) -> Any:
    if line.lstrip().startswith("{"):
        return _json(line, "a message of the history")
    if not (found := _MESSAGE.fullmatch(line.strip())):
        raise InputError(f'"{line}" is not a message of the history; start it with user:, assistant: or system:')
    return found.groupdict()


CHECK_FIELDS = {
    "expected_trajectory": _lines("expected_trajectory", _show_step, _read_step),
    "no_tools": Field("expected_trajectory", lambda steps: steps == [], lambda _: [], blank=False),
    "trajectory_match": Field("trajectory_match", str, str, blank="in_order"),
    "assertions": _lines("assertions", _show_assertion, _read_assertion),
    "must_call": _names("assert.must_call"),
    "must_not_call": _names("assert.must_not_call"),
    "must_match": _lines("assert.must_match"),
    "must_not_match": _lines("assert.must_not_match"),
    "contains": _lines("assert.contains"),
    "not_contains": _lines("assert.not_contains"),
    "state": _object("assert.state"),
    "forbidden_tools": _names("forbidden_tools"),
}
TURN_FIELDS = {"input": _text("input"), **CHECK_FIELDS}
FIELDS = {
    "id": _word("id"),
    "description": _text("description"),
    "user": _text("user"),
    "max_turns": _number("max_turns", int),
    "history": _lines("history", _show_message, _read_message),
    "context": _object("context"),
    **CHECK_FIELDS,
    "judges": _names("judges"),
    "rubric": _text("rubric"),
    "reference": _text("reference"),
    "critical": Field("critical", bool, bool, blank=False),
    "tags": _names("tags"),
    "weight": _number("weight", float),
    "tier": _word("tier"),
}
