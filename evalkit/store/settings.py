"""Reading `evalkit.toml`."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from evalkit.records.errors import InputError
from evalkit.records.policy import COST, LATENCY, Rule
from evalkit.records.score import CHECKS
from evalkit.records.settings import Settings, VariantSettings
from evalkit.store.documents import without_stamp
from evalkit.store.files import read_merged_text
from evalkit.store.parsing import Keys, Problem, problems_in, raise_problems

SETTINGS_FILE = "evalkit.toml"

_HEADER_OR_KEY = re.compile(r"\s*(?:\[(?P<header>[^\[\]]+)\]|(?P<key>[\w.\"' -]+)=)")


def read_settings(path: Path | str) -> Settings:
    return parse_settings(read_merged_text(path), str(path))


def parse_settings(text: str, place: str) -> Settings:
    try:
        table = without_stamp(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place}: not TOML: {error}; text goes in straight quotes, and numbers take a point"
        ) from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    problems = [*problems_in(table, Settings), *rule_problems(table.get("rules"))]
    problems = problems or [*problems_in(table.get("variants", {}), dict[str, VariantSettings], ("variants",))]
    raise_problems([f"{place}:{line_of(text, keys)}: {message}" for keys, message in problems])
    return msgspec.convert(table, Settings)


def rule_problems(rules: object) -> Iterator[Problem]:
    """Rules that could never fail, or that hold a key their evaluator has no use for."""
    for name, table in rules.items() if isinstance(rules, dict) else ():
        if any(problems_in(table, Rule)):
            continue
        is_usage = name in (COST, LATENCY)
        unused = {"floor", "pass_at", "min_kappa"} if is_usage else {"ceiling"}
        unused |= {"pass_at", "min_kappa"} if name == CHECKS else set()
        for key in sorted(unused & table.keys()):
            yield Problem(("rules", name, key), f"rules.{name} has no use for {key}; remove it")
        if not is_usage and table.get("delta", 0) > 1:
            yield Problem(("rules", name, "delta"), f"rules.{name}.delta is above 1, but scores run from 0 to 1")
        changes_a_judge = not is_usage and table.get("on_miss") in ("hard", "warn")
        if table.keys() <= {"margin", "on_miss"} and not changes_a_judge:
            line = "ceiling" if is_usage else "floor"
            message = f"rules.{name} has neither {line} nor delta, so it cannot fail; add one"
            if "margin" in table and name not in (CHECKS, COST, LATENCY):
                message += ", or pass_at = 0.5 if it is only there for the margin"
            yield Problem(("rules", name), message)


def line_of(text: str, keys: Keys) -> int:
    """The line that sets the key, or else the nearest table around it."""
    best_line, best_length = 1, 0
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := _HEADER_OR_KEY.match(line)):
            continue
        parts = tuple(part.strip(" \"'") for part in (match["header"] or match["key"]).split("."))
        table, here = (parts, parts) if match["header"] else (table, (*table, *parts))
        shared = min(len(here), len(keys))
        if here[:shared] == keys[:shared] and shared > best_length:
            best_line, best_length = number, shared
    return best_line
