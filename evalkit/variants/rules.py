"""The rules of a prompt or an AGENTS.md file, and that file with some of them deleted.

A rule is a list item with its continuation lines, a row of a table, or a sentence of a paragraph. Headings, fenced
code, front matter, comments, lone tags and the sentence that introduces a list are not rules, and are never deleted.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MARKER = r"(?:[-*+•]|\d{1,3}[.)]|\(\w{1,3}\)|[a-z]\))[ \t]"
_ITEM = re.compile(rf"[ \t>]*{_MARKER}|[ \t]*\|")
_DIVIDER = r"[ \t|:]*-[-|: \t]*\|[-|: \t]*"
_LAYOUT = re.compile(
    r"(?:\A\ufeff?(?P<matter>---|\+\+\+)\r?\n(?=[^\n]*[:=\[#])(?s:.*?)^(?P=matter)"
    rf"|^\ufeff?[ \t>]*(?:{_MARKER})?(?P<fence>```+(?=[^`\n]*$)|~~~+)(?s:.*?)(?:^[ \t>]*(?P=fence)[`~]*|\Z)"
    r"|^\ufeff?[ \t]*<!--(?s:(?:(?!-->).)*)-->"
    r"|^\ufeff?[ \t]*#{1,6}[ \t][^\n]*"
    rf"|(?:\A|(?<=\n\n)|(?<=\n\r\n))(?![ \t]*{_MARKER})[^\n]*[^\s.!?][ \t]*\r?\n(?:===+|---+)"
    rf"|^[^\n]*\n{_DIVIDER}"
    r"|^\ufeff?[ \t]*(?:</?[\w-]+(?: [^<>\n]*)?>|\{%[^\n]*%\}|\*\*[^*\n]*[^*\n.!]\*\*:?|[^\w\n]*)"
    r")[ \t\r]*$",
    re.MULTILINE,
)
# Code and abbreviations are matched first, so that a full stop in them ends nothing.
_SENTENCE_END = re.compile(
    r"`[^`]*`|\b(?i:e\.g|i\.e|vs|cf|mrs?|ms|dr|st|approx)\.|\b(?:[A-Z]\.){2,}"
    r"|(?P<end>[.!?][\"'\u201d\u2019)*_]*(?:[ \t]*(?=\r?\n)|[ \t]+(?![ \ta-z]))|[\u3002\uff01\uff1f])"
    r"|(?P<line>(?<![,\s])[ \t]*(?=\r?\n[ \t]*[A-Z][A-Za-z']* ))"
)
_WRAPPED = 60  # A line this long may have been broken in mid-sentence.


class Extent(NamedTuple):
    """Where a rule stands in its file, without the white space around it."""

    start: int
    end: int


def split_rules(text: str) -> list[Extent]:
    spans = []
    for start, end in _blocks(text):
        if _ITEM.match(text, start):
            spans.append(_trimmed(text, start, end))
            continue
        spans += _sentences(text, start, end)
        if text[start:end].rstrip().endswith(":") and _ITEM.match(text[end:].lstrip()):
            spans.pop()
    return [span for span in spans if re.search(r"[^\W\d_]", text[span.start : span.end])]


def without(text: str, spans: Iterable[Extent]) -> str:
    """A rule that fills its lines takes them along. All else stays as it is, byte for byte."""
    for start, end in sorted(spans, reverse=True):
        before, after = text[:start].rstrip(" \t"), text[end:].lstrip(" \t")
        if after[:1] not in "\r\n":
            text = text[:start] + after
        else:
            text = before + (after.partition("\n")[2] if before[-1:] in "\n\ufeff" else after)
    return text


def _blocks(text: str) -> Iterator[Extent]:
    """List items and paragraphs. An item goes on over a blank line if the next line is indented under it."""
    layout = [match.span() for match in _LAYOUT.finditer(text) if match.group().strip()]
    start = end = indent = 0
    for line in re.finditer(r"^.*\S.*$", text, re.MULTILINE):
        if any(first <= line.start() < last for first, last in layout):
            continue
        own = len(line.group()) - len(line.group().lstrip())
        place, gap = line.start() + line.group().startswith("\ufeff"), text[end : line.start()]
        if _ITEM.match(text, start):
            follows_a_sentence = text[start:end].rstrip()[-1:] in ".!?" and line.group()[own].isupper()
            goes_on = not gap.strip() and (own > indent or (gap == "\n" and not follows_a_sentence))
        else:
            goes_on = gap == "\n"
        if not (end and goes_on) or _ITEM.match(text, place):
            if end:
                yield Extent(start, end)
            start, indent = place, own
        end = line.end()
    if end:
        yield Extent(start, end)


def _sentences(text: str, start: int, end: int) -> Iterator[Extent]:
    for match in _SENTENCE_END.finditer(text, start, end):
        is_short_line = match.lastgroup == "line" and match.end() - text.rfind("\n", 0, match.end()) < _WRAPPED
        if (match.lastgroup == "end" or is_short_line) and text[start : match.end()].strip():
            yield _trimmed(text, start, match.end())
            start = match.end()
    if text[start:end].strip():
        yield _trimmed(text, start, end)


def _trimmed(text: str, start: int, end: int) -> Extent:
    part = text[start:end]
    return Extent(end - len(part.lstrip()), start + len(part.rstrip()))
