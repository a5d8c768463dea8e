"""Every shape of message or stream gives its calls and its reply, or says that they are unknown."""

import json

import pytest

from evalkit.agents.http import trace_from_body
from evalkit.agents.messages import model_call, trace_from_messages
from evalkit.agents.replies import merged, trace_from_text, trace_from_value
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.trace import Message, Missing, ModelCall, ToolCall, Trace
from tests.fakes.agent_calls import agent_settings

USER = {"role": "user", "content": "Refund A."}
ARGUMENTS = {"id": "A"}
OPENAI_CALL = {"id": "1", "function": {"name": "refund", "arguments": '{"id": "A"}'}}
LANGCHAIN_CALL = {"id": "1", "name": "refund", "args": ARGUMENTS}
TEXT = {"type": "text", "text": "Done."}
V4 = {"state": "result", "toolCallId": "1", "toolName": "refund", "args": ARGUMENTS, "result": "ok"}
V4_PART = {"type": "tool-invocation", "toolInvocation": V4}
V5_PART = {"type": "tool-refund", "toolCallId": "1", "state": "output-available", "input": ARGUMENTS, "output": "ok"}
THEN = [{"role": "tool", "tool_call_id": "1", "content": "ok"}, {"role": "assistant", "content": "Done."}]


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def ai(kind="ai", content="", **fields):
    return {"type": kind, "content": content, "tool_calls": [], "additional_kwargs": {}, **fields}


def returned(value):
    return trace_from_value(value, trace_from_documents)


def body(value, content_type="application/json", **table):
    text = value if isinstance(value, str) else json.dumps(value)
    return trace_from_body(text.encode(), content_type, agent_settings(**table), trace_from_documents)


def streamed(events, **table):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return body("".join(f"data: {line}\n\n" for line in lines), "text/event-stream", **table)


def chunk(finish=None, **delta):
    return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


SHAPES = {
    "summed chunks": [ai("AIMessageChunk", tool_calls=[LANGCHAIN_CALL]), *THEN],
    "loose chunks": [
        ai("AIMessageChunk", tool_call_chunks=[{"index": 0, "id": "1", "name": "refund", "args": '{"id":'}]),
        ai("AIMessageChunk", tool_call_chunks=[{"index": 0, "id": None, "name": None, "args": '"A"}'}]),
        THEN[0],
        *(ai("AIMessageChunk", text) for text in ("Do", "ne.", "")),
    ],
    "invalid calls": [ai(invalid_tool_calls=[LANGCHAIN_CALL]), *THEN],
    "additional_kwargs": [ai(additional_kwargs={"tool_calls": [OPENAI_CALL]}), *THEN],
    "in three places": [
        ai(
            content=[{"type": "tool_use", "id": "1", "name": "refund", "input": {}}],
            tool_calls=[LANGCHAIN_CALL],
            additional_kwargs={"tool_calls": [OPENAI_CALL]},
        ),
        *THEN,
    ],
    "function message": [
        ai(additional_kwargs={"function_call": OPENAI_CALL["function"]}),
        {"type": "function", "id": "message-2", "name": "refund", "content": "ok"},
        THEN[1],
    ],
    "camel case": [assistant(toolCalls=[OPENAI_CALL]), *THEN],
    "function_call part": [assistant([{"type": "function_call", "call_id": "1", **OPENAI_CALL["function"]}]), *THEN],
    "vercel 4": [assistant("Done.", parts=[V4_PART, TEXT], toolInvocations=[V4])],
    "vercel 4 without parts": [assistant("Done.", toolInvocations=[V4])],
    "vercel 5": [{"role": "assistant", "parts": [{"type": "step-start"}, V5_PART, {"type": "step-start"}, TEXT]}],
    "mastra": [assistant({"format": 2, "content": "Done.", "parts": [V4_PART, TEXT]})],
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_call_is_found_once_wherever_it_is_kept(name):
    trace = returned([USER, *SHAPES[name]])
    assert trace.tool_calls == [ToolCall(name="refund", arguments=ARGUMENTS, result="ok", step=0)]
    assert trace.output == "Done."


def test_vercel_calls_share_a_step_only_between_step_marks():
    mark, other = {"type": "step-start"}, V5_PART | {"toolCallId": "2"}
    trace = trace_from_messages([USER, assistant([mark, V5_PART, other, mark, V5_PART, mark, TEXT])])
    assert [(call.step, call.result) for call in trace.tool_calls] == [(0, "ok"), (0, "ok"), (1, "ok")]


@pytest.mark.parametrize(
    "message",
    [
        assistant([{"type": "action", "name": "refund"}]),
        assistant([{"executableCode": {"code": "refund()"}}]),
        assistant(tool_uses=[{"name": "refund"}]),
        assistant(tool_calls="refund"),
        ai(invalid_tool_calls=[{"name": None, "args": "{"}]),
        {"type": "mcp_approval_request", "name": "refund", "arguments": "{}"},
    ],
)
def test_what_may_hide_a_call_makes_the_calls_unknown_and_keeps_the_known_ones(message):
    trace = trace_from_messages([USER, message, assistant(tool_calls=[OPENAI_CALL]), *THEN])
    assert (trace.tool_calls, [call.name for call in trace.known_calls], trace.output) == (None, ["refund"], "Done.")


@pytest.mark.parametrize("kind", ["reasoning", "redacted_thinking", "image_url", "source-url", "data-map", "file"])
def test_a_harmless_part_hides_nothing(kind):
    trace = trace_from_messages([USER, assistant([TEXT, {"type": kind, "text": "Not the answer"}])])
    assert (trace.tool_calls, trace.output) == ([], "Done.")


@pytest.mark.parametrize(
    "last",
    [
        assistant([{"type": "speech", "words": "Not done."}]),
        {"role": "narrator", "content": "Not done."},
        assistant("Do", finish_reason="length"),
        assistant("Do", stop_reason="max_tokens"),
        assistant("Do", status="incomplete"),
        ai(content="Do", response_metadata={"finish_reason": "MAX_TOKENS"}),
        assistant("<think>It is done"),
    ],
)
def test_a_last_reply_that_is_unread_or_cut_off_is_unknown(last):
    trace = trace_from_messages([USER, assistant("Done."), USER, last])
    assert trace.output is None and trace.missing("reply")


@pytest.mark.parametrize(
    "last", [assistant(""), assistant(None), assistant([]), assistant("<think>Hm</think>"), {"type": "reasoning"}]
)
def test_an_empty_last_reply_is_empty(last):
    trace = trace_from_messages([USER, assistant("Checking.", tool_calls=[OPENAI_CALL]), THEN[0], last])
    assert (trace.output, trace.said) == ("", ["Checking.", ""])


@pytest.mark.parametrize("text", ["<think>Is it 42?</think>\n17", "Is it 42?\n</think>\n\n17"])
def test_leading_reasoning_is_not_the_answer(text):
    for trace in (returned(text), returned({"output": text}), trace_from_text(text, trace_from_documents), body(text)):
        assert trace.said == ["17"]


def test_a_text_cut_off_in_its_reasoning_leaves_reply_and_calls_unknown():
    trace = returned("<think>Is it 42")
    assert (trace.output, trace.tool_calls, trace.said) == (None, None, [])


PIECES = [{"id": "1", "function": {"name": "refund"}}, *({"function": {"arguments": a}} for a in ('{"id":', '"A"}'))]
ITEM = {"type": "function_call", "call_id": "1", "name": "refund", "arguments": ""}
STREAMS = {
    "chat": [
        chunk(content="Wait."),
        *(chunk(tool_calls=[{"index": 0} | piece]) for piece in PIECES),
        chunk("tool_calls"),
        chunk(content="Do"),
        chunk(content="ne."),
        chunk("stop"),
    ],
    "responses": [
        {"type": "response.output_text.delta", "output_index": 0, "delta": "Wait."},
        {"type": "response.output_item.added", "output_index": 1, "item": ITEM},
        *(
            {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": a}
            for a in ('{"id":', '"A"}')
        ),
        {"type": "response.output_text.delta", "output_index": 2, "delta": "Done."},
        {"type": "response.completed", "response": {}},
    ],
    "anthropic": [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Wait."}},
        {
            "type": "content_block_start",
            "index": 1,
            "content_block": {"type": "tool_use", "name": "refund", "input": {}},
        },
        *({"type": "content_block_delta", "index": 1, "delta": {"partial_json": a}} for a in ('{"id":', '"A"}')),
        {"type": "ping"},
        {"type": "message_start", "message": {}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Done."}},
        {"type": "message_stop"},
    ],
    "vercel": [
        {"type": "start"},
        {"type": "text-delta", "id": "0", "delta": "Wait."},
        {"type": "tool-input-start", "toolCallId": "1", "toolName": "refund"},
        {"type": "tool-input-available", "toolCallId": "1", "toolName": "refund", "input": ARGUMENTS},
        {"type": "tool-output-available", "toolCallId": "1", "output": "ok"},
        {"type": "reasoning-delta", "id": "0", "delta": "Hm."},
        {"type": "text-delta", "id": "0", "delta": "Done."},
        {"type": "finish"},
    ],
    "gemini": [
        {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
        for part in ({"text": "Wait."}, {"functionCall": LANGCHAIN_CALL}, {"text": "Done."})
    ]
    + [{"candidates": [{"finishReason": "STOP"}]}],
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_put_together_however_it_arrives(name):
    events = STREAMS[name]
    lines = "\n".join(map(json.dumps, events))
    for trace in (streamed(events), body(lines, "application/x-ndjson"), returned(events)):
        assert [(call.name, call.arguments) for call in trace.tool_calls] == [("refund", ARGUMENTS)]
        assert (trace.output, trace.said) == ("Done.", ["Wait.", "Done."])


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_just_stops_is_not_graded(name):
    trace = streamed(STREAMS[name][:-1])
    assert trace.output is None and trace.missing("reply")


@pytest.mark.parametrize("name", STREAMS)
def test_an_unknown_event_makes_a_streams_calls_unknown(name):
    assert streamed([{"type": "action", "name": "delete"}, *STREAMS[name]]).tool_calls is None


def test_a_path_to_streamed_pieces_gives_whole_calls():
    [call] = streamed(STREAMS["chat"], tool_calls="choices[0].delta.tool_calls").tool_calls
    assert call.arguments == ARGUMENTS


def test_a_stream_of_only_words_does_not_prove_that_no_tool_ran():
    assert streamed([chunk("stop", content="Done.")]).tool_calls is None


def test_vercel_data_stream_of_version_4():
    lines = ["f:{}", f"9:{json.dumps(V4)}", 'a:{"toolCallId":"1","result":"ok"}', '0:"Do"', '0:"ne."', "d:{}"]
    text = "\n".join(lines)
    trace = body(text, "text/plain")
    assert (trace.output, trace.tool_calls) == (
        "Done.",
        [ToolCall(name="refund", arguments=ARGUMENTS, result="ok", step=0)],
    )


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"message": assistant("Do"), "finish_reason": "length"}]},
        {"object": "response", "status": "incomplete", "output": [{"type": "reasoning", "summary": []}]},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "Do"}]}, "finishReason": "MAX_TOKENS"}]},
        {"output": {"message": assistant([{"text": "Do"}])}, "stopReason": "max_tokens"},
        {"message": assistant("Do"), "done": True, "done_reason": "length"},
        {"output": "Do", "finish_reason": "length"},
    ],
)
def test_a_whole_reply_that_was_cut_off_is_not_graded(reply):
    trace = body(reply)
    assert (trace.output, trace.error) == (None, None) and trace.missing("reply")


def test_a_path_does_not_hide_that_the_reply_was_cut_off():
    assert body({"choices": [{"text": "Do", "finish_reason": "length"}]}, answer="choices[0].text").output is None
    assert streamed([chunk("length", content="Do")], answer="choices[0].delta.content").output is None


@pytest.mark.parametrize(
    ("failure", "is_outage"),
    [
        ({"error": {"message": "Rate limit reached", "code": 429}}, True),
        ({"error": "Too many requests"}, True),
        ({"statusCode": 503, "message": "Try later"}, True),
        ({"type": "response.failed", "response": {"error": {"code": "server_error"}}}, True),
        (chunk("error", content="Do") | {"error": {"code": 502}}, True),
        ({"type": "error", "errorText": "KeyError: order"}, False),
        ({"success": False, "message": "KeyError: order"}, False),
        ({"errors": [{"message": "KeyError: order"}], "data": None}, False),
    ],
)
def test_an_error_inside_a_200_is_never_an_answer(failure, is_outage):
    for trace in (body(failure), body(failure, answer="message"), streamed([chunk(content="Do"), failure, "[DONE]"])):
        assert (trace.output, bool(trace.error), trace.unavailable) == (None, True, is_outage)


def test_a_structured_answer_may_have_a_key_named_error():
    answer = {"valid": False, "field": "zip", "error": "too short"}
    assert json.loads(body(answer).output) == answer


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 80}, "completion_tokens": 30},
        {"input_tokens": 5, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15, "output_tokens": 30},
        {"prompt_tokens": 100, "cache_read_input_tokens": 80, "completion_tokens": 30},
        {"inputTokens": 20, "cacheReadInputTokens": 80, "outputTokens": 30, "totalTokens": 130},
        {"promptTokenCount": 100, "cachedContentTokenCount": 80, "candidatesTokenCount": 10, "totalTokenCount": 130},
        {"promptTokenCount": 100, "cachedContentTokenCount": 80, "candidatesTokenCount": 10, "thoughtsTokenCount": 20},
        {"input_tokens": 100, "input_token_details": {"cache_read": 80}, "output_tokens": 30, "total_tokens": 130},
    ],
    ids=["openai", "anthropic", "litellm", "bedrock", "gemini", "gemini without a total", "langchain"],
)
def test_cached_and_reasoning_tokens_count_once(usage):
    assert model_call(usage) == ModelCall(input_tokens=100, cached_tokens=80, output_tokens=30)


def test_messages_come_back_as_they_went_in():
    calls = [OPENAI_CALL, OPENAI_CALL | {"id": "2"}]
    results = [THEN[0], THEN[0] | {"tool_call_id": "2"}]
    trace = trace_from_messages([USER, assistant("Wait.", tool_calls=calls), *results, THEN[1], USER, THEN[1]])
    shapes = [(message["role"], message["content"], len(message.get("tool_calls", ()))) for message in trace.messages]
    assert shapes[1:4] == [("assistant", "Wait.", 2), ("tool", "ok", 0), ("tool", "ok", 0)]
    assert trace_from_messages(trace.messages) == trace


def test_a_reply_may_state_its_events_and_its_state():
    events = [ToolCall(name="refund"), ModelCall(input_tokens=3), Message(role="assistant", content="Done.")]
    trace = returned({"events": events, "state": {"refunds": {"A"}}})
    assert (trace.output, trace.input_tokens, trace.state, trace.events) == ("Done.", 3, {"refunds": ["A"]}, events)
    assert returned({"output": "Done.", "tool_calls": [], "events": ["started"]}).output == "Done."


def test_stated_calls_do_not_hide_what_was_said_in_the_messages_beside_them():
    messages = [USER, assistant("Wait.", tool_calls=[OPENAI_CALL]), *THEN]
    trace = returned({"output": "Done.", "tool_calls": ["pay"], "messages": messages})
    assert (trace.said, [call.name for call in trace.tool_calls]) == (["Wait.", "Done."], ["pay"])


def test_the_agents_reply_takes_the_place_of_the_draft_in_its_spans():
    wait, call = Message(role="assistant", content="Wait."), ToolCall(name="refund")
    observed = Trace(events=[wait, call, Message(role="assistant", content="The PIN is 7.")])
    trace = merged(Trace(output="Done."), observed)
    assert trace.events == [wait, call, Message(role="assistant", content="Done.")]
    assert merged(Trace(output="Done.", tool_calls=[]), observed).known_calls == []


def test_a_reply_that_the_spans_show_to_be_cut_off_is_not_graded():
    observed = trace_from_messages([USER, assistant("Do", finish_reason="length")])
    assert merged(Trace(output="Do"), observed).output is None
    assert not any(isinstance(event, Missing) for event in merged(Trace(output="Sorry."), observed).events)


def test_printed_messages_with_an_unknown_item_are_still_a_conversation():
    text = "\n".join(map(json.dumps, [USER, {"type": "action", "name": "refund"}, THEN[1]]))
    trace = trace_from_text(text, trace_from_documents)
    assert (trace.output, trace.tool_calls) == ("Done.", None)


def test_a_record_that_keeps_its_calls_beside_its_messages_has_not_made_none():
    trace = returned({"messages": [USER, THEN[1]], "intermediate_steps": [["refund", "ok"]], "state": {"paid": 1}})
    assert (trace.output, trace.tool_calls, trace.state) == ("Done.", None, {"paid": 1})
