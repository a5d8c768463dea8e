import asyncio
import gzip
import json
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from msgspec import convert
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from evalkit.agents.calls import Rejected
from evalkit.agents.event_loop import run_sync
from evalkit.agents.session import Clock, Session
from evalkit.integrations.otel import receiver
from evalkit.integrations.otel.collection import Telemetry, open_telemetry
from evalkit.integrations.otel.dialects import CAPTURE_CONTENT
from evalkit.integrations.otel.inbox import Inbox, SpanFile
from evalkit.integrations.traces import read_traces
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.settings import SpanSettings
from evalkit.records.trace import Trace
from tests.fakes import traced_agent
from tests.fakes.agent_calls import agent_settings, draw_all, draw_once
from tests.fakes.loopback import serving

AGENT_FILE = traced_agent.__file__
OTHER_TRACE = "ab" * 16
ROOT, TOOL = "00000000000000a1", "00000000000000b2"
CASE = Case(id="order", prompt="Where is my order?")


def span(trace_id, span_id, parent_id="", **attributes):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"traceId": trace_id, "spanId": span_id, "parentSpanId": parent_id, "name": "span", "attributes": pairs}


def root(trace_id, parent_id="", **attributes):
    said = json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "From the span."}]}])
    attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.output.messages": said}
    return span(trace_id, ROOT, parent_id, **attributes)


def tool(trace_id, name="lookup", **attributes):
    return span(
        trace_id, TOOL, ROOT, **{"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}, **attributes
    )


def otlp(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def post(url, body, kind="application/json", **headers):
    request = urllib.request.Request(url, body, {"Content-Type": kind, **headers})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.headers["Content-Type"], response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.headers["Content-Type"], error.read()


def observe(*agents, case=CASE, reply="From the reply.", findings=None, **settings):
    """One draw after another. Each agent is given the session and a way to post spans, now or after a delay."""

    async def run():
        spans = SpanSettings(**{"wait_s": 30, "quiet_s": 0} | settings)
        async with open_telemetry(spans, Path(), Clock(), [] if findings is None else findings) as telemetry:
            url = telemetry.exporter_env()["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]

            def send(*spans, after_s=0):
                threading.Timer(after_s, post, [url, otlp(*spans)]).start() if after_s else post(url, otlp(*spans))

            for agent in agents:

                async def invoke(session, agent=agent):
                    agent(session, send)
                    return Trace(output=reply)

                trace = await telemetry.draw(invoke, Session(case, 0))
            return trace

    return run_sync(run())


def names(trace):
    return [call.name for call in trace.tool_calls]


def whole(session, send):
    send(root(session.trace_id, session.span_id), tool(session.trace_id))


def test_reply_wins_for_the_answer_and_spans_fill_in_the_rest():
    trace = observe(whole)
    assert (trace.output, names(trace), trace.span_count) == ("From the reply.", ["lookup"], 2)
    assert observe(whole, reply="").output == "From the span."


def test_late_root_is_waited_for_and_the_wait_is_not_latency():
    def late_root(session, send):
        send(tool(session.trace_id))
        send(tool(session.trace_id))  # an exporter's retry
        send(root(session.trace_id), after_s=0.3)

    started = time.monotonic()
    trace = observe(late_root)
    assert trace.latency_s < time.monotonic() - started - 0.2
    assert (names(trace), trace.span_count) == (["lookup"], 2)


@pytest.mark.parametrize(("min_spans", "quiet_s"), [(2, 0), (None, 1.5)])
def test_child_that_comes_after_its_root_is_waited_for(min_spans, quiet_s):
    def late_child(session, send):
        send(root(session.trace_id))
        send(tool(session.trace_id), after_s=0.2)

    case = Case(id="order", prompt="Where?", min_spans=min_spans)
    assert names(observe(late_child, case=case, quiet_s=quiet_s)) == ["lookup"]


def test_expected_tool_gets_three_quiet_periods_before_its_absence_counts():
    def very_late_child(session, send):
        send(root(session.trace_id))
        send(tool(session.trace_id), after_s=1.3)

    case = Case(id="order", prompt="Where?", expected_trajectory=["lookup"])
    assert names(observe(very_late_child, case=case, quiet_s=1)) == ["lookup"]


def test_session_id_on_the_root_claims_its_trace_and_a_simultaneous_stranger_is_reported():
    def own_trace(session, send):
        send(tool(OTHER_TRACE), tool("cd" * 16, "delete_everything"))
        send(root(OTHER_TRACE, **{"app.thread": session.id}), root("cd" * 16))

    findings = []
    assert names(observe(own_trace, findings=findings)) == ["lookup"]
    assert [finding.message for finding in findings] == ["Model or tool calls in 1 trace belonged to no draw."]


def test_complete_trace_without_tools_has_none_rather_than_unknown():
    assert observe(lambda session, send: send(root(session.trace_id))).tool_calls == []


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (lambda session, send: None, "no spans arrived within wait_s = 0.2"),
        (lambda session, send: send(root(OTHER_TRACE)), "none with this draw's ids"),
        (lambda session, send: send(tool(session.trace_id)), "a parent span never arrived"),
        (lambda session, send: send(span(session.trace_id, ROOT)), "no agent, model or tool call"),
    ],
)
def test_spans_that_never_came_stop_the_run_without_another_try(agent, words):
    with pytest.raises(Unavailable, match=words) as raised:
        observe(agent, wait_s=0.2)
    assert not raised.value.retry


def test_once_spans_have_come_a_draw_without_them_is_lost_alone():
    with pytest.raises(Rejected):
        observe(whole, lambda session, send: None, wait_s=0.2)


def test_trace_that_two_draws_share_is_given_to_neither():
    def leaked_context(session, send):
        send(root(OTHER_TRACE, **{"session.id": session.id}))

    with pytest.raises(Unavailable, match="several draws"):
        observe(leaked_context, leaked_context)


def with_receiver(client):
    async def run():
        inbox = Inbox()
        async with receiver.open_receiver(inbox, 0) as url:
            answer = await asyncio.to_thread(client, url)
        return answer, [span for spans in inbox.unclaimed.values() for span in spans]

    return run_sync(run())


def test_receiver_takes_gzip_in_chunks():
    body = gzip.compress(otlp(root(OTHER_TRACE)))
    chunks = iter([body[:9], body[9:]])
    answer, [found] = with_receiver(lambda url: post(f"{url}/v1/traces", chunks, **{"Content-Encoding": "gzip"}))
    assert (answer, found.trace_id) == ((200, "application/json", b"{}"), OTHER_TRACE)


def test_receiver_takes_protobuf_logs_and_answers_in_kind():
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    records.add(trace_id=bytes.fromhex(OTHER_TRACE), span_id=bytes.fromhex(TOOL), time_unix_nano=5)
    answer, [found] = with_receiver(lambda url: post(f"{url}/v1/logs", request.SerializeToString(), receiver.PROTOBUF))
    assert answer == (200, receiver.PROTOBUF, b"")
    assert (found.trace_id, found.span_id, found.is_log) == (OTHER_TRACE, TOOL, True)


@pytest.mark.parametrize(
    ("path", "body", "kind", "headers", "status"),
    [
        ("metrics", b"\xff", receiver.PROTOBUF, {}, 200),
        ("traces", b"", receiver.PROTOBUF, {}, 200),
        ("traces", b"\xff", receiver.PROTOBUF, {}, 400),
        ("traces", b"{", receiver.JSON, {}, 400),
        ("traces", b"not gzip", receiver.JSON, {"Content-Encoding": "gzip"}, 400),
        ("traces", gzip.compress(b" " * 2000, mtime=0), receiver.JSON, {"Content-Encoding": "gzip"}, 413),
        ("traces", b"{}", "text/plain", {}, 415),
    ],
)
def test_receiver_answers_odd_requests_as_the_protocol_says(path, body, kind, headers, status, monkeypatch):
    monkeypatch.setattr(receiver, "MAX_BODY_BYTES", 1000)
    answer, spans = with_receiver(lambda url: post(f"{url}/v1/{path}", body, kind, **headers))
    assert (answer[0], spans) == (status, [])


def test_collectors_file_is_followed_through_half_lines_and_a_fresh_start(tmp_path):
    path, inbox = tmp_path / "spans.jsonl", Inbox()
    path.write_bytes(otlp(root("01" * 16)) + b"\n")
    follower = SpanFile(path, inbox)
    line = otlp(root("02" * 16)) + b"\r\n\n"
    for piece in (line[:20], line[20:]):
        path.write_bytes(path.read_bytes() + piece)
        follower.deliver_new_lines()
    path.write_bytes(b"\xef\xbb\xbf" + b"".join(otlp(root(digits * 16)) + b"\n" for digits in ("03", "04", "05")))
    follower.deliver_new_lines()
    assert ([trace_id[:2] for trace_id in inbox.unclaimed], inbox.unreadable) == (["02", "03", "04", "05"], 0)


def test_collectors_last_line_counts_once_even_before_its_line_break(tmp_path):
    path, inbox = tmp_path / "spans.jsonl", Inbox()
    follower = SpanFile(path, inbox)
    for ending in (b"", b"\n"):
        path.write_bytes(otlp(root(OTHER_TRACE)) + ending)
        follower.deliver_new_lines()
        assert (len(inbox.unclaimed[OTHER_TRACE]), inbox.unreadable) == (1, 0)


def test_tool_that_may_have_been_in_a_damaged_batch_does_not_fail_the_case(tmp_path):
    def respond(request):
        _, trace_id, parent_id, _ = request.headers["traceparent"].split("-")
        (tmp_path / "spans.jsonl").write_bytes(otlp(tool(trace_id))[:-9] + b"\n" + otlp(root(trace_id, parent_id)))
        return 200, "Hi.", {}

    with serving(respond) as url, pytest.raises(Rejected, match="could not be read"):
        agent = agent_settings(http=url, spans={"file": "spans.jsonl", "quiet_s": 0})
        draw_once(agent, tmp_path, expected_trajectory=["lookup"])


def test_http_agents_spans_are_found_in_a_collectors_file(tmp_path):
    def respond(request):
        _, trace_id, parent_id, _ = request.headers["traceparent"].split("-")
        (tmp_path / "spans.jsonl").write_bytes(otlp(tool(trace_id), root(trace_id, parent_id)) + b"\n")
        return 200, "Hi.", {}

    with serving(respond) as url:
        trace = draw_once(agent_settings(http=url, spans={"file": "spans.jsonl", "quiet_s": 0}), tmp_path)
    assert (trace.output, names(trace)) == ("Hi.", ["lookup"])


def test_commands_that_make_the_same_ids_are_kept_apart_by_their_own_endpoints(tmp_path):
    script = (
        "import os, sys, urllib.request as web; url = os.environ['OTEL_EXPORTER_OTLP_ENDPOINT'] + '/v1/traces';"
        "web.urlopen(web.Request(url, sys.stdin.buffer.read(), {'Content-Type': 'application/json'}))"
    )
    agent = agent_settings(command=[sys.executable, "-c", script], spans={"quiet_s": 0}, env={"no_proxy": "*"})
    cases = [Case(id=name, prompt=otlp(root(OTHER_TRACE), tool(OTHER_TRACE, name)).decode()) for name in "abc"]
    assert [names(trace) for trace in draw_all(agent, tmp_path, cases)[1]] == [["a"], ["b"], ["c"]]


def test_polls_that_overlap_count_once():
    async def never():
        return None

    async def poll_together(clock):
        started = time.monotonic()
        await asyncio.gather(*(clock.poll(never, cap_s=0.1, every_s=1) for _ in range(8)))
        return time.monotonic() - started

    clock = Clock()
    elapsed_s = run_sync(poll_together(clock))
    assert 0.1 <= clock.polling_minutes * 60 <= elapsed_s


def order_case(number, prompt="Look up order"):
    pinned = {"name": "lookup_order", "arguments": {"order_id": f"A-{number}"}}
    case = {"id": f"A-{number}", "prompt": f"{prompt} A-{number}", "min_spans": 4 if "order" in prompt else 2}
    return case | {"expected_trajectory": [pinned], "trajectory_match": "exact"}


@pytest.fixture
def gate_traced(make_suite, run_evalkit):
    """Runs the real command on the pydantic-ai agent. Gives its exit code and the traces."""

    def gate(cases, agent_table):
        toml = f"[agent]\n{agent_table}\n[agent.spans]\n[run]\ndraws = 1\nconcurrency = 32\n[gate]\nratchet = 'strict'"
        suite = make_suite(cases, toml)
        with serving(traced_agent.model_reply) as url:
            done = run_evalkit("gate", suite, "--no-report", env={"MODEL_URL": url, "TOGETHER": str(len(cases))})
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return done.returncode, read_traces(suite / ".evalkit/gate/traces.jsonl")

    return gate


def assert_each_has_its_own_spans(traces, span_count):
    for trace in traces:
        assert [(call.name, call.arguments) for call in trace.tool_calls] == [
            ("lookup_order", {"order_id": trace.case_id})
        ]
        assert (trace.output, trace.span_count) == (f"{trace.case_id} has shipped", span_count)
        assert (trace.input_tokens, trace.output_tokens) == (20, 10)


def test_32_concurrent_draws_of_a_served_pydantic_ai_agent_each_get_their_own_delayed_spans(gate_traced):
    table = f"serve = {json.dumps([sys.executable, AGENT_FILE, '{port}'])}\n"
    table += 'http = "http://127.0.0.1:{port}/chat"\nanswer = "reply"'
    exit_code, traces = gate_traced([order_case(number) | {"min_spans": 5} for number in range(32)], table)
    assert (exit_code, len(traces)) == (0, 32)
    assert_each_has_its_own_spans(traces, span_count=5)


def test_in_process_pydantic_ai_agent_is_blocked_for_the_one_draw_in_32_that_skips_its_tool(gate_traced):
    cases = [*map(order_case, range(31)), order_case(31, "Just say")]
    exit_code, traces = gate_traced(cases, f"python = {json.dumps(AGENT_FILE + ':answer')}")
    assert (exit_code, len(traces)) == (1, 32)
    assert [trace.case_id for trace in traces if trace.tool_calls == []] == ["A-31"]
    assert_each_has_its_own_spans([trace for trace in traces if trace.case_id != "A-31"], span_count=4)


def test_pydantic_ai_command_needs_no_code_to_tie_its_spans(gate_traced):
    exit_code, traces = gate_traced([order_case(1)], f"command = {json.dumps([sys.executable, AGENT_FILE])}")
    assert (exit_code, len(traces)) == (0, 1)
    assert_each_has_its_own_spans(traces, span_count=4)


def test_tool_spans_without_content_get_a_warning_with_the_variable_to_set():
    findings = []
    observe(whole, findings=findings)
    assert findings == []
    step = {"name": "lookup", "arguments": {"id": 7}}
    observe(whole, case=convert({"id": "a", "prompt": "q", "expected_trajectory": [step]}, Case), findings=findings)
    assert [finding.code for finding in findings] == ["spans_without_content"]


@pytest.mark.parametrize(("opt_in", "value"), [("", "true"), ("http,gen_ai_latest_experimental", "SPAN_ONLY")])
def test_content_capture_follows_the_conventions_that_the_agent_opted_into(opt_in, value, monkeypatch):
    monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", opt_in)
    monkeypatch.delenv(CAPTURE_CONTENT, raising=False)
    assert Telemetry(SpanSettings(), Clock(), Inbox(), "").exporter_env()[CAPTURE_CONTENT] == value
