"""Trace files in our own format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from evalkit.records.errors import InputError
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, SavedTrace, Trace
from evalkit.store.documents import stamped, whole_lines, without_stamp
from evalkit.store.files import write_atomic
from evalkit.store.parsing import (
    MAX_PROBLEMS,
    convert,
    json_texts,
    may_nest_deeply,
    parse_json,
    problems_in,
    raise_problems,
)
from evalkit.store.redaction import current_redactor

# A key of the user's own may happen to have one of these names, which the documented trace format does not use.
_OPTIONAL_KEYS = ("prompt", "model", "command", "unavailable", "events", "traceback", "retrieved")

_decoder = msgspec.json.Decoder(Trace)


class _Stamp(msgspec.Struct):
    """The format number, which only a line that evalkit wrote has."""

    format: int


def iter_own_traces(path: Path | str, refine: Callable[[Trace, str], Trace] | None = None) -> Iterator[SavedTrace]:
    """Stream the traces, then raise every problem found on the way. A line with no `draw` takes the next free one.

    `refine` is given each trace that another program wrote, with its line, which may say more than our fields do.
    """
    problems: list[str] = []
    lines_by_draw: dict[str, dict[int, int]] = defaultdict(dict)
    for index, (line, text) in enumerate(json_texts(Path(path))):
        try:
            trace = _numbered(_parse(text, is_first=index == 0), text, line, lines_by_draw)
            bookkeeping = _bookkeeping(text) if '"format"' in text else None
            yield (
                SavedTrace(trace, bookkeeping) if bookkeeping else SavedTrace(refine(trace, text) if refine else trace)
            )
        except InputError as error:
            problems += [f"{path}:{line}: {problem}" for problem in error.problems]
            if len(problems) >= MAX_PROBLEMS:
                break
    raise_problems(problems)


def whole_traces(path: Path) -> Iterator[SavedTrace]:
    """The traces that a run had written when it was stopped."""
    for line in whole_lines(path, dict[str, Any]):
        yield SavedTrace(convert(line, Trace), convert(line, Bookkeeping))


def write_traces(path: Path, traces: Iterable[SavedTrace]) -> None:
    redactor = current_redactor()
    write_atomic(path, (trace_line(redactor.encode(trace)[0], bookkeeping) for trace, bookkeeping in traces))


def trace_line(encoded_trace: bytes, bookkeeping: Bookkeeping) -> bytes:
    if bookkeeping == NO_BOOKKEEPING:
        return stamped(encoded_trace)
    return stamped(b"%s,%s" % (encoded_trace[:-1], current_redactor().encode(bookkeeping)[0][1:]))


def parse_trace(value: Any) -> Trace:
    """Forgives how other programs write a trace: a number for an id, 12.0 for a count, "" or false for no error."""
    if isinstance(value, dict):
        value = {key: _as_meant(key, item) for key, item in without_stamp(value).items() if not _clashes(key, item)}
        if isinstance(value.get("input"), str) and not value.get("case_id"):
            value.setdefault("prompt", value["input"])
    return convert(value, Trace)


def _as_meant(key: str, value: Any) -> Any:
    if key in ("case_id", "session_id") and type(value) is int:
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value or None if key == "error" else value


def _clashes(key: str, value: Any) -> bool:
    return key in _OPTIONAL_KEYS and any(problems_in({key: value}, Trace))


def _parse(text: str, *, is_first: bool) -> Trace:
    try:
        trace = None if is_first or may_nest_deeply(text) else _decoder.decode(text)
    except msgspec.DecodeError:
        trace = None
    if trace is None or trace.error == "" or not (trace.case_id or trace.prompt):
        trace = parse_trace(parse_json(text))  # the slow way forgives more, and explains the rest
    return trace


def _bookkeeping(text: str) -> Bookkeeping | None:
    """It steers the verdict, so it counts only on a line that evalkit wrote."""
    try:
        msgspec.json.decode(text, type=_Stamp)
        return msgspec.json.decode(text, type=Bookkeeping)
    except msgspec.DecodeError:
        return None


def _numbered(trace: Trace, text: str, line: int, lines_by_draw: dict[str, dict[int, int]]) -> Trace:
    if not (trace.case_id or trace.prompt or trace.session_id):
        raise InputError('the key "case_id" is missing; add it')
    if not trace.case_id:
        return trace
    lines = lines_by_draw[trace.case_id]
    if trace.draw in lines:
        if "draw" in parse_json(text):
            raise InputError(
                f'draw {trace.draw} of case "{trace.case_id}" is also on line {lines[trace.draw]}; '
                "give each draw its own number, or pass each run's file with its own --traces"
            )
        trace = msgspec.structs.replace(trace, draw=next_free_draw(lines))
    lines[trace.draw] = line
    return trace


def next_free_draw(taken: dict[int, Any] | set[int]) -> int:
    draw = len(taken)
    while draw in taken:
        draw += 1
    return draw
