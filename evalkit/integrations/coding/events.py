"""What a headless coding agent printed, read as one trace: Claude Code, Codex, opencode and Gemini CLI."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from evalkit.agents.values import Json, as_name, as_object, first, objects_in
from evalkit.integrations.coding import claude, codex, gemini, opencode
from evalkit.integrations.coding.edits import lines_written
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace

Reader = Callable[[list[Json]], Trace]

SESSION_KEYS = ("session_id", "sessionId", "sessionID", "thread_id")
# Claude comes last because its `result` event is the least distinctive.
READERS: list[tuple[Callable[[Json], bool], Reader]] = [
    (opencode.is_own, opencode.read),
    (codex.is_own, codex.read),
    (gemini.is_own, gemini.read),
    (claude.is_own, claude.read),
]


def trace_from_events(events: list[Json]) -> Trace:
    """A run that failed has `error`, and `unavailable` too when the model's API was at fault."""
    events = objects_in(events)
    reader = next(filter(None, map(reader_for, events)), None)
    if reader is None:
        raise InputError("the output holds no event of Claude Code, Codex, opencode or Gemini CLI; ask for JSON output")
    trace = reader(events)
    session_id = next(filter(None, map(_session_id, events)), None)
    return replace(trace, session_id=session_id, files=lines_written(trace.tool_calls or []) or None)


def reader_for(event: Any) -> Reader | None:
    return next((read for is_own, read in READERS if is_own(as_object(event))), None)


def split_runs(events: Iterable[Json]) -> Iterator[list[Json]]:
    """Cut output that several runs were appended to: at a new session, or where a finished one starts again."""
    run: list[Json] = []
    session_id, finished = None, False
    for event in events:
        named = _session_id(event)
        starts = event.get("type") in ("init", "thread.started") or event.get("subtype") == "init"
        ends = event.get("type") in ("result", "turn.completed", "turn.failed") or gemini.is_summary(event)
        if (named and session_id and named != session_id) or (finished and (starts or (ends and len(run) == 1))):
            yield run
            run, finished = [], False
        run.append(event)
        session_id, finished = named or session_id, finished or ends
    if run:
        yield run


def _session_id(event: Json) -> str | None:
    return as_name(first(event, *SESSION_KEYS))
