"""A label is a person's pass or fail for one trace. A suite keeps its labels as JSON Lines or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from evalkit.integrations.tables import read_csv_rows
from evalkit.records.base import Count, Name, Record, fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import Suite
from evalkit.records.trace import Message, ToolCall, Trace
from evalkit.store.documents import without_stamp, write_lines
from evalkit.store.files import locked, read_text, write_atomic
from evalkit.store.parsing import convert, raise_problems, read_json_values
from evalkit.store.redaction import redact
from evalkit.store.suite import LABELS_FILE

_WORDS = {"true": "pass", "1": "pass", "1.0": "pass", "false": "fail", "0": "fail", "0.0": "fail"}
_NUMBER = re.compile(r"[+-][\d.,]+")
_LIKE_A_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def trace_id(case: Case, trace: Trace) -> str:
    """The id that labels know a trace by: a hash of the case and the trace, both without secrets.

    It starts with a letter so that a spreadsheet does not make a number of it.
    """
    calls = None if trace.tool_calls is None else [_hashed_fields(call) for call in trace.tool_calls]
    read: list[object] = [case.id, case.prompt, case.rubric, case.reference, trace.output, calls, trace.files]
    # People's label files hold the ids of one-prompt traces, so those must not change.
    if case.is_conversation or (trace.retrieved is not None and "Faithfulness" in case.judges):
        said = [[event.role, event.content] for event in trace.events if isinstance(event, Message)]
        read += [case.history, case.user, said, trace.state, trace.retrieved]
    return "t" + fingerprint(msgspec.to_builtins(read, enc_hook=repr, str_keys=True))[:12]


def _hashed_fields(call: ToolCall) -> dict[str, object]:
    fields = {name: getattr(call, name) for name in ("name", "arguments", "result", "error", "step")}
    return {name: value for name, value in fields.items() if value is not None}


class Label(Record, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """A person's word on whether a trace should pass a judge.

    `trace` is the trace's `trace_id`, and a recorded trace may go by case and draw instead. Other keys are allowed,
    because people keep columns of their own in the file.
    """

    trace: Name | None = None
    case_id: Name | None = None
    draw: Count | None = None
    judge: Name
    label: Literal["pass", "fail"]
    note: str = ""

    @property
    def key(self) -> tuple[str, object]:
        return self.judge, self.trace or (self.case_id, self.draw)


class LabelEntry(NamedTuple):
    """What a person has entered for one trace and judge. A note needs no label."""

    label: Any = None
    note: str = ""


def labels_path(suite: Suite) -> Path:
    return suite.folder / (suite.settings.labels or LABELS_FILE)


def suite_labels(suite: Suite) -> list[Label]:
    """A file that evalkit.toml names must exist; the default one need not."""
    path = labels_path(suite)
    return read_labels(path) if suite.settings.labels or path.exists() else []


def read_labels(path: Path) -> list[Label]:
    """Rows whose label is still empty are passed over."""
    labels: dict[object, tuple[int, Label]] = {}
    problems = []
    for line, row in _rows(path):
        try:
            label = _parse(row)
        except InputError as error:
            problems += [f"{path}:{line}: {problem}" for problem in error.problems]
            continue
        if label:
            first_line, first = labels.setdefault(label.key, (line, label))
            if first.label != label.label:
                problems.append(f"{path}:{line}: line {first_line} gives this trace the opposite label; keep one")
    raise_problems(problems)
    return [label for _, label in labels.values()]


def read_entries(path: Path) -> dict[tuple[str, str], LabelEntry]:
    """By judge and trace, with the rows that have only a note."""
    if not path.exists():
        return {}
    words = {label.key: label.label for label in read_labels(path)}
    rows = filter(None, (_parse(row | {"label": "pass"}) for _, row in _rows(path)))
    return {(row.judge, row.trace): LabelEntry(words.get(row.key), row.note) for row in rows if row.trace}


def write_entry(path: Path, judge: str, trace: str, case_id: str, entry: LabelEntry) -> None:
    """Add a row, or change the one that the trace has. Other rows and columns are kept."""
    new = {"trace": trace, "case_id": case_id, "judge": judge, "label": entry.label or "", "note": redact(entry.note)}
    with locked(path):
        read_entries(path)
        rows = [row for _, row in _rows(path)] if path.exists() else []
        same = [row for row in rows if (old := _parse(row | {"label": "pass"})) and old.key == (judge, trace)]
        for row in same:
            row.update(new)
        rows += [] if same else [new]
        if _is_csv(path):
            write_csv(path, rows)
        else:
            write_lines(path, map(without_stamp, rows))


def has_entries(path: Path) -> bool:
    """Whether someone has typed a label or a note into this CSV file. One that cannot be read may hold some."""
    try:
        return any(row.get("label") or row.get("note") for _, row in _rows(path))
    except InputError:
        return True


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """CSV that a spreadsheet opens as UTF-8, and in which no text is taken for a formula. It keeps its delimiter."""
    lines = read_text(path).splitlines() if path.exists() else []
    header = next((line for line in lines if "judge" in line.lower()), "\t" * (path.suffix.lower() == ".tsv"))
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, delimiter=max(",;\t|", key=header.count))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: f"'{cell}" if _needs_quote(str(cell)) else cell for key, cell in row.items()})
    write_atomic(path, "\ufeff" + text.getvalue())


def _needs_quote(cell: str) -> bool:
    return bool(_LIKE_A_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)


def _unquoted(cell: str) -> str:
    return cell.removeprefix("'") if _LIKE_A_FORMULA.match(cell) else cell


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _rows(path: Path) -> Sequence[tuple[int, Any]]:
    if not _is_csv(path):
        return list(read_json_values(path))
    rows = read_csv_rows(path, Label.__struct_fields__)
    return [(line, {column: _unquoted(cell) for column, cell in row.items()}) for line, row in rows]


def _parse(row: object) -> Label | None:
    if not isinstance(row, dict):
        raise InputError('not a label; write {"trace": "...", "judge": "...", "label": "pass"}')
    cells = {key: cell.strip() if isinstance(cell, str) else cell for key, cell in without_stamp(row).items()}
    cells = {key: cell for key, cell in cells.items() if cell not in (None, "")}
    if "label" in cells:
        word = str(cells["label"]).lower()
        cells["label"] = _WORDS.get(word, word)
    elif "label" in row:
        return None
    if str(cells.get("draw")).isdecimal():
        cells["draw"] = int(cells["draw"])
    label = convert(cells, Label)
    if label.trace is None and (label.case_id is None or label.draw is None):
        raise InputError('the key "trace" is missing; take it from the to-label.csv that `evalkit noise` writes')
    return label
