"""A simulated model with random replies, in OpenAI's two APIs and Anthropic's, whole and streamed, and its agents.

It asks for the tool that the user's first word names, and then repeats the tool's result with a random tail.
"""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from uuid import uuid4

from tests.fakes.coding_model import stream
from tests.fakes.loopback import serving

TOOLS = """
import json, os
SYSTEM = "You help in a shop.\\nBe brief."
MODEL = "gpt-4o-mini"
DESCRIPTIONS = {"order": "Look up an order.", "stock": "Count the stock."}
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
def order(id): return f"shipped {id}"
def stock(id): return f"plenty {id}"
def run(name, arguments): return globals()[name](**arguments)
def finish(text): return text
"""
_CHAT_TOOLS = """
tools = [{"type": "function", "function": {"name": n, "description": d, "parameters": SCHEMA}}
         for n, d in DESCRIPTIONS.items()]
"""
PLAIN_AGENT = f"""{TOOLS}{_CHAT_TOOLS}
from urllib.request import Request, urlopen
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
HEADERS = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}}
def ask(messages, headers={{}}):
    body = json.dumps({{"model": MODEL, "messages": messages, "tools": tools}}).encode()
    return json.load(urlopen(Request(URL, body, HEADERS | headers)))["choices"][0]["message"]
def agent(prompt, headers={{}}):
    messages = [{{"role": "system", "content": SYSTEM}}, {{"role": "user", "content": prompt}}]
    while (message := ask(messages, headers)).get("tool_calls"):
        messages.append(message)
        for call in message["tool_calls"]:
            result = run(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({{"role": "tool", "tool_call_id": call["id"], "content": result}})
    return finish(message["content"])
"""
SDK_AGENTS = {
    "chat": f"""{TOOLS}{_CHAT_TOOLS}
import openai
client = openai.OpenAI()
def ask(**request):
    if not os.environ["STREAM"]:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={{"include_usage": True}}) as events:
        return events.get_final_completion()
def agent(prompt):
    messages = [{{"role": "system", "content": SYSTEM}}, {{"role": "user", "content": prompt}}]
    while (message := ask(model=MODEL, messages=messages, tools=tools).choices[0].message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = run(call.function.name, json.loads(call.function.arguments))
            messages.append({{"role": "tool", "tool_call_id": call.id, "content": result}})
    return message.content
""",
    "responses": f"""{TOOLS}
import openai
client = openai.AsyncOpenAI()
tools = [{{"type": "function", "name": n, "description": d, "parameters": SCHEMA}} for n, d in DESCRIPTIONS.items()]
async def ask(**request):
    if not os.environ["STREAM"]:
        return await client.responses.create(**request)
    return [event async for event in await client.responses.create(**request, stream=True)][-1].response
async def agent(prompt):
    reply = await ask(model=MODEL, instructions=SYSTEM, input=prompt, tools=tools)
    while calls := [item for item in reply.output if item.type == "function_call"]:
        results = [{{"type": "function_call_output", "call_id": call.call_id,
                    "output": run(call.name, json.loads(call.arguments))}} for call in calls]
        reply = await ask(model=MODEL, previous_response_id=reply.id, input=results, tools=tools)
    return reply.output_text
""",
    "anthropic": f"""{TOOLS}
import anthropic
client = anthropic.Anthropic()
tools = [{{"name": n, "description": d, "input_schema": SCHEMA}} for n, d in DESCRIPTIONS.items()]
def ask(**request):
    if not os.environ["STREAM"]:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()
def agent(prompt):
    messages = [{{"role": "user", "content": prompt}}]
    request = {{"model": "claude-haiku-4-5", "max_tokens": 99, "system": SYSTEM, "tools": tools}}
    while (reply := ask(messages=messages, **request)).stop_reason == "tool_use":
        results = [{{"type": "tool_result", "tool_use_id": block.id, "content": run(block.name, block.input)}}
                   for block in reply.content if block.type == "tool_use"]
        messages += [{{"role": "assistant", "content": reply.content}}, {{"role": "user", "content": results}}]
    return reply.content[0].text
""",
}
NODE_AGENT = """
const tools = ["order", "stock"].map((name) => ({ type: "function", function: { name } }));
const messages = [{ role: "user", content: process.argv[2] }];
for (;;) {
  const reply = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
    body: JSON.stringify({ model: "gpt-4o-mini", messages, tools }),
  });
  const { message } = (await reply.json()).choices[0];
  if (!message.tool_calls) { console.log(message.content); break; }
  messages.push(message);
  for (const call of message.tool_calls) {
    const content = `shipped ${JSON.parse(call.function.arguments).id}`;
    messages.push({ role: "tool", tool_call_id: call.id, content });
  }
}
"""


@contextmanager
def shop_model():
    """Yields the model: its `url`, the `requests` that it has had, and a `fault(request)` that may answer instead."""
    model = SimpleNamespace(requests=[], fault=lambda request: None)

    def respond(request):
        model.requests.append(request)
        if answer := model.fault(request):
            return answer
        body = request.json
        items = body.get("messages") or body["input"]
        last = {"role": "user", "content": items} if isinstance(items, str) else items[-1]
        content = last.get("content") or last["output"]
        if is_blocks := isinstance(content, list):
            content = content[0]["content"]
        tool, _, argument = content.partition(" ")
        asks = last.get("role") == "user" and not is_blocks and tool in ("order", "stock")
        write = {"completions": _chat, "responses": _responses, "messages": _anthropic}[
            request.path.partition("?")[0].rpartition("/")[2]
        ]
        call = (f"call_{uuid4().hex[:24]}", tool, json.dumps({"id": argument})) if asks else None
        whole, events = write(body["model"], "" if asks else f"{content} ({uuid4().hex[:6]})", call)
        return stream(events, named=write is not _chat) if body.get("stream") else (200, whole, {})

    with serving(respond) as model.url:
        yield model


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat(model, text, call):
    head = {"id": uuid4().hex, "created": 1, "model": model}
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}
    message, deltas = {"role": "assistant", "content": text or None}, [{"content": half} for half in _halves(text)]
    if call:
        listed = {"id": call[0], "type": "function", "function": {"name": call[1], "arguments": call[2]}}
        message["tool_calls"] = [listed]
        pieces = [listed | {"function": {"name": call[1], "arguments": ""}}]
        pieces += [{"function": {"arguments": half}} for half in _halves(call[2])]
        deltas = [{"tool_calls": [{"index": 0} | piece]} for piece in pieces]
    end = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in [{"role": "assistant"}, *deltas]]
    chunks += [{"choices": [end | {"delta": {}}]}, {"choices": []} | usage]
    whole = head | usage | {"object": "chat.completion", "choices": [end | {"message": message}]}
    return whole, [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]


def _responses(model, text, call):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    if call:
        item = {"type": "function_call", "call_id": call[0], "name": call[1], "arguments": call[2]}
    whole = {"id": uuid4().hex, "object": "response", "model": model, "status": "completed", "output": [item]}
    whole["usage"] = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    return whole, [
        {"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]


def _anthropic(model, text, call):
    block, start = {"type": "text", "text": text}, {"type": "text", "text": ""}
    deltas = [{"type": "text_delta", "text": half} for half in _halves(text)]
    if call:
        start = {"type": "tool_use", "id": call[0], "name": call[1], "input": {}}
        block = start | {"input": json.loads(call[2])}
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(call[2])]
    stop, usage = {"stop_reason": "tool_use" if call else "end_turn"}, {"input_tokens": 100, "output_tokens": 10}
    head = {"id": uuid4().hex, "type": "message", "role": "assistant", "model": model, "usage": usage}
    return head | stop | {"content": [block]}, [
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]
