"""A simulated judge on loopback. It speaks OpenAI's, Anthropic's and Bedrock's formats, and fails on request."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass

from aiohttp import web

GARBAGE = "I would rather talk about the weather."


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float

    @property
    def text(self):
        """The instructions and the transcript together, in whichever format they came."""
        parts = [self.body.get("system", ""), *(message["content"] for message in self.body["messages"])]
        return "\n".join(part if isinstance(part, str) else part[0]["text"] for part in parts)


@dataclass
class Said:
    """A reply spelt out."""

    text: str | None
    stop: str | None = None
    input_tokens: int | None = 300
    refusal: str | None = None
    reasoning_tokens: int = 0  # counted in the total alone, as Gemini and xAI do


def http(status, body="", **headers):
    return web.Response(status=status, text=body, headers={key.replace("_", "-"): headers[key] for key in headers})


class JudgeServer:
    """`answer(request)` gives a score, a reply's text, a `Said` or an `http` response. Use it in a `with`."""

    def __init__(self, answer=lambda request: 1.0, *, latency_s=0.0, fail_rate=0.0, garbage_rate=0.0, capacity=None):
        self.answer = answer
        self.latency_s, self.fail_rate, self.garbage_rate, self.capacity = latency_s, fail_rate, garbage_rate, capacity
        self.requests = []
        self.counts = Counter()
        self.in_flight = self.peak = 0
        self._random = random.Random(0)

    def toml(self, **settings):
        lines = {"model": "simulated", "base_url": f"{self.url}/v1", "simulated": True} | settings
        return "[judge]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, incoming):
        headers = {name.lower(): value for name, value in incoming.headers.items()}
        request = Request(incoming.path_qs, headers, await incoming.json(), time.monotonic())
        self.requests.append(request)
        if self.capacity and self.in_flight >= self.capacity:
            self.counts["throttled"] += 1
            return http(429, "slow down", Retry_After="1")
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await asyncio.sleep(self.latency_s)
        finally:
            self.in_flight -= 1
        if self._random.random() < self.fail_rate:
            self.counts["failed"] += 1
            return http(500, "out of order")
        if self._random.random() < self.garbage_rate:
            self.counts["garbage"] += 1
            return _reply(incoming.path, GARBAGE)
        return _reply(incoming.path, self.answer(request))


def _reply(path, answer):
    if isinstance(answer, web.Response):
        return answer
    if isinstance(answer, int | float):
        answer = json.dumps({"reason": f"It earns {answer}.", "score": answer})
    said = answer if isinstance(answer, Said) else Said(answer)
    if path.endswith("/converse"):
        message = {"role": "assistant", "content": [{"text": said.text}]}
        usage = {"inputTokens": said.input_tokens, "outputTokens": 20, "totalTokens": said.input_tokens + 20}
        return web.json_response(
            {"output": {"message": message}, "stopReason": said.stop or "end_turn", "usage": usage}
        )
    if path.endswith("/messages"):
        content = [{"type": "thinking", "thinking": '{"score": 0}'}, {"type": "text", "text": said.text}]
        usage = {"input_tokens": said.input_tokens - 100, "cache_read_input_tokens": 100, "output_tokens": 20}
        return web.json_response({"content": content, "stop_reason": said.stop or "end_turn", "usage": usage})
    choice = {"message": {"content": said.text, "refusal": said.refusal}, "finish_reason": said.stop or "stop"}
    usage = said.input_tokens and {"prompt_tokens": said.input_tokens, "completion_tokens": 20}
    usage = usage and usage | {"total_tokens": said.input_tokens + 20 + said.reasoning_tokens}
    return web.json_response({"model": "simulated-2", "choices": [choice], "usage": usage})
