import pytest

from evalkit.agents.messages import trace_from_messages
from evalkit.records.errors import InputError
from evalkit.records.trace import ToolCall

USER = {"role": "user", "content": "Stock and price?"}
DONE = {"role": "assistant", "content": "4 at $2."}


def calling(*calls, content=None):
    tool_calls = [{"id": id_, "function": {"name": name, "arguments": arguments}} for id_, name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


CONVERSATIONS = {
    "chat": [USER, calling(("a", "stock", '{"id": 1}'), ("b", "price", "")), result("b", "2"), result("a", "4"), DONE],
    "responses": [
        {"role": "user", "content": [{"type": "input_text", "text": "Stock and price?"}]},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "stock", "arguments": '{"id": 1}'},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "price", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "4"},
        {"type": "function_call_output", "call_id": "b", "output": "2"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "4 at $2."}]},
    ],
    "anthropic": [
        USER,
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Let me look."},
                {"type": "tool_use", "id": "a", "name": "stock", "input": {"id": 1}},
                {"type": "tool_use", "id": "b", "name": "price", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "4"}]},
                {"type": "tool_result", "tool_use_id": "b", "content": "2"},
            ],
        },
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "4 at $2."}],
        },
    ],
    "bedrock": [
        {"role": "user", "content": [{"text": "Stock and price?"}]},
        {
            "role": "assistant",
            "content": [
                {"toolUse": {"toolUseId": "a", "name": "stock", "input": {"id": 1}}},
                {"toolUse": {"toolUseId": "b", "name": "price", "input": {}}},
            ],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "4"}]}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "b", "content": [{"text": "2"}]}}]},
        {"role": "assistant", "content": [{"text": "4 at $2."}]},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Stock and price?"}]},
        {
            "role": "model",
            "parts": [
                {"functionCall": {"name": "stock", "args": {"id": 1}}},
                {"functionCall": {"name": "price", "args": {}}},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "price", "response": "2"}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": "4"}}]},
        {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "4 at $2."}]},
    ],
    "langchain": [
        {"type": "human", "content": "Stock and price?"},
        {
            "type": "ai",
            "content": "",
            "tool_calls": [{"id": "a", "name": "stock", "args": {"id": 1}}, {"id": "b", "name": "price", "args": {}}],
        },
        {"type": "tool", "tool_call_id": "a", "content": "4"},
        {"type": "tool", "tool_call_id": "b", "content": "2"},
        {"type": "ai", "content": "4 at $2."},
    ],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_every_provider_gives_the_same_trace(name):
    trace = trace_from_messages(CONVERSATIONS[name])
    assert (trace.prompt, trace.output, trace.input_tokens) == ("Stock and price?", "4 at $2.", None)
    assert trace.tool_calls == [
        ToolCall(name="stock", arguments={"id": 1}, result="4", step=0),
        ToolCall(name="price", arguments={}, result="2", step=0),
    ]


def test_calls_in_separate_messages_are_separate_steps_even_without_results():
    trace = trace_from_messages([USER, calling(("a", "stock", "{}")), calling(("b", "price", "{}")), DONE])
    assert [call.step for call in trace.tool_calls] == [0, 1]


def test_a_reused_id_pairs_with_its_own_call():
    ask = calling(("a", "stock", "{}"))
    trace = trace_from_messages([USER, ask, ask, result("a", "second"), ask, result("a", "third"), DONE])
    assert [call.result for call in trace.tool_calls] == [None, "second", "third"]


def test_words_before_a_pending_call_are_no_answer():
    assert trace_from_messages([USER, DONE, USER, calling(("a", "stock", "{}"), content="Checking.")]).output is None


@pytest.mark.parametrize("text", ['{"id": ', "[" * 300 + "]" * 300], ids=["cut short", "too deep"])
def test_arguments_that_cannot_be_parsed_stay_as_the_model_wrote_them(text):
    assert trace_from_messages([USER, calling(("a", "stock", text))]).tool_calls[0].arguments == text


def test_tools_that_the_provider_ran_are_calls_in_steps_of_their_own():
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "pens"}}
    trace = trace_from_messages([USER, search, search | {"status": "failed"}, DONE])
    assert [(call.name, call.step, call.error) for call in trace.tool_calls] == [
        ("web_search", 0, None),
        ("web_search", 1, True),
    ]


def test_a_refusal_is_the_answer():
    assert trace_from_messages([USER, {"role": "assistant", "content": None, "refusal": "No."}]).output == "No."


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "no reply from the assistant"),
        ([USER], "no reply from the assistant"),
        ([USER, "text", DONE], "message 2 is not a chat message"),
        ([USER, {"role": "assistant", "tool_calls": [{"id": "a"}]}], "message 2 has a tool call without a name"),
    ],
)
def test_what_is_no_conversation_is_refused(messages, problem):
    with pytest.raises(InputError, match=problem):
        trace_from_messages(messages)
