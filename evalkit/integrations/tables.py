"""The one reader of CSV files, which takes them as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from evalkit.records.errors import InputError
from evalkit.store.files import MAX_TEXT_BYTES, read_text, refuse_conflict

MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_DATA = re.compile(rf"^[\d.]+$|[{_DELIMITERS}]")  # a number, or cells that the wrong delimiter left joined


def read_csv_rows(path: Path | str, known_columns: Iterable[str]) -> list[tuple[int, dict[str, str]]]:
    """Each filled row with its line, as text under lower-case headers.

    The header is the row, and the delimiter the one, that gives the most of `known_columns`. Only a title may
    stand above it, so that a row of data which happens to hold such a word is not taken for it.
    """
    text = read_text(path)
    known = {column.lower() for column in known_columns}
    csv.field_size_limit(MAX_TEXT_BYTES)
    found, delimiter, title_rows = max((_header(text, each, known) for each in _DELIMITERS), key=lambda best: best[0])
    if not found:
        names = ", ".join(sorted(known))
        raise InputError(f"{path}: no header row; the first row, below any title, should name columns such as {names}")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows, line = [], 1
    try:
        columns = _column_names(next(islice(reader, title_rows, None)))
        if repeated := sorted({column for column in columns if column and columns.count(column) > 1}):
            raise InputError(f'{path}:{reader.line_num}: the column "{repeated[0]}" is there twice; keep one')
        line = reader.line_num + 1
        for cells in reader:
            refuse_conflict(path, cells[0] if len(cells) == 1 and "\n" not in cells[0] else "", line)
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(f"{path}:{line}: more cells than columns; put text that holds {delimiter!r} in quotes")
            if any(cell.strip() for cell in cells):
                cells += [""] * (len(columns) - len(cells))
                rows.append((line, {column: cell for column, cell in zip(columns, cells, strict=False) if column}))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not CSV ({error}); check the quotes in this row") from None
    return rows


def _header(text: str, delimiter: str, known: set[str]) -> tuple[int, str, int]:
    """How many known columns the best header has with this delimiter, and how many rows stand above it."""
    head = islice(csv.reader(io.StringIO(text), delimiter=delimiter), MAX_TITLE_ROWS + 2)
    rows = [[name for name in _column_names(cells) if name] for cells in head]
    found = [len(known.intersection(row)) * _may_be_header(rows, index) for index, row in enumerate(rows)] or [0]
    return max(found), delimiter, found.index(max(found))


def _may_be_header(rows: list[list[str]], index: int) -> bool:
    """`rows` holds the filled cells. A title is narrower than the table, and is one cell unless a gap follows it."""
    names, widest_above = rows[index], max(map(len, rows[:index]), default=0)
    if not names or not widest_above:
        return len(names) > 0 and not names[0].isdigit()
    if any(_DATA.search(name) for name in names):
        return False
    has_gap = not rows[index - 1]
    if len(names) == 1:
        return has_gap and widest_above == 1 and all(rows[index + 1 : index + 2])
    return widest_above < len(names) and (has_gap or widest_above == 1)


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
