import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case, write_cases

GOOD = '{"id": "007", "input": "no", "assert": {"must_match": "NA"}}'
OTHER = '{"id": "Größe 日本", "prompt": "مرحبا\u2028x", "expected_trajectory": []}'


def read(tmp_path, content):
    path = tmp_path / "my cases.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return evalkit.read_cases(path)


def problems(tmp_path, content):
    with pytest.raises(InputError) as raised:
        read(tmp_path, content)
    return [problem.removeprefix(str(tmp_path / "my cases.jsonl")) for problem in raised.value.problems]


@pytest.mark.parametrize(
    "content",
    [
        f"{GOOD}\n{OTHER}",
        f"\ufeff{GOOD}\r\n\r\n{OTHER}\r\n  \r\n",
        f"{GOOD}\r{OTHER}\r",
        f"[{GOOD}, {OTHER}]",
        f"\ufeff[\r\n{GOOD},\r\n{OTHER}\r\n]\r\n",
        json.dumps(json.loads(GOOD), indent=2) + "\n" + json.dumps(json.loads(OTHER), indent=2),
    ],
)
def test_every_way_of_saving_gives_the_same_cases(tmp_path, content):
    first, second = read(tmp_path, content)
    assert (first.id, first.input, first.asserts.must_match) == ("007", "no", ["NA"])
    assert (second.id, second.prompt, second.expected_trajectory) == ("Größe 日本", "مرحبا\u2028x", [])


def test_all_problems_come_at_once_with_their_lines(tmp_path):
    lines = [
        GOOD,
        '{"id": "a", "input": "x", "asertions": [], "assert": {"must_match": "(", "contain": "y"}}',
        GOOD,
        '{"id": "b", "input": "x", "assert": {"must_not_match": "a(b"}}',
        '{"id": "c", "input": "x"}',
        '{"id": "d", "input": "x", "expected_trajectory": [], "trajectory_match": "in-order"}',
        '{"id": "e", "id": "f"}',
        '{"id": "g", "input": "\\d"}',
    ]
    found = "\n".join(problems(tmp_path, "\n".join(lines)))
    for expected in [
        ':2 (case "a"): unknown key "asertions"; did you mean "assertions"?',
        ':2 (case "a"): unknown key "contain" in assert; did you mean "contains"?',
        ':3 (case "007"): duplicate id, first used on line 1',
        ":4 (case \"b\"): the regex 'a(b' is not valid",
        ':5 (case "c"): nothing to check',
        ':6 (case "d"): trajectory_match is "in-order"; did you mean "in_order"?',
        ':7: the key "id" is written twice',
        ":8: not JSON (Invalid \\escape at column 23); write each backslash twice",
    ]:
        assert expected in found


def test_a_problem_in_an_indented_array_names_the_line_its_case_starts_on(tmp_path):
    content = json.dumps([json.loads(GOOD), {"id": "b", "input": "x"}], indent=2)
    assert problems(tmp_path, content)[0].startswith(':9 (case "b"): nothing to check')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no cases"),
        ("[]", "no cases"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        (OTHER[:14].encode("latin-1"), "not UTF-8"),
        ('{"format": 2, "id": "a", "shiny": 1}', "format 2 is newer"),
        ('{"id": "a", "assertions": ' + "[" * 300 + "]" * 300 + "}", "nested deeper than the limit of 200"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, cause):
    assert cause in problems(tmp_path, content)[0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"assert": {}}, "nothing to check"),
        ({"assert": {"must_match": ""}}, "cannot be empty"),
        ({"assert": {"must_match": "\bword"}}, "backspace"),
        ({"assert": {"must_match": "((a{900}){900}){900}"}}, "repeats"),
        ({"assert": {"json_schema": {"type": "text"}}}, "not a valid JSON Schema"),
        ({"assert": {"call_counts": {"a": {"min": 0}}}}, 'needs a "min" above 0'),
        ({"assert": {"command": "make && make test"}}, "not run by a shell"),
        ({"assertions": [{"tool": "a", "param": "b"}]}, "cannot fail"),
        ({"expected_trajectory": ["a"], "forbidden_tools": "a"}, "both expected and forbidden"),
        ({"judges": "Refusal", "weight": 0}, "write a number > 0"),
        ({"judges": "Refusal", "critical": "yes"}, "write true or false"),
        ({"judges": "Refusal", "prompt": "other"}, "two names for one thing"),
    ],
)
def test_a_case_that_cannot_work_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        parse_case({"id": "a", "input": "x", **fields})


def test_fingerprint_follows_meaning_and_never_changes_between_releases():
    case = parse_case({"id": "a", "input": "b", "assert": {"must_match": "c"}})
    same = parse_case({"prompt": "b", "id": "a", "assert": {"must_match": ["c"]}, "tags": "t", "weight": 2})
    edited = parse_case({"id": "a", "input": "b", "assert": {"must_match": "d"}})
    assert case.fingerprint == same.fingerprint == "04ab8157e4b2254b" != edited.fingerprint


words = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)
values = st.recursive(st.none() | st.booleans() | st.integers(-9, 9) | words, st.lists, max_leaves=4)
tables = st.fixed_dictionaries(
    {"id": words, "input": words, "judges": st.lists(words, min_size=1, max_size=2)},
    optional={
        "expected_trajectory": st.lists(words | st.fixed_dictionaries({"name": words}), max_size=3),
        "assertions": st.lists(st.fixed_dictionaries({"tool": words, "equals": values}), max_size=2),
        "assert": st.fixed_dictionaries({"contains": words}, optional={"equals": words}),
        "weight": st.floats(0.1, 9),
    },
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(tables, min_size=1, max_size=3, unique_by=lambda table: table["id"]))
def test_cases_come_back_as_they_were_written(tmp_path_factory, tables):
    cases = [parse_case(table) for table in tables]
    path = tmp_path_factory.getbasetemp() / "round-trip.jsonl"
    write_cases(path, cases)
    assert evalkit.read_cases(path) == cases


MEANING = {
    "id": "b",
    "input": {"order": 7},
    "turns": ["x", "y"],
    "user": "Ask.",
    "max_turns": 3,
    "history": [{"role": "user", "content": "Hi"}],
    "context": {"user_id": 7},
    "expected_trajectory": [],
    "trajectory_match": "exact",
    "assertions": [{"tool": "t", "equals": 1}],
    "assert": {"contains": ["y"]},
    "limits": {"steps": 1},
    "forbidden_tools": ["t"],
    "judges": ["Tone"],
    "rubric": "Be kind.",
    "reference": "y",
    "prompt": "other",
}
NO_MEANING = {"description": "Why.", "min_spans": 1, "critical": True, "tags": ["t"], "weight": 2, "tier": "nightly"}


def test_a_fingerprint_changes_with_exactly_the_fields_that_say_what_a_pass_means():
    def fingerprint(**fields):
        return msgspec.convert({"id": "a", "prompt": "x"} | fields, Case).fingerprint

    assert {*MEANING, *NO_MEANING} == set(Case.__struct_encode_fields__)
    changing = {key for key, value in (MEANING | NO_MEANING).items() if fingerprint(**{key: value}) != fingerprint()}
    assert changing == set(MEANING)
