"""A file with its rules marked, as the terminal and a page show it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalkit.records.wording import listed, shorten
from evalkit.variants.mutation import MarkedRule, Mutation
from evalkit.variants.views import closed, page


class Passage(NamedTuple):
    """A rule, or else the text between two rules."""

    line: int
    text: str
    rule: MarkedRule | None = None


def rows(result: Mutation) -> Iterator[Passage]:
    line = 1
    for between, rule in [*((rule.before, rule) for rule in result.rules), (result.ending, None)]:
        between = between.replace("\r", "").lstrip("\ufeff")
        if first := re.search(r"^.*\S", between, re.MULTILINE):
            yield Passage(line + between.count("\n", 0, first.start()), between[first.start() :].rstrip())
        if rule:
            _, starts_a_line, indent = between.rpartition("\n")
            yield Passage(rule.line, indent * bool(starts_a_line) + rule.text, rule)
            line = rule.line + rule.text.count("\n")


def mutation_lines(result: Mutation, folder: Path) -> str:
    lines = []
    for rule in result.rules:
        lines.append(f"{rule.line:>4}  {rule.outcome:<7}  {shorten(rule.text, 100, one_line=True)}")
        if note := f"by {listed(rule.cases)}" if rule.cases else rule.reason:
            lines.append(f"{'':17}{note}")
    return closed(lines, result, folder / "mutate.json")


def mutation_html(result: Mutation) -> str:
    return page("mutate", result, rows=rows(result))
