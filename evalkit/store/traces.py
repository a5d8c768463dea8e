"""Trace files in our own format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.store.documents import without_stamp, write_lines
from evalkit.store.json_values import json_texts, may_nest_deeply, parse_json
from evalkit.store.strict import MAX_PROBLEMS, convert, raise_problems

_decoder = msgspec.json.Decoder(Trace)


def iter_own_traces(path: Path | str) -> Iterator[Trace]:
    """Stream the traces, then raise every problem found on the way. A line with no `draw` takes the next free one."""
    problems: list[str] = []
    lines_by_draw: dict[str, dict[int, int]] = defaultdict(dict)
    for index, (line, text) in enumerate(json_texts(Path(path))):
        try:
            yield _numbered(_parse(text, is_first=index == 0), text, line, lines_by_draw)
        except InputError as error:
            problems += [f"{path}:{line}: {problem}" for problem in error.problems]
            if len(problems) >= MAX_PROBLEMS:
                break
    raise_problems(problems)


def write_traces(path: Path | str, traces: Iterable[Trace]) -> None:
    write_lines(Path(path), traces)


def parse_trace(value: Any) -> Trace:
    if isinstance(value, dict) and type(value.get("case_id")) is int:
        value = {**value, "case_id": str(value["case_id"])}
    return convert(without_stamp(value), Trace)


def _parse(text: str, *, is_first: bool) -> Trace:
    if not (is_first or may_nest_deeply(text)):
        try:
            return _decoder.decode(text)
        except msgspec.DecodeError:
            pass  # the slow way below forgives more, and explains the rest
    return parse_trace(parse_json(text))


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
