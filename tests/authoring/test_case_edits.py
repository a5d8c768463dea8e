import json

import pytest
from msgspec.structs import replace

from evalkit.authoring.case_file import edit_cases
from evalkit.records.case import Assertion, Asserts
from evalkit.records.errors import EvalkitError
from evalkit.store.cases import parse_case, read_cases
from evalkit.store.files import EditedFile

A = '{"id":"a",  "prompt": "Caf\\u00e9 {?}", "assert": {"must_match": "x", "must_call": "find"}, "weight": 2}'
B = '{"id": 7, "input": "B", "expected_trajectory": [], "critical": false}'
C = '{"input": "C", "id": "c", "judges": "Refusal"}'
NEW = parse_case({"id": "n", "input": "N", "expected_trajectory": []})
NEW_LINE = '{"id": "n", "input": "N", "expected_trajectory": []}'


def case(text, **changes):
    return replace(parse_case(json.loads(text)), **changes)


def test_an_edit_changes_only_the_values_that_differ():
    edited = case(A, asserts=Asserts(must_match=["x"], must_call=["find", "pay"]), weight=1.0, tags=["t"])
    assert edit_cases(f"\ufeff{A}\r\n\r\n{B}\r\n", {"a": edited}, []) == (
        '\ufeff{"id":"a",  "prompt": "Caf\\u00e9 {?}", "assert": {"must_match": "x", "must_call": ["find", "pay"]},'
        f' "tags": ["t"]}}\r\n\r\n{B}\r\n'
    )


def test_an_edited_prompt_keeps_its_key_and_a_numeric_id_stays_a_number():
    text = edit_cases(f"{A}\n{B}\n", {"a": case(A, prompt="Tea"), "7": case(B, critical=True)}, [])
    assert text == A.replace("Caf\\u00e9 {?}", "Tea") + "\n" + B.replace("false", "true") + "\n"


def test_turns_take_the_place_of_the_prompt():
    talk = {"turns": ["C", "D"], "id": "c", "judges": "Refusal"}
    assert edit_cases(C, {"c": parse_case(talk)}, []) == json.dumps(talk)


def test_changing_1_to_true_is_an_edit():
    line = '{"id": "a", "input": "A", "assertions": [{"tool": "t", "equals": 1}]}'
    edited = case(line, assertions=[Assertion(tool="t", equals=True)])
    assert edit_cases(line, {"a": edited}, []) == line.replace("1", "true")


@pytest.mark.parametrize(
    ("text", "deleted", "expected"),
    [
        (f"{A}\r\n\r\n{B}\r\n{C}", ["7"], f"{A}\r\n\r\n{C}\r\n{NEW_LINE}\r\n"),
        (f"\ufeff{A}\n{B}\n", ["a", "7"], f"\ufeff{NEW_LINE}\n"),
        (f"[\r\n  {A},\r\n  {B},\r\n  {C}\r\n]\r\n", ["a", "c"], f"[\r\n  {B},\r\n  {NEW_LINE}\r\n]\r\n"),
        (f"[\n\t{A}\n]", [], f"[\n\t{A},\n\t{NEW_LINE}\n]"),
        (f"[{A}]", ["a"], f"[{NEW_LINE}]"),
    ],
)
def test_deleting_and_adding_follow_the_files_own_layout(text, deleted, expected, tmp_path):
    assert edit_cases(text, dict.fromkeys(deleted), [NEW]) == expected
    (tmp_path / "cases").write_bytes(expected.encode())
    assert read_cases(tmp_path / "cases")[-1] == NEW


def test_one_line_of_an_indented_array_changes(tmp_path):
    path = tmp_path / "cases.json"
    path.write_text(json.dumps([json.loads(line) for line in (A, B, C)], indent=2))
    file = EditedFile(path)
    diff = file.diff(edit_cases(file.text, {"c": case(C, prompt="D")}, []))
    assert [line for line in diff if line[0] in "+-"] == ['-    "input": "C",', '+    "input": "D",']


def test_a_file_that_changed_on_disk_is_not_overwritten(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(A)
    file = EditedFile(path)
    path.write_text(B)
    with pytest.raises(EvalkitError, match="changed on disk"):
        file.save(C)
    assert path.read_text() == B


def test_the_example_inside_an_installed_evalkit_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.store.files._PACKAGE", tmp_path.resolve())
    with pytest.raises(EvalkitError, match="evalkit init"):
        EditedFile(tmp_path / "data" / "cases.jsonl").save(A)
    assert list(tmp_path.iterdir()) == []
