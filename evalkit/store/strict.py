"""Plain values to records, saying everything that is wrong with them at once."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from evalkit.records.errors import InputError

T = TypeVar("T")
Keys = tuple[str | int, ...]

MAX_PROBLEMS = 50
_PLAIN_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table of keys and values",
}


class Problem(NamedTuple):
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
    choices = list(choices)
    by_folded = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_folded, n=1):
        return f'did you mean "{by_folded[close[0]]}"?'
    return f"use one of {', '.join(choices)}" if choices else "remove it"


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
    shown = json.dumps(value, ensure_ascii=False, default=str)
    shown = shown if len(shown) <= 60 else f"a long {type(value).__name__}"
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
    return f"{_dotted(keys) or 'the value'} is {shown}; {advice}"


def _dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
