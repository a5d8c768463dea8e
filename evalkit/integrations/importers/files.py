"""The files that importers read: JSON, JSON Lines, CSV and YAML.

Every YAML scalar is kept as the text that was written, so that `no` and `0123` stay what they look like.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from evalkit.agents.values import as_object
from evalkit.integrations.tables import read_csv_rows
from evalkit.records.errors import InputError
from evalkit.store.files import read_text
from evalkit.store.parsing import MAX_NESTING, parse_json, read_json_values

TABLE_SUFFIXES = (".csv", ".tsv")
YAML_SUFFIXES = (".yaml", ".yml")
DATA_SUFFIXES = (*YAML_SUFFIXES, ".json", ".jsonl")
SPACED_COLUMNS = ("__prefix", "__suffix")  # promptfoo joins these to the prompt as they are
MAX_VALUES = 1_000_000
JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


class Row(NamedTuple):
    """One value from a file, and its place as a message names it."""

    place: str
    value: Any


def read_rows(path: Path, known_columns: Iterable[str]) -> list[Row]:
    """Each line or list item. A file that is one object is one row."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return [
            Row(f"{path}:{line}", {key: cell if key in SPACED_COLUMNS else cell.strip() for key, cell in cells.items()})
            for line, cells in read_csv_rows(path, known_columns)
        ]
    if path.suffix.lower() in YAML_SUFFIXES:
        document = read_document(path)
        return rows_of(document, path) if isinstance(document, list) else [Row(str(path), document)]
    return [Row(f"{path}:{line}", value) for line, value in read_json_values(path)]


def rows_of(items: list[Any], path: Path) -> list[Row]:
    """The items of a list inside a file. Only YAML keeps their lines."""
    return [
        Row(f"{path}:{item.line}" if hasattr(item, "line") else f"{path}, item {number}", item)
        for number, item in enumerate(items, 1)
    ]


class Table(dict[str, Any]):
    """A YAML mapping, which knows its line."""

    line = 0


class Unquoted(str):
    """Text that was written without quotes, in a way that JSON reads as a number, a boolean or null."""


def read_document(path: Path) -> Any:
    """The one value in a YAML or JSON file."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return parse_yaml(read_text(path), str(path))
    try:
        return parse_json(read_text(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def files_beside(config: Path, reference: Any, suffixes: tuple[str, ...]) -> list[Path]:
    """The files that a path or a glob names. A config cannot pull files from outside its folder into the cases."""
    if not isinstance(reference, str) or not reference.lower().endswith((*suffixes, "*")):
        return []
    folder, name = config.parent, reference.removeprefix("file://")
    try:
        named = [folder / name] if (folder / name).is_file() else sorted(folder.glob(name))
        inside = [file for file in named if file.resolve().is_relative_to(folder.resolve())]
        return [file for file in inside if file.suffix.lower() in suffixes and file.is_file()]
    except (OSError, ValueError, RuntimeError):
        return []


def parse_yaml(text: str, place: str) -> Any:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else _value(root, iter(range(MAX_VALUES, 0, -1)), MAX_NESTING)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{place}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{place}: not valid YAML; save it again as plain UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels; flatten it") from None


def typed(value: Any) -> Any:
    """The value with its numbers, booleans and nulls, for the few places where types matter, such as a schema."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return json.loads(value) if isinstance(value, Unquoted) else value


def _value(node: yaml.Node, allowance: Iterator[int], depth: int) -> Any:
    if depth == 0:
        raise RecursionError
    if not next(allowance, 0):
        raise _yaml_error(node, f"with its aliases written out it has over {MAX_VALUES:,} values; split it")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, allowance, depth - 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _table(node, allowance, depth)
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        return Unquoted(node.value) if JSON_LITERAL.fullmatch(node.value) else node.value or None
    return node.value


def _table(node: yaml.MappingNode, allowance: Iterator[int], depth: int) -> Table:
    table = Table()
    table.line = node.start_mark.line + 1
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _yaml_error(key, "a key must be text; put a value that starts with {{ in quotes")
        if key.value in table:
            raise _yaml_error(key, f'the key "{key.value}" is written twice; keep one')
        table[key.value] = _value(item, allowance, depth - 1)
    merged = table.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        table.update({key: item for key, item in as_object(base).items() if key not in table})
    return table


def _yaml_error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
