import pytest

from evalkit.authoring.suggestions import checks_it_fails, checks_it_passes
from evalkit.records.trace import ToolCall, Trace
from evalkit.scoring.checks import Checker
from evalkit.store.cases import parse_case

PROMPT = "Refund the Kettle in order A-12."
FIND = ToolCall(name="find", arguments={"order": "A-12", "item": "kettle", "nonce": "x9"}, result={"total": 42.0})
REFUND = ToolCall(name="refund", arguments='{"amount": 42}')
GOOD = Trace(output="I refunded $42.00 on 3 May.", tool_calls=[FIND, REFUND])


def passes(suggestion, trace):
    return Checker(parse_case({"id": "a", "input": PROMPT} | suggestion.keys))(trace)[0].value == 1


def test_a_good_trace_gives_only_what_the_next_good_one_would_share():
    found = checks_it_passes(PROMPT, GOOD, [Trace(output="$42 is back with you as of 4 May.")])
    assert [each.keys for each in found] == [
        {"expected_trajectory": ["find", "refund"]},
        {"assertions": [{"tool": "find", "param": "order", "equals": "A-12"}]},
        {"assertions": [{"tool": "find", "param": "item", "regex": "(?i)kettle"}]},
        {"assert": {"must_match": [r"\b42\b"]}},
    ]
    find = ToolCall(name="find", arguments={"order": "A-12", "item": "blue Kettle", "nonce": "q1"})
    other = Trace(output="42 dollars are on their way", tool_calls=[ToolCall(name="greet"), find, find, REFUND])
    assert all(passes(each, other) for each in found)


def test_calls_issued_together_may_come_in_any_order():
    together = [ToolCall(name=name, step=0) for name in ("stock", "price")]
    assert checks_it_passes("Hi", Trace(tool_calls=together))[0].keys["trajectory_match"] == "any_order"


def test_no_call_and_unrecorded_calls_differ():
    assert checks_it_passes("Hi", Trace(output="Hello", tool_calls=[]))[0].keys == {"expected_trajectory": []}
    assert checks_it_passes("Hi", Trace(output="Hello"))[0].keys == {"assert": {"must_match": [r"\S"]}}


def test_beside_a_good_trace_the_difference_comes_first_and_no_check_fails_the_good_one():
    bad = Trace(output="I refunded $42.00 on 3 May.", tool_calls=[REFUND, ToolCall(name="wipe", arguments={})])
    found = checks_it_fails(PROMPT, bad, [GOOD], ["find", "greet"])
    assert found[0].keys == {"expected_trajectory": ["find", "refund"]}
    assert {"assert": {"must_not_call": ["wipe"]}} in [each.keys for each in found]
    assert all(passes(each, GOOD) and not passes(each, bad) for each in found)


@pytest.mark.parametrize(
    ("trace", "keys"),
    [
        (Trace(output="It costs $1 (or $2). Bye."), {"must_not_match": [r"It costs \$1 \(or \$2\)\."]}),
        (Trace(output="Your key is [REDACTED].", tool_calls=[FIND]), {"must_not_call": ["find"]}),
        (Trace(error="KeyError"), {"must_match": [r"\S"]}),
    ],
)
def test_the_likeliest_check_for_a_lone_bad_trace(trace, keys):
    assert checks_it_fails(PROMPT, trace)[0].keys == {"assert": keys}


@pytest.mark.parametrize("result", [{"ticket": 4821}, {"id": "4821"}, {"data": {"ticketId": 4821}}])
def test_a_ticket_number_is_not_pinned_even_if_a_counter_gave_it_twice(result):
    trace = Trace(output="Your ticket is 4821.", tool_calls=[ToolCall(name="open", arguments={}, result=result)])
    assert [each.keys for each in checks_it_passes("Help", trace, [trace])] == [{"expected_trajectory": ["open"]}]


def test_a_figure_that_the_prompt_did_not_give_takes_a_second_draw_that_agrees():
    for others in ([], [Trace(output="I refunded $41.")]):
        assert not [each for each in checks_it_passes(PROMPT, GOOD, others) if "assert" in each.keys]


def test_a_plain_answer_gives_its_key_words():
    def patterns(*others):
        found = checks_it_passes("When are you open?", Trace(output="We are open 9 to 5 on weekdays."), others)
        return [pattern for each in found for pattern in each.keys["assert"]["must_match"]]

    assert patterns() == ["(?i)open"]
    assert patterns(Trace(output="Weekdays, from 9 until 5.")) == [r"\b9\b", r"\b5\b", "(?i)weekdays"]
