"""Counts, lists and long text, as every message and view says them."""

import shlex
from collections.abc import Sequence

from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Run

_QUOTE_CHARACTERS = 300


def because(opening: str, cause: str | None) -> str:
    """One of our sentences, ending in someone else's text if there is any."""
    line = " ".join((cause or "").split())
    if len(line) > _QUOTE_CHARACTERS:
        line = line[:_QUOTE_CHARACTERS] + "…"
    sentence = f"{opening}: {line}" if line else opening
    return sentence if sentence.endswith((".", "!", "?", "…")) else f"{sentence}."


def command(run: Run, verb: str, options: str = "") -> str:
    suite = shlex.quote(run.info.suite) if run.info.suite else "SUITE"
    return "`" + f"evalkit {verb} {suite} {options}".strip() + "`"


def figure(evaluator: str, value: float, unlike: float | None = None) -> str:
    """A score, cost or latency, with digits enough to tell it from the one it is compared with."""

    def shown(number: float, digits: int) -> str:
        if evaluator in (COST, LATENCY):
            rounded = float(f"{number:.{digits + 1}g}")
            amount = f"{rounded:,.12f}".rstrip("0").rstrip(".")
            return f"${amount}" if evaluator == COST else f"{amount} s"
        return f"{number:.{digits}f}"

    telling = (digits for digits in range(2, 10) if unlike is None or shown(value, digits) != shown(unlike, digits))
    return shown(value, next(telling, 2))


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
