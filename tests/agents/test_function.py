import asyncio
import datetime
import functools
import json
import os
import subprocess
import sys
import threading
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest

from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.trace import ToolCall
from tests.fakes.agent_calls import agent_settings, draw_all, draw_once
from tests.fakes.loopback import serving

CONVERSATION = [
    {"role": "user", "content": "Where is my order?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "lookup", "arguments": '{"id": 7}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "shipped"},
    {"role": "assistant", "content": "It shipped."},
]


def shout(prompt, end="!"):
    return prompt.upper() + end


async def shout_later(prompt, end="!"):
    await asyncio.sleep(0)
    return shout(prompt, end)


class Shouter:
    async def __call__(self, prompt):
        return shout(prompt)


def raising(error, cause=None):
    def agent(prompt):
        raise error from cause

    return agent


def sdk_error(**attributes):
    return type("ProviderError", (Exception,), attributes)("from the provider")


@pytest.mark.parametrize(
    "agent",
    [shout, shout_later, Shouter(), functools.partial(shout_later, end="!"), lambda prompt: shout_later(prompt)],
)
def test_every_kind_of_callable_answers_and_a_string_leaves_tool_calls_unknown(agent, tmp_path):
    trace = draw_once(agent, tmp_path, "hello")
    assert (trace.case_id, trace.draw, trace.output, trace.tool_calls) == ("order", 3, "HELLO!", None)
    assert trace.latency_s > 0


def test_async_agent_answers_inside_a_running_loop(tmp_path):
    async def notebook_cell():
        return draw_once(shout_later, tmp_path, "hello")

    assert asyncio.run(notebook_cell()).output == "HELLO!"


def test_forty_sync_draws_run_at_the_same_time(tmp_path):
    together = threading.Barrier(40, timeout=60)
    cases = [Case(id=str(number), prompt=str(number)) for number in range(40)]
    _, traces = draw_all(lambda prompt: (together.wait(), prompt)[1], tmp_path, cases)
    assert [trace.output for trace in traces] == [case.id for case in cases]


def test_dict_gives_trace_fields_but_cannot_change_which_draw_it_is(tmp_path):
    reply = {"output": "ok", "tool_calls": [], "cost_usd": np.float64(0.5), "latency_s": 9, "case_id": "x", "draw": 0}
    trace = draw_once(lambda prompt: reply | {"input_tokens": np.int64(12), "extra": object()}, tmp_path)
    assert (trace.case_id, trace.draw, trace.tool_calls) == ("order", 3, [])
    assert (trace.cost_usd, trace.latency_s, trace.input_tokens) == (0.5, 9, 12)


def test_trace_is_a_copy_in_json_types_of_what_the_agent_returned(tmp_path):
    arguments = {"day": datetime.date(2026, 1, 2), "ids": (1, 2), "seen": []}
    trace = draw_once(lambda prompt: {"tool_calls": [{"name": "book", "arguments": arguments}]}, tmp_path)
    arguments["seen"].append("later")
    assert trace.tool_calls[0].arguments == {"day": "2026-01-02", "ids": [1, 2], "seen": []}


@pytest.mark.parametrize(
    "call",
    [
        {"name": "lookup", "args": {"id": 7}},
        CONVERSATION[1]["tool_calls"][0],
        ToolCall(name="lookup", arguments={"id": 7}),
    ],
)
def test_tool_call_may_keep_the_shape_its_framework_gave_it(call, tmp_path):
    trace = draw_once(lambda prompt: {"output": "ok", "tool_calls": [call]}, tmp_path)
    assert trace.tool_calls == [ToolCall(name="lookup", arguments={"id": 7})]


@pytest.mark.parametrize(
    "reply", [CONVERSATION, {"messages": CONVERSATION}, {"output": "It shipped.", "messages": CONVERSATION}]
)
def test_chat_messages_give_the_answer_and_the_calls(reply, tmp_path):
    trace = draw_once(lambda prompt: reply, tmp_path)
    assert trace.output == "It shipped."
    assert [(call.name, call.arguments, call.result) for call in trace.tool_calls] == [("lookup", {"id": 7}, "shipped")]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (None, "returned None; return a string"),
        (42, "returned int"),
        ({}, "the keys []"),
        ([{"role": "user", "content": "hi"}], "none is the assistant's"),
        ({"output": "hi", "tool_calls": "lookup"}, "tool_calls"),
        ({"output": "hi", "cost_usd": float("nan")}, "cost_usd"),
    ],
)
def test_reply_of_another_kind_fails_the_draw_and_says_what_to_return(reply, words, tmp_path):
    trace = draw_once(lambda prompt: reply, tmp_path)
    assert words in trace.error
    assert trace.output is None


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (KeyError("order"), "KeyError: 'order' (test_function.py:"),
        (SystemExit(0), "SystemExit: 0"),
        (TimeoutError("my own limit"), "TimeoutError: my own limit"),
        (asyncio.CancelledError(), "CancelledError"),
        (ConnectionResetError("my own database"), "ConnectionResetError"),
        (BrokenPipeError("my own pipe"), "BrokenPipeError"),
        (sdk_error(status_code=400), "ProviderError: from the provider"),
        (sdk_error(status="failed"), "ProviderError"),
    ],
)
def test_exception_fails_the_draw_with_its_own_message(error, start, tmp_path):
    assert draw_once(raising(error), tmp_path).error.startswith(start)


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (Unavailable("index is down", retry=False), False),
        (sdk_error(status_code=401), False),
        (sdk_error(status=403), False),
        (sdk_error(response=SimpleNamespace(status_code=429)), True),
        (sdk_error(response={"ResponseMetadata": {"HTTPStatusCode": 503}}), True),
        (ExceptionGroup("tools", [ValueError(), sdk_error(status_code=529)]), True),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_fault_of_the_infrastructure_is_not_scored(error, retry, wrapped, tmp_path):
    with pytest.raises(Unavailable) as raised:
        draw_once(raising(RuntimeError("step failed"), error) if wrapped else raising(error), tmp_path)
    assert raised.value.retry is retry


def test_real_clients_errors_are_recognised_with_the_wait_they_ask_for(tmp_path):
    import openai

    def ask(prompt):
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            client.get("/models", cast_to=object)

    with serving(lambda request: (429, {}, {"Retry-After": "7"})) as url, pytest.raises(Unavailable) as raised:
        draw_once(ask, tmp_path)
    assert (raised.value.throttled, raised.value.retry_after_s) == (True, 7)
    with serving(lambda request: (200, "cut", {"Content-Length": 99})) as url, pytest.raises(Unavailable):
        draw_once(ask, tmp_path)
    with serving(lambda request: (502, "", {})) as url, pytest.raises(Unavailable, match="502"):
        draw_once(urllib.request.urlopen, tmp_path, f"{url}/v1/chat/completions")


@pytest.mark.parametrize("body", ["def answer(p): time.sleep(600)", "async def answer(p): await asyncio.sleep(600)"])
def test_hung_agent_times_out_and_lets_the_process_end(body, tmp_path):
    (tmp_path / "agent.py").write_text(f"import asyncio, time\n{body}")
    script = (
        "import pathlib, sys; from tests.fakes.agent_calls import *;"
        "print(draw_once(agent_settings(python='agent.py:answer', timeout_s=0.1), pathlib.Path(sys.argv[1])).error)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.stdout == "timed out: no answer within timeout_s = 0.1\n"


def test_env_is_set_for_the_agents_import_and_taken_back_afterwards(tmp_path):
    (tmp_path / "agent.py").write_text("import os\nMODE = os.environ['AGENT_MODE']\ndef answer(p): return MODE")
    assert draw_once(agent_settings(python="agent.py:answer", env={"AGENT_MODE": "eval"}), tmp_path).output == "eval"
    assert "AGENT_MODE" not in os.environ


@pytest.mark.parametrize(
    ("reply", "unread"),
    [
        ({"status": "rejected", "error": "order too old"}, []),
        ({"city": "Fresno", "state": "CA"}, []),
        (["a", "b"], []),
        ({"answer": "hi"}, ["answer"]),
        ({"ouptut": "hi"}, ["ouptut"]),
    ],
)
def test_a_structured_answer_is_an_answer_and_a_likely_mistake_is_named(reply, unread, tmp_path):
    trace = draw_once(lambda prompt: reply, tmp_path)
    assert (json.loads(trace.output), trace.error, trace.state, trace.unread_keys) == (reply, None, None, unread)


@pytest.mark.parametrize("reply", [{"error": "boom"}, {"status": "error", "error": "boom"}, {"code": 7, "error": "x"}])
def test_a_dict_that_only_reports_a_failure_is_one(reply, tmp_path):
    assert draw_once(lambda prompt: reply, tmp_path).error


@pytest.mark.parametrize("said", [{"output": "It shipped."}, {"messages": CONVERSATION}])
def test_state_and_documents_are_read_beside_the_reply(said, tmp_path):
    trace = draw_once(lambda prompt: said | {"state": {"n": 1}, "retrieved": "policy", "db": 1}, tmp_path)
    assert (trace.output, trace.state, trace.retrieved) == ("It shipped.", {"n": 1}, ["policy"])
    assert trace.unread_keys == ["db"]
