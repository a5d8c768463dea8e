import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.authoring.case_file import case_table, same_json
from evalkit.authoring.drafts import REST, form_of, table_of
from evalkit.records.case import Asserts, Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case

EVERY_FIELD = {
    "id": "all",
    "input": " Two\nlines ",
    "expected_trajectory": ["find", {"name": "pay", "arguments": {"sum": 2}}],
    "trajectory_match": "exact",
    "assertions": [{"tool": "pay", "param": "to.id", "regex": "^A \\d"}, {"tool": "pay", "param": "x", "equals": None}],
    "assert": {
        "must_match": ["a, b"],
        "must_not_match": [" c "],
        "must_call": ["find"],
        "must_not_call": ["wipe", "src/x.py"],
        "contains": ["d"],
        "equals": "",
        "json_schema": {"type": "object"},
        "call_counts": {"pay": 1, "find": {"max": 2}},
        "python": ["checks.py:ok"],
        "command": ["make", "test"],
    },
    "limits": {"cost_usd": 0.5, "latency_s": 2.0, "tokens": 9, "steps": 3},
    "forbidden_tools": ["drop"],
    "judges": ["Helpfulness"],
    "rubric": "Polite",
    "reference": "Paid",
    "min_spans": 2,
    "critical": True,
    "tags": ["a", "b c"],
    "weight": 2.5,
    "tier": "nightly",
}


def test_every_field_of_a_case_goes_through_the_form():
    assert set(EVERY_FIELD) - {"input"} == {f.encode_name for f in msgspec.structs.fields(Case)} - {"prompt"}
    assert tuple(EVERY_FIELD["assert"]) == Asserts.__struct_fields__
    form = form_of(case_table(parse_case(EVERY_FIELD)))
    assert same_json(table_of(form), EVERY_FIELD)
    assert form["expected_trajectory"] == 'find\npay {"sum": 2}'
    assert form["assertions"] == "pay to.id ~ ^A \\d\npay x = null"
    assert '"min_spans": 2' in form[REST]


awkward = st.text(' ,\n\r\t{}"=~a1\\\x00\u2028é', min_size=1, max_size=6)
texts = st.lists(awkward, min_size=1, max_size=3)
steps = awkward | st.fixed_dictionaries(
    {"name": awkward}, optional={"arguments": st.dictionaries(awkward, awkward), "match": st.just("equals")}
)
assertions = st.fixed_dictionaries(
    {"tool": awkward}, optional={"param": awkward, "regex": awkward, "equals": st.sampled_from([1, True, "1", None])}
)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.fixed_dictionaries(
        {"id": awkward, "input": awkward},
        optional={
            "expected_trajectory": st.lists(steps, max_size=2),
            "assertions": st.lists(assertions, min_size=1, max_size=2),
            "assert": st.fixed_dictionaries({}, optional={"must_match": texts, "must_call": texts}),
            "tags": texts,
            "rubric": awkward,
        },
    )
)
def test_text_that_a_field_would_mangle_is_kept_too(table):
    assert same_json(table_of(form_of(table)), table)


def test_no_tool_at_all_differs_from_no_expectation():
    assert form_of({"expected_trajectory": []})["no_tools"]
    assert table_of(form_of({})) == {}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"expected_trajectory": "find, pay"}, "write one a line"),
        ({"expected_trajectory": "pay {sum: 2}"}, "the arguments of pay: not JSON"),
        ({"assertions": "pay sum 2"}, "not an argument check"),
        ({"expected_trajectory": "pay", "no_tools": True}, 'two fields both set "expected_trajectory"'),
        ({"must_call": "pay", REST: '{"assert": {"must_call": "find"}}'}, 'two fields both set "must_call"'),
        ({REST: "[1]"}, "not an object"),
    ],
)
def test_what_cannot_be_read_is_named(typed, message):
    with pytest.raises(InputError, match=message):
        table_of(form_of({}) | typed)
