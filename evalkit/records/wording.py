"""Counts, lists, amounts and quotations, as every message and view writes them."""

import re
import shlex
from collections.abc import Sequence

from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Run

ACCEPT_LABEL = "evalkit-accept-suite-change"
NAMED = 8  # the most items that a message names before it counts the rest
_LONGEST_NAME = 80
_LONGEST_CAUSE = 300
_LINE_BREAKS = re.compile(r"[\t\n\r\u2028\u2029]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CI_COMMANDS = re.compile(r"(?<!\w):(?=:)|##(?=\w*\[)")


def visible(text: str) -> str:
    """Spell out the characters that would move a cursor, reverse the text or not encode. Line breaks stay."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def log_line(text: str) -> str:
    """Untrusted text as one line that neither a terminal nor a CI runner takes for a command."""
    return visible(_CI_COMMANDS.sub(r"\g<0> ", _LINE_BREAKS.sub(" ", text)))


def shorten(text: str, limit: int, *, one_line: bool = False, keep_end: bool = False) -> str:
    """Clip text to `limit` characters, marking the cut. Redact it first, since half a secret is not recognised.

    Args:
        text: What to clip.
        limit: The most characters to return.
        one_line: Turn each run of white space into one space.
        keep_end: Cut off the start instead of the end, as suits a log.
    """
    if one_line:
        text = " ".join(text.split())
    if len(text) <= limit:
        return text
    return "..." + text[3 - limit :] if keep_end else text[: limit - 3] + "..."


def because(opening: str, cause: str | None) -> str:
    """One of our sentences, ending in someone else's text if there is any."""
    quoted = shorten(cause or "", _LONGEST_CAUSE, one_line=True)
    sentence = f"{opening}: {quoted}" if quoted else opening
    return sentence if sentence.endswith((".", "!", "?", "…")) else f"{sentence}."


def amount(value: float | None, evaluator: str = "", unlike: float | None = None) -> str:
    """A value in its evaluator's unit: dollars, seconds, or a score from 0 to 1.

    Args:
        value: The number, or None if it is unknown.
        evaluator: `cost`, `latency`, or any other name for a score.
        unlike: A number that it is compared with. It gets as many decimals as it takes to tell the two apart.
    """
    if value is None:
        return "unknown"
    if evaluator == COST:
        cents_will_do = all(each >= 1 or round(each, 2) == round(each, 9) for each in (value, unlike or 0))
        template, fewest = "${}", 2 if cents_will_do else 4
    elif evaluator == LATENCY:
        template, fewest = "{} s", 2
    else:
        template, fewest = "{}", 3 if unlike is None else 2
    telling = (
        digits for digits in range(fewest, 10) if unlike is None or round(value, digits) != round(unlike, digits)
    )
    return template.format(f"{value:,.{next(telling, fewest)}f}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], limit: int = NAMED) -> str:
    """A list in prose, with a count in place of all but the first few."""
    shown = [shorten(name, _LONGEST_NAME) for name in names[:limit]]
    if len(names) > limit:
        shown.append(f"{len(names) - limit:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def command(run: Run, verb: str, options: str = "") -> str:
    """An `evalkit` command for the run's suite, in backticks. A run with no suite came from the Python API."""
    if not run.info.suite:
        return "`record_baseline()`" if verb == "baseline" else "`run_gate()`"
    return "`" + f"evalkit {verb} {shlex.quote(run.info.suite)} {options}".strip() + "`"
