"""Real boto3 against our own simulation of AWS."""

import asyncio
import json
import threading

import pytest

from evalkit.agents.calls import Rejected
from evalkit.agents.event_loop import run_sync
from evalkit.integrations.deploy.lifecycle import NeverReady
from evalkit.records.case import Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import AgentCoreSettings, AgentSettings
from tests.fakes.agent_calls import check_agent, open_agent
from tests.fakes.aws import ARN, SESSION_HEADER, Runtime, error, fake_aws, ok

CASE = Case(id="a", prompt="A-1")


@pytest.fixture
def aws(monkeypatch):
    with fake_aws(monkeypatch) as fake:
        yield fake


def settings(runtime="support", span_wait_s=30, **others):
    table = AgentCoreSettings(runtime=runtime, span_wait_s=span_wait_s, poll_s=0.01)
    return AgentSettings(agentcore=table, **{"answer": "result"} | others)


@pytest.fixture
def draws(tmp_path):
    async def run(source, cases):
        async with open_agent(source, folder=tmp_path) as agent:
            traces = await asyncio.gather(*(agent.draw(case, 0) for case in cases))
        assert agent.polling_minutes > 0
        return traces

    return lambda source, cases: run_sync(run(source, cases))


@pytest.fixture
def draw(draws):
    return lambda source=None, case=CASE: draws(source or settings(), [case])[0]


@pytest.mark.parametrize("unified", [False, True])
def test_a_draw_joins_the_reply_with_spans_and_log_records(aws, draw, unified):
    aws.unified = unified
    trace = draw()
    assert (trace.output, trace.input_tokens, trace.span_count) == ("Done: A-1", 30, 4)
    assert [(call.name, call.arguments) for call in trace.tool_calls] == [("lookup_order", {"order_id": "A-1"})]
    assert [stop.headers[SESSION_HEADER] for stop in aws.requests["StopRuntimeSession"]] == [trace.session_id]
    assert len(aws.requests["StartQuery"]) == 2 * 3  # Two groups: once for access, and twice to see a steady count.


def test_sixteen_draws_get_their_own_spans_from_shared_queries(aws, draws):
    aws.late = {"agent": 2}
    traces = draws(settings(), [Case(id=str(n), prompt=f"A-{n}") for n in range(16)])
    assert [trace.tool_calls[0].arguments["order_id"] for trace in traces] == [f"A-{n}" for n in range(16)]
    assert len({trace.session_id for trace in traces}) == 16
    assert len(aws.requests["StartQuery"]) < 16 * 2 * 4 / 2  # Alone, each would read two groups four times.


@pytest.mark.parametrize(
    "late",
    [
        {"agent": 4},
        {"tool log": 4},
        {"tool": 4},
        dict.fromkeys(["server", "agent", "agent log", "tool", "tool log"], 4),
    ],
)
def test_a_steady_count_is_not_enough_while_spans_or_their_content_are_late(aws, draw, late):
    aws.late = late
    trace = draw()
    assert (trace.span_count, trace.tool_calls[0].arguments) == (4, {"order_id": "A-1"})


def test_min_spans_waits_for_a_tool_span_that_leaves_no_gap(aws, draw):
    aws.late = {"tool": 5, "tool log": 5}
    assert len(draw(case=Case(id="a", prompt="A-1", min_spans=4)).tool_calls) == 1


def test_a_whole_trace_without_tools_has_no_calls(aws, draw):
    aws.agent = lambda prompt: ("Hello", [])
    assert draw().tool_calls == []


def test_spans_that_never_come_stop_the_run_and_say_what_to_turn_on(aws, draw):
    aws.late = dict.fromkeys(["server", "agent", "agent log", "model", "tool", "tool log"], 10**6)
    with pytest.raises(Unavailable, match="Transaction Search") as raised:
        draw(settings(span_wait_s=0.5))
    assert not raised.value.retry


def test_one_lost_trace_after_whole_ones_costs_only_its_draw(aws, tmp_path):
    async def run():
        async with open_agent(settings(span_wait_s=3), folder=tmp_path) as agent:
            await agent.draw(CASE, 0)
            aws.late = {"agent": 10**6}
            await agent.draw(CASE, 1)

    with pytest.raises(Rejected, match="only part of the trace"):
        run_sync(run())


def test_throttled_and_failed_queries_are_asked_again_without_running_the_agent_again(aws, draw):
    aws.faults["StartQuery"] = [error(400, "LimitExceededException"), error(400, "ThrottlingException")]
    aws.faults["GetQueryResults"] = [ok({"status": "Failed", "results": []}), error(503, "ServiceUnavailable")]
    assert len(draw().tool_calls) == 1
    assert len(aws.requests["InvokeAgentRuntime"]) == 1


def test_logs_that_may_not_be_read_are_found_out_before_any_draw(aws, draw):
    aws.faults["StartQuery"] = [error(400, "AccessDeniedException", "not authorized")]
    with pytest.raises(Unavailable, match="StartQuery failed with AccessDeniedException"):
        draw()
    assert aws.requests["InvokeAgentRuntime"] == []


def test_without_a_span_wait_the_reply_is_the_whole_trace(aws, draw):
    assert draw(settings(span_wait_s=0)).tool_calls is None
    assert aws.requests["StartQuery"] == []


def test_it_waits_for_ready_and_for_the_endpoint_to_serve_the_new_version(aws, draw):
    aws.runtimes = [Runtime("support", statuses=["CREATING", "UPDATING", "READY"], live_versions=["1", "1", "2"])]
    aws.faults["GetAgentRuntime"] = [error(429, "ThrottlingException")]
    assert draw().output == "Done: A-1"
    assert len(aws.requests["GetAgentRuntimeEndpoint"]) == 3


@pytest.mark.parametrize("status", ["CREATE_FAILED", "UPDATE_FAILED", "DELETE_FAILED", "DELETING"])
def test_a_failed_runtime_stops_the_wait_at_once(aws, draw, status):
    aws.runtimes = [Runtime("support", statuses=[status])]
    with pytest.raises(NeverReady, match=f"not a regression.*{status}: image not found"):
        draw()
    assert len(aws.requests["GetAgentRuntime"]) == 1


def test_the_wait_for_ready_has_a_cap(aws, draw):
    aws.runtimes = [Runtime("support", statuses=["CREATING"])]
    with pytest.raises(NeverReady, match="ready_timeout_s = 1, the runtime was still CREATING"):
        draw(settings(ready_timeout_s=1))


@pytest.mark.parametrize("runtime", ["shop_pr${EVALKIT_PR}", "shop_pr12-Ab3dE6gH9j", f"{ARN}shop_pr12-Ab3dE6gH9j"])
def test_a_runtime_is_found_by_name_id_or_arn(aws, draw, monkeypatch, runtime):
    monkeypatch.setenv("EVALKIT_PR", "12")
    aws.runtimes = [Runtime(f"shop_pr{number}") for number in (1, 120, 121, 122, 12)]
    draw(settings(runtime, span_wait_s=0))
    assert "shop_pr12-" in aws.requests["InvokeAgentRuntime"][0].path


def test_an_unknown_runtime_names_the_region(aws, draw):
    with pytest.raises(NeverReady, match="runtime other: there is none of that name in eu-west-1"):
        draw(settings("other"))


@pytest.mark.parametrize(
    "crash", [(None, ""), ("agent", "KeyError: 'id'"), ("tool", "ConnectionError: orders is down")]
)
def test_a_424_from_the_agents_own_crash_fails_the_draw(aws, draw, crash):
    aws.crash = crash
    failure = draw().error
    assert "container answered HTTP 500" in failure
    assert crash[1] in failure


def test_a_424_from_a_throttled_model_is_an_outage(aws, draw):
    aws.crash = ("model", "An error occurred (ThrottlingException) when calling the ConverseStream operation")
    with pytest.raises(Unavailable, match="ThrottlingException") as raised:
        draw()
    assert raised.value.retry


def test_a_crash_whose_spans_never_come_is_not_held_against_the_agent(aws, draw):
    aws.crash, aws.late = (None, ""), {"server": 10**6}
    with pytest.raises(Unavailable, match="HTTP 500"):
        draw(settings(span_wait_s=0.5))


@pytest.mark.parametrize(
    ("reply", "retry"),
    [
        (error(424, "RuntimeClientError", "Runtime is not ready"), True),
        (error(424, "RuntimeClientError", "Received error (503) from runtime."), True),
        (error(409, "RetryableConflictException"), True),
        (error(429, "ThrottlingException"), True),
        (error(500, "InternalServerException"), True),
        ((200, "cut", {"Content-Length": 100}), True),
        (error(402, "ServiceQuotaExceededException"), False),
        (error(403, "AccessDeniedException"), False),
    ],
)
def test_other_faults_are_infrastructure_and_boto3_does_not_retry_them(aws, draw, reply, retry):
    aws.reply = lambda _: reply
    with pytest.raises(Unavailable) as raised:
        draw(settings(span_wait_s=0))
    assert raised.value.retry == retry
    assert len(aws.requests["InvokeAgentRuntime"]) == 1


def test_a_slow_agent_is_run_once_and_its_session_is_stopped(aws, draw):
    release = threading.Event()
    aws.reply = lambda answer: release.wait(30) and ok({"result": answer})
    trace = draw(settings(timeout_s=1))
    release.set()
    assert "timeout_s = 1" in trace.error
    assert len(aws.requests["InvokeAgentRuntime"]) == len(aws.requests["StopRuntimeSession"]) == 1


def test_a_stream_is_joined_and_a_crash_inside_one_fails_the_draw(aws, draw):
    events, headers = 'data: "Hel"\n\ndata: "lo"\n\n', {"Content-Type": "text/event-stream"}
    aws.reply = lambda _: (200, events, headers)
    assert draw(settings(answer=None)).output == "Hello"
    crash = {"error": "boom", "error_type": "KeyError", "message": "An error occurred during streaming"}
    aws.reply = lambda _: (200, f"{events}data: {json.dumps(crash)}\n\n", headers)
    assert "boom" in draw(settings(answer=None)).error


def test_a_bearer_token_replaces_the_signature_on_the_invoke_alone(aws, draw, monkeypatch):
    aws.runtimes = [Runtime("support", token="dummy-bearer-token")]
    with pytest.raises(Unavailable, match="takes a bearer token"):
        draw()
    monkeypatch.setenv("AGENT_TOKEN", "dummy-bearer-token")
    assert draw(settings(headers={"Authorization": "Bearer ${AGENT_TOKEN}"})).output == "Done: A-1"
    assert aws.requests["StartQuery"][-1].headers["Authorization"].startswith("AWS4-HMAC-SHA256")


@pytest.mark.parametrize(("runtime", "message"), [("pr-12", "no hyphens"), ("pr${NO_SUCH}", "NO_SUCH")])
def test_a_bad_name_and_missing_credentials_are_named_together_before_any_call(
    aws, tmp_path, monkeypatch, runtime, message
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(InputError, match=f"{message}.*\n.*no AWS credentials"):
        check_agent(settings(runtime), folder=tmp_path)
    assert not aws.requests


def test_missing_boto3_says_how_to_install_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.store.files.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[aws\]" in a checkout'):
        check_agent(settings(), folder=tmp_path)


def test_the_lane_passes_then_blocks_then_cannot_run(aws, make_suite, run_evalkit):
    case = {"id": "a", "prompt": "A-1", "expected_trajectory": ["lookup_order"], "judges": ["ToolParameterAccuracy"]}
    toml = """
        [agent]
        answer = "result"
        teardown = ["touch", "torn-down"]
        [agent.agentcore]
        runtime = "support"
        poll_s = 0.01
        span_wait_s = 30
        [judge]
        provider = "agentcore"
        """
    suite = make_suite([case], toml)
    assert run_evalkit("baseline", suite).returncode == 0
    assert run_evalkit("gate", suite, "--no-report").returncode == 0

    aws.agent = lambda prompt: ("Done", [("issue_refund", {})])
    assert run_evalkit("gate", suite, "--no-report").returncode == 1

    (suite / "torn-down").unlink()
    aws.runtimes = [Runtime("support", statuses=["UPDATE_FAILED"])]
    done = run_evalkit("gate", suite, "--no-report")
    assert done.returncode == 2
    assert "not a regression" in done.stdout
    assert (suite / "torn-down").exists()


def test_a_conversation_is_one_session_and_each_turn_has_its_own_spans(aws, draw):
    trace = draw(case=Case(id="a", turns=["A-1", "A-2"]))
    assert [[call.arguments["order_id"] for call in turn.tool_calls] for turn in trace.turns] == [["A-1"], ["A-2"]]
    assert (trace.input_tokens, trace.span_count) == (60, 8)
    requests = [*aws.requests["InvokeAgentRuntime"], *aws.requests["StopRuntimeSession"]]
    assert [request.headers[SESSION_HEADER] for request in requests] == [trace.session_id] * 3
