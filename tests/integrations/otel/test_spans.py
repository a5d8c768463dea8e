import json
import random

import pytest

from evalkit.integrations.otel.activity import has_agent_spans
from evalkit.integrations.otel.assembly import trace_from_spans, traces_from_spans
from evalkit.integrations.otel.spans import spans_from
from evalkit.records.errors import InputError
from evalkit.records.trace import Message, ModelCall, ToolCall, Trace
from tests.fakes import span_exports as exports
from tests.fakes.span_exports import agent, model, refund_run, span, tool

CALLS = [
    ToolCall(name="lookup", arguments={"order": 7}, result="paid", step=0),
    ToolCall(name="policy", arguments={"order": 7}, result="30 days", step=0),
]
REFUND = Trace(
    prompt="Refund order 7",
    output="Refunded.",
    tool_calls=CALLS,
    events=[
        Message(role="user", content="Refund order 7"),
        ModelCall(model="small", input_tokens=10, output_tokens=5),
        *CALLS,
        ModelCall(model="small", input_tokens=20, output_tokens=7),
        Message(role="assistant", content="Refunded."),
    ],
    input_tokens=30,
    output_tokens=12,
    latency_s=0.9,
    span_count=5,
    model="small",
)


def read(*documents):
    return trace_from_spans([each for document in documents for each in spans_from(document)])


def steps(trace):
    return [(call.name, call.step) for call in trace.tool_calls]


@pytest.mark.parametrize("envelope", [list, exports.otlp, exports.tempo, exports.jaeger, exports.insights_rows])
def test_every_envelope_gives_the_same_trace(envelope):
    assert read(envelope(refund_run())) == REFUND


def test_ids_in_base64_and_upper_case_become_lower_case_hex():
    for write_id in (exports.in_base64, str.upper):
        [found] = spans_from(exports.otlp([span(0xAB, 0xCD, 0, 1, {}, trace=0xEF)], write_id))
        assert (found.trace_id, found.span_id, found.parent_id) == ("ef".zfill(32), "ab".zfill(16), "cd".zfill(16))


def test_order_of_arrival_and_spans_sent_twice_change_nothing():
    spans = refund_run() * 2
    random.Random(1).shuffle(spans)
    assert read(spans) == REFUND


def test_complete_spans_without_tools_mean_no_calls_and_no_spans_mean_unknown():
    assert read([span(1, None, 0, 1, model("Hi", "Hello"))]).tool_calls == []
    assert read([]).tool_calls is None


def test_calls_are_unknown_when_a_model_stopped_for_tools_that_nothing_recorded():
    assert read([span(1, None, 0, 1, model() | {"gen_ai.response.finish_reasons": ["tool_calls"]})]).tool_calls is None


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ({}, None),
        ({"gen_ai.tool.call.arguments": "{}"}, {}),
        ({"input.value": "__REDACTED__"}, None),
        ({"gcp.vertex.agent.tool_call_args": "{}", "gcp.vertex.agent.tool_response": "{}"}, None),
        ({"tool_arguments": '{"a": 1}'}, {"a": 1}),
        ({"traceloop.entity.input": '{"input_str": "x", "inputs": {"a": 1}, "tags": []}'}, {"a": 1}),
        ({"input.value": '{"args": [], "kwargs": {"a": 1}}'}, {"a": 1}),
        ({"input.value": '{"args": [1], "kwargs": {}}', "tool.parameters": '{"properties": {"a": {}}}'}, {"a": 1}),
        ({"tool.parameters": '{"properties": {"a": {}}}'}, None),
    ],
)
def test_arguments_are_unwrapped_and_not_captured_is_not_empty(attributes, arguments):
    assert read([span(1, None, 0, 1, tool("lookup") | attributes)]).tool_calls[0].arguments == arguments


def test_arguments_that_a_tool_span_lacks_come_from_the_models_request():
    trace = read([span(1, None, 0, 1, model(calls=[("a", "lookup")])), span(2, None, 2, 3, tool("lookup", "a"))])
    assert trace.tool_calls == [ToolCall(name="lookup", arguments={"order": 7}, step=0)]


def test_reused_call_ids_do_not_merge_steps():
    asks = model(calls=[("call_1", "lookup")])
    kinds = [asks, tool("lookup", "call_1"), asks, tool("lookup", "call_1")]
    trace = read([span(number, None, number * 10, number * 10 + 5, kind) for number, kind in enumerate(kinds, 1)])
    assert steps(trace) == [("lookup", 0), ("lookup", 1)]


def test_without_content_calls_after_one_model_call_share_a_step():
    kinds = [model(), tool("a", "1"), tool("b", "2"), model(), tool("c", "3")]
    trace = read([span(number, 99, number * 10, number * 10 + 5, kind) for number, kind in enumerate(kinds, 1)])
    assert steps(trace) == [("a", 0), ("b", 0), ("c", 1)]


def test_calls_made_by_code_share_a_step_only_when_they_overlap():
    spans = [span(1, 9, 0, 10, tool("a")), span(2, 9, 5, 15, tool("b")), span(3, 9, 20, 30, tool("c"))]
    assert steps(read(spans)) == [("a", 0), ("b", 0), ("c", 1)]


def test_a_call_recorded_by_two_instrumentations_counts_once():
    twice = [
        span(6, 3, 311, 319, tool("lookup")),
        span(7, 2, 20, 290, model(tokens=(10, 5))),
        span(8, 1, 410, 880, model(tokens=(20, 7)), scope={"name": "another"}),
    ]
    trace = read(refund_run() + twice)
    assert (trace.tool_calls, trace.output) == (REFUND.tool_calls, "Refunded.")
    assert (trace.input_tokens, trace.output_tokens) == (30, 12)


def test_sub_agent_inside_a_model_span_adds_its_tokens_but_not_its_answer():
    trace = read(
        [
            span(1, None, 0, 100, model("Ask", calls=[("a", "helper")], tokens=(10, 1))),
            span(2, 1, 10, 90, tool("helper", "a")),
            span(3, 2, 20, 80, model("Inner task", "Inner answer", tokens=(5, 2))),
        ]
    )
    assert (trace.input_tokens, trace.output_tokens, trace.prompt, trace.output) == (15, 3, "Ask", None)


def test_handoffs_and_merged_summaries_are_not_calls():
    handoff = span(6, 1, 350, 360, {"openinference.span.kind": "TOOL"}, name="handoff to billing")
    assert read([*refund_run(), handoff, span(7, 1, 350, 360, tool("(merged tools)"))]).tool_calls == REFUND.tool_calls


def test_log_records_from_another_request_supply_the_content():
    call = {"id": "a", "function": {"name": "lookup", "arguments": '{"order": 7}'}}
    trace = read(
        exports.otlp_logs(
            1, ("gen_ai.user.message", {"content": "Hi"}), ("gen_ai.choice", {"message": {"tool_calls": [call]}})
        ),
        exports.otlp([span(1, None, 0, 10, model()), span(2, None, 20, 30, model())]),
        exports.otlp_logs(
            2,
            ("gen_ai.tool.message", {"id": "a", "content": "paid"}),
            ("gen_ai.choice", {"message": {"content": "Done"}}),
        ),
    )
    assert (trace.prompt, trace.output, trace.span_count) == ("Hi", "Done", 2)
    assert trace.tool_calls == [ToolCall(name="lookup", arguments={"order": 7}, result="paid", step=0)]


def test_elided_content_is_unknown_and_not_an_answer():
    logs = exports.otlp_logs(
        1, ("gen_ai.user.message", {"content": "<elided>"}), ("gen_ai.choice", {"content": "<elided>"})
    )
    trace = read([span(1, None, 0, 10, model())], logs)
    assert (trace.prompt, trace.output) == (None, None)


def agentcore_log(number, received, sent):
    body = {"input": {"messages": [received]}, "output": {"messages": [sent]}}
    return {"traceId": f"{1:032x}", "spanId": f"{number:016x}", "timeUnixNano": exports.START, "body": body}


def test_agentcore_tool_span_takes_arguments_and_result_from_its_log_record():
    received = {"role": "tool", "content": {"content": '{"order": 7}', "id": "a"}}
    sent = {"role": "assistant", "content": {"message": '[{"text": "paid"}]', "id": "a"}}
    trace = read(
        [span(1, None, 0, 1, tool("lookup", "a") | {"gen_ai.tool.status": "error"}), agentcore_log(1, received, sent)]
    )
    assert trace.tool_calls == [ToolCall(name="lookup", arguments={"order": 7}, result="paid", error=True, step=0)]


def test_agentcore_langgraph_state_gives_its_messages_and_not_its_json():
    def state(side, *messages):
        serialised = [{"lc": 1, "kwargs": {"type": kind, "content": text}} for kind, text in messages]
        return {"role": "user", "content": json.dumps({side: {"messages": serialised}, "kwargs": {}})}

    log = agentcore_log(1, state("inputs", ("human", "Hi")), state("outputs", ("human", "Hi"), ("ai", "Hello")))
    trace = read([span(1, None, 0, 1, {"traceloop.span.kind": "workflow"}), log])
    assert (trace.prompt, trace.output) == ("Hi", "Hello")


@pytest.mark.parametrize("answer", ['{"choices": [{"text": "A"}]}', '[{"text": "A", "score": 1}]', '{"role": "admin"}'])
def test_an_answer_that_is_json_stays_whole(answer):
    root = {"openinference.span.kind": "AGENT", "output.value": answer}
    reply = {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": answer}
    assert read([span(1, None, 0, 9, root), span(2, 1, 1, 8, reply)]).output == answer


def test_a_routers_output_is_not_the_answer():
    chain = {"openinference.span.kind": "CHAIN"}
    spans = [
        span(1, None, 0, 9, chain),
        span(2, 1, 1, 5, model("Hi", "Hello")),
        span(3, 1, 6, 7, chain | {"output.value": "__end__"}),
    ]
    assert read(spans).output == "Hello"


@pytest.mark.parametrize(
    ("reason", "unavailable"),
    [
        ("429 Too Many Requests", True),
        ("prompt is too long", False),
        ("more than 500 tokens", False),
        ("Request timed out", True),
    ],
)
def test_failed_last_turn_is_an_error_and_not_the_answer_of_the_turn_before(reason, unavailable):
    failed = span(1, None, 1000, 1001, model("And order 8?"), trace=2, status={"code": "ERROR", "message": reason})
    trace = read([*refund_run(), failed])
    assert (trace.output, trace.error, trace.unavailable) == (None, reason, unavailable)


@pytest.mark.parametrize(
    ("reason", "unavailable"),
    [("KeyError: 'order'", False), ("Permission denied: 503.txt", False), ("RateLimitError: Error code: 429", True)],
)
def test_what_the_model_said_before_the_agent_crashed_is_no_answer(reason, unavailable):
    crashed = span(1, None, 0, 9, {"gen_ai.operation.name": "invoke_agent"}, status={"code": 2, "message": reason})
    trace = read([crashed, span(2, 1, 1, 2, model("Refund order 7", "Let me look."))])
    assert (trace.output, trace.error, trace.unavailable) == (None, reason, unavailable)


def test_structured_answer_of_a_chain_with_no_model_span_is_kept():
    attributes = {"openinference.span.kind": "CHAIN", "output.value": '{"status": "paid", "order": 7}'}
    assert read([span(1, None, 0, 1, attributes)]).output == '{"status": "paid", "order": 7}'


@pytest.mark.parametrize(
    "attributes",
    [
        {"attributes": {"input.value": '{"order": 7}', "tool.name": "lookup"}},
        {"attributes": {"input": {"value": {"order": 7}}, "tool": {"name": "lookup"}}},
        {"attributes.input.value": '{"order": 7}', "attributes.tool.name": "lookup", "attributes.tool.id": None},
    ],
)
def test_phoenix_rows_are_read_flat_nested_or_in_columns(attributes):
    row = {"name": "run", "span_kind": "TOOL", "context.trace_id": "a", "context.span_id": "b"}
    trace = read([row | attributes | {"start_time": 1_700_000_000_000, "end_time": 1_700_000_000_250}])
    assert (trace.tool_calls, trace.latency_s) == ([ToolCall(name="lookup", arguments={"order": 7}, step=0)], 0.25)


def test_failed_tool_keeps_its_reason_and_does_not_fail_the_run():
    spans = refund_run()
    spans[2]["status"] = {"code": 2, "message": "no such order"}
    trace = read(spans)
    assert (trace.tool_calls[0].error, trace.error) == ("no such order", None)


def test_turns_of_a_session_are_one_draw_and_health_checks_are_none():
    spans = refund_run(1, **{"session.id": "s"}) + refund_run(2, **{"session.id": "s"}) + refund_run(3)
    ping = span(1, None, 0, 1, {"http.method": "GET"}, trace=4)
    traces = list(traces_from_spans(spans_from([*spans, ping])))
    assert [(trace.session_id, len(trace.tool_calls)) for trace in traces] == [("s", 4), (None, 2)]
    assert not has_agent_spans(spans_from(ping))


def test_attribute_names_the_case_and_keeps_cases_of_one_session_apart():
    first = exports.otlp(refund_run(1), resource={"evalkit.case_id": "007", "evalkit.draw": 2, "session.id": "s"})
    second = refund_run(2, **{"evalkit.case_id": 8, "session.id": "s"})
    traces = traces_from_spans(spans_from([first, second]))
    assert [(trace.case_id, trace.draw) for trace in traces] == [("007", 2), ("8", 0)]


def test_one_trace_that_names_two_cases_is_refused():
    spans = [span(number, 9, 0, 1, agent(**{"evalkit.case_id": name})) for number, name in ((1, "a"), (2, "b"))]
    with pytest.raises(InputError, match='names the cases "a" and "b"'):
        list(traces_from_spans(spans_from(spans)))


def test_cycles_and_chains_of_five_thousand_parents_are_read():
    chain = [span(number, number - 1, number, 10_000 - number, agent()) for number in range(1, 5000)]
    assert read([*chain, span(5000, 4999, 5000, 5000, model("Hi", "Hello", tokens=(3, 1)))]).input_tokens == 3
    assert steps(read([span(1, 2, 0, 1, tool("a")), span(2, 1, 2, 3, tool("b"))])) == [("a", 0), ("b", 1)]


def replying(*parts, **fields):
    return model("Hi") | {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts, **fields}])}


def test_words_beside_a_call_are_said_and_a_routers_are_not():
    asking = replying({"type": "text", "content": "Wait."}, {"type": "tool_call", "id": "a", "name": "lookup"})
    kinds = [model("Hi", "billing"), asking, tool("lookup", "a"), model("Hi", "<think>Hm</think>Done.")]
    assert read([span(n + 1, None, n * 2, n * 2 + 1, kind) for n, kind in enumerate(kinds)]).said == ["Wait.", "Done."]


def test_each_turn_of_a_session_keeps_its_messages():
    turns = [
        span(n, None, n * 2, n * 2 + 1, agent(**{"input.value": f"Q{n}", "output.value": f"A{n}"}), trace=n)
        for n in (1, 2)
    ]
    assert [message["content"] for message in read(turns).messages] == ["Q1", "A1", "Q2", "A2"]


@pytest.mark.parametrize(
    "attributes",
    [
        model("Hi", "Hel") | {"gen_ai.response.finish_reasons": ["length"]},
        replying({"type": "text", "content": "Hel"}, finish_reason="length"),
    ],
)
def test_a_reply_that_was_cut_off_is_said_but_is_not_the_answer(attributes):
    trace = read([span(1, None, 0, 1, attributes)])
    assert (trace.output, trace.said) == (None, ["Hel"])


@pytest.mark.parametrize(
    "attributes",
    [
        replying({"type": "action", "name": "refund"}),
        {"gen_ai.operation.name": "run_function", "gen_ai.tool.name": "refund"},
        model(),
    ],
    ids=["unknown part", "unknown operation", "a client with no content"],
)
def test_a_span_that_may_hide_a_call_makes_the_calls_unknown(attributes):
    assert read([span(1, None, 0, 1, attributes), span(2, None, 2, 3, model("Hi", "Done."))]).tool_calls is None


def test_cached_tokens_that_a_span_counts_apart_are_added():
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 90, "total_tokens": 105}
    trace = read([span(1, None, 0, 1, model("Hi", "Hello") | {f"gen_ai.usage.{k}": v for k, v in usage.items()})])
    assert (trace.input_tokens, trace.output_tokens) == (100, 5)
