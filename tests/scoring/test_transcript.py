import json
import random
import re
from base64 import b64encode, encodebytes, urlsafe_b64encode

import pytest

from evalkit.records.case import Case
from evalkit.records.trace import Message, Missing, ModelCall, ToolCall, Trace
from evalkit.scoring.judges.judge import CannotGrade
from evalkit.scoring.judges.transcript import readable, transcript

CASE = Case(id="a", prompt="Refund A-1.")
CALL = ToolCall(name="refund", arguments={"id": 1}, result="ok")
CALL_TEXT = '{"name": "refund", "arguments": {"id": 1}, "result": "ok"}'
NOISE = random.Random(0).randbytes(3000)
DATA = b64encode(NOISE).decode()


def user(text):
    return Message(role="user", content=text)


def agent(text):
    return Message(role="assistant", content=text)


def parts(**fields):
    return re.findall(r"<(\w+) \w{8}>\n(.*?)\n</\1 ", transcript("Helpfulness", CASE, Trace(**fields)), re.S)


def test_one_reply_reads_the_same_with_events_and_without():
    events = [Message(role="system", content="Be kind."), user(CASE.prompt), ModelCall(), CALL, agent("Done.")]
    expected = [("user_request", CASE.prompt), ("tool_calls", CALL_TEXT), ("agent_answer", "Done.")]
    assert parts(events=events) == parts(output="Done.", tool_calls=[CALL]) == expected


def test_a_conversation_is_read_in_order_and_ends_with_the_state():
    events = [user(CASE.prompt), agent("Sure?"), user("Yes."), agent("You fool."), CALL, agent("Done.")]
    assert parts(events=events, state={"refunds": [1]}) == [
        ("user_request", CASE.prompt),
        ("agent_message", "Sure?"),
        ("user_message", "Yes."),
        ("agent_message_2", "You fool."),
        ("tool_calls", CALL_TEXT),
        ("agent_answer", "Done."),
        ("end_state", '{"refunds": [1]}'),
    ]


def test_calls_that_were_stated_beside_the_events_are_read():
    assert ("tool_calls", CALL_TEXT) in parts(events=[agent("Done.")], tool_calls=[CALL])


def test_what_is_missing_is_never_shown_as_nothing():
    assert ("tool_calls", "(not recorded)") in parts(events=[Missing(part="tool_calls", reason="x"), agent("Done.")])
    with pytest.raises(CannotGrade, match="it was cut off"):
        parts(events=[agent("Let me"), CALL, Missing(part="reply", reason="it was cut off")])


@pytest.mark.parametrize(
    "result",
    [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "input_audio", "input_audio": {"data": b64encode(bytes(600)).decode(), "format": "pcm16"}},
        {"inline_data": {"mime_type": "image/png", "data": urlsafe_b64encode(NOISE).decode()}},
        {"image": {"format": "png", "source": {"bytes": DATA[:400]}}},
        json.dumps([{"type": "image", "mimeType": "image/png", "data": DATA}]).replace("/", "\\/"),
        f"![chart](data:image/png;base64,{DATA}) shows it",
        b64encode(b"\x89PNG\r\n\x1a\n" + NOISE[:60]).decode(),
        encodebytes(NOISE).decode(),
        str({"bytes": b"\x89PNG" + NOISE}),
        DATA,
    ],
    ids=range(11),
)
def test_binary_data_becomes_a_placeholder(result):
    shown = dict(parts(output="Saved.", tool_calls=[ToolCall(name="screenshot", result=result)]))["tool_calls"]
    assert shown.count(", not shown]") == 1
    assert len(shown) < 200


@pytest.mark.parametrize(
    "text",
    [
        b64encode(b"Here is how to pick lock 7. " * 200).decode(),
        json.dumps({"data": NOISE.hex()}),
        json.dumps({"signature": DATA[:344]}),
        "ACGT" * 2000,
        "\n".join(["src/Components/Button2/index"] * 200),
    ],
    ids=range(5),
)
def test_text_that_only_looks_encoded_stays(text):
    assert readable(text) == text


def test_a_judge_sees_the_history_apart_and_the_users_instructions_only_where_they_help():
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    case = Case(id="a", user="You want A-1 refunded.", history=history, context={"tier": "gold"})
    said = [("user", "A refund."), ("assistant", "Which?"), ("user", "A-1"), ("assistant", "Done.")]
    trace = Trace(events=[Message(role=role, content=text) for role, text in said], retrieved=["30 days"], state={})

    def parts(name):
        return dict(re.findall(r"<(\w+) \w{8}>\n(.*?)\n</\1 ", transcript(name, case, trace), re.S))

    assert parts("Faithfulness") == {
        "earlier_messages_not_graded": "user: Hello\nassistant: Hi",
        "user_request": "A refund.",
        "agent_message": "Which?",
        "user_message": "A-1",
        "tool_calls": "(none)",
        "retrieved_documents": "[1] 30 days",
        "agent_answer": "Done.",
        "end_state": "{}",
    }
    assert parts("GoalSuccessRate")["user_instructions_hidden_from_the_agent"] == case.user
