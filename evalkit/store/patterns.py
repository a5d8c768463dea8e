"""Users' regular expressions, which must not be able to hang the gate."""

import math
import re
from functools import lru_cache

import regex

from evalkit.records.errors import InputError

SEARCH_LIMIT_S = 2.0
MAX_REPEATS = 100_000

_COUNTED_REPEAT = re.compile(r"(\)?)\{(\d{1,9})")


@lru_cache(maxsize=50_000)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """`^` and `$` match at every line, as they do in grep."""
    if "\b" in pattern:
        raise InputError(f"the regex {pattern!r} holds a backspace; in JSON, write a word boundary as \\\\b")
    if _unrolled_size(pattern) > MAX_REPEATS:
        raise InputError(f"the regex {pattern!r} asks for more than {MAX_REPEATS:,} repeats; use + or *")
    try:
        return regex.compile(pattern, regex.MULTILINE, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise InputError(
            f"the regex {pattern!r} is not valid ({error}); put \\\\ before a symbol that stands for itself"
        ) from None


def search(pattern: str, text: str, *, by_line: bool = True) -> regex.Match[str] | None:
    """Without `by_line`, `^` and `$` match only at the ends of the text."""
    try:
        return compile_pattern(pattern if by_line else f"(?-m){pattern}").search(text, timeout=SEARCH_LIMIT_S)
    except (TimeoutError, MemoryError):
        raise InputError(
            f"the regex {pattern!r} ran for over {SEARCH_LIMIT_S:g} s; remove repeats within repeats, such as (a+)+"
        ) from None


def _unrolled_size(pattern: str) -> int:
    """Compiling writes out counted repeats, and has no time limit."""
    repeats = _COUNTED_REPEAT.findall(pattern)
    groups = math.prod(max(int(count), 1) for closed, count in repeats if closed)
    return groups * max((int(count) for closed, count in repeats if not closed), default=1)
