"""Conversations, fixtures and simulated users, run as a user runs them."""

import asyncio
import json
import signal
import subprocess
import sys
from collections import defaultdict

import pytest

import evalkit
from tests.fakes.agent_calls import eventually
from tests.fakes.judge_server import JudgeServer, http
from tests.fakes.loopback import serving

ASKS = {"input": "A refund, please.", "assert": {"contains": "Which order"}, "forbidden_tools": ["refund"]}
REFUND = {"id": "refund", "turns": [ASKS, "A-1"], "assert": {"state": {"refunds": ["A-1"]}}}
VAGUE = {"id": "vague", "user": "You want A-1 refunded.", "max_turns": 3, "assert": {"state": {"refunds": ["A-1"]}}}
CALL = {"id": "old", "type": "function", "function": {"name": "refund", "arguments": '{"order": "A-0"}'}}
HISTORY = [
    {"role": "user", "content": "Refund A-0."},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "old", "content": "done"},
    {"role": "assistant", "content": "A-0 is refunded."},
]
SHOP = """
import asyncio, contextlib, os, pathlib, sqlite3, time, uuid
import evalkit

HERE = pathlib.Path(__file__).parent

class Shop:
    def __init__(self):
        self.path = HERE / f"{uuid.uuid4()}.db"
        self.db = sqlite3.connect(self.path, isolation_level=None)
        self.db.executescript("pragma synchronous = off; create table refunds (id)")
    def state(self):
        return {"refunds": [row[0] for row in self.db.execute("select id from refunds")]}
    def close(self):
        self.path.unlink()
        self.db.close()

def shop(case):
    made = Shop()
    yield made
    made.close()

async def async_shop(case):
    made, task = Shop(), asyncio.current_task()
    yield made
    assert task is asyncio.current_task()
    made.close()

def managed(case):
    return contextlib.closing(Shop())

def answer(prompt, session):
    if prompt == "crash":
        raise KeyError(prompt)
    if prompt == "hang":
        (HERE / "hanging").touch()
        time.sleep(60)
    if not prompt.startswith("A-"):
        return {"output": "Which order?", "tool_calls": []}
    session.fixture.db.execute("insert into refunds values (?)", [prompt])
    with contextlib.suppress(FileNotFoundError):
        (HERE / "outage").unlink()
        raise evalkit.Unavailable("the model is down")
    time.sleep(0.02)
    heard = [message["content"] for message in session.messages if message["role"] == "user"]
    return {"output": f"Refunded after {heard}", "tool_calls": ["refund"]}

async def async_answer(prompt, session):
    await asyncio.sleep(0.01)
    return answer(prompt, session)

def user(case, messages):
    return {0: "A refund, please.", 2: "A-1"}.get(len(messages))
"""


@pytest.fixture
def shop(make_suite):
    def make(cases, more="", agent="answer", fixture="shop", run="draws = 1"):
        toml = f'[run]\n{run}\n[agent]\npython = "shop.py:{agent}"\nfixture = "shop.py:{fixture}"\n{more}\n'
        return make_suite(cases, toml, {"shop.py": SHOP})

    return make


@pytest.fixture
def gate(run_evalkit):
    def run(suite, *options):
        run_evalkit("gate", suite, "--no-report", *options)
        out = suite / ".evalkit/gate"
        traces = evalkit.read_traces(out / "traces.jsonl") if (out / "traces.jsonl").exists() else []
        assert not list(suite.glob("*.db"))
        return json.loads((out / "verdict.json").read_text()), traces

    return run


def codes(verdict):
    return {finding["code"] for finding in verdict["findings"]}


@pytest.mark.parametrize(
    ("agent", "fixture", "isolate"),
    [
        ("answer", "shop", "true"),
        ("answer", "managed", "false"),
        ("async_answer", "shop", "false"),
        ("async_answer", "async_shop", "false"),
        ("async_answer", "async_shop", "true"),
    ],
)
def test_32_conversations_at_once_keep_their_own_rows_and_history(shop, gate, agent, fixture, isolate):
    cases = [
        {
            "id": f"c{n}",
            "turns": [{"input": f"I am {n}", "assert": {"state": {"refunds": []}}}, f"A-{n}"],
            "assert": {"state": {"refunds": [f"A-{n}"]}, "equals": f"Refunded after ['I am {n}']"},
        }
        for n in range(32)
    ]
    verdict, traces = gate(shop(cases, f"isolate = {isolate}", agent, fixture, "draws = 1\nconcurrency = 32"))
    assert (verdict["status"], len(traces), verdict["cost"]["agent_calls"]) == ("pass", 32, 64)
    assert "fixture_not_torn_down" not in codes(verdict)


def test_an_outage_in_mid_conversation_starts_again_with_a_fresh_fixture(shop, gate):
    suite = shop([REFUND])
    (suite / "outage").touch()
    verdict, traces = gate(suite)
    assert (verdict["status"], verdict["cost"]["retried_draws"]) == ("pass", 1)
    assert verdict["cost"]["agent_calls"] == 2 * len(traces) + 2
    assert {trace.output for trace in traces} == {"Refunded after ['A refund, please.']"}


@pytest.mark.parametrize(
    ("fixture", "word", "more"),
    [
        ("shop", "crash", ""),
        ("shop", "hang", "timeout_s = 1"),
        ("async_shop", "hang", "timeout_s = 1\nisolate = false"),
    ],
)
def test_a_fixture_is_torn_down_after_a_crash_or_a_timeout(shop, gate, fixture, word, more):
    verdict, traces = gate(shop([REFUND | {"turns": [ASKS, word, "A-1"]}], more, fixture=fixture))
    assert verdict["status"] != "pass"
    assert all(trace.error and len(trace.turns) == 2 for trace in traces)


@pytest.mark.parametrize("isolate", ["true", "false"])
@pytest.mark.parametrize(("agent", "fixture"), [("answer", "shop"), ("async_answer", "async_shop")])
def test_a_fixture_is_torn_down_at_ctrl_c(shop, agent, fixture, isolate):
    suite = shop([REFUND | {"turns": [ASKS, "hang"]}], f"isolate = {isolate}", agent, fixture)
    with subprocess.Popen([sys.executable, "-m", "evalkit", "gate", suite, "--no-report"]) as run:
        assert eventually((suite / "hanging").exists)
        assert list(suite.glob("*.db"))
        run.send_signal(signal.SIGINT)
    assert not list(suite.glob("*.db"))


def test_the_cap_counts_turns_and_a_resumed_run_keeps_whole_conversations(shop, gate):
    user = '[user]\npython = "shop.py:user"'
    suite = shop([VAGUE], user, run="draws = 3\nconcurrency = 1\nmax_calls = 7")
    verdict, traces = gate(suite)
    assert (verdict["status"], len(traces)) == ("error", 1)
    assert verdict["cost"]["agent_calls"] + verdict["cost"]["user_calls"] == 7
    shop([VAGUE], user, run="draws = 3")
    verdict, _ = gate(suite, "--resume")
    assert (verdict["status"], verdict["cost"]["agent_calls"], verdict["cost"]["user_calls"]) == ("pass", 6, 9)
    assert "resumed" in codes(verdict)


def playing(request):
    if "The chat so far" not in request.text:
        return 1.0
    message = {0: "A refund, please.", 1: "A-1"}.get(request.text.count("\nAgent: "), "")
    return json.dumps({"message": message, "done": not message})


def test_a_model_plays_the_user_through_baseline_gate_noise_and_dry_run(shop, gate, run_evalkit):
    case = VAGUE | {"judges": ["GoalSuccessRate"], "context": {"tier": "goldfinch"}}
    with JudgeServer(playing) as server:
        judge = server.toml(input_usd_per_million=10, output_usd_per_million=0)
        suite = shop([case, REFUND], judge, run="draws = 3")
        planned = run_evalkit("baseline", suite, "--draws", 2, "--dry-run").stdout
        assert "Agent calls: 6 to 10" in planned and "at most 6" in planned and not server.requests
        assert run_evalkit("baseline", suite, "--draws", 3).returncode == 0
        verdict, _ = gate(suite)
        assert (verdict["status"], verdict["cost"]["user_calls"], verdict["cost"]["user_usd"]) == ("pass", 9, 0.027)
        assert "9 simulated user calls (0.0270 USD)" in (suite / ".evalkit/gate/summary.md").read_text()
        assert run_evalkit("noise", suite, "--no-report").returncode == 0
        for request in server.requests:
            assert "goldfinch" not in request.text
            assert ('"name": "refund"' in request.text) == ("The chat so far" not in request.text)

        shop([case, REFUND], f'{judge}[user]\npython = "shop.py:user"')
        verdict, _ = gate(suite)
    assert (verdict["status"], "user_changed" in codes(verdict)) == ("inconclusive", True)


def remembering(prompt, session):
    return {"output": "Which order?", "tool_calls": [], "state": {"refunds": [prompt]}}


def test_a_user_is_stopped_at_max_turns_and_its_last_words_are_heard():
    endless = evalkit.run_gate([VAGUE], remembering, user=lambda case, messages: "A-1", draws=3)
    assert (endless.status, {len(trace.turns) for trace in endless.traces}) == ("pass", {3})
    with JudgeServer(lambda request: '{"message": "A-1", "done": true}') as server:
        user = {"model": "simulated", "base_url": server.url}
        result = evalkit.run_gate([VAGUE | {"input": "Hello"}], remembering, user=user, draws=3)
    assert (result.status, {len(trace.turns) for trace in result.traces}) == ("pass", {2})


@pytest.mark.parametrize("user", [lambda *_: 1 / 0, lambda *_: None, lambda *_: "", lambda *_: {"say": "hi"}, "401"])
def test_a_users_fault_is_missing_evidence(user):
    with JudgeServer(lambda request: http(401)) as server:
        user = user if callable(user) else {"model": "simulated", "base_url": server.url}
        result = evalkit.run_gate([VAGUE], remembering, user=user, draws=3)
    assert result.status == "error"
    assert all(trace.unavailable for trace in result.traces)


def test_a_fixture_given_to_the_python_api_is_torn_down_and_its_fault_is_missing_evidence():
    open_ones = []

    async def fixture(case):
        open_ones.append(case.id)
        await asyncio.sleep(0)
        yield
        open_ones.pop()

    assert evalkit.run_gate([REFUND], remembering, fixture=fixture, draws=3).status == "pass"
    assert evalkit.run_gate([REFUND], remembering, fixture=fixture, draws=3, max_calls=3).status == "error"
    assert open_ones == []
    assert evalkit.run_gate([REFUND], remembering, fixture=lambda case: 1 / 0, draws=3).status == "error"


@pytest.mark.parametrize("repeats", [lambda prompt: [prompt], lambda prompt: [f"Be kind. {prompt}"], lambda _: []])
def test_calls_in_the_history_and_in_earlier_turns_count_neither_again_nor_at_all(repeats):
    def agent(prompt, session):
        asked = [{"role": "user", "content": text} for text in repeats(prompt)]
        look = {"role": "assistant", "tool_calls": [{"id": prompt, "function": {"name": "look", "arguments": "{}"}}]}
        found = {"role": "tool", "tool_call_id": prompt, "content": "ok"}
        return [*session.messages, *asked, look, found, {"role": "assistant", "content": f"Seen {prompt}"}]

    case = {"id": "a", "history": HISTORY, "turns": ["one", "two"], "forbidden_tools": ["refund"]}
    result = evalkit.run_gate([case], agent, draws=3)
    assert result.status == "pass"
    for trace in result.traces:
        assert ([call.name for call in trace.tool_calls], trace.said) == (["look", "look"], ["Seen one", "Seen two"])


def test_a_call_made_before_the_agent_passes_the_message_on_counts():
    def agent(prompt, session):
        said = [{"event": "message", "role": role, "content": prompt} for role in ("user", "assistant")]
        return {"events": [{"event": "tool_call", "name": "refund"}, *said]}

    case = {"id": "a", "history": HISTORY, "input": "Hi", "forbidden_tools": ["refund"]}
    assert evalkit.run_gate([case], agent, draws=3).status == "blocked"


def test_a_recording_is_matched_and_checked_without_its_history(make_suite, gate):
    turns = [("user", ASKS["input"]), ("assistant", "Which order?"), ("user", "A-1"), ("assistant", "Done.")]
    messages = [*HISTORY, *({"role": role, "content": text} for role, text in turns)]
    for kept, status in ((8, "pass"), (6, "error")):
        line = json.dumps({"messages": messages[:kept], "state": {"refunds": ["A-1"]}})
        suite = make_suite([REFUND | {"history": HISTORY}], files={"chats.jsonl": f"{line}\n" * 3})
        assert gate(suite, "--traces", suite / "chats.jsonl")[0]["status"] == status


def test_a_command_is_given_the_messages_the_context_and_the_fixture(make_suite, gate):
    program = """
import json, pathlib, sys
messages, context, fixture = map(json.loads, sys.argv[1:])
pathlib.Path(fixture["path"]).write_text(messages[-1]["content"])
print(json.dumps({"output": {"heard": len(messages), **context}, "retrieved": ["policy"], "mood": "fine"}))
"""
    fixture = """
import pathlib, tempfile, types
def file(case):
    with tempfile.NamedTemporaryFile() as made:
        path = pathlib.Path(made.name)
        yield types.SimpleNamespace(path=path, state=lambda: {"last": path.read_text()})
"""
    case = {"id": "a", "turns": ["one", "two"], "history": HISTORY, "context": {"user": 7}}
    case["assert"] = {"equals": {"user": 7, "heard": 7}, "state": {"last": "two"}}
    command = json.dumps([sys.executable, "bot.py", "{messages}", "{context}", "{fixture}"])
    toml = f'[agent]\ncommand = {command}\nfixture = "files.py:file"'
    verdict, traces = gate(make_suite([case], toml, {"bot.py": program, "files.py": fixture}))
    assert (verdict["status"], traces[0].retrieved, traces[0].unread_keys) == ("pass", ["policy"] * 2, ["mood"])
    assert "reply_keys_unread" in codes(verdict)


def test_a_server_that_remembers_gets_a_fresh_session_after_an_outage():
    sessions = defaultdict(list)

    def respond(request):
        heard = sessions[request.json["session"]]
        heard.append(request.json["say"])
        if len(sessions) == 1 and len(heard) == 2:
            return 503, "busy", {}
        return 200, {"reply": "Which order?", "state": {"refunds": heard[1:]}, "calls": []}, {}

    with serving(respond) as url:
        request = {"say": "{prompt}", "session": "{session_id}"}
        agent = {"http": url, "request": request, "answer": "reply", "tool_calls": "calls"}
        assert evalkit.run_gate([REFUND], agent, draws=3, concurrency=1).status == "pass"
    assert list(sessions.values()) == [[ASKS["input"], "A-1"]] * 4


def test_an_agent_that_cannot_remember_is_refused_before_any_call():
    calls = []
    with serving(lambda request: calls.append(request) or (200, "hi", {})) as url:
        agents = [
            calls.append,
            {"http": url},
            {"http": url, "headers": {"X-Chat": "{messages}"}},
            {"command": ["echo", "--chat={messages}"]},
        ]
        results = [evalkit.run_gate([REFUND], agent) for agent in agents]
    assert not calls
    assert all(result.status == "error" and "cannot remember" in repr(result) for result in results)


def test_each_turn_has_its_own_spans(make_suite, gate):
    agent = """
from opentelemetry import trace
def answer(prompt, session):
    start = trace.get_tracer("shop").start_as_current_span
    with start("agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
        with start("tool", attributes={"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": prompt}):
            return "Done."
"""
    turns = [{"input": name, "expected_trajectory": [name], "trajectory_match": "exact"} for name in ("look", "pay")]
    toml = '[agent]\npython = "bot.py:answer"\n[agent.spans]\nquiet_s = 0.1\nwait_s = 20'
    verdict, traces = gate(make_suite([{"id": "a", "turns": turns, "min_spans": 4}], toml, {"bot.py": agent}))
    assert (verdict["status"], traces[0].span_count) == ("pass", 4)
    assert traces[0].latency_s < 10


def test_tokens_that_only_some_turns_report_limit_those_turns_and_leave_the_total_unknown():
    def agent(prompt, session):
        used = {"event": "model_call", "input_tokens": 3, "output_tokens": 2}
        return "ok" if session.messages else {"events": [used], "output": "ok"}

    limited = {"limits": {"tokens": 5}}
    cases = [{"id": "a", "turns": [{"input": "one"} | limited, "two"]}, {"id": "a", "turns": ["one", "two"]} | limited]
    assert [evalkit.run_gate([case], agent, draws=3).status for case in cases] == ["pass", "error"]
