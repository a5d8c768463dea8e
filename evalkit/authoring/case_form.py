"""A case as the values of a form's fields, and back, with nothing lost.

A field shows a value only if it would read it back the same. All the others stay in `REST`, as JSON.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from evalkit.authoring.case_edits import Table, same_json
from evalkit.records.errors import InputError
from evalkit.store.parsing import parse_json, raise_problems
from evalkit.views.text import visible

Form = dict[str, Any]

REST = "rest"

_STEP = re.compile(r"(?P<name>[^{]+?)\s*(?P<arguments>\{.*)")
_ASSERTION = re.compile(r"(?P<tool>\S+)\s+(?P<param>\S+)\s+(?P<sign>[=~])\s*(?P<value>.+)")


@dataclass(frozen=True)
class Field:
    """`key` is a dotted path in the case. A field that holds `blank`, or reads as UNSET, leaves it out."""

    key: str
    show: Callable[[Any], Any]
    read: Callable[[Any], Any]
    blank: Any = ""


def form_of(table: Table) -> Form:
    rest = json.loads(json.dumps(table))
    form = {name: _take(rest, field) for name, field in FIELDS.items()}
    text = json.dumps(rest, ensure_ascii=False) if rest else ""
    return form | {REST: text if text == visible(text) else json.dumps(rest)}


def table_of(form: Form) -> Table:
    """`InputError` lists each field that cannot be read. Whether the table is a valid case is for `parse_case`."""
    rest = _json(form[REST], "the other keys") if form[REST].strip() else {}
    if not isinstance(rest, dict):
        raise InputError('the other keys are not an object; write them as {"limits": {"steps": 5}}')
    table: Table = {}
    problems: list[str] = []
    for name, field in FIELDS.items():
        try:
            if form[name] != field.blank and (value := field.read(form[name])) is not UNSET:
                table = _joined(table, nested(field.key, value))
        except InputError as error:
            problems += error.problems
    raise_problems(problems)
    return _joined(table, rest)


def nested(key: str, value: object) -> Table:
    outer, _, inner = key.partition(".")
    return {outer: {inner: value} if inner else value}


def _joined(table: Table, more: Mapping[str, Any]) -> Table:
    joined = dict(table)
    for key, value in more.items():
        if isinstance(joined.get(key), dict) and isinstance(value, dict):
            joined[key] = _joined(joined[key], value)
        elif key in joined:
            raise InputError(f'two fields both set "{key}"; clear one')
        else:
            joined[key] = value
    return joined


def _take(rest: Table, field: Field) -> Any:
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
        return parse_json(text, unique_keys=True)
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


def _show_assertion(table: Table) -> str:
    condition = f"~ {table['regex']}" if "regex" in table else f"= {json.dumps(table['equals'], ensure_ascii=False)}"
    return f"{table['tool']} {table['param']} {condition}"


def _read_assertion(line: str) -> Table:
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
