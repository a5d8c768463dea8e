"""promptfoo: a config, a file of tests, or a CSV of variables and `__expected` columns."""

import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from evalkit.agents.values import Json, as_list, as_name, as_object, as_text, at, objects_in
from evalkit.integrations.importers import goldens
from evalkit.integrations.importers.draft import Draft, Note, quoted
from evalkit.integrations.importers.promptfoo_checks import add_assertion, assertion_in_cell
from evalkit.integrations.importers.rows import TABLE_SUFFIXES, YAML_SUFFIXES, Row, read_rows, rows_of
from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.store.files import read_text

COLUMNS = ("__expected", "__expected1", "__description")
CONFIG_KEYS = ("tests", "defaultTest", "prompts", "description", "assertionTemplates", "outputPath", "$schema")
TEST_KEYS = ("description", "vars", "assert", "options")
TEST_SUFFIXES = (*TABLE_SUFFIXES, *YAML_SUFFIXES, ".json", ".jsonl")
TEXT_SUFFIXES = (".txt", ".md", ".j2")
VARIABLE = re.compile(r"\{\{\s*([\w.]+)\s*\}\}")
MAX_COMBINATIONS = 1000
MAX_ASSERTIONS = 1000


def is_config(value: Any) -> bool:
    return isinstance(at(value, "tests"), list | str) or {"prompts", "providers"} <= as_object(value).keys()


def is_test(value: Any) -> bool:
    keys = as_object(value).keys()
    return "vars" in keys or isinstance(at(value, "assert"), list) or any(key in COLUMNS for key in keys)


def variables_in(template: str | None) -> list[str]:
    return VARIABLE.findall(template or "")


class Promptfoo:
    """`notes` collects what concerns the file as a whole."""

    def __init__(self, path: Path, config: Json, template: str | None) -> None:
        self.path = path
        self.config = config
        self.notes: list[Note] = []
        self.defaults = as_object(config.get("defaultTest"))
        self.template = template or self._template()
        if config.get("defaultTest") and not self.defaults:
            self._lose(f"defaultTest {quoted(config['defaultTest'])}: it is in another file")
        for key in config:
            if key not in CONFIG_KEYS:
                self._lose(quoted(key) + ": name the agent under [agent] in evalkit.toml" * (key == "providers"))

    def config_rows(self) -> Iterator[Row]:
        tests = self.config.get("tests")
        for row in rows_of(as_list(tests) or [tests] * bool(tests), self.path):
            if isinstance(row.value, dict) and "path" not in row.value:
                yield row
            elif file := self._file(row.value, TEST_SUFFIXES):
                yield from read_rows(file, [*COLUMNS, *goldens.PROMPT, *variables_in(self.template)])
            else:
                self._lose(f"the tests in {quoted(row.value)}: not a file of data in the config's folder")

    def drafts(self, row: Row) -> Iterator[Draft]:
        test = self._resolved(row.value)
        if test.keys().isdisjoint(("vars", "assert", "description")) or test.keys() & set(COLUMNS):
            test = _test_in_cells(test)
        variables = as_object(self.defaults.get("vars")) | as_object(test.get("vars"))
        options = as_object(self.defaults.get("options")) | as_object(test.get("options"))
        assertions = self._assertions(test)
        if options.get("disableDefaultAsserts") not in (True, "true"):
            assertions = self._assertions(self.defaults) + assertions
        for combination in _combinations(row.place, variables):
            draft = Draft(row.place, title=as_name(test.get("description")))
            chosen = {name: self._file_text(draft, value) for name, value in combination.items()}
            if prompt := self._prompt(draft, chosen, checked=_names_in(written(assertions))):
                draft.prompt = written(options.get("prefix") or "") + prompt + written(options.get("suffix") or "")
            for assertion in assertions:
                value = _filled(assertion.get("value"), chosen)
                add_assertion(draft, {"transform": options.get("transform")} | assertion | {"value": value})
            draft.lose_keys(options, known=("prefix", "suffix", "disableDefaultAsserts"))
            draft.lose_keys(self.defaults | test, known=TEST_KEYS)
            yield draft

    def _template(self) -> str | None:
        given = self.config.get("prompts")
        prompts = list(given) if isinstance(given, list | dict) else [given] * bool(given)
        texts = [text for prompt in prompts for text in self._prompt_texts(prompt)]
        for text in texts[1:]:
            self._lose(f"the prompt {quoted(text)}: only the first is used; choose another with --prompt")
        return texts[0] if texts else None

    def _prompt_texts(self, prompt: Any) -> list[str]:
        text = as_text(at(prompt, "raw") or at(prompt, "id") or prompt) or ""
        if file := self._file(text, TEXT_SUFFIXES):
            texts = [part.strip() for part in re.split(r"^---$", read_text(file), flags=re.MULTILINE)]
        else:
            texts = [text] if variables_in(text) or " " in text.strip() else []
        if not texts or any(re.search(r"\{[{%]", VARIABLE.sub("", text)) for text in texts):
            self._lose(f"the prompt {quoted(prompt)}: missing, or not plain text with {{{{variables}}}}; use --prompt")
            return []
        return texts

    def _prompt(self, draft: Draft, variables: Json, checked: set[str]) -> str:
        """The template, filled in. Without one, the variable that is named like a prompt, or else all of them."""
        given = [name for name, value in variables.items() if value not in (None, "")]
        # A variable that an assertion uses may well be the answer, which must not be given away.
        asked = [name for name in given if name.lower() not in checked] or given
        main = asked if len(asked) == 1 else [name for name in goldens.PROMPT if name in given][:1]
        if self.template:
            used = _names_in(self.template)
            missing = [name for name in variables_in(self.template) if _variable(name, variables) is None]
            draft.notes += [f"the prompt's variable {quoted(name)} has no value, so it is empty" for name in missing]
            prompt = VARIABLE.sub(lambda match: _variable(match[1], variables) or "", self.template)
        elif main:
            used, prompt = {main[0].lower()}, written(variables[main[0]])
        else:
            draft.notes.append("the prompt lists the variables; word it with --prompt")
            return "\n".join(f"{name}: {written(variables[name])}" for name in asked)
        for name in given:
            if name.lower() not in used | checked:
                draft.lose(f"the variable {quoted(name)}: the prompt does not use it; add it with --prompt")
        return prompt

    def _assertions(self, test: Json) -> list[Json]:
        """With references followed, and sets opened in which every member must hold."""
        found: list[Json] = []
        waiting = as_list(test.get("assert"))[::-1]
        for _ in range(MAX_ASSERTIONS):
            if not waiting:
                return found
            item = waiting.pop()
            assertion = self._resolved(item)
            if assertion.get("type") == "assert-set" and assertion.get("threshold") is None:
                waiting += objects_in(assertion.get("assert"))[::-1]
            else:
                found.append(assertion if "type" in assertion else {"type": written(item)})
        raise InputError(f"{self.path}: a test has {MAX_ASSERTIONS:,} assertions or more; split it")

    def _resolved(self, value: Any) -> Json:
        fields = as_object(value)
        pointer = as_text(fields.get("$ref")) or ""
        target = as_object(at(self.config, *pointer.split("/")[1:])) if pointer.startswith("#/") else {}
        return target | {key: item for key, item in fields.items() if key != "$ref"} if target else fields

    def _file_text(self, draft: Draft, value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith("file://")):
            return value
        if file := self._file(value, TEXT_SUFFIXES):
            return read_text(file).strip()
        draft.lose(f"the content of {quoted(value)}: not a text file in the config's folder")
        return None

    def _file(self, reference: Any, suffixes: tuple[str, ...]) -> Path | None:
        """Only data beside or below the config is read, so that a config cannot pull other files into the cases."""
        file = self.path.parent / (as_text(reference) or "").removeprefix("file://")
        try:
            inside = file.suffix.lower() in suffixes and file.resolve().is_relative_to(self.path.parent.resolve())
            return file if inside and file.is_file() else None
        except (OSError, ValueError, RuntimeError):
            return None

    def _lose(self, what: str) -> None:
        self.notes.append(Note(str(self.path), "", f"left out {what}"))


def _test_in_cells(cells: Json) -> Json:
    expected = [cell for column, cell in cells.items() if column.startswith("__expected") and as_name(cell)]
    prefix, suffix = cells.get("__prefix"), cells.get("__suffix")
    read = ("__expected", "__description", "__prefix", "__suffix")
    return {
        column: cell for column, cell in cells.items() if column.startswith("__") and not column.startswith(read)
    } | {
        "description": cells.get("__description"),
        "vars": {column: cell for column, cell in cells.items() if not column.startswith("__")},
        "assert": [assertion_in_cell(str(cell)) for cell in expected],
        "options": {"prefix": prefix and f"{prefix} ", "suffix": suffix and f" {suffix}"},
    }


def _combinations(place: str, variables: Json) -> list[Json]:
    """A variable that is a list of texts stands for one test with each."""
    choices = [
        value if as_list(value) and all(isinstance(item, str) for item in value) else [value]
        for value in variables.values()
    ]
    if math.prod(map(len, choices)) > MAX_COMBINATIONS:
        raise InputError(f"{place}: its variables make over {MAX_COMBINATIONS:,} combinations; split the test")
    return [dict(zip(variables, values, strict=True)) for values in product(*choices)]


def _names_in(template: str) -> set[str]:
    return {name.partition(".")[0].lower() for name in variables_in(template)}


def _variable(name: str, variables: Json) -> str | None:
    value = at(variables, *name.split("."))
    value = variables.get(name.lower()) if value is None else value  # the headers of a CSV are read in lower case
    return None if value is None else written(value)


def _filled(value: Any, variables: Json) -> Any:
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    if isinstance(value, str) and VARIABLE.search(value):
        return VARIABLE.sub(lambda match: _variable(match[1], variables) or match[0], value)
    return value
