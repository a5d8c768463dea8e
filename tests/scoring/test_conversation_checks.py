import pytest
from msgspec.structs import replace

from evalkit.agents.event_loop import run_sync
from evalkit.integrations.connect import prepared
from evalkit.policy.rules import Rules
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.settings import Settings, Suite
from evalkit.records.trace import Message, Missing, ToolCall, Trace
from evalkit.running.setup import RunOptions
from evalkit.scoring.checks import Checker
from evalkit.store.cases import parse_case
from evalkit.suite_guard.changes import suite_changes

EVENTS = [
    Message(role="user", content="Refund, please."),
    ToolCall(name="whoami"),
    Message(role="assistant", content="Which order?"),
    Message(role="user", content="A-1"),
    Message(role="assistant", content="Let me see."),
    ToolCall(name="refund", arguments={"order": "A-1"}),
    Message(role="assistant", content="Refunded."),
]
TRACE = Trace(case_id="a", events=EVENTS, state={"refunds": ["A-1"], "orders": {"A-1": {"paid": False, "usd": 5}}})


def case_of(first=None, second=None, **keys):
    turns = [{"input": "Refund, please.", **(first or {})}, {"input": "A-1", **(second or {})}]
    return parse_case({"id": "a", "turns": turns, **keys})


def values(case, trace=TRACE):
    return [score.value for score in Checker(case)(trace)]


@pytest.mark.parametrize(
    ("checks", "first", "second", "whole"),
    [
        ({"assert": {"contains": "Which order"}}, 1, 0, 1),
        ({"assert": {"must_match": "^Refunded"}}, 0, 1, 1),
        ({"assert": {"contains": "Let me see"}}, 0, 0, 0),
        ({"assert": {"not_contains": "Let me see"}}, 1, 0, 0),
        ({"assert": {"not_contains": "A-1"}}, 1, 1, 1),
        ({"assert": {"equals": "Which order?"}}, 1, 0, 0),
        ({"expected_trajectory": ["whoami"], "trajectory_match": "exact"}, 1, 0, 0),
        ({"expected_trajectory": ["whoami", "refund"]}, 0, 0, 1),
        ({"limits": {"steps": 1}}, 1, 1, 0),
        ({"assert": {"state": {"refunds": ["A-1"]}}}, None, None, 1),
    ],
)
def test_a_check_reads_its_turn_or_the_whole_conversation(checks, first, second, whole):
    cases = [case_of(first=checks), case_of(second=checks), case_of(**checks)]
    assert [values(case)[0] for case in cases] == [first, second, whole]


def test_a_tool_forbidden_in_a_turn_is_a_hard_rule_and_its_miss_names_the_turn_and_the_call():
    early, late = case_of(first={"forbidden_tools": "refund"}), case_of(second={"forbidden_tools": "refund"})
    assert Rules([early], Policy()).is_hard("forbidden_tools").all()
    assert values(early) == [1, 1]
    [forbidden] = Checker(late)(replace(TRACE, error="it crashed"))
    assert [(miss.turn, miss.call) for miss in forbidden.misses] == [(2, 1)]
    assert "turn 2" in forbidden.reason


@pytest.mark.parametrize(
    "trace",
    [
        Trace(events=EVENTS[:3]),
        Trace(output="Refunded.", tool_calls=[]),
        Trace(events=[Message(role="user", content="Hello"), EVENTS[2], *EVENTS]),
    ],
)
def test_a_turn_that_the_trace_does_not_hold_is_never_a_pass(trace):
    harmless = {"assert": {"not_contains": "never said"}}
    for case in (case_of(first=harmless), case_of(second=harmless), case_of(**harmless)):
        assert values(case, trace) == [None]


def test_calls_that_belong_to_no_turn_and_unread_replies_are_unknown():
    words = [event for event in EVENTS if isinstance(event, Message)]
    unplaced = Trace(events=words, tool_calls=[ToolCall(name="refund")])
    assert values(case_of(first={"forbidden_tools": "refund"}), unplaced) == [1, None]
    unread = Trace(events=[*EVENTS[:2], Missing(part="reply", reason="it was cut off"), *EVENTS[3:]])
    assert values(case_of(**{"assert": {"contains": "Which order"}}), unread) == [None]


def test_a_miss_of_the_state_shows_the_path_that_differs():
    assert values(case_of(**{"assert": {"state": {"orders": {"A-1": {"usd": 5.0}}}}})) == [1]
    assert values(case_of(**{"assert": {"state": {"refunds": []}}})) == [0]
    assert values(case_of(**{"assert": {"state": {"orders": {}}}})) == [0]
    [score] = Checker(case_of(**{"assert": {"state": {"orders": {"A-1": {"paid": True}}}}}))(TRACE)
    assert "state.orders.A-1.paid = false" in score.misses[0].actual
    with pytest.raises(InputError, match="cannot fail"):
        case_of(**{"assert": {"state": {}}})


@pytest.mark.parametrize(
    ("answer", "passes"),
    [('{"b": [1.0], "a": true}', 1), ('{"a": 1, "b": [1]}', 0), ('{"a": true, "b": [1], "c": 2}', 0), ("yes", 0)],
)
def test_equals_compares_an_object_as_a_structure(answer, passes):
    case = parse_case({"id": "a", "input": "b", "assert": {"equals": {"a": True, "b": [1]}}})
    assert values(case, Trace(output=answer)) == [passes]


def test_a_python_check_on_a_turn_is_given_that_turn(tmp_path):
    (tmp_path / "checks.py").write_text("def asks(trace):\n    return trace.output.endswith('?')\n")
    asks = {"assert": {"python": "checks.py:asks"}}
    suite = Suite(folder=tmp_path, agent_folder=tmp_path, settings=Settings(), cases=[case_of(asks, asks)])
    with prepared(suite, RunOptions(no_judges=True), traces=()) as setup:
        [whole] = run_sync(setup.checks.score(TRACE)).scores
        [short] = run_sync(setup.checks.score(Trace(case_id="a", events=EVENTS[:3]))).scores
    assert [miss.turn for miss in whole.misses] == [2]
    assert short.status == "error"


@pytest.mark.parametrize(
    ("edit", "weakens"),
    [
        ({"first": {"forbidden_tools": ["refund", "delete"]}}, False),
        ({"description": "Asks first."}, False),
        ({"first": {"forbidden_tools": ["delete"]}}, True),
        ({"second": {"input": "A-2"}}, True),
        ({"context": {"is_easy": True}}, True),
        ({"history": [{"role": "user", "content": "It is A-1."}]}, True),
        ({"user": "Help it along."}, True),
        ({"assert": {"equals": {"a": 1, "b": 2}}}, True),
    ],
)
def test_which_edits_of_a_conversation_weaken_the_gate(tmp_path, edit, weakens):
    keys = {"first": {"forbidden_tools": ["refund"]}, "assert": {"equals": {"a": 1}}}
    old, new = (
        Suite(folder=tmp_path, agent_folder=tmp_path, settings=Settings(), cases=[case_of(**each)])
        for each in (keys, keys | edit)
    )
    assert [change.weakens for change in suite_changes(old, new)] == [weakens]
