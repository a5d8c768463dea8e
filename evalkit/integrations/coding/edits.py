"""The lines that a coding agent wrote with its editing tools. What a shell command wrote cannot be seen here."""

from collections.abc import Iterator

from evalkit.agents.values import Json, as_object, as_text, first, objects_in
from evalkit.records.trace import ToolCall

CUT_SHORT = "the output ends before the run does; the agent was stopped or crashed"

EDITING_TOOLS = ("write", "edit", "multiedit", "write_file", "replace", "file_change")


def lines_written(calls: list[ToolCall]) -> dict[str, str | list[str]]:
    """Path to added lines. A line that a later edit took out again is not among them."""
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
