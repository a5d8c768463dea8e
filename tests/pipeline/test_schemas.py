import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

from evalkit.pipeline.schemas import CASE_SCHEMA, SETTINGS_SCHEMA, write_schemas
from evalkit.records.errors import InputError

CHECKOUT = Path(__file__).parents[2]
SHIPPED = CHECKOUT / "evalkit/schemas"


def validator(name):
    schema = json.loads((SHIPPED / name).read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def examples(language):
    pages = (path.read_text() for path in CHECKOUT.glob("docs/**/*.md"))
    return [block for page in pages for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)]


def test_the_shipped_schemas_are_those_of_the_types(tmp_path):
    for path in write_schemas(tmp_path):
        assert path.read_text() == (SHIPPED / path.name).read_text(), "run: evalkit schema evalkit/schemas"


def test_every_example_suite_and_every_example_in_the_manual_is_valid():
    for text in [*(path.read_text() for path in CHECKOUT.glob("data/*/evalkit.toml")), *examples("toml")]:
        validator(SETTINGS_SCHEMA).validate(tomllib.loads(text))
    files = [*(path.read_text() for path in CHECKOUT.glob("data/*/cases.jsonl")), *examples("jsonl")]
    cases = [line for text in files for line in map(json.loads, text.splitlines()) if "id" in line]
    assert len(cases) > 20
    for case in cases:
        validator(CASE_SCHEMA).validate(case)


@pytest.mark.parametrize("table", [{"agnet": {}}, {"run": {"concurrency": 0}}, {"gate": {"ratchet": "loose"}}])
def test_a_mistake_in_the_settings_is_found(table):
    assert not validator(SETTINGS_SCHEMA).is_valid(table)


@pytest.mark.parametrize("fields", [{}, {"input": "x", "assert": {"must_mach": "y"}}, {"turns": [{"assert": {}}]}])
def test_a_mistake_in_a_case_is_found(fields):
    assert not validator(CASE_SCHEMA).is_valid({"id": "a"} | fields)


def test_only_our_own_schema_is_replaced(tmp_path):
    write_schemas(tmp_path)
    write_schemas(tmp_path)
    (tmp_path / CASE_SCHEMA).write_text("{}")
    with pytest.raises(InputError):
        write_schemas(tmp_path)
