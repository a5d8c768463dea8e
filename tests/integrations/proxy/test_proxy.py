import json
import shutil
import sys
import threading
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from evalkit.agents import calls
from evalkit.integrations.proxy.server import Proxy
from evalkit.integrations.proxy.upstreams import PROVIDERS
from evalkit.pipeline.gate import gate
from tests.conftest import missing
from tests.fakes.loopback import serving
from tests.fakes.shop_model import NODE_AGENT, PLAIN_AGENT, SDK_AGENTS

ONCE = "[run]\ndraws = 1\n"
SWALLOWS = """
real = agent
def agent(prompt):
    try: return real(prompt)
    except Exception: return "Sorry."
"""
HANGS = """
import time
real = agent
def agent(prompt):
    while True:
        try: return real(prompt)
        except Exception: time.sleep(0.1)
"""
SERVER = """
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        answer = agent(prompt, {name: self.headers[name] for name in sys.argv[2:]})
        self.send_response(200); self.end_headers(); self.wfile.write(answer.encode())
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.fixture(autouse=True)
def _few_tries(monkeypatch):
    monkeypatch.setattr(calls, "TRIES", 2)
    monkeypatch.setattr(calls, "FIRST_WAIT_S", 0.001)


def codes(result):
    return {finding.code for finding in result.verdict.findings}


def assert_each_draw_has_its_own_calls(result):
    assert result.status == "pass", result
    for trace in result.traces:
        tool, _, number = trace.case_id.partition("-")
        [call] = trace.tool_calls
        assert (call.name, call.arguments, call.result.split()[1]) == (tool, {"id": f"A{number}"}, f"A{number}")
        assert (trace.input_tokens, trace.output_tokens) == (200, 20)
        assert trace.cost_usd > 0


@pytest.mark.parametrize("streams", ["", "yes"])
@pytest.mark.parametrize("api", SDK_AGENTS)
def test_a_real_sdk_gives_calls_results_tokens_and_dollars(shop, model, monkeypatch, api, streams):
    monkeypatch.setenv("STREAM", streams)
    result = gate(shop(SDK_AGENTS[api], count=2, toml=ONCE + "concurrency = 1"))
    assert_each_draw_has_its_own_calls(result)
    assert result.verdict.cost.model_calls == len(model.requests) == 4
    assert all(model.key in str(request.headers) for request in model.requests)


def test_draws_that_overlap_keep_their_own_calls(shop, model):
    model.fault = lambda request: time.sleep(0.1)
    assert_each_draw_has_its_own_calls(gate(shop(count=20, toml=ONCE)))


def test_a_node_agent(shop):
    if not shutil.which("node"):
        missing("no node on PATH")
    command = 'command = ["node", "bot.mjs", "{prompt}"]'
    assert_each_draw_has_its_own_calls(gate(shop(agent=command, toml=ONCE, files={"bot.mjs": NODE_AGENT})))


def served(*headers):
    return f'http = "http://127.0.0.1:{{port}}"\nserve = {json.dumps([sys.executable, "bot.py", "{port}", *headers])}'


@pytest.mark.parametrize("header", ["X-Session-Id", "traceparent", "baggage"])
def test_a_served_agent_is_tied_by_a_header(shop, header):
    assert_each_draw_has_its_own_calls(gate(shop(PLAIN_AGENT + SERVER, agent=served(header), toml=ONCE)))


@pytest.mark.parametrize("is_served", [True, False])
def test_calls_that_name_no_draw_are_not_guessed_at(shop, is_served):
    agent = served() if is_served else 'python = "bot.py:agent"\nisolate = false'
    result = gate(shop(PLAIN_AGENT + SERVER * is_served, agent=agent, toml=ONCE))
    assert (result.status, "proxy_calls_untied" in codes(result)) == ("error", True)
    assert {(trace.tool_calls, trace.input_tokens) for trace in result.traces} == {(None, None)}


def test_an_agent_that_goes_round_the_proxy_is_told_so(shop, model):
    result = gate(shop(PLAIN_AGENT.replace('os.environ["OPENAI_BASE_URL"]', repr(model.url)), toml=ONCE))
    assert "proxy_unused" in codes(result)
    assert {trace.tool_calls for trace in result.traces} == {None}


def test_a_call_with_no_tools_on_offer_does_not_prove_that_none_was_used(shop):
    code = PLAIN_AGENT + "tools = []\ndef agent(prompt): ask([{'role': 'user', 'content': 'classify'}]); return 'Done'"
    [trace] = gate(shop(code, count=1, toml=ONCE)).traces
    assert (trace.tool_calls, trace.said, trace.input_tokens) == (None, ["Done"], 100)


def test_the_answer_is_the_agents_and_never_the_models(shop):
    assert gate(shop(PLAIN_AGENT.replace("return text", "return ''"), count=1, toml=ONCE)).status == "blocked"


@pytest.mark.parametrize("ending", ["", SWALLOWS, HANGS], ids=["raises", "swallows", "hangs"])
@pytest.mark.parametrize(
    "fault", [(503, "busy", {}), (200, {"error": {"code": 502, "message": "Bad gateway"}}, {})], ids=["503", "200"]
)
def test_an_outage_is_never_the_agents_fault(shop, model, ending, fault):
    model.fault = lambda request: fault
    result = gate(shop(PLAIN_AGENT + ending, count=1, agent='python = "bot.py:agent"\ntimeout_s = 1', toml=ONCE))
    assert result.status == "error"
    assert [trace.unavailable for trace in result.traces] == [True]


def test_a_silent_provider_is_an_outage(shop, model):
    model.fault = lambda request: time.sleep(2)
    result = gate(shop(count=1, agent='python = "bot.py:agent"\ntimeout_s = 1.5', toml=ONCE))
    assert [trace.unavailable for trace in result.traces] == [True]


def test_a_fault_that_the_agent_got_past_is_no_outage(shop, model):
    model.fault = lambda request: (429, "slow down", {}) if len(model.requests) == 1 else None
    result = gate(shop(PLAIN_AGENT + HANGS, count=1, toml=ONCE))
    assert_each_draw_has_its_own_calls(result)
    assert result.verdict.cost.retried_draws == 0


def test_a_request_that_the_provider_rejects_is_the_agents_fault(shop, model):
    model.fault = lambda request: (400, {"error": {"message": "unknown parameter"}}, {})
    assert gate(shop(PLAIN_AGENT + SWALLOWS, count=1, toml=ONCE)).status == "blocked"


def test_an_address_in_a_dotenv_file_stays_the_upstream(shop, model, monkeypatch):
    monkeypatch.setattr("evalkit.integrations.proxy.upstreams.PROVIDERS", [PROVIDERS[0]._replace(url=model.url)])
    monkeypatch.delenv("OPENAI_BASE_URL")
    gate(shop(count=1, toml=ONCE, files={".env": f"OPENAI_BASE_URL={model.url}/gateway\n"}))
    assert {request.path for request in model.requests} == {"/gateway/chat/completions"}


def test_an_agent_that_evalkit_does_not_start_is_refused(shop, model):
    assert "[agent.proxy]" in gate(shop(agent=f'http = "{model.url}"')).verdict.reasons[0]


def proxy_to(url):
    return Proxy({provider.variables[0]: url for provider in PROVIDERS})


def test_anything_else_passes_through_untouched():
    def respond(request):
        return 418, b"\xff\x00" + request.path.encode(), {"X-Echo": request.headers["X-Mine"]}

    with serving(respond) as url, proxy_to(f"{url}/v1?version=2") as proxy, pytest.raises(HTTPError) as reply:
        urlopen(Request(proxy.env()["OPENAI_BASE_URL"] + "/files/a%2Fb?limit=1", headers={"X-Mine": "yes"}))
    assert (reply.value.code, reply.value.headers["X-Echo"]) == (418, "yes")
    assert reply.value.read() == b"\xff\x00/v1/files/a%2Fb?version=2&limit=1"


def test_only_its_own_addresses_are_forwarded(model):
    with proxy_to(model.url) as proxy:
        base = proxy.env()["OPENAI_BASE_URL"]
        root, token, lane, variable = base.rsplit("/", 3)
        for url in (root, f"{root}/v1/models", f"{root}/x/{lane}/{variable}/models", f"{root}/{token}/{lane}/PATH/x"):
            with pytest.raises(HTTPError, match="404"):
                urlopen(url)
    assert model.requests == []


def test_a_stream_is_passed_on_before_it_ends():
    first_was_read = threading.Event()

    def respond(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n")
        return 200, str(first_was_read.wait(10)), {}

    with serving(respond) as url, proxy_to(url) as proxy:
        reply = urlopen(proxy.env()["OPENAI_BASE_URL"] + "/chat/completions", b"{}")
        assert reply.readline() == b"data: 1\n"
        first_was_read.set()
        assert reply.read().endswith(b"True")


def test_it_forwards_through_the_environments_proxy(monkeypatch):
    seen = []

    def respond(request):
        seen.append(request.path)
        return 403, "", {}

    monkeypatch.setattr("tests.fakes.loopback.Handler.do_CONNECT", lambda self: self.do_POST(), raising=False)
    with serving(respond) as url:
        for name, value in (("https_proxy", url), ("no_proxy", "other.invalid")):
            monkeypatch.setenv(name, value)
        with proxy_to("https://model.invalid") as proxy, pytest.raises(HTTPError, match="502"):
            urlopen(proxy.env()["OPENAI_BASE_URL"] + "/chat/completions", b"{}")
    assert seen == ["model.invalid:443"]
    assert proxy.env()["NO_PROXY"].endswith("127.0.0.1")
