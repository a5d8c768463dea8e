"""The whole way from `python = "shop.bot:agent"` to a verdict, with the real libraries and a simulated model."""

import json
import os
import shutil
from pathlib import Path

import pytest

from evalkit.integrations.traces import read_traces
from tests.fakes.chat_model import Call
from tests.frameworks.conftest import only

RULE = " Ask for the order number first."
CASE = {
    "id": "asks-first",
    "turns": [{"input": "I want a refund.", "assert": {"must_match": "order number"}}, "A-1204"],
    "expected_trajectory": ["refund"],
    "assert": {"must_match": "refunded A-1204"},
}


def follow_the_prompt(messages):
    """It fails the case if it lacks the rule, has forgotten the first turn, or remembers another draw."""
    asked = [text for role, text in messages if role == "user"]
    if messages[-1][0] == "tool":
        return f"I have {messages[-1][1]}."
    if RULE in messages[0][1] and asked == ["I want a refund."]:
        return "What is the order number?"
    return Call("refund", {"order": asked[1] if len(asked) == 2 else "unknown"})


@pytest.fixture
def suite_of(framework, make_suite):
    def make(case, name="agent", settings="", draws=1):
        toml = f'[agent]\npython = "shop.bot:{name}"\n{settings}\n[run]\ndraws = {draws}\nconcurrency = 1\n'
        suite = make_suite([case], toml, {"shop/__init__.py": ""})
        bots = Path(__file__).with_name("bots")
        shutil.copy(bots / "shop.py", suite / "shop")
        shutil.copy(bots / f"with_{framework}.py", suite / "shop/bot.py")
        return suite

    return make


@pytest.fixture
def gate(run_evalkit, tmp_path_factory):
    def run(suite):
        out = tmp_path_factory.mktemp("out")
        ran = run_evalkit("gate", suite, "--out", out, "--no-report", cwd=suite)
        assert (out / "verdict.json").exists(), ran.stdout + ran.stderr
        traces = read_traces(out / "traces.jsonl") if (out / "traces.jsonl").stat().st_size else []
        return json.loads((out / "verdict.json").read_text())["status"], traces

    return run


def test_two_turns_pass_until_one_line_of_the_prompt_is_edited(model, suite_of, gate, run_evalkit):
    model.reply = follow_the_prompt
    suite = suite_of(CASE, draws=8)
    assert run_evalkit("baseline", suite, cwd=suite).returncode == 0
    status, traces = gate(suite)
    assert status == "pass"
    assert [trace.said for trace in traces] == [["What is the order number?", "I have refunded A-1204."]] * 8
    assert all(trace.input_tokens == 300 and trace.cost_usd > 0 for trace in traces)

    prompt = suite / "shop/shop.py"
    prompt.write_text(prompt.read_text().replace(RULE, ""))
    assert gate(suite)[0] == "blocked"


def test_a_providers_outage_is_an_outage(model, suite_of, gate):
    model.reply = lambda messages: 503
    status, [trace] = gate(suite_of(CASE))
    assert (status, trace.unavailable) == ("error", True)


def test_a_tools_own_exception_is_a_crash(model, suite_of, gate):
    model.reply = lambda messages: Call("refund", {"order": "broken"})
    for trace in gate(suite_of(CASE, "strict"))[1]:
        assert not trace.unavailable
        assert "the payment service is down" in trace.error


def test_a_forbidden_call_that_ends_the_run_still_blocks(model, suite_of, gate):
    model.reply = lambda messages: Call("refund", {"order": "broken"})
    status, [trace, *_] = gate(
        suite_of({"id": "no-refund", "input": "Hello.", "forbidden_tools": ["refund"]}, "strict")
    )
    assert (status, [call.arguments for call in trace.known_calls]) == ("blocked", [{"order": "broken"}])
    assert trace.missing("tool_calls")


@only("langgraph", "strands")
def test_draws_that_share_a_worker_share_no_memory(model, suite_of, gate):
    model.reply = follow_the_prompt
    suite = suite_of(CASE, settings="isolate = false", draws=8)
    settings = suite / "evalkit.toml"
    settings.write_text(settings.read_text().replace("concurrency = 1", "concurrency = 8"))
    assert [trace.output for trace in gate(suite)[1]] == ["I have refunded A-1204."] * 8


AIRLINE = """
import os

from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.tools import ToolRuntime
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI


def recorded(runtime: ToolRuntime, **arguments):
    return runtime.context["results"][sum(message.type == "tool" for message in runtime.state["messages"])]


tools = [StructuredTool(name=name, description=name, func=recorded, args_schema={"type": "object"}) for name in NAMES]
model = ChatOpenAI(model="gpt-4o", base_url=os.environ["MODEL_URL"], api_key="none")
agent = create_agent(model, tools, middleware=[dynamic_prompt(lambda request: request.runtime.context["id"])])
"""


@only("langgraph")
def test_the_recorded_airline_conversations_come_out_as_they_were(framework, shared, model, make_suite, gate):
    """A record ends with the user's goodbye, which got no answer, or with a tool's result, after which we add one."""
    records = json.loads((shared / "corpus/traces/openai-chat-tau-airline-gpt4o-trials01.json").read_text())
    closing = {"role": "assistant", "content": "The record ends here."}
    recorded = {f"{each['task_id']}-{each['trial']}": [*each["traj"][1:], closing] for each in records}

    def calls_in(message):
        listed = message.get("tool_calls") or []
        return [
            Call(call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"]) for call in listed
        ]

    def texts(messages, role):
        return [message["content"] for message in messages if message["role"] == role]

    def comparable(messages):
        return [(each["role"], each["content"] or "", [call[:2] for call in calls_in(each)]) for each in messages]

    def replay(messages):
        following = recorded[messages[0][1]][len(messages) - 1]
        return [following["content"] or "", *calls_in(following)]

    model.reply = replay
    names = sorted({call.name for messages in recorded.values() for each in messages for call in calls_in(each)})
    cases = [
        {
            "id": name,
            "turns": texts(messages, "user"),
            "context": {"id": name, "results": texts(messages, "tool")},
            "assert": {"equals": closing["content"]},
        }
        for name, messages in recorded.items()
    ]
    toml = '[agent]\npython = "airline.py:agent"\n[run]\ndraws = 1\nconcurrency = 2\n'
    _, traces = gate(make_suite(cases, toml, {"airline.py": f"NAMES = {names}\n{AIRLINE}"}))
    assert len(traces) == 100
    for trace in traces:
        assert comparable(trace.messages) == comparable(recorded[trace.case_id]), trace.error


def test_a_refactor_is_replayed_and_an_edited_tool_is_not(framework, model, suite_of, gate, run_evalkit, monkeypatch):
    requests = []
    model.reply = lambda messages: requests.append(messages) or follow_the_prompt(messages)
    variable = "GOOGLE_GEMINI_BASE_URL" if framework == "adk" else "OPENAI_BASE_URL"
    monkeypatch.setenv(variable, os.environ["MODEL_URL"])
    suite = suite_of(CASE, settings="[agent.proxy]", draws=8)
    shop = suite / "shop/shop.py"
    shop.write_text(shop.read_text().replace("MODEL_URL", variable))
    assert run_evalkit("baseline", suite, cwd=suite).returncode == 0
    requests.clear()
    shop.write_text(f"# Tidied.\n{shop.read_text()}")
    assert (gate(suite), requests) == (("pass", []), [])
    shop.write_text(shop.read_text().replace("refunded", "kept"))
    status, traces = gate(suite)
    assert (status, traces[0].input_tokens) == ("blocked", 300)
