"""Edits to some cases of a case file that leave every other character of it as it was."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import fields

from evalkit.records.case import Case
from evalkit.store.cases import case_line, parse_case

CaseKeys = dict[str, Any]

_DEFAULTS = {field.encode_name: field.default for field in fields(Case)}
_IN_PLACE_OF = {"input": "turns", "turns": "input"}
_DECODER = json.JSONDecoder()
_COLON = re.compile(r"\s*:\s*")
_REST_OF_LINE = re.compile(r"\A[ \t,]*\r?\n?")


def case_table(case: Case) -> CaseKeys:
    """The case as the plain values of its line, without those that only repeat a default."""
    return {key: value for key, value in json.loads(case_line(case)).items() if value != _DEFAULTS.get(key)}


def same_json(one: object, other: object) -> bool:
    """Unlike `==`, this tells 1 from true."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def edit_cases(text: str, changed: Mapping[str, Case | None], added: Sequence[Case]) -> str:
    """`text` is a valid case file. `changed` goes by the ids in it, and None deletes the case."""
    layout = _Layout.of(text, "{", _value_end)
    items = [_edited_case(item, changed) for item in layout.items]
    lines = [_written(case_table(case)) for case in added]
    return layout.with_commas(items, lines) if "[" in layout.gaps[0] else layout.as_lines(items, lines)


@dataclass(frozen=True)
class _Layout:
    """Text cut into items and the gaps around them. An item that becomes None is left out."""

    items: list[str]
    gaps: list[str]

    @classmethod
    def of(cls, text: str, opening: str, find_end: Callable[[str, int], int]) -> "_Layout":
        items, gaps, end = [], [], 0
        while (start := text.find(opening, end)) >= 0:
            gaps.append(text[end:start])
            end = find_end(text, start)
            items.append(text[start:end])
        return cls(items, [*gaps, text[end:]])

    def with_commas(self, items: Sequence[str | None], added: Sequence[str]) -> str:
        first, *between, last = self.gaps
        usual = between[-1] if between else "," + (first.removeprefix(first.rstrip()) or " ")
        kept = [(gap, item) for gap, item in zip([usual, *between], items, strict=True) if item is not None]
        parts = [part for pair in (*kept, *((usual, item) for item in added)) for part in pair]
        return "".join([first, *parts[1:], last])

    def as_lines(self, items: Sequence[str | None], added: Sequence[str]) -> str:
        parts = [self.gaps[0]]
        for item, gap in zip(items, self.gaps[1:], strict=True):
            parts.append(_REST_OF_LINE.sub("", gap) if item is None else item + gap)
        text = "".join(parts)
        newline = "\r\n" if any("\r\n" in gap for gap in self.gaps) else "\n"
        if added and text.strip("\ufeff") and not text.endswith("\n"):
            text += newline
        return text + "".join(line + newline for line in added)


def _edited_case(text: str, changed: Mapping[str, Case | None]) -> str | None:
    written = json.loads(text)
    if str(written["id"]) not in changed:
        return text
    if (case := changed[str(written["id"])]) is None:
        return None
    return _edited_table(text, case_table(parse_case(written)), case_table(case), spellings={"prompt": "input"})


def _edited_table(text: str, old: CaseKeys, new: CaseKeys, spellings: Mapping[str, str]) -> str:
    """Keys keep their order and spelling, and a value that means the same as before keeps its text."""
    layout = _Layout.of(text, '"', lambda text, start: _value_end(text, _after_colon(text, start)))
    members: list[str | None] = []
    added = dict(new)
    for member in layout.items:
        key, _ = _DECODER.raw_decode(member)
        key = spellings.get(key, key)
        added.pop(key, None)
        start = _after_colon(member, 0)
        if (key in old) == (key in new) and same_json(old.get(key), new.get(key)):
            members.append(member)
        elif key in new:
            members.append(member[:start] + _edited_value(member[start:], old.get(key), new[key]))
        elif spellings and (other := _IN_PLACE_OF.get(key, "")) in added.keys() - old.keys():
            members.append(f"{_written(other)}: {_written(added.pop(other))}")
        else:
            members.append(None)
    return layout.with_commas(members, [f"{_written(key)}: {_written(value)}" for key, value in added.items()])


def _edited_value(text: str, old: object, new: object) -> str:
    if old and new and isinstance(old, dict) and isinstance(new, dict):
        return _edited_table(text, old, new, spellings={})
    return _written(new)


def _written(value: object) -> str:
    """Half a surrogate pair has no UTF-8, but it has a JSON escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _value_end(text: str, start: int) -> int:
    return _DECODER.raw_decode(text, start)[1]


def _after_colon(text: str, key_start: int) -> int:
    colon = _COLON.match(text, _value_end(text, key_start))
    assert colon is not None
    return colon.end()
