"""Case files: reading and checking them, and writing a case as a line of one."""

import json
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from evalkit.records.base import written
from evalkit.records.case import Asserts, CallCount, Case, ExpectedCall, Turn
from evalkit.records.errors import InputError
from evalkit.records.policy import judge_name_problems
from evalkit.store.documents import without_stamp
from evalkit.store.files import write_atomic
from evalkit.store.parsing import convert, json_texts, parse_json, raise_problems
from evalkit.store.patterns import compile_pattern

CASE_LISTS = ("judges", "forbidden_tools", "tags")
ASSERT_LISTS = ("must_match", "must_not_match", "must_call", "must_not_call", "contains", "not_contains", "python")


def read_cases(path: Path | str) -> list[Case]:
    """Read a case file.

    Args:
        path: A file of JSON Lines, or of one JSON array of cases.

    Raises:
        InputError: With every problem in the file.
    """
    return [case for _, case in read_numbered_cases(Path(path))]


def read_numbered_cases(path: Path) -> list[tuple[int, Case]]:
    cases, problems = [], []
    first_lines: dict[str, int] = {}
    for line, text in json_texts(path):
        case_id = None
        found: list[str] = []
        try:
            value = parse_json(text, unique_keys=True, finite=True)
            case_id = str(value["id"]) if isinstance(value, dict) and "id" in value else None
            cases.append((line, parse_case(value)))
        except InputError as error:
            found += error.problems
        if case_id in first_lines:
            found.append(f"duplicate id, first used on line {first_lines[case_id]}; give each case its own")
        elif case_id:
            first_lines[case_id] = line
        place = f'{path}:{line} (case "{case_id}")' if case_id else f"{path}:{line}"
        problems += [f"{place}: {problem}" for problem in found]
    raise_problems(problems)
    if not cases:
        raise InputError(f'{path}: no cases; add one, such as {{"id": "hi", "input": "Hi", "expected_trajectory": []}}')
    return cases


def parse_case(value: Any) -> Case:
    if not isinstance(value, dict):
        raise InputError('a case is an object, such as {"id": ..., "input": ...}')
    table = _normalised(without_stamp(value))
    try:
        case = convert(table, Case)
    except InputError as error:
        raise InputError(*error.problems, *_problems_in_readable_part(table)) from None
    problems = [*_conversation_problems(case), *_check_problems(case)]
    if not (case.has_code_checks or case.forbids_tools or case.judge_names):
        problems.append('nothing to check; add "expected_trajectory", "assertions", "assert" or "judges"')
    raise_problems(problems)
    return case


def case_line(case: Case) -> str:
    return json.dumps(case.table(), ensure_ascii=False)


def write_cases(path: Path | str, cases: Iterable[Case]) -> None:
    write_atomic(path, "".join(f"{case_line(case)}\n" for case in cases))


def _normalised(value: dict[str, Any]) -> dict[str, Any]:
    table = _with_lists(value, CASE_LISTS)
    if "input" in table and table.get("prompt", written(table["input"])) != written(table["input"]):
        raise InputError('"input" and "prompt" are two names for one thing; keep one')
    if isinstance(table.get("turns"), list):
        table["turns"] = [_normalised(turn) if isinstance(turn, dict) else turn for turn in table["turns"]]
    if type(table.get("id")) is int:
        table["id"] = str(table["id"])
    if isinstance(table.get("assert"), dict):
        asserts = table["assert"] = _with_lists(table["assert"], ASSERT_LISTS)
        if isinstance(asserts.get("command"), str):
            asserts["command"] = _split_command(asserts["command"])
    return table


def _with_lists(table: dict[str, Any], list_keys: tuple[str, ...]) -> dict[str, Any]:
    filled = {key: item for key, item in table.items() if item is not None}
    return {key: [item] if key in list_keys and isinstance(item, str) else item for key, item in filled.items()}


def _split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"assert.command cannot be split into words ({error}); write it as a list") from None
    if {"&&", "||", "|", ";", ">", "<"} & set(words):
        raise InputError('assert.command is not run by a shell; write ["sh", "-c", "..."] if it needs one')
    return words


def _problems_in_readable_part(table: dict[str, Any]) -> Iterator[str]:
    """A mistyped key must not hide a bad regex beside it until the next try."""
    for key in ("assert", "assertions"):
        try:
            yield from _check_problems(msgspec.convert({"id": "-", "prompt": "-", key: table.get(key)}, Case))
        except msgspec.ValidationError:
            continue


def _conversation_problems(case: Case) -> Iterator[str]:
    if not case.prompt:
        yield 'the key "input" is missing or empty; add it, or "turns" or "user"'
    if case.turns and (case.input is not None or case.prompt != written(case.inputs[0])):
        yield '"turns" takes the place of "input"; make that the first turn'
    if not case.user and case.max_turns != Case(id="-").max_turns:
        yield '"max_turns" is for a simulated user; add "user", or remove it'
    for number, message in enumerate(case.history):
        if message.get("role") not in ("system", "user", "assistant", "tool"):
            yield f'history[{number}] is not a chat message; write {{"role": "user", "content": "..."}}'
    for number, turn in enumerate(case.turns):
        if isinstance(turn, Turn):
            yield from (f"turns[{number}]: {problem}" for problem in _check_problems(turn))
            if turn.asserts and turn.asserts.command:
                yield f"turns[{number}]: assert.command runs when the draw has ended; move it to the case"
    yield from judge_name_problems(case.judges)


def _check_problems(case: Case | Turn) -> Iterator[str]:
    asserts = case.asserts or Asserts()
    for pattern in (*asserts.must_match, *asserts.must_not_match, *(each.regex for each in case.assertions)):
        try:
            compile_pattern(pattern or "")
        except InputError as error:
            yield str(error)
    for assertion in case.assertions:
        if not assertion.regex and assertion.equals is msgspec.UNSET and assertion.subset is msgspec.UNSET:
            yield f'the assertion on "{assertion.tool}" cannot fail; give it "regex", "equals" or "subset"'
    for tool, count in asserts.call_counts.items():
        if isinstance(count, CallCount) and (count.min == 0 if count.max is None else count.min > count.max):
            yield f'the call count of "{tool}" needs a "min" above 0, or a "max" no lower than its "min"'
    expected = {step.name if isinstance(step, ExpectedCall) else step for step in case.expected_trajectory or ()}
    for tool in sorted(expected.intersection(case.forbidden_tools)):
        yield f'the tool "{tool}" is both expected and forbidden; remove one'
    if asserts.state == {}:
        yield "assert.state is empty and cannot fail; give the values that the state must hold, or remove it"
    if asserts.json_schema is not None:
        yield from _schema_problems(asserts.json_schema)


def _schema_problems(schema: dict[str, Any]) -> Iterator[str]:
    import jsonschema

    if not schema:
        yield "assert.json_schema is empty and cannot fail; describe the answer, or remove it"
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        yield f"assert.json_schema is not a valid JSON Schema: {error.message}"
