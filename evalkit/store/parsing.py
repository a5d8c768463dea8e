"""Parsing turns JSON text into values and values into records, and says where and why that fails."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from evalkit.records.errors import InputError
from evalkit.store.files import BUFFER_BYTES, read_merged_text, reading, refuse_conflict
from evalkit.store.redaction import map_text

MAX_LINE_CHARACTERS = 256 * 2**20
MAX_NESTING = 200

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels; flatten it"


def read_json_values(path: Path | str) -> Iterator[tuple[int, Any]]:
    """Each line of JSON Lines, each item of one array, or each of one or more indented objects."""
    for line, text in json_texts(Path(path)):
        try:
            yield line, parse_json(text)
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None


def parse_json(text: str, *, unique_keys: bool = False, finite: bool = False) -> Any:
    """Parse as Python and JavaScript write it, which includes NaN, and half a surrogate pair, read as "?".

    `unique_keys` refuses a key that is written twice, and `finite` refuses NaN and Infinity.
    """
    try:
        value = json.loads(
            text,
            object_pairs_hook=_refuse_repeated_keys if unique_keys else None,
            parse_constant=_refuse_constant if finite else None,
        )
    except json.JSONDecodeError as error:
        raise InputError(_not_json(error)) from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError:
        raise InputError("a number has too many digits; put it in quotes") from None
    if may_nest_deeply(text) and _depth(value) > MAX_NESTING:
        raise InputError(_TOO_DEEP)
    return map_text(value, lambda each: each.encode(errors="replace").decode()) if _SURROGATE.search(text) else value


def may_nest_deeply(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_NESTING


def json_texts(path: Path) -> Iterator[tuple[int, str]]:
    """The text of each value. JSON Lines are streamed, and a bad line is passed on for the caller to report."""
    lines = _filled_lines(path)
    head = list(islice(lines, 2))
    if _are_json_lines([text for _, text in head]):
        yield from chain(head, lines)
    else:
        yield from _document_texts(path)


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    with reading(path), path.open(encoding="utf-8-sig", buffering=BUFFER_BYTES) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(text) == MAX_LINE_CHARACTERS:
                raise InputError(f"{path}:{number}: longer than the limit of {MAX_LINE_CHARACTERS >> 20} MiB; split it")
            if text[0] in "<=>":
                refuse_conflict(path, text, number)
            if not text.isspace():
                yield number, text


def _are_json_lines(head: list[str]) -> bool:
    if len(head) < 2:
        return not any(text.lstrip().startswith("[") for text in head)
    first, second = head
    if not first.lstrip().startswith("["):
        return second.startswith("{") or first.rstrip().endswith("}")
    try:
        msgspec.json.decode(first, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _document_texts(path: Path) -> Iterator[tuple[int, str]]:
    text = read_merged_text(path)
    spans = list(_value_spans(path, text, 0, len(text)))
    if len(spans) == 1 and text[spans[0][0]] == "[":
        spans = list(_value_spans(path, text, spans[0][0] + 1, spans[0][1] - 1))
    line, counted = 1, 0
    for start, end in spans:
        line, counted = line + text.count("\n", counted, start), start
        yield line, text[start:end]


def _value_spans(path: Path, text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    decoder = json.JSONDecoder(parse_int=str)
    while (gap := _BETWEEN_VALUES.match(text, start)) and gap.end() < stop:
        try:
            _, start = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{error.lineno}: {_not_json(error)}") from None
        except RecursionError:
            raise InputError(f"{path}: {_TOO_DEEP}") from None
        yield gap.end(), start


def _not_json(error: json.JSONDecodeError) -> str:
    if "\0" in error.doc[:8]:
        return "not UTF-8 text; save it again with the encoding UTF-8"
    if "escape" in error.msg:
        advice = "write each backslash twice"
    elif error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        advice = "it ends too soon, so close every bracket and quote"
    else:
        advice = "JSON takes straight double quotes, no comments and no trailing comma"
    return f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {advice}"


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f'the key "{key}" is written twice; keep one, with a list if it needs several values')
        table[key] = value
    return table


def _refuse_constant(name: str) -> None:
    raise InputError(f"{name} is not JSON; write a number, or put it in quotes")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


T = TypeVar("T")
Keys = tuple[str | int, ...]

MAX_PROBLEMS = 50
# What other tools call our keys.
_SYNONYMS = {
    "expected_trajectory": ("expected_tool", "expected_tools", "expected_tool_calls", "trajectory"),
    "forbidden_tools": ("forbidden",),
    "input": ("query", "question"),
    "must_match": ("regex", "matches"),
    "must_not_match": ("not_match",),
    "not_contains": ("not-contains", "must_not_contain"),
    "contains": ("must_contain", "includes"),
    "json_schema": ("schema",),
    "reference": ("expected_output", "expected_answer", "expected_response", "ground_truth"),
}
_LONG_VALUES: dict[type, str] = {str: "a long text", list: "a long list", dict: "a large table"}
_PLAIN_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table of keys and values",
}


class Problem(NamedTuple):
    """One thing that is wrong with a value, and the keys that lead to it."""

    keys: Keys
    message: str


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError:
        raise InputError(*(problem.message for problem in problems_in(value, kind))) from None


def raise_problems(problems: list[str]) -> None:
    if len(problems) > MAX_PROBLEMS:
        problems = [*problems[:MAX_PROBLEMS], f"... and {len(problems) - MAX_PROBLEMS} more problems"]
    if problems:
        raise InputError(*problems)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Advice on an unknown name. A name that merely looks similar may mean the opposite, so it is never suggested."""
    choices = list(choices)
    meant = [choice for choice in choices if _letters(choice) == _letters(word)]
    meant += [choice for choice in choices if word.lower() in _SYNONYMS.get(choice, ())]
    meant += [choice for choice in choices if is_typo(word, choice)]
    if meant:
        return f'did you mean "{meant[0]}"?'
    return f"use one of {', '.join(choices)}" if choices else "remove it"


def is_typo(typed: str, name: str) -> bool:
    """Whether two names differ only by case, punctuation or one slip in each word. A prefix or a number is no slip."""
    one, other = _letters(typed), _letters(name)
    if one in (other, f"{other}s"):
        return True
    if one.endswith(other) or re.findall(r"\d+", one) != re.findall(r"\d+", other):
        return False
    words, other_words = (re.split(r"[\W_]+", each.lower()) for each in (typed, name))
    return _one_slip(one, other) or (len(words) == len(other_words) and all(map(_one_slip, words, other_words)))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _one_slip(one: str, other: str) -> bool:
    """Whether at most one letter was added, dropped, changed or swapped with the next. Short words must be equal."""
    if max(len(one), len(other)) < 4:
        return one == other
    same = sum(takewhile(bool, map(str.__eq__, one, other)))
    one, other = one[same:], other[same:]
    return one[1:] in (other, other[1:]) or one == other[1:] or one == other[1::-1] + other[2:]


def problems_in(value: Any, kind: Any, keys: Keys = ()) -> Iterator[Problem]:
    try:
        msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        inner = [problem for option in _options(kind) for problem in _problems_inside(value, option, keys)]
        yield from inner or [Problem(keys, _mismatch(value, kind, keys, str(error)))]


def _problems_inside(value: Any, kind: Any, keys: Keys) -> Iterator[Problem]:
    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        yield from _record_problems(value, kind, keys)
    elif isinstance(value, dict) and get_origin(kind) is dict:
        for key, item in value.items():
            yield from problems_in(item, get_args(kind)[1], (*keys, key))
    elif isinstance(value, list) and get_origin(kind) is list:
        for index, item in enumerate(value):
            yield from problems_in(item, get_args(kind)[0], (*keys, index))


def _record_problems(value: dict[str, Any], kind: type[msgspec.Struct], keys: Keys) -> Iterator[Problem]:
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    inside = f" in {_dotted(keys)}" if keys else ""
    for key, item in value.items():
        if key in fields:
            yield from problems_in(item, fields[key].type, (*keys, key))
        elif kind.__struct_config__.forbid_unknown_fields:
            advice = did_you_mean(str(key), [*fields, *getattr(kind, "OTHER_KEYS", ())])
            yield Problem((*keys, key), f'unknown key "{key}"{inside}; {advice}')
    for key, field in fields.items():
        if field.required and key not in value:
            yield Problem(keys, f'the key "{key}" is missing{inside}; add it')


def _options(kind: Any) -> list[Any]:
    if get_origin(kind) in (Union, UnionType):
        return [option for member in get_args(kind) for option in _options(member)]
    return _options(get_args(kind)[0]) if get_origin(kind) is Annotated else [kind]


def _mismatch(value: Any, kind: Any, keys: Keys, error: str) -> str:
    if error.startswith("Invalid enum"):
        choices = [choice for option in _options(kind) if get_origin(option) is Literal for choice in get_args(option)]
        advice = did_you_mean(str(value), map(str, choices))
    elif "length >= 1" in error:
        advice = "it cannot be empty"
    elif expected := re.match(r"Expected `([^`]*)`([^,]*)", error):
        kinds = [_PLAIN_WORDS.get(name, name) for name in expected[1].split(" | ") if name != "null"]
        advice = f"write {' or '.join(kinds)}{expected[2]}"
    else:
        advice = error
    return f"{_dotted(keys) or 'the value'} is {_shown(value)}; {advice}"


def _shown(value: Any) -> str:
    """A long value is described and not cut short, since redaction would not know part of a secret."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return f"a Python {type(value).__name__} object"
    return text if len(text) <= 60 else _LONG_VALUES.get(type(value), "a long value")


def _dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
