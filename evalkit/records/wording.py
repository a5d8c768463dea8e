"""Counts, lists and long text, as every message and view says them."""

from collections.abc import Sequence

NAMED = 8
_LONGEST_NAME = 80


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], limit: int = NAMED) -> str:
    """A list in prose, with a count in place of all but the first few."""
    shown = [shorten(name, _LONGEST_NAME) for name in names[:limit]]
    if len(names) > limit:
        shown.append(f"{len(names) - limit:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
