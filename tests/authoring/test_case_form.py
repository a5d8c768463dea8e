import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.authoring.case_file import case_table, same_json
from evalkit.authoring.form import REST, TURNS, form_of, table_of
from evalkit.records.case import Asserts, Case
from evalkit.records.errors import InputError
from evalkit.store.cases import parse_case

EVERY_FIELD = {
    "id": "all",
    "input": " Two\nlines ",
    "user": "Be vague",
    "max_turns": 4,
    "history": [{"role": "user", "content": "Hi"}, {"role": "tool", "content": "{}", "tool_call_id": "1"}],
    "context": {"user_id": 7},
    "description": "A note",
    "expected_trajectory": ["find", {"name": "pay", "arguments": {"sum": 2}}],
    "trajectory_match": "exact",
    "assertions": [{"tool": "pay", "param": "to.id", "regex": "^A \\d"}, {"tool": "pay", "param": "x", "equals": None}],
    "assert": {
        "must_match": ["a, b"],
        "must_not_match": [" c "],
        "must_call": ["find"],
        "must_not_call": ["wipe", "src/x.py"],
        "contains": ["d"],
        "not_contains": ["e"],
        "equals": "",
        "state": {"paid": [2]},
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
    assert set(EVERY_FIELD) - {"input"} == {f.encode_name for f in msgspec.structs.fields(Case)} - {
        "prompt",
        "input",
        "turns",
    }
    assert tuple(EVERY_FIELD["assert"]) == Asserts.__struct_fields__
    form = form_of(case_table(parse_case(EVERY_FIELD)))
    assert same_json(table_of(form), EVERY_FIELD)
    assert form["expected_trajectory"] == 'find\npay {"sum": 2}'
    assert form["assertions"] == "pay to.id ~ ^A \\d\npay x = null"
    assert form["history"] == 'user: Hi\n{"role": "tool", "content": "{}", "tool_call_id": "1"}'
    assert '"min_spans": 2' in form[REST]


awkward = st.text(' ,\n\r\t{}"=~a1\\\x00\u2028é', min_size=1, max_size=6)
texts = st.lists(awkward, min_size=1, max_size=3)
steps = awkward | st.fixed_dictionaries(
    {"name": awkward}, optional={"arguments": st.dictionaries(awkward, awkward), "match": st.just("equals")}
)
assertions = st.fixed_dictionaries(
    {"tool": awkward}, optional={"param": awkward, "regex": awkward, "equals": st.sampled_from([1, True, "1", None])}
)
messages = awkward | st.dictionaries(awkward, awkward)
turns = awkward | st.fixed_dictionaries({"input": messages}, optional={"forbidden_tools": texts, "limits": st.just({})})


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.fixed_dictionaries({"input": messages}) | st.fixed_dictionaries({"turns": st.lists(turns, min_size=1)}),
    st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": awkward}), min_size=1, max_size=2),
)
def test_a_conversation_keeps_its_spelling_and_so_its_fingerprint(conversation, history):
    table = conversation | {"history": history}
    assert same_json(table_of(form_of(table)), table)


def test_a_prompt_becomes_a_turn_when_it_gets_a_check_or_a_neighbour():
    form = form_of({"input": "Hi"})
    [turn] = form[TURNS]
    assert table_of(form | {TURNS: [turn, turn]}) == {"turns": ["Hi", "Hi"]}
    checked = {"input": "Hi", "assert": {"contains": ["Hello"]}}
    assert table_of(form | {TURNS: [turn | {"contains": "Hello"}]}) == {"turns": [checked]}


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
        ({"weight": "inf"}, "write a number"),
        ({"history": "Hi"}, "start it with user:"),
        ({TURNS: form_of({"turns": ["Hi", ""]})[TURNS]}, "turn 2 is empty"),
    ],
)
def test_what_cannot_be_read_is_named(typed, message):
    with pytest.raises(InputError, match=message):
        table_of(form_of({}) | typed)
