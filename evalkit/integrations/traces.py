"""Trace files of every format that evalkit reads, and how to tell which format a file is in."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.agents.messages import NoReply, trace_from_messages
from evalkit.agents.replies import are_own_events, trace_from_value
from evalkit.agents.values import Json, as_name, as_object, first
from evalkit.integrations import runs
from evalkit.integrations.coding.events import reader_for, split_runs, trace_from_events
from evalkit.integrations.otel.assembly import trace_from_spans, traces_from_spans
from evalkit.integrations.otel.dialects import CASE_ID
from evalkit.integrations.otel.spans import Span, spans_from
from evalkit.records.errors import InputError
from evalkit.records.trace import SavedTrace, Trace
from evalkit.store.files import reading
from evalkit.store.parsing import json_texts, parse_json, raise_problems
from evalkit.store.traces import iter_own_traces

SUFFIXES = (".json", ".jsonl", ".ndjson")
OPENING_CHARACTERS = 2**16
WHAT_WE_READ = (
    'evalkit reads its own trace lines ("case_id", "output", "tool_calls"); OpenAI chat, OpenAI Responses and '
    "Anthropic messages; OpenTelemetry spans as OTLP JSON, Tempo or Jaeger exports, flat lists or AgentCore's "
    "CloudWatch documents; and the JSON output of Claude Code, Codex, opencode and Gemini CLI"
)
NO_AGENT_SPANS = (
    "these spans show no agent, model or tool call; evalkit reads the GenAI, OpenInference, OpenLLMetry, Strands "
    "and ADK attributes, so instrument the agent with one of them"
)

_MORE_THAN_OUR_FIELDS = re.compile(r'<think|"messages"|_reason"|Reason"')

Lines = Iterable[tuple[int, str]]


def read_traces(path: Path | str) -> list[Trace]:
    """The traces in a file of any format that evalkit reads, or in a folder of such files.

    Args:
        path: The file or the folder. The format of each file is told from its content.

    Raises:
        InputError: With every problem found, each at its file and line.
    """
    return list(iter_traces(path))


def iter_traces(path: Path | str, *, case_ids: Collection[str] = ()) -> Iterator[Trace]:
    return (saved.trace for saved in iter_saved_traces(Path(path), case_ids))


def iter_saved_traces(path: Path, case_ids: Collection[str]) -> Iterator[SavedTrace]:
    """Stream the traces, then raise every problem found on the way.

    Traces with nothing else to match them by take the name of their file or folder, if that is one of `case_ids`.
    """
    problems: list[str] = []
    spans: list[Span] = []  # one draw's spans and log records may lie in several files
    for file in _files_in(path) if path.is_dir() else [path]:
        names = (file.stem, Path(file.stem).stem, file.parent.name)
        case_id = next((name for name in names if name in case_ids), "")
        try:
            for found in _read_file(file, spans, case_id):
                trace, bookkeeping = saved = found if isinstance(found, SavedTrace) else SavedTrace(found)
                is_anonymous = not (trace.case_id or trace.prompt or trace.session_id in case_ids)
                yield SavedTrace(replace(trace, case_id=case_id), bookkeeping) if case_id and is_anonymous else saved
        except InputError as error:
            problems += error.problems
    raise_problems(problems)
    if spans:
        yield from map(SavedTrace, _sessions(path, spans))


def trace_from_documents(documents: list[Any]) -> Trace | None:
    """What a live agent printed or replied, parsed. None when it is not messages, a model's reply or events."""
    if any(map(reader_for, documents)):
        return trace_from_events(documents)
    if len(documents) == 1 and runs.is_run(documents[0]):
        return _live(documents[0])
    return _live(documents) if documents and all(map(runs.is_message, documents)) else None


def _live(run: Any) -> Trace | None:
    """An answer may well be JSON with a "role" in it; only an assistant's message makes it a conversation."""
    try:
        return runs.trace_from_run(run)
    except NoReply:
        return None


def _files_in(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not any(name.startswith(".") for name in file.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"{folder}: no {', '.join(SUFFIXES)} file in this folder; name the trace file itself")
    return files


def _read_file(path: Path, spans: list[Span], case_id: str) -> Iterable[Trace | SavedTrace]:
    """The first value that any format knows decides. Spans are added to `spans`, to be sorted into draws later."""
    _refuse_unless_json(path)
    lines = json_texts(path)
    head: list[tuple[int, str]] = []
    crashes = 0
    for line, text in lines:
        head.append((line, text))
        value = _parse(path, line, text) if _is_container(text) else None
        if _is_only_a_crash(value):
            crashes += 1
        elif _is_own(value):
            return iter_own_traces(path, _as_a_reply)
        if reader_for(value):
            return _read_events(path, chain(head, lines))
        if runs.is_run(value):
            return _read_runs(path, chain(head, lines))
        if runs.is_message(value):
            return _read_messages(path, chain(head, lines))
        if found := spans_from(value):
            found += [span for line, text in lines for span in spans_from(_parse(path, line, text))]
            spans += _named(found, case_id) if case_id else found
            return []
    if crashes:
        return iter_own_traces(path, _as_a_reply)
    raise InputError(f"{path}: {'not a known format of traces' if head else 'no traces in this file'}; {WHAT_WE_READ}")


def _refuse_unless_json(path: Path) -> None:
    """A file in which no line opens a JSON value is in some other format, rather than damaged."""
    with reading(path), path.open(encoding="utf-8-sig") as file:
        start = file.read(OPENING_CHARACTERS)
    if start.strip() and "\0" not in start and not any(map(_is_container, start.split("\n"))):
        raise InputError(f"{path}: not JSON; {WHAT_WE_READ}")


def _is_only_a_crash(value: Any) -> bool:
    """Such a line looks the same in our format and among records of messages."""
    fields = as_object(value)
    return "case_id" in fields and bool(fields.get("error")) and fields.keys().isdisjoint(("tool_calls", "events"))


def _is_own(value: Any) -> bool:
    fields = as_object(value)
    if "role" in fields:
        return False
    if are_own_events(fields.get("events")):
        return True
    if "case_id" in fields:
        return "tool_calls" in fields or not runs.is_run(fields)
    ours = "tool_calls" in fields or "draw" in fields or isinstance(fields.get("output"), str)
    return ours and not (reader_for(fields) or runs.is_run(fields) or runs.is_message(fields) or spans_from(fields))


def _as_a_reply(trace: Trace, line: str) -> Trace:
    """A line that holds reasoning, messages or a reason for stopping is read as the same reply from an agent is."""
    if trace.error is not None or not _MORE_THAN_OUR_FIELDS.search(line):
        return trace
    read = trace_from_value(parse_json(line), trace_from_documents)
    if read.error is not None:
        return trace
    return replace(trace, output=read.output, tool_calls=read.tool_calls, events=read.events)


def _read_events(path: Path, lines: Lines) -> Iterator[Trace]:
    """These programs also print notices, as plain text."""
    events = (as_object(_parse(path, line, text)) for line, text in lines if text.lstrip().startswith("{"))
    for run in split_runs(events):
        if any(map(reader_for, run)):
            yield trace_from_events(run)


def _read_runs(path: Path, lines: Lines) -> Iterator[Trace]:
    problems: list[str] = []
    for line, text in lines:
        try:
            with _at(f"{path}:{line}"):
                trace = runs.trace_from_run(parse_json(text))
        except InputError as error:
            problems += error.problems
        else:
            yield trace
    raise_problems(problems)


def _read_messages(path: Path, lines: Lines) -> Iterator[Trace]:
    """One conversation, or several if each message says which it belongs to."""
    conversations: dict[tuple[str | None, ...], list[Any]] = {}
    for line, text in lines:
        message = _parse(path, line, text)
        conversations.setdefault(_labels(as_object(message)), []).append(message)
    for (case_id, draw, session_id), messages in conversations.items():
        with _at(str(path)):
            trace = trace_from_messages(messages)
        yield runs.labelled(trace, {"case_id": case_id, "draw": draw, "session_id": session_id})


def _labels(message: Json) -> tuple[str | None, ...]:
    return tuple(as_name(first(message, *keys)) for keys in (runs.CASE_KEYS, runs.DRAW_KEYS, runs.SESSION_KEYS))


def _named(spans: list[Span], case_id: str) -> list[Span]:
    if trace_from_spans(spans).prompt:
        return spans
    return [replace(span, resource={CASE_ID[0]: case_id} | span.resource) for span in spans]


def _sessions(path: Path, spans: list[Span]) -> list[Trace]:
    with _at(str(path)):
        if traces := list(traces_from_spans(spans)):
            return traces
        raise InputError(NO_AGENT_SPANS)


def _is_container(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _parse(path: Path, line: int, text: str) -> Any:
    with _at(f"{path}:{line}"):
        return parse_json(text)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(*(f"{place}: {problem}" for problem in error.problems)) from None
