"""Users' regular expressions, compiled and searched so that none can hang the gate."""

import math
import re
import unicodedata
from functools import lru_cache

import regex

from evalkit.records.errors import InputError

SEARCH_LIMIT_S = 2.0
MAX_REPEATS = 100_000

_COUNTED_REPEAT = re.compile(r"(\)?)\{(\d{1,9})")
# Letters, plain classes and short fixed repeats, which `re` and `regex` read alike in ASCII text.
_ATOM = r"(?:[\w ,:;'\"/@#%&=<>!~.-]|\\[bdw.$()/-]|\[\w[\w -]*\])(?:\{\d\d?\})?"
_SIMPLE = re.compile(rf"(?:{_ATOM}|\((?!\?)|[)?|^$]){{1,100}}", re.ASCII)
_MAX_SIMPLE_BRANCHES = 4


def compile_pattern(pattern: str) -> None:
    """Raise `InputError` unless the pattern can be searched for."""
    if not _simple(pattern, by_line=True):
        _compiled(pattern)


def search(pattern: str, text: str, *, by_line: bool = True) -> str | None:
    """The first match, with both in the Unicode form NFC. With `by_line`, `^` and `$` match at every line."""
    match: re.Match[str] | regex.Match[str] | None
    if text.isascii() and (simple := _simple(pattern, by_line=by_line)):
        match = simple.search(text)
    else:
        compiled = _compiled(pattern if by_line else f"(?-m){pattern}")
        try:
            match = compiled.search(unicodedata.normalize("NFC", text), timeout=SEARCH_LIMIT_S)
        except (TimeoutError, MemoryError):
            raise _too_slow(pattern) from None
    return match[0] if match else None


def without_matches(pattern: str, text: str) -> str:
    """The text with a fixed mark in place of each match."""
    try:
        return _compiled(pattern).sub("(ignored)", text, timeout=SEARCH_LIMIT_S)
    except (TimeoutError, MemoryError):
        raise _too_slow(pattern) from None


def _too_slow(pattern: str) -> InputError:
    return InputError(
        f"the regex {pattern!r} ran for over {SEARCH_LIMIT_S:g} s; remove repeats within repeats, such as (a+)+"
    )


@lru_cache(maxsize=50_000)
def _simple(pattern: str, *, by_line: bool) -> re.Pattern[str] | None:
    """A pattern with few branches and no open repeat needs no time limit, so the faster `re` can take it."""
    if pattern.count("?") + pattern.count("|") > _MAX_SIMPLE_BRANCHES or "--" in pattern:
        return None
    try:
        return re.compile(pattern, re.MULTILINE if by_line else 0) if _SIMPLE.fullmatch(pattern) else None
    except re.error:
        return None


@lru_cache(maxsize=50_000)
def _compiled(pattern: str) -> regex.Pattern[str]:
    if "\b" in pattern:
        raise InputError(f"the regex {pattern!r} holds a backspace; in JSON, write a word boundary as \\\\b")
    if _unrolled_size(pattern) > MAX_REPEATS:
        raise InputError(f"the regex {pattern!r} asks for more than {MAX_REPEATS:,} repeats; use + or *")
    try:
        return regex.compile(unicodedata.normalize("NFC", pattern), regex.MULTILINE, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise InputError(
            f"the regex {pattern!r} is not valid ({error}); put \\\\ before a symbol that stands for itself"
        ) from None


def _unrolled_size(pattern: str) -> int:
    """Compiling writes out counted repeats, and has no time limit."""
    repeats = _COUNTED_REPEAT.findall(pattern)
    groups = math.prod(max(int(count), 1) for closed, count in repeats if closed)
    return groups * max((int(count) for closed, count in repeats if not closed), default=1)
