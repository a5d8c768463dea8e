"""YAML with every scalar kept as the text that was written, so that `no` and `0123` stay what they look like."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from evalkit.agents.values import as_object
from evalkit.records.errors import InputError
from evalkit.store.files import read_text
from evalkit.store.parsing import MAX_NESTING

MAX_VALUES = 1_000_000
JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


class Table(dict[str, Any]):
    line = 0


class Literal(str):
    """Written without quotes, in a way that JSON reads as a number, a boolean or null."""


def read_yaml(path: Path) -> Any:
    try:
        root = yaml.compose(read_text(path), Loader=yaml.BaseLoader)
        return None if root is None else _value(root, iter(range(MAX_VALUES, 0, -1)), MAX_NESTING)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{path}: not valid YAML; save it again as plain UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels; flatten it") from None


def typed(value: Any) -> Any:
    """For the few places where types matter, such as a JSON schema."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return json.loads(value) if isinstance(value, Literal) else value


def _value(node: yaml.Node, allowance: Iterator[int], depth: int) -> Any:
    if depth == 0:
        raise RecursionError
    if not next(allowance, 0):
        raise _fault(node, f"with its aliases written out it has over {MAX_VALUES:,} values; split it")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, allowance, depth - 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _table(node, allowance, depth)
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        return Literal(node.value) if JSON_LITERAL.fullmatch(node.value) else node.value or None
    return node.value


def _table(node: yaml.MappingNode, allowance: Iterator[int], depth: int) -> Table:
    table = Table()
    table.line = node.start_mark.line + 1
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be text; put a value that starts with {{ in quotes")
        if key.value in table:
            raise _fault(key, f'the key "{key.value}" is written twice; keep one')
        table[key.value] = _value(item, allowance, depth - 1)
    merged = table.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        table.update({key: item for key, item in as_object(base).items() if key not in table})
    return table


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
