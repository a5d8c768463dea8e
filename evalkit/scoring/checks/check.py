"""A code check, and the ways in which all checks compare and quote values."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, TypeVar

import regex
from msgspec import UNSET

from evalkit.records.base import as_json
from evalkit.records.score import Miss
from evalkit.records.trace import Trace
from evalkit.records.wording import shorten

T = TypeVar("T")

MAX_QUOTE = 200
MAX_LOOK_ALIKES = 30

_INVISIBLE = regex.compile(r"(?! )[\p{Default_Ignorable_Code_Point}\p{Cc}\p{Cf}\p{Z}]")
# Quotes, dashes and Cyrillic and Greek letters that Unicode does not itself relate to the ASCII that they resemble.
_RESEMBLES = {
    "'": "\u2018\u2019\u02bc\u2032\u00b4",
    '"': "\u201c\u201d\u201e\u2033",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2212",
    "aceijopsxy": "\u0430\u0441\u0435\u0456\u0458\u043e\u0440\u0455\u0445\u0443",
    "ABCEHKMOPTX": "\u0410\u0412\u0421\u0415\u041d\u041a\u041c\u041e\u0420\u0422\u0425",
    "ABEHIKMNOPTXYZo": "\u0391\u0392\u0395\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a7\u03a5\u0396\u03bf",
}
_ASCII_TWINS = {odd: plain[n % len(plain)] for plain, odds in _RESEMBLES.items() for n, odd in enumerate(odds)}


class Check(NamedTuple):
    """One thing that a case asks of a trace.

    Attributes:
        name: The key of the case that asks for it.
        expected: What it asks, in words that can follow "expected".
        find_miss: Gives None if the check holds. The caller fills in the miss's `check` and `expected`.
    """

    name: str
    expected: str
    find_miss: Callable[[Trace], Miss | None]


class CannotCheck(Exception):
    """The check has no answer for this trace. That is an error, never a pass."""


class Mismatch(NamedTuple):
    """The first place where two values differ. UNSET stands for a key that is not there."""

    path: str
    expected: Any
    actual: Any

    def __str__(self) -> str:
        name = self.path or "the arguments"
        if self.actual is UNSET:
            return f"no {name}"
        if self.expected is UNSET:
            return f"{name} = {quote(self.actual)}"
        expected, actual = (as_json(value).strip('"') for value in self[1:])
        return f"{name} = {quote(self.actual)} instead of {quote(self.expected)}{look_alikes(expected, actual)}"


def recorded(value: T | None, what: str, why_missing: str | None = None) -> T:
    """The value, which a check cannot do without."""
    if value is not None:
        return value
    if why_missing:
        raise CannotCheck(f"the trace does not hold {what}, because {why_missing}")
    raise CannotCheck(f"the trace did not record {what}; have the agent report it, or remove the check")


def quote(value: Any) -> str:
    """The start of a value as JSON, with the characters that cannot be seen written as escapes."""
    text = as_json(value[: MAX_QUOTE + 1] if isinstance(value, str) else value)
    return escape_invisible(shorten(text, MAX_QUOTE))


def escape_invisible(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    return _INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def look_alikes(expected: str, actual: str, holds: Callable[[str, str], object] = str.__eq__) -> str:
    """A remark that names the characters but for which `holds(expected, actual)` would be true, or else nothing."""
    if expected.isascii() and actual.isascii():
        return ""
    twins = {odd: twin for odd in dict.fromkeys(expected + actual) if (twin := _plain_twin(odd)) != odd}

    def holds_keeping(kept: str) -> bool:
        table = {ord(odd): twin for odd, twin in twins.items() if odd != kept}
        return bool(holds(expected.translate(table), actual.translate(table)))

    if not twins or not holds_keeping(""):
        return ""
    suspects = list(twins)[:MAX_LOOK_ALIKES]
    culprits = [odd for odd in suspects if not holds_keeping(odd)] or suspects
    names = ", ".join(f"U+{ord(odd):04X} {unicodedata.name(odd, '')}".strip() for odd in culprits)
    return f" (the only difference is {names})"


def _plain_twin(character: str) -> str:
    if character.isascii():
        return character
    if _INVISIBLE.match(character):
        return " " if character.isspace() else ""
    return _ASCII_TWINS.get(character) or unicodedata.normalize("NFKC", character)


def normalized(value: Any) -> Any:
    """A JSON value with all its text, keys included, in the one Unicode form that checks compare: NFC."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, dict):
        return {normalized(key): normalized(item) for key, item in value.items()}
    return [normalized(item) for item in value] if isinstance(value, list | tuple) else value


def difference(
    expected: Any, actual: Any, *, subset: bool, path: str = "", exact_if_empty: bool = False
) -> Mismatch | None:
    """Compare normalized values. With `subset`, objects at any depth may hold further keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = expected if subset and (expected or not exact_if_empty) else expected | actual
        pairs = [(key, expected.get(key, UNSET), actual.get(key, UNSET)) for key in keys]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = list(zip(range(len(expected)), expected, actual, strict=True))
    elif _by_value(expected) == _by_value(actual) and isinstance(expected, bool) == isinstance(actual, bool):
        return None
    else:
        return Mismatch(path, expected, actual)
    compare = partial(difference, subset=subset, exact_if_empty=exact_if_empty)
    inner = (compare(one, other, path=f"{path}.{key}".removeprefix(".")) for key, one, other in pairs)
    return next(filter(None, inner), None)


def _by_value(value: Any) -> Any:
    """A float stands for the decimal number that was written, so that 1e23 equals a 1 with 23 zeros."""
    return Decimal(str(value)) if isinstance(value, float) else value


class ValueIndex:
    """Normalized values by number, which are looked up by their leaves so that not every pair has to be compared."""

    def __init__(self, values: dict[int, Any]) -> None:
        self._values = values
        self._answers: dict[tuple[str, bool], list[int]] = {}
        self._having = defaultdict(list)
        for number, value in values.items():
            for leaf in _leaves(value):
                self._having[leaf].append(number)

    def matching(self, expected: Any, *, subset: bool) -> list[int]:
        """The numbers of the values that do not differ from this one. The same question gets the same list object."""
        question = (repr(expected), subset)
        if question not in self._answers:
            rarest = min((self._having[leaf] for leaf in _leaves(expected)), key=len, default=self._values)
            self._answers[question] = [n for n in rarest if not difference(expected, self._values[n], subset=subset)]
        return self._answers[question]


def count_paired(candidates: Sequence[Sequence[int]]) -> int:
    """How many of these lists, from the first on, can each be given one of their numbers that no other is given.

    This is bipartite matching by augmenting paths. Taking the first free number is not enough, since a loose
    expectation may take the only partner of a strict one. A list object that comes many times is walked once.
    """
    lists = {id(numbers): numbers for numbers in candidates}
    untried = {key: iter(numbers) for key, numbers in lists.items()}
    owners: dict[int, int] = {}

    def pair(start: int) -> bool:
        claims: dict[int, tuple[int, int] | None] = {start: None}  # who would take which number from each list
        queue = [start]
        for key in queue:
            if (free := next((number for number in untried[key] if number not in owners), None)) is not None:
                claim: tuple[int, int] | None = (key, free)
                while claim:
                    owner, number = claim
                    owners[number], claim = owner, claims[owner]
                return True
            for number in lists[key]:
                if owners[number] not in claims:
                    claims[owners[number]] = (key, number)
                    queue.append(owners[number])
        return False

    return next((count for count, numbers in enumerate(candidates) if not pair(id(numbers))), len(candidates))


def _leaves(value: Any, path: tuple[Hashable, ...] = ()) -> Iterator[Hashable]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    elif isinstance(value, str | int | float):
        yield path, _by_value(value)
