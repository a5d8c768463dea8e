"""The rows of a case file, whether it is JSON, JSON Lines, YAML or CSV."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.integrations.importers.yaml_text import read_yaml
from evalkit.store.parsing import read_json_values
from evalkit.store.tables import read_csv_rows

TABLE_SUFFIXES = (".csv", ".tsv")
YAML_SUFFIXES = (".yaml", ".yml")


class Row(NamedTuple):
    place: str
    value: Any


def read_rows(path: Path, known_columns: Iterable[str]) -> list[Row]:
    """Each line or list item. A file that is one object is one row."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_csv_rows(path, known_columns)
        return [Row(f"{path}:{line}", {column: cell.strip() for column, cell in cells.items()}) for line, cells in rows]
    if path.suffix.lower() in YAML_SUFFIXES:
        document = read_yaml(path)
        return rows_of(document, path) if isinstance(document, list) else [Row(str(path), document)]
    return [Row(f"{path}:{line}", value) for line, value in read_json_values(path)]


def rows_of(items: list[Any], path: Path) -> list[Row]:
    """The items of a list inside a file. Only YAML keeps their lines."""
    return [
        Row(f"{path}:{item.line}" if hasattr(item, "line") else f"{path}, item {number}", item)
        for number, item in enumerate(items, 1)
    ]
