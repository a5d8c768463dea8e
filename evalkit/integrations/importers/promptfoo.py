"""The importer for promptfoo: a config, a file of tests, or a CSV of variables and `__expected` columns."""

import json
import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from evalkit.agents.values import Json, as_amount, as_list, as_name, as_object, as_text, at, decoded, objects_in
from evalkit.integrations.importers.draft import Draft, Note, quoted
from evalkit.integrations.importers.files import (
    DATA_SUFFIXES,
    TABLE_SUFFIXES,
    Row,
    Unquoted,
    files_beside,
    read_document,
    read_rows,
    rows_of,
    typed,
)
from evalkit.integrations.importers.goldens import PROMPT
from evalkit.integrations.importers.promptfoo_checks import add_assertion, assertion_in_cell, needs_every_assertion
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.store.files import read_text

COLUMNS = ("__expected", "__expected1", "__description")
CONFIG_KEYS = (
    *("tests", "defaultTest", "scenarios", "prompts"),
    *("description", "assertionTemplates", "outputPath", "$schema"),
)
TEST_KEYS = ("description", "vars", "assert", "options", "threshold")
OPTIONS = ("prefix", "suffix", "disableDefaultAsserts", "disableVarExpansion")
# The keys of a test or of its options without which it would test something else.
NOT_IMPORTABLE = {
    "transform": "its assertions check the output of code, which is never run",
    "postprocess": "its assertions check the output of code, which is never run",
    "transformVars": "its variables are made by code, which is never run",
    "assertScoringFunction": "whether it passes is decided by code, which is never run",
    "providerOutput": "it checks a fixed output, and not the agent's",
}
TEXT_SUFFIXES = (".txt", ".md", ".j2")
VARIABLE = re.compile(r"\{\{\s*([\w.]+)\s*\}\}")
TEMPLATE_CODE = re.compile(r"\{%|\{\{(?!\s*[\w.]+\s*\}\}).*\}\}")
UNREADABLE = "{% unreadable %}"  # as template code, it keeps whatever uses the variable from being imported
MAX_COMBINATIONS = 1000
MAX_ASSERTIONS = 1000
MAX_VARIABLE_DEPTH = 5


def is_config(value: Any) -> bool:
    keys = as_object(value).keys()
    return isinstance(at(value, "tests"), list | str) or ("prompts" in keys and bool(keys & {"providers", "scenarios"}))


def is_test(value: Any) -> bool:
    keys = as_object(value).keys()
    return "vars" in keys or isinstance(at(value, "assert"), list) or any(key in COLUMNS for key in keys)


def known_columns(template: str | None) -> tuple[str, ...]:
    return (*COLUMNS, *PROMPT, *VARIABLE.findall(template or ""))


class Config:
    """A promptfoo config, which is empty for a file of tests alone. `notes` holds what concerns the whole file."""

    def __init__(self, path: Path, fields: Json, template: str | None) -> None:
        self.path = path
        self.fields = fields
        self.notes: list[Note] = []
        self.defaults = self._followed(self._loaded(fields.get("defaultTest")))
        self.template = template or self._first_prompt()
        self.chose_prompt = not template
        if fields.get("defaultTest") and not self.defaults:
            self._lose(f"defaultTest {quoted(fields['defaultTest'])}: not a file of data in the config's folder")
        if any(provider.get("transform") for provider in objects_in(fields.get("providers"))):
            self._lose("the transform of a provider: have the agent return what it would give")
        for key in fields:
            if key not in CONFIG_KEYS:
                self._lose(quoted(key) + ": name the agent under [agent] in evalkit.toml" * (key == "providers"))

    def tests(self) -> Iterator[Row]:
        """The config's tests, then each scenario's tests with each of its sets of variables."""
        yield from self._rows(self.fields.get("tests"))
        for place, scenario in self._rows(self.fields.get("scenarios")):
            tests = list(self._rows(at(scenario, "tests") or [{}]))
            for shared, test in product(self._rows(at(scenario, "config")), tests):
                yield Row(place, self._inheriting(self._test(shared.value), self._test(test.value)))

    def drafts(self, row: Row) -> Iterator[Draft]:
        """A draft for each combination of the test's variables."""
        own = self._test(row.value)
        test = self._inheriting(self.defaults, own)
        options = test["options"]
        if _is_true(options.get("disableDefaultAsserts")):
            test["assert"] = _items(own.get("assert"))
        assertions = self._assertions(test)
        for combination in self._combinations(row.place, test):
            draft = Draft(row.place, title=as_name(own.get("description")))
            variables = _expanded({name: self._variable_value(draft, value) for name, value in combination.items()})
            if prompt := self._prompt(draft, variables, checked=_names_in(written(assertions))):
                draft.prompt = written(options.get("prefix") or "") + prompt + written(options.get("suffix") or "")
            draft.why_left_out = self._why_not_importable(test, own) or draft.why_left_out
            for assertion in assertions:
                add_assertion(draft, assertion | {"value": self._assertion_value(assertion.get("value"), variables)})
            draft.lose_keys(options, known=OPTIONS)
            draft.lose_keys(test, known=TEST_KEYS)
            yield draft

    def _why_not_importable(self, test: Json, own: Json) -> str | None:
        for key, reason in NOT_IMPORTABLE.items():
            if test.get(key) or test["options"].get(key):
                return f"with {quoted(key)}, {reason}"
        if own.get("provider"):
            return "it has a provider of its own, and a suite has one agent"
        if test.get("prompts") and self.chose_prompt and len(_items(self.fields.get("prompts"))) > 1:
            return "it is only for some of the prompts; choose one with --prompt"
        if not needs_every_assertion([self._followed(item) for item in test["assert"]], test.get("threshold")):
            return f"its threshold of {test['threshold']} lets it pass with a failed assertion, which a case cannot"
        if None in test["vars"]:
            return "its variables are not in a file of data in the config's folder"
        return None

    def _rows(self, entries: Any) -> Iterator[Row]:
        for row in rows_of(_items(entries), self.path):
            if isinstance(row.value, dict) and "path" not in row.value:
                yield row
            elif files := files_beside(self.path, row.value, DATA_SUFFIXES + TABLE_SUFFIXES):
                yield from (each for file in files for each in read_rows(file, known_columns(self.template)))
            else:
                self._lose(f"the tests in {quoted(row.value)}: not a file of data in the config's folder")

    def _test(self, value: Any) -> Json:
        test = self._followed(value)
        is_csv_row = test.keys().isdisjoint(("description", "vars", "assert")) or any(
            key.startswith("__") for key in test
        )
        return _test_in_cells(test) if is_csv_row else test

    def _inheriting(self, base: Json, test: Json) -> Json:
        """The test with the variables, options and assertions of `base` added to its own."""
        given = {key: value for key, value in test.items() if value is not None}
        return (base | given) | {
            "vars": self._variables(base) | self._variables(test),
            "options": as_object(base.get("options")) | as_object(test.get("options")),
            "assert": _items(base.get("assert")) + _items(test.get("assert")),
        }

    def _variables(self, test: Json) -> dict[Any, Any]:
        """`vars` is a table, or names files of them. A file that cannot be read is kept under the key None."""
        variables: dict[Any, Any] = {}
        for source in map(self._loaded, _items(test.get("vars"))):
            variables |= source if isinstance(source, dict) else {None: source}
        return variables

    def _combinations(self, place: str, test: Json) -> list[Json]:
        """A list of texts, or a pattern that names several files, stands for one test with each."""
        variables = {name: value for name, value in test["vars"].items() if name is not None}
        if _is_true(test["options"].get("disableVarExpansion")):
            return [variables]
        choices = [self._choices(value) for value in variables.values()]
        if math.prod(map(len, choices)) > MAX_COMBINATIONS:
            raise InputError(f"{place}: its variables make over {MAX_COMBINATIONS:,} combinations; split the test")
        return [dict(zip(variables, values, strict=True)) for values in product(*choices)]

    def _choices(self, value: Any) -> list[Any]:
        if _is_file(value) and (files := files_beside(self.path, value, TEXT_SUFFIXES + DATA_SUFFIXES)):
            return [f"file://{file.absolute()}" for file in files]
        leading = next(iter(as_list(value)), None)
        return value if isinstance(leading, str) and not isinstance(leading, Unquoted) else [value]

    def _variable_value(self, draft: Draft, value: Any) -> Any:
        if not (_is_file(value) or str(value).startswith("package:")):
            return value
        for file in files_beside(self.path, value, TEXT_SUFFIXES + DATA_SUFFIXES):
            if file.suffix in (".yaml", ".yml"):
                return json.dumps(typed(read_document(file)), ensure_ascii=False, separators=(",", ":"))
            return read_text(file).strip()
        draft.lose(f"the content of {quoted(value)}: not a text file in the config's folder")
        return UNREADABLE

    def _assertion_value(self, value: Any, variables: Json) -> Any:
        if isinstance(value, list):
            return [self._assertion_value(item, variables) for item in value]
        if not _is_file(value):
            return _filled(value, variables) if isinstance(value, str) and VARIABLE.search(value) else value
        texts = files_beside(self.path, value, (".txt",))
        return read_text(texts[0]).strip() if texts else self._loaded(value)

    def _first_prompt(self) -> str | None:
        given = self.fields.get("prompts")
        prompts = list(given) if isinstance(given, dict) else _items(given)
        texts = [text for prompt in prompts for text in self._prompt_texts(prompt)]
        for text in texts[1:]:
            self._lose(f"the prompt {quoted(text)}: only the first is used; choose another with --prompt")
        return texts[0] if texts else None

    def _prompt_texts(self, prompt: Any) -> list[str]:
        text = as_text(at(prompt, "raw") or at(prompt, "id") or prompt) or ""
        texts: list[str] = []
        for file in files_beside(self.path, text, TEXT_SUFFIXES):
            content = read_text(file)
            parts = (
                re.split(r"^[ \t]*---[ \t\r]*$", content, flags=re.MULTILINE) if file.suffix == ".txt" else [content]
            )
            texts += filter(None, map(str.strip, parts))
        if not texts and not _is_file(text) and (VARIABLE.search(text) or " " in text.strip()):
            texts = [text]
        if not texts or any(TEMPLATE_CODE.search(each) or objects_in(decoded(each)) for each in texts):
            self._lose(f"the prompt {quoted(prompt)}: missing, or not plain text with {{{{variables}}}}; use --prompt")
            return []
        return texts

    def _prompt(self, draft: Draft, variables: Json, checked: set[str]) -> str:
        """The template, filled in. Without one, the variable that is named like a prompt, or else all of them."""
        given = [name for name, value in variables.items() if value not in (None, "")]
        # A variable that an assertion uses may well be the answer, which must not be given away.
        asked = [name for name in given if name.lower() not in checked] or given
        main = asked if len(asked) == 1 else [name for name in PROMPT if name in given][:1]
        if self.template:
            used = _names_in(self.template)
            missing = [name for name in VARIABLE.findall(self.template) if _variable(name, variables) is None]
            draft.notes += [f"the prompt's variable {quoted(name)} has no value, so it is empty" for name in missing]
            prompt = VARIABLE.sub(lambda match: _variable(match[1], variables) or "", self.template)
        elif main:
            used, prompt = {main[0].lower()}, written(variables[main[0]])
        else:
            draft.notes.append("the prompt lists the variables; word it with --prompt")
            used = {name.lower() for name in given}
            prompt = "\n".join(f"{name}: {written(variables[name])}" for name in asked)
        if TEMPLATE_CODE.search(prompt):
            draft.why_left_out = "its prompt needs code, or a file that is not text in the config's folder"
        for name in given:
            if name.lower() not in used | checked and variables[name] != UNREADABLE:
                draft.keep_as_context({name: typed(variables[name])}, f"the variable {quoted(name)}")
        return prompt

    def _assertions(self, test: Json) -> list[Json]:
        """The test's assertions, with references followed, and each set opened if every member of it must hold."""
        found: list[Json] = []
        waiting = test["assert"][::-1]
        for _ in range(MAX_ASSERTIONS):
            if not waiting:
                return found
            item = waiting.pop()
            assertion = self._followed(item)
            members = [self._followed(member) for member in as_list(assertion.get("assert"))]
            counts = as_amount(assertion.get("weight")) != 0
            if members and counts and needs_every_assertion(members, assertion.get("threshold")):
                waiting += assertion["assert"][::-1]
            else:
                found.append(assertion if "type" in assertion else {"type": written(item)})
        raise InputError(f"{self.path}: a test has {MAX_ASSERTIONS:,} assertions or more; split it")

    def _followed(self, value: Any) -> Json:
        """A table, with what its `$ref` points to in the config."""
        fields = as_object(value)
        pointer = as_text(fields.get("$ref")) or ""
        target = as_object(at(self.fields, *pointer.split("/")[1:])) if pointer.startswith("#/") else {}
        return target | {key: item for key, item in fields.items() if key != "$ref"} if target else fields

    def _loaded(self, value: Any) -> Any:
        """The data in the file that the value names, or else the value itself."""
        files = files_beside(self.path, value, DATA_SUFFIXES)
        return read_document(files[0]) if len(files) == 1 else value

    def _lose(self, what: str) -> None:
        self.notes.append(Note(str(self.path), "", f"left out {what}"))


def _test_in_cells(cells: Json) -> Json:
    """A row of a CSV file as a test. Its headers are in lower case."""
    special = {column: cell for column, cell in cells.items() if column.startswith("__") and cell != ""}
    expected = [special.pop(column) for column in list(special) if column.startswith("__expected")]
    assertions = [assertion_in_cell(written(cell)) for cell in expected]
    for number, assertion in enumerate(assertions, 1):
        for column in [f"__expected{number}", *["__expected"] * (number == 1)]:
            assertion["threshold"] = special.pop(f"__config:{column}:threshold", assertion.get("threshold"))
    return {
        "description": special.pop("__description", None),
        "threshold": special.pop("__threshold", None),
        "providerOutput": special.pop("__provideroutput", None),
        "vars": {column: cell for column, cell in cells.items() if not column.startswith("__")},
        "assert": assertions,
        "options": {key: special.pop(f"__{key}") for key in ("prefix", "suffix") if f"__{key}" in special},
    } | special


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * bool(value)


def _is_true(value: Any) -> bool:
    return typed(value) is True


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("file://")


def _names_in(template: str) -> set[str]:
    return {name.partition(".")[0].lower() for name in VARIABLE.findall(template)}


def _variable(name: str, variables: Json) -> str | None:
    """The variable as a template shows it, which for a list is its items joined by commas."""
    value = at(variables, *name.split("."))
    value = variables.get(name.lower()) if value is None else value  # the headers of a CSV are read in lower case
    if isinstance(value, list) and not objects_in(value):
        return ",".join(map(written, value))
    return None if value is None else written(typed(value) if isinstance(value, dict | list) else value)


def _filled(text: str, variables: Json) -> str:
    """The text with its known variables filled in."""
    return VARIABLE.sub(lambda match: match[0] if (value := _variable(match[1], variables)) is None else value, text)


def _expanded(variables: Json) -> Json:
    """The variables, with those that they mention filled in."""
    texts = {name: value for name, value in variables.items() if isinstance(value, str) and VARIABLE.search(value)}
    for _ in range(MAX_VARIABLE_DEPTH):
        texts = {name: _filled(text, variables | {name: None}) for name, text in texts.items()}
    return variables | texts
