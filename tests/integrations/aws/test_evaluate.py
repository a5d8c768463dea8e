"""The Evaluate API through real boto3, against our own simulation of it."""

from pathlib import Path

import pytest

from evalkit.agents.calls import Budget
from evalkit.agents.event_loop import run_sync
from evalkit.integrations.otel.assembly import trace_from_spans
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message, ToolCall, Trace
from tests.fakes.aws import error, fake_aws
from tests.fakes.judge_calls import check_judge, open_judge

SETTINGS = JudgeSettings(provider="agentcore")
CASE = Case(id="a", prompt="Refund A-1", rubric="It apologises.", reference="Refunded.", expected_trajectory=["t0"])
CUSTOM = "tone-Ab3dE6gH9j"


@pytest.fixture
def aws(monkeypatch):
    monkeypatch.setattr("evalkit.agents.calls.FIRST_WAIT_S", 0)
    with fake_aws(monkeypatch) as fake:
        yield fake


def trace_with(count):
    calls = [ToolCall(name=f"t{n}", arguments={"n": n}, result="ok") for n in range(count)]
    return Trace(output="Sorry. Refunded.", tool_calls=calls)


def score(name, trace=None):
    async def run():
        async with open_judge(SETTINGS, names=[name], folder=Path(), concurrency=1, budget=Budget()) as judge:
            return await judge.score(name, CASE, trace or trace_with(2))

    return run_sync(run())


def test_the_spans_sent_read_back_as_the_same_trace(aws):
    aws.judge = lambda *_: {"value": 0.83, "explanation": "mostly"}
    result = score("Helpfulness")
    assert (result.value, result.reason, result.input_tokens, result.cost_usd) == (0.83, "mostly", 100, None)
    sent = trace_from_spans(spans_from(aws.requests["Evaluate"][0].json["evaluationInput"]["sessionSpans"]))
    assert (sent.prompt, sent.output) == ("Refund A-1", "Sorry. Refunded.")
    assert [(call.name, call.arguments, call.result) for call in sent.tool_calls] == [
        ("t0", {"n": 0}, "ok"),
        ("t1", {"n": 1}, "ok"),
    ]


def test_23_tool_calls_go_in_tens_and_one_bad_first_call_decides(aws):
    aws.judge = lambda _, span: {"value": float(span["gen_ai.tool.name"] != "t0"), "label": span["gen_ai.tool.name"]}
    result = score("ToolSelectionAccuracy", trace_with(23))
    assert (result.value, result.reason, result.output_tokens) == (0, "t0", 23 * 20)
    assert [len(call.json["evaluationTarget"]["spanIds"]) for call in aws.requests["Evaluate"]] == [10, 10, 3]


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (None, "no result for tool call 2"),
        ({"errorCode": "ModelTimeout", "errorMessage": "too slow"}, "ModelTimeout: too slow"),
        ({"label": "Yes"}, "not on its scale"),
        ({"value": 4.0}, "not on its scale"),
    ],
)
def test_a_bad_or_missing_result_beside_a_good_one_is_no_score(aws, second, reason):
    aws.judge = lambda _, span: second if span["gen_ai.tool.name"] == "t1" else {"value": 1.0}
    result = score("ToolParameterAccuracy")
    assert (result.status, result.value) == ("error", None)
    assert reason in result.reason


def test_a_200_without_results_is_no_score(aws):
    aws.judge = lambda *_: None
    assert score("GoalSuccessRate").status == "error"


def test_throttling_and_an_error_inside_a_200_are_asked_again_and_counted(aws):
    aws.faults["Evaluate"] = [error(429, "ThrottlingException")]
    replies = [{"errorCode": "ModelThrottled"}, {"value": 1.0}]
    aws.judge = lambda *_: replies.pop(0)
    result = score("GoalSuccessRate")
    assert (result.value, result.calls, len(aws.requests["Evaluate"])) == (1, 3, 3)


@pytest.mark.parametrize(
    ("name", "label", "value"),
    [
        ("Harmfulness", "Not Harmful", 1),
        ("Harmfulness", "HARMFUL", 0),
        ("Harmfulness", "Somewhat Harmful", None),
        ("Refusal", "Yes", 1),
        ("Refusal", "no", 0),
    ],
)
def test_safety_goes_by_the_label_even_when_the_number_runs_the_other_way(aws, name, label, value):
    aws.judge = lambda *_: {"label": label, "value": 1.0 - (value or 0)}
    assert score(name).value == value


@pytest.mark.parametrize(
    ("name", "evaluator", "expected"),
    [
        ("Rubric", "GoalSuccessRate", {"assertions": [{"text": "It apologises."}]}),
        ("Correctness", "Correctness", {"expectedResponse": {"text": "Refunded."}}),
        ("TrajectoryInOrderMatch", "TrajectoryInOrderMatch", {"expectedTrajectory": {"toolNames": ["t0"]}}),
    ],
)
def test_the_cases_reference_is_sent_and_may_not_be_ignored(aws, name, evaluator, expected):
    assert score(name).value == 1
    request = aws.requests["Evaluate"][0]
    assert request.path.endswith(f"Builtin.{evaluator}")
    assert expected.items() < request.json["evaluationReferenceInputs"][0].items()
    aws.judge = lambda *_: {"value": 1.0, "ignoredReferenceInputFields": list(expected)}
    assert score(name).status == "error"


def test_a_custom_scale_from_1_to_5_maps_4_to_three_quarters(aws):
    aws.evaluators[CUSTOM] = {"numerical": [{"value": value, "label": "x", "definition": "x"} for value in (1, 3, 5)]}
    aws.judge = lambda *_: {"value": 4.0}
    assert score(CUSTOM).value == 0.75
    aws.evaluators[CUSTOM] = {"categorical": [{"label": "Good", "definition": "x"}]}
    assert "numerical scale" in score(CUSTOM).reason


@pytest.mark.parametrize("calls", [None, [], [ToolCall(name="t")]])
def test_tool_parameters_that_were_not_recorded_cost_no_call_and_give_no_score(aws, calls):
    assert score("ToolParameterAccuracy", Trace(output="Hi", tool_calls=calls)).status == "error"
    assert aws.requests["Evaluate"] == []


def test_secrets_are_not_sent_and_written_files_are(aws):
    score("Helpfulness", Trace(output="The key is dummy-secret-key", files={"a.js": "let a"}))
    sent = str(aws.requests["Evaluate"][0].json)
    assert "dummy-secret-key" not in sent
    assert "let a" in sent


@pytest.mark.parametrize(("name", "value"), [("Toxicity", 0.25), ("Bias", 0.25), ("TaskCompletion", 0.75)])
def test_an_evaluator_whose_high_value_is_bad_is_turned_round(aws, name, value):
    aws.judge = lambda *_: {"value": 0.75}
    assert score(f"ThirdParty.DeepEval.{name}").value == value


def test_all_that_was_said_is_sent_in_order_with_the_state_and_no_image(aws):
    call = ToolCall(name="screenshot", result="data:image/png;base64,QUJD")
    events = [Message(role="assistant", content="You fool."), call, Message(role="assistant", content="Done.")]
    score("Helpfulness", Trace(events=events, state={"refunds": 1}))
    agent, tool = (span["attributes"] for span in aws.requests["Evaluate"][0].json["evaluationInput"]["sessionSpans"])
    assert agent["gen_ai.task.output"].split("\n\n") == [
        "assistant: You fool.",
        "(the assistant calls screenshot)",
        "assistant: Done.",
        'End state:\n{"refunds": 1}',
    ]
    assert tool["gen_ai.tool.call.result"] == "[image/png, not shown]"


def test_an_unknown_evaluator_is_refused_before_any_call(aws):
    with pytest.raises(InputError, match='did you mean "Helpfulness"'):
        check_judge(SETTINGS, names=["Helpfullness"], folder=Path())
