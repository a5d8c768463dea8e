"""The JSON Schemas of `evalkit.toml` and of a case, made from the types so that editors can complete and check them."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import Settings, VariantSettings
from evalkit.store.cases import ASSERT_LISTS, CASE_LISTS
from evalkit.store.files import read_text, write_atomic

SETTINGS_SCHEMA, CASE_SCHEMA = "evalkit.schema.json", "case.schema.json"

_COMMENT = "Written by evalkit schema."
_ATTRIBUTE = re.compile(r"^ +(\w+): (.*(?:\n {8,}\S.*)*)", re.MULTILINE)


def write_schemas(folder: Path) -> list[Path]:
    """Write both schemas into the folder, in place of any that an earlier version wrote."""
    schemas = {folder / SETTINGS_SCHEMA: _settings_schema(), folder / CASE_SCHEMA: _case_schema()}
    for path in schemas:
        if path.exists() and _COMMENT not in read_text(path):
            raise InputError(f"{path}: evalkit did not write it; name another folder")
    for path, schema in schemas.items():
        write_atomic(path, json.dumps(schema, indent=1) + "\n")
    return list(schemas)


def _schema(kind: type) -> dict[str, Any]:
    tables = msgspec.json.schema(kind)["$defs"]
    for table in tables.values():
        summary, _, attributes = table.pop("description", "").partition("Attributes:")
        table |= {"description": " ".join(summary.split())} if summary else {}
        for name, text in _ATTRIBUTE.findall(attributes):
            table["properties"].get(name, {})["description"] = " ".join(text.split())
    root = tables.pop(kind.__name__)
    root["properties"]["format"] = {"type": "integer"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "$comment": _COMMENT, **root, "$defs": tables}


def _settings_schema() -> dict[str, Any]:
    schema, variant = _schema(Settings), _schema(VariantSettings)
    own = {key: variant[key] for key in ("type", "properties", "additionalProperties")}
    schema["properties"]["variants"]["additionalProperties"] = own
    return schema


def _case_schema() -> dict[str, Any]:
    """A file may also have one text in place of a list of them, and a number for an id."""
    schema = _schema(Case)
    tables = schema["$defs"]
    for table, keys in (
        (schema, CASE_LISTS),
        (tables["Turn"], CASE_LISTS),
        (tables["Asserts"], [*ASSERT_LISTS, "command"]),
    ):
        for key in table["properties"].keys() & keys:
            table["properties"][key]["type"] = ["array", "string"]
    schema["properties"]["id"]["type"] = ["string", "integer"]
    return schema | {"anyOf": [{"required": [key]} for key in ("input", "prompt", "turns", "user")]}
