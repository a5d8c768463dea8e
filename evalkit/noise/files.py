"""The folder that a noise study is written to."""

import json
from pathlib import Path

from evalkit.noise.labels import read_labels, write_sheet
from evalkit.noise.records import StudiedTrace, Study
from evalkit.records.errors import InputError
from evalkit.store.documents import read_document, write_document

STUDY_FILE = "noise.json"
SHEET_FILE = "to-label.csv"
MAX_CELL_CHARS = 30_000


def study_path(suite_folder: Path, out: Path | str | None = None) -> Path:
    return Path(out or suite_folder / ".evalkit" / "noise") / STUDY_FILE


def read_study(path: Path) -> Study:
    return read_document(path, Study)


def write_study(path: Path, study: Study) -> None:
    """With a sheet of its traces to label, unless someone has begun on the last one."""
    write_document(path, study)
    sheet = path.with_name(SHEET_FILE)
    if study.traces and not _is_begun(sheet):
        distinct = {each.id: each for each in study.traces}.values()
        write_sheet(sheet, [_row(name, each) for each in distinct for name in each.scores])


def _is_begun(sheet: Path) -> bool:
    try:
        return sheet.exists() and bool(read_labels(sheet))
    except InputError:
        return True


def _row(judge: str, studied: StudiedTrace) -> dict[str, str]:
    """Without the judge's score, which would sway the label."""
    trace = studied.trace
    calls = [[call.name, call.arguments, call.error or call.result] for call in trace.tool_calls or []]
    texts = {
        "prompt": studied.prompt,
        "tool_calls": "\n".join(json.dumps(call, ensure_ascii=False, default=repr) for call in calls),
        "output": trace.output or "",
    }
    row = {"trace": studied.id, "case_id": trace.case_id, "judge": judge, "label": "", "note": ""}
    rest = f" [the rest is in {STUDY_FILE}]"
    return row | {key: text[:MAX_CELL_CHARS] + rest * (len(text) > MAX_CELL_CHARS) for key, text in texts.items()}
