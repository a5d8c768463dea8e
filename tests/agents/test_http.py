import json
import threading

import pytest

from evalkit.agents.event_loop import run_sync
from evalkit.agents.http import trace_from_body
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from tests.fakes.agent_calls import agent_settings, draw_all, draw_once, open_agent
from tests.fakes.loopback import serving
from tests.fakes.secrets import redacting_settings

PROMPT = 'Say "é" and {draw}\nthen ${HOME}'


def read(body, content_type="application/json", **table):
    text = body if isinstance(body, str) else json.dumps(body)
    return trace_from_body(text.encode(), content_type, agent_settings(**table), trace_from_documents)


def read_events(*events, **table):
    return read("".join(f"data: {json.dumps(event)}\n\n" for event in events), "text/event-stream", **table)


def test_default_request_is_the_prompt_with_a_fresh_session_and_traceparent(tmp_path):
    requests = []
    with serving(lambda request: (requests.append(request) or 200, "Hello.", {})) as url:
        traces = [draw_once(agent_settings(http=url), tmp_path, PROMPT) for _ in range(2)]
    assert [(request.json, trace.output) for request, trace in zip(requests, traces, strict=True)] == [
        ({"prompt": PROMPT}, "Hello.")
    ] * 2
    assert [request.headers["X-Session-Id"] for request in requests] == [trace.session_id for trace in traces]
    assert len({request.headers["traceparent"] for request in requests}) == 2


def test_template_headers_and_url_are_filled_and_the_token_becomes_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", "open-sesame\n")
    requests = []
    with serving(lambda request: (requests.append(request) or 200, {"reply": {"text": "Hi."}}, {})) as url:
        agent = agent_settings(
            http=url + "/threads/{session_id}",
            request={"messages": [{"content": "{prompt}"}], "stream": False, "user": "{case_id}-{draw}"},
            headers={"Authorization": "Bearer ${SHOP_LOGIN}"},
            answer="reply.text",
        )
        trace = draw_once(agent, tmp_path, PROMPT)
    [request] = requests
    assert request.json == {"messages": [{"content": PROMPT}], "stream": False, "user": "order-3"}
    assert (request.path, request.headers["Authorization"]) == (f"/threads/{trace.session_id}", "Bearer open-sesame")
    assert (trace.output, trace.tool_calls) == ("Hi.", None)
    with redacting_settings(agent=agent) as redactor:
        assert "sesame" not in redactor.text("bad token open-sesame")


def test_cookie_from_one_draw_does_not_reach_the_next(tmp_path):
    async def two_draws(url):
        async with open_agent(agent_settings(http=url), folder=tmp_path) as agent:
            return [(await agent.draw(Case(id="a", prompt="a"), draw)).output for draw in range(2)]

    with serving(lambda request: (200, request.headers.get("Cookie", "none"), {"Set-Cookie": "chat=1"})) as url:
        assert run_sync(two_draws(url.replace("127.0.0.1", "localhost"))) == ["none", "none"]


def test_more_draws_than_a_default_connection_pool_run_at_once(tmp_path):
    together = threading.Barrier(110, timeout=60)
    cases = [Case(id=str(number), prompt=str(number)) for number in range(110)]
    with serving(lambda request: (together.wait() * 0 + 200, request.json["prompt"], {})) as url:
        _, traces = draw_all(agent_settings(http=url), tmp_path, cases)
    assert [trace.output for trace in traces] == [case.prompt for case in cases]


@pytest.mark.parametrize(("status", "retry"), [(401, False), (403, False), (307, False), (429, True), (503, True)])
def test_status_that_is_about_the_service_is_not_scored(status, retry, tmp_path):
    with serving(lambda request: (status, "why", {"Location": "/chat/"})) as url, pytest.raises(Unavailable) as raised:
        draw_once(agent_settings(http=url), tmp_path)
    assert raised.value.retry is retry


def test_other_error_status_fails_the_draw_with_the_body(tmp_path):
    with serving(lambda request: (422, "field required: message", {})) as url:
        trace = draw_once(agent_settings(http=url), tmp_path)
    assert trace.error == "the agent answered HTTP 422: field required: message"


def test_reply_cut_short_is_not_an_answer(tmp_path):
    with serving(lambda request: (200, "Half an", {"Content-Length": 99})) as url, pytest.raises(Unavailable):
        draw_once(agent_settings(http=url), tmp_path)


def test_slow_reply_fails_the_draw(tmp_path):
    released = threading.Event()
    with serving(lambda request: (released.wait(60) and 200, "late", {})) as url:
        trace = draw_once(agent_settings(http=url, timeout_s=0.1), tmp_path)
        released.set()
    assert trace.error == "timed out: no answer within timeout_s = 0.1"


@pytest.mark.parametrize("path", ["choices[0].text", "choices.0.text", "$.choices[-1].text", "choices.-1.text"])
def test_answer_path_may_be_written_the_usual_ways(path):
    assert read({"choices": [{"text": "Hi."}]}, answer=path).output == "Hi."


@pytest.mark.parametrize("body", [{"reply": "Hi."}, "<html>Sign in</html>"])
def test_reply_without_the_answer_shows_what_came(body):
    trace = read(body, answer="text")
    assert trace.error.startswith('the reply has nothing at answer = "text": ')
    assert ("Hi." in trace.error or "Sign in" in trace.error) and trace.output is None


def test_empty_answer_is_an_answer_and_a_structured_one_is_json():
    assert read({"text": ""}, answer="text").output == ""
    assert read({"text": {"total": 3}}, answer="text").output == '{"total": 3}'


def test_tool_calls_are_reshaped_by_their_path_and_absent_ones_stay_unknown():
    paths = {"answer": "text", "tool_calls": "steps[].{name: tool, arguments: with}"}
    [call] = read({"text": "Hi.", "steps": [{"tool": "lookup", "with": {"id": 7}}]}, **paths).tool_calls
    assert (call.name, call.arguments) == ("lookup", {"id": 7})
    assert read({"text": "Hi.", "steps": []}, **paths).tool_calls == []
    assert read({"text": "Hi.", "stages": []}, **paths).tool_calls is None


def test_chat_completion_and_json_string_need_no_path():
    completion = {"choices": [{"message": {"role": "assistant", "content": "Hi."}}], "usage": {"prompt_tokens": 9}}
    assert (read(completion).output, read(completion).input_tokens) == ("Hi.", 9)
    assert read('"Hi."').output == "Hi."


def test_text_events_are_joined_as_they_were_sent():
    stream = ': ping\r\n\r\ndata: Order\r\n\r\ndata:  \r\n\r\ndata: 42\r\n\r\ndata: "a"\r\ndata: b\r\n\r\n'
    assert read(stream + "data: [DONE]", "text/event-stream").output == 'Order 42"a"\nb'
    assert read_events("It ", "shipped.").output == "It shipped."


def test_chat_chunks_need_no_path():
    deltas = [{"role": "assistant"}, {"content": "It "}, {"content": "shipped."}, {}]
    assert read_events(*({"choices": [{"delta": delta}]} for delta in deltas)).output == "It shipped."


def test_paths_pick_from_each_event():
    events = [
        {"type": "thought", "delta": "hm"},
        {"type": "tool", "call": {"name": "lookup"}, "error": "slow"},
        {"type": "text", "delta": "It "},
        {"type": "text", "delta": "shipped."},
    ]
    paths = {"answer": "type == 'text' && delta", "tool_calls": "call"}
    for trace in (
        read_events(*events, **paths),
        read("\n".join(map(json.dumps, events)), "application/x-ndjson", **paths),
    ):
        assert (trace.output, [call.name for call in trace.tool_calls]) == ("It shipped.", ["lookup"])


@pytest.mark.parametrize(
    "ending", ['data: {"error": "boom", "error_type": "KeyError", "message": "m"}', "event: error\ndata: boom"]
)
def test_error_in_mid_stream_fails_the_draw_despite_http_200(ending):
    trace = read(f'data: "It "\n\n{ending}\n\n', "text/event-stream")
    assert "boom" in trace.error
    assert trace.output is None


def test_stream_with_no_answer_is_not_an_empty_answer():
    assert "set [agent] answer" in read_events({"token": "Hi"}).error


@pytest.mark.parametrize(
    "chunk",
    [
        lambda text: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
        lambda text: {"type": "response.output_text.delta", "delta": text},
    ],
)
def test_anthropic_and_responses_chunks_need_no_path(chunk):
    thinking = {"type": "response.reasoning_summary_text.delta", "delta": "hm"}
    assert read_events(thinking, chunk("It "), chunk("shipped."), {"type": "message_stop"}).output == "It shipped."


def test_reply_is_decoded_by_its_charset():
    assert (
        trace_from_body(
            "café".encode("latin-1"), "text/plain; charset=ISO-8859-1", agent_settings(), trace_from_documents
        ).output
        == "café"
    )


def test_outage_in_mid_stream_is_not_held_against_the_agent(tmp_path):
    stream = 'data: "It "\n\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    reply = (200, stream, {"Content-Type": "text/event-stream"})
    with serving(lambda request: reply) as url, pytest.raises(Unavailable, match="overloaded_error"):
        draw_once(agent_settings(http=url), tmp_path)


def test_variable_in_the_urls_query_becomes_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_CODE", "s3same-0pen")
    with serving(lambda request: (200, request.path, {})) as url:
        agent = agent_settings(http=url + "/chat?code=${SHOP_CODE}")
        trace = draw_once(agent, tmp_path)
    with redacting_settings(agent=agent) as redactor:
        assert redactor.text(trace.output) == "/chat?code=[REDACTED]"
