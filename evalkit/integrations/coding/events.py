"""What a headless coding agent printed, read as a trace with the lines that its editing tools wrote."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from evalkit.agents.values import Json, as_name, as_object, as_text, first, objects_in
from evalkit.integrations.coding import readers
from evalkit.records.errors import InputError
from evalkit.records.trace import ToolCall, Trace

Reader = Callable[[list[Json]], Trace]

SESSION_KEYS = ("session_id", "sessionId", "sessionID", "thread_id")
EDITING_TOOLS = ("write", "edit", "multiedit", "write_file", "replace", "file_change")
# Claude comes last because its `result` event is the least distinctive.
READERS: list[tuple[Callable[[Json], bool], Reader]] = [
    (readers.is_opencode, readers.read_opencode),
    (readers.is_codex, readers.read_codex),
    (readers.is_gemini, readers.read_gemini),
    (readers.is_claude, readers.read_claude),
]


def trace_from_events(events: list[Json]) -> Trace:
    """A run that failed has `error`, and `unavailable` too when the model's API was at fault."""
    events = objects_in(events)
    reader = next(filter(None, map(reader_for, events)), None)
    if reader is None:
        raise InputError("the output holds no event of Claude Code, Codex, opencode or Gemini CLI; ask for JSON output")
    trace = reader(events)
    session_id = next(filter(None, map(_session_id, events)), None)
    return replace(trace, session_id=session_id, files=_lines_written(trace.known_calls) or None)


def reader_for(event: Any) -> Reader | None:
    return next((read for is_own, read in READERS if is_own(as_object(event))), None)


def split_runs(events: Iterable[Json]) -> Iterator[list[Json]]:
    """Cut output that several runs were appended to: at a new session, or where a finished one starts again."""
    run: list[Json] = []
    session_id, finished = None, False
    for event in events:
        named = _session_id(event)
        starts = event.get("type") in ("init", "thread.started") or event.get("subtype") == "init"
        ends = event.get("type") in ("result", "turn.completed", "turn.failed") or readers.is_gemini_summary(event)
        if (named and session_id and named != session_id) or (finished and (starts or (ends and len(run) == 1))):
            yield run
            run, finished = [], False
        run.append(event)
        session_id, finished = named or session_id, finished or ends
    if run:
        yield run


def _session_id(event: Json) -> str | None:
    return as_name(first(event, *SESSION_KEYS))


def _lines_written(calls: list[ToolCall]) -> dict[str, str | list[str]]:
    """The lines added to each file and not taken out again. What a shell command wrote cannot be seen here."""
    files: dict[str, list[str]] = {}
    for call in calls:
        if call.name.lower() in EDITING_TOOLS and not call.error:
            for path, edit in _edits(as_object(call.arguments)):
                files[path] = _applied(edit, files.get(path, []))
    return {path: lines for path, lines in files.items() if lines}


def _edits(arguments: Json) -> Iterator[tuple[str, Json]]:
    for edit in objects_in(first(arguments, "edits", "changes")) or [arguments]:
        if path := as_text(first(arguments | edit, "file_path", "filePath", "path")):
            yield path, edit


def _applied(edit: Json, written: list[str]) -> list[str]:
    if (content := as_text(edit.get("content"))) is not None:
        return content.splitlines()
    old = as_text(first(edit, "old_string", "oldString")) or ""
    new = as_text(first(edit, "new_string", "newString")) or ""
    if old and old in (text := "\n".join(written)):
        return text.replace(old, new, -1 if first(edit, "replace_all", "replaceAll") else 1).splitlines()
    diff = (as_text(edit.get("diff")) or "").splitlines()
    before = set(old.splitlines() + _marked(diff, "-"))
    after = new.splitlines() + _marked(diff, "+")
    removed = before.difference(after)
    return [line for line in written if line not in removed] + [line for line in after if line not in before]


def _marked(diff: list[str], mark: str) -> list[str]:
    return [line[1:] for line in diff if line.startswith(mark) and not line.startswith(mark * 3 + " ")]
