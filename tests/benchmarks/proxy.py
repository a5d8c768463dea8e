"""What the proxy adds to a call, and how large a recording is: `python -m tests.benchmarks.proxy`.

The model is simulated, in a process of its own. It answers after 1 s, or streams 20 pieces over that second.
"""

import asyncio
import json
import os
import random
import socket
import time
from multiprocessing import Process
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from evalkit.agents.session import Session
from evalkit.integrations.proxy.server import Proxy
from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.records.case import Case
from evalkit.running.setup import RunOptions
from tests.fakes.coding_model import stream
from tests.fakes.loopback import serving

CONCURRENCY, ROUNDS, PIECES = 64, 10, 20
WORDS = [word for word in (Path(__file__).parents[2] / "docs/appendix/method.md").read_text().split() if word.isalpha()]
AGENT = """
import json, os, pathlib, random
from urllib.request import urlopen
WORDS = pathlib.Path(__file__).with_name("words.txt").read_text().split()
def words(seed, count): return " ".join(random.Random(seed).choices(WORDS, k=count))
def agent(prompt):
    messages = [{"role": "system", "content": words(0, 1000)}, {"role": "user", "content": prompt}]
    for step in range(10):
        body = json.dumps({"model": "m", "messages": messages, "stream": True}).encode()
        lines = urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read().decode().split("\\n\\n")
        said = "".join(json.loads(line[6:])["choices"][0]["delta"]["content"] for line in lines if line)
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": words(f"{prompt}{step}", 150)}]
    return said
"""


def serve(listener):
    async def answer(request):
        pieces = PIECES if (await request.json())["stream"] else 1
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(pieces):
            await asyncio.sleep(1 / pieces)
            await response.write(b"%f\n" % time.monotonic())
        return response

    app = web.Application()
    app.router.add_post("/chat/completions", answer)
    web.run_app(app, sock=listener, print=None)


async def timings(url, *, streams):
    """In ms: each call's time, and how long each piece took from the model to the caller."""
    body = {"model": "m", "stream": streams, "messages": [{"role": "user", "content": "word " * 2000}]}
    calls, pieces = [], []

    async def caller(client, number):
        await asyncio.sleep(number / CONCURRENCY)
        for _ in range(ROUNDS):
            started = time.monotonic()
            async with client.post(f"{url}/chat/completions", json=body) as reply:
                pieces.extend([(time.monotonic() - float(line)) * 1000 async for line in reply.content])
            calls.append((time.monotonic() - started) * 1000)

    async with aiohttp.ClientSession() as client:
        await asyncio.gather(*(caller(client, number) for number in range(CONCURRENCY)))
    return calls, pieces


def overhead():
    listener = socket.create_server(("127.0.0.1", 0))
    Process(target=serve, args=(listener,), daemon=True).start()
    url, session = f"http://127.0.0.1:{listener.getsockname()[1]}", Session(Case(id="a", prompt="Hello"), 0)
    with Proxy({"OPENAI_BASE_URL": url}) as proxy, proxy.watching(session):
        for streams in (False, True):
            direct = asyncio.run(timings(url, streams=streams))
            used = time.process_time() - time.thread_time()
            through = asyncio.run(timings(session.added_env["OPENAI_BASE_URL"], streams=streams))
            used = (time.process_time() - time.thread_time() - used) * 1000 / (CONCURRENCY * ROUNDS)
            kind = "streamed" if streams else "whole"
            print(f"{kind}: takes {used:.1f} ms of CPU a call, at a load of {os.getloadavg()[0]:.0f}")
            for name, before, after in zip(("a call", "a piece"), direct, through, strict=True):
                slow = quantiles(after, n=10)[-1] - quantiles(before, n=10)[-1]
                print(
                    f"{kind}: adds {median(after) - median(before):.1f} ms to {name}; {slow:.1f} ms at the 90th centile"
                )


def size():
    def respond(request):
        head = {"id": os.urandom(12).hex(), "object": "chat.completion.chunk", "created": int(time.time())}
        deltas = [{"index": 0, "delta": {"content": f" {word}"}} for word in random.choices(WORDS, k=40)]
        return stream([head | {"model": "m", "choices": [delta]} for delta in deltas])

    with serving(respond) as url, TemporaryDirectory() as folder:
        suite, cases = Path(folder), [{"id": str(n), "input": str(n), "assert": {"contains": " "}} for n in range(50)]
        settings = f'[agent]\npython = "bot.py:agent"\nenv = {{ OPENAI_BASE_URL = "{url}" }}\n[agent.proxy]\n'
        files = {"evalkit.toml": settings, "bot.py": AGENT, "words.txt": " ".join(WORDS)}
        for name, text in (files | {"cases.jsonl": "\n".join(map(json.dumps, cases))}).items():
            (suite / name).write_text(text)
        update_baseline(RunOptions(suite=suite))
        print(f"50 cases, 10 draws, 10 streamed calls a draw: {(suite / 'replay.jsonl').stat().st_size / 1e6:.2f} MB")
        started, used = time.monotonic(), time.process_time()
        cost = gate(suite).verdict.cost
        spent = f"{time.monotonic() - started:.1f} s, with {time.process_time() - used:.1f} s of evalkit's own CPU"
        print(f"{cost.replayed_calls} calls replayed and {cost.model_calls} live in {spent}")


if __name__ == "__main__":
    overhead()
    size()
