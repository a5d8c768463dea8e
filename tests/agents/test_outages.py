"""Real client libraries against a simulated provider on loopback. Those that are not installed are skipped."""

import asyncio
import json
import socket
import struct
import subprocess
import sys
import time
import urllib.request
import zlib
from contextlib import closing

import pytest
from pytest import importorskip

from evalkit.agents.outages import infrastructure_fault, is_outage
from tests.fakes.loopback import serving

ASK = [{"role": "user", "content": "Hello"}]
WAIT_S = 0.3


@pytest.fixture(autouse=True)
def nothing_but_loopback(monkeypatch):
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "OPENAI_AGENTS_DISABLE_TRACING", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def openai_client(url, kind="OpenAI", timeout=WAIT_S):
    return getattr(importorskip("openai"), kind)(base_url=url, api_key="unused", max_retries=0, timeout=timeout)


def openai_chat(url):
    reply = openai_client(url).chat.completions.create(model="m", messages=ASK)
    return reply.choices[0]


def openai_in_one_line(url):
    return openai_client(url).chat.completions.create(model="m", messages=ASK).choices[0].message.content


def openai_stream(url):
    list(openai_client(url).chat.completions.create(model="m", messages=ASK, stream=True))


def openai_responses(url):
    list(openai_client(url).responses.create(model="m", input="Hello", stream=True))


def openai_with_a_deadline(url):
    call = openai_client(url, "AsyncOpenAI", timeout=60).chat.completions.create(model="m", messages=ASK)
    asyncio.run(asyncio.wait_for(call, WAIT_S))


def openai_agents(url):
    agents = importorskip("agents")
    model = agents.OpenAIChatCompletionsModel("m", openai_client(url, "AsyncOpenAI"))
    asyncio.run(agents.Runner.run(agents.Agent(name="a", model=model), "Hello"))


def anthropic_stream(url):
    client = importorskip("anthropic").Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=WAIT_S)
    with client.messages.stream(model="m", max_tokens=9, messages=ASK) as stream:
        stream.until_done()


def aws(service, url):
    config = importorskip("botocore.config").Config(retries={"total_max_attempts": 1}, read_timeout=WAIT_S)
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    return importorskip("boto3").client(service, "us-east-1", endpoint_url=url, config=config, **keys)


def bedrock_stream(url):
    messages = [{"role": "user", "content": [{"text": "Hello"}]}]
    list(aws("bedrock-runtime", url).converse_stream(modelId="m", messages=messages)["stream"])


def gemini_client(url):
    options = {"base_url": url, "timeout": int(WAIT_S * 1000)}
    return importorskip("google.genai").Client(api_key="unused", http_options=options)


def gemini(url):
    with gemini_client(url) as client:
        list(client.models.generate_content_stream(model="m", contents="Hello"))


def gemini_async(url):
    with gemini_client(url) as client:
        asyncio.run(client.aio.models.generate_content(model="m", contents="Hello"))


def litellm(url, messages=ASK):
    settings = {"api_base": url, "api_key": "unused", "timeout": WAIT_S, "max_retries": 0}
    importorskip("litellm").completion("openai/m", messages, **settings)


def langchain_openai(url):
    model = importorskip("langchain_openai").ChatOpenAI
    model(model="m", base_url=url, api_key="unused", max_retries=0, timeout=WAIT_S).invoke("Hello")


def langchain_anthropic(url):
    model = importorskip("langchain_anthropic").ChatAnthropic
    list(model(model="m", base_url=url, api_key="unused", max_retries=0, timeout=WAIT_S).stream("Hello"))


def ollama(url):
    importorskip("ollama").Client(url, timeout=WAIT_S).chat("m", ASK)


def with_httpx(url, body, package="httpx"):
    importorskip(package).post(url, json=body, timeout=WAIT_S).raise_for_status()


def with_httpx2(url, body):
    with_httpx(url, body, "httpx2")


def with_requests(url, body):
    importorskip("requests").post(url, json=body, timeout=WAIT_S).raise_for_status()


def with_urllib(url, body):
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode()), timeout=WAIT_S) as response:
        response.read()


def with_aiohttp(url, body):
    aiohttp = importorskip("aiohttp")

    async def post():
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(WAIT_S), raise_for_status=True)
        async with session, session.post(url, json=body) as response:
            async for _ in response.content:
                pass

    asyncio.run(post())


def error_reply(status, **error):
    return lambda request: (status, {"error": error}, {})


def error_event(data):
    return lambda request: (200, f"event: error\ndata: {json.dumps(data)}\n\n", {"Content-Type": "text/event-stream"})


def aws_error_event(kind):
    """One message of AWS's binary event stream."""
    fields = {b":message-type": b"exception", b":exception-type": kind, b":content-type": b"application/json"}
    head = b"".join(bytes([len(k)]) + k + b"\x07" + struct.pack(">H", len(v)) + v for k, v in fields.items())
    body = b'{"message": "Sorry."}'
    message = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message += struct.pack(">I", zlib.crc32(message)) + head + body
    return lambda request: (200, message + struct.pack(">I", zlib.crc32(message)), {})


def silence(request):
    time.sleep(WAIT_S * 4)
    return 200, "", {}


def cut_body(request):
    return 200, "cut", {"Content-Length": 99}


def fault_of(call, respond):
    """What evalkit makes of the exception. Without `respond`, the port refuses the connection."""
    with serving(respond) as url, closing(socket.socket()) as unused, pytest.raises(Exception) as raised:
        unused.bind(("127.0.0.1", 0))
        call(url if respond else f"http://127.0.0.1:{unused.getsockname()[1]}")
    return infrastructure_fault(raised.value)


SDKS = [openai_chat, openai_stream, openai_agents, anthropic_stream, bedrock_stream, gemini, gemini_async, litellm]
SDKS += [langchain_openai, langchain_anthropic, ollama]
BARE_CLIENTS = [with_httpx, with_httpx2, with_requests, with_urllib, with_aiohttp]
FAILURES = {"503": error_reply(503), "429": error_reply(429), "silence": silence, "cut": cut_body, "refused": None}
OVERLOADED = error_event({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
SERVER_ERROR = error_event({"error": {"type": "server_error", "message": "Sorry."}})
ERROR_IN_A_200 = error_reply(200, code=502, message="Provider returned error")


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("call", SDKS)
def test_a_failed_call_through_an_sdk_is_an_outage(call, failure):
    if (call, failure) == (bedrock_stream, "cut"):
        pytest.skip("boto3 ends a cut stream without raising")
    assert fault_of(call, FAILURES[failure]).retry


@pytest.mark.parametrize("call", SDKS)
def test_a_request_that_the_provider_finds_wrong_is_the_agents_fault(call):
    assert fault_of(call, error_reply(400, message="unknown parameter: timeout")) is None


@pytest.mark.parametrize(
    ("call", "respond"),
    [
        (anthropic_stream, OVERLOADED),
        (anthropic_stream, error_event({"type": "error", "error": {"type": "api_error", "message": "Sorry."}})),
        (langchain_anthropic, OVERLOADED),
        (openai_stream, SERVER_ERROR),
        (openai_responses, SERVER_ERROR),
        (bedrock_stream, aws_error_event(b"throttlingException")),
        (bedrock_stream, aws_error_event(b"modelStreamErrorException")),
        (bedrock_stream, lambda request: (400, {}, {"x-amzn-ErrorType": "ThrottlingException"})),
        (openai_chat, ERROR_IN_A_200),
        (openai_in_one_line, ERROR_IN_A_200),
        (openai_agents, ERROR_IN_A_200),
        (langchain_openai, ERROR_IN_A_200),
        (litellm, ERROR_IN_A_200),
        (openai_with_a_deadline, silence),
    ],
)
def test_an_outage_without_a_failing_status_is_an_outage(call, respond):
    assert fault_of(call, respond).retry


@pytest.mark.parametrize(
    ("call", "message"),
    [(gemini, "API key not valid."), (anthropic_stream, "You have reached your specified API usage limits.")],
)
def test_a_bad_key_or_a_spend_limit_stops_the_run_though_its_status_is_400(call, message):
    assert fault_of(call, error_reply(400, code=400, message=message)).retry is False


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("post", BARE_CLIENTS)
def test_a_bare_clients_failure_is_an_outage_only_if_it_called_a_model(post, failure):
    assert fault_of(lambda url: post(f"{url}/v1/chat/completions", {}), FAILURES[failure]).retry
    assert fault_of(lambda url: post(f"{url}/orders/7", {"model": "T-1000"}), FAILURES[failure]) is None


@pytest.mark.parametrize("post", [with_httpx2, with_requests])
def test_a_gateway_at_any_address_is_known_by_what_it_is_sent(post):
    assert fault_of(lambda url: post(f"{url}/ask", {"model": "m", "messages": ASK}), error_reply(503))


def test_a_bare_client_that_looks_for_the_reply_in_an_error_met_an_outage():
    def ask(url):
        response = importorskip("requests").post(f"{url}/v1/chat/completions", json={})
        return response.json()["choices"]

    assert fault_of(ask, ERROR_IN_A_200)
    assert fault_of(ask, error_reply(200, code=400, message="no such model")) is None


@pytest.mark.parametrize("failure", ["503", "silence", "refused"])
def test_the_agents_own_aws_table_is_not_its_provider(failure):
    assert fault_of(lambda url: aws("dynamodb", url).list_tables(), FAILURES[failure]) is None


def test_a_reply_without_the_tool_call_that_the_agent_expects_is_the_agents_fault():
    reply = {"choices": [{"message": {"role": "assistant", "content": "Hello"}}]}
    assert fault_of(lambda url: openai_chat(url).message.tool_calls[0], lambda request: (200, reply, {})) is None


def test_a_tool_that_fails_under_a_framework_is_the_agents_fault():
    pydantic_ai = importorskip("pydantic_ai")

    def lookup_order() -> str:
        raise ConnectionError("the orders database is down")

    with pytest.raises(ConnectionError) as raised:
        asyncio.run(pydantic_ai.Agent("test", tools=[lookup_order]).run("Hello"))
    assert infrastructure_fault(raised.value) is None


@pytest.mark.parametrize("message", [{"content": object()}, {"content": "Hello", "name": object()}])
def test_a_message_that_cannot_be_written_is_the_agents_fault(message):
    assert fault_of(lambda url: litellm(url, messages=[{"role": "user"} | message]), silence) is None


@pytest.mark.parametrize(
    ("text", "outage"),
    [
        ('{"code": "server_error", "message": "Sorry."}', True),
        ("You have reached your specified API usage limits.", True),
        ("APIConnectionError: Connection error.", True),
        ("503 Server Error: Service Unavailable for url: http://gateway/v1/chat/completions", True),
        ("503 Server Error: Service Unavailable for url: http://orders/7", False),
        ("Server error '503 Service Unavailable' for url 'http://orders/7'", False),
        ("ConnectionError: the orders database is down", False),
        ("An error occurred (ThrottlingException) when calling the ConverseStream operation", True),
        ("An error occurred (ThrottlingException) when calling the GetItem operation", False),
        ("KeyError: 'order'", False),
    ],
)
def test_the_text_of_an_error_follows_the_same_rule(text, outage):
    assert is_outage(text) is outage


def test_a_worker_can_import_the_rule_without_anything_slow():
    script = "import sys, evalkit.agents.outages; print({'asyncio', 'msgspec'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
