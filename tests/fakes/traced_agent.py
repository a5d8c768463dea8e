"""A pydantic-ai agent with the real OpenTelemetry SDK. Its model is simulated: it looks up the order it is asked about.

`python traced_agent.py` answers a prompt on stdin, `python traced_agent.py PORT` serves, and `answer` runs in-process.
"""

import asyncio
import functools
import json
import os
import random
import sys
import threading

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def model_reply(request):
    """For `tests.fakes.loopback.serving`: an OpenAI chat completion."""
    last = request.json["messages"][-1]
    message = {"role": "assistant", "content": last["content"]}
    if last["role"] == "user" and "order" in last["content"]:
        function = {"name": "lookup_order", "arguments": json.dumps({"order_id": last["content"].split()[-1]})}
        message = {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "stub", "choices": [choice], "usage": usage}
    return 200, reply, {}


class Straggling(SpanProcessor):
    """Exports each span by itself, late and out of order, so that roots often overtake their children."""

    def __init__(self, longest_delay_s):
        self.batches = BatchSpanProcessor(OTLPSpanExporter())
        self.longest_delay_s = longest_delay_s

    def on_end(self, span):
        threading.Timer(random.uniform(0, self.longest_delay_s), self.batches.on_end, [span]).start()


def build_agent():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all()
    agent = Agent(OpenAIChatModel("stub", provider=OpenAIProvider(base_url=os.environ["MODEL_URL"], api_key="unused")))

    @agent.tool_plain
    async def lookup_order(order_id: str) -> str:
        await asyncio.sleep(random.uniform(0, 0.2))
        return f"{order_id} has shipped"

    return agent


def export_through(processor):
    provider = TracerProvider()
    provider.add_span_processor(processor)
    trace.set_tracer_provider(provider)


def serve(port, together):
    from aiohttp import web

    agent = build_agent()
    export_through(Straggling(longest_delay_s=1))
    all_in_flight = asyncio.Barrier(together)

    async def chat(request):
        await all_in_flight.wait()
        with trace.get_tracer("server").start_as_current_span("POST /chat", propagate.extract(request.headers)):
            result = await agent.run((await request.json())["prompt"])
        return web.json_response({"reply": result.output})

    app = web.Application()
    app.router.add_post("/chat", chat)
    web.run_app(app, host="127.0.0.1", port=port)


agent_once = functools.cache(build_agent)


async def answer(prompt):
    return (await agent_once().run(prompt)).output


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(int(sys.argv[1]), together=int(os.environ["TOGETHER"]))
    else:
        export_through(BatchSpanProcessor(OTLPSpanExporter()))
        print(asyncio.run(answer(sys.stdin.read())))
