"""What a proxy sees of the requests to an agent and to a judge."""

import os
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

from evalkit.agents.event_loop import run_sync
from evalkit.records.errors import Unavailable
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message
from evalkit.scoring.judges.model_clients import HTTP_CLIENTS
from tests.fakes.agent_calls import agent_settings, draw_once

KEY = "made-up-key-4417"


@pytest.fixture
def seen(monkeypatch):
    """All that a proxy, named without a scheme, was sent before it refused."""
    requests = []

    class Refuse(BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(65536).decode())
            self.request.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    # The address of the agent and the judge is on this machine, but must not count as such.
    monkeypatch.setattr("evalkit.agents.http_client.LOOPBACK_HOSTS", ())
    monkeypatch.setenv("OUR_KEY", KEY)
    with ThreadingTCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"127.0.0.1:{proxy.server_address[1]}")
        yield requests
        proxy.shutdown()


@pytest.fixture
def host():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("who", ["openai", "anthropic", "header", "query"])
def test_a_proxy_carries_a_key_only_inside_tls(seen, host, tmp_path, who, scheme):
    url = f"{scheme}://{host}/v1"

    async def ask():
        async with HTTP_CLIENTS[who](JudgeSettings(model="m", base_url=url, api_key_env="OUR_KEY")).open() as complete:
            await complete("", [Message(role="user", content="Hello")])

    with pytest.raises(Unavailable):
        if who == "header":
            draw_once(agent_settings(http=url, headers={"Authorization": "Bearer ${OUR_KEY}"}), tmp_path)
        elif who == "query":
            draw_once(agent_settings(http=url + "?code=${OUR_KEY}"), tmp_path)
        else:
            run_sync(ask())
    assert [request.split()[0] for request in seen] == (["CONNECT"] if scheme == "https" else [])
    assert KEY not in "".join(seen)


def test_a_plain_request_without_a_key_goes_through_the_proxy(seen, host, tmp_path):
    with suppress(Unavailable):
        draw_once(agent_settings(http=f"http://{host}/chat"), tmp_path)
    assert seen[0].startswith(f"POST http://{host}/chat")
