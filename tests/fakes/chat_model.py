"""A simulated model on loopback that speaks OpenAI's chat and Responses APIs and Gemini's.

Whatever the API, the test's `reply(messages)` gets `(role, text)` pairs. It gives text, a list of text and calls, or
an HTTP status. Every reply counts 100 tokens in and 10 out.
"""

import json
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

from tests.fakes.loopback import serving


class Call(NamedTuple):
    name: str
    arguments: dict
    id: str = ""


@contextmanager
def chat_model(reply):
    def respond(request):
        body = request.json
        read, write = next(api for ending, api in APIS.items() if request.path.endswith(ending))
        answer = reply(list(read(body)))
        if isinstance(answer, int):
            return answer, {"error": {"code": answer, "message": "Service Unavailable"}}, {"Retry-After": "0"}
        parts = answer if isinstance(answer, list) else [answer]
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [part._replace(id=part.id or uuid4().hex) for part in parts if isinstance(part, Call)]
        return 200, write(body, text, calls), {"Content-Type": "text/event-stream"} if body.get("stream") else {}

    with serving(respond) as url:
        yield url


def _text(content):
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


def _read_chat(body):
    for message in body["messages"]:
        yield message["role"].replace("developer", "system"), _text(message.get("content"))


def _write_chat(body, text, calls):
    listed = [
        {"index": n, "id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments, id_) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text or None} | ({"tool_calls": listed} if calls else {})
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    head = {"id": uuid4().hex, "created": 1, "model": body["model"]}
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}
    if not body.get("stream"):
        return head | usage | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    chunks = [
        {"choices": [{"index": 0, "delta": message}]},
        {"choices": [choice | {"delta": {}}]},
        {"choices": []} | usage,
    ]
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


def _read_responses(body):
    yield "system", body.get("instructions") or ""
    for item in body["input"]:
        role = item.get("role") or ("tool" if "output" in item else "assistant")
        yield role, _text(item.get("content") or item.get("output"))


def _write_responses(body, text, calls):
    words = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    items = [words] * bool(text) + [
        {"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(arguments)}
        for name, arguments, id_ in calls
    ]
    return {
        "id": uuid4().hex,
        "object": "response",
        "created_at": 1,
        "model": body["model"],
        "status": "completed",
        "output": [item | {"id": uuid4().hex, "status": "completed"} for item in items],
        "usage": {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
    }


def _read_gemini(body):
    yield "system", _text(body.get("systemInstruction", {}).get("parts"))
    for content in body["contents"]:
        results = [part["functionResponse"]["response"] for part in content["parts"] if "functionResponse" in part]
        yield from (("tool", str(result.get("result", result))) for result in results)
        if not results:
            yield content["role"].replace("model", "assistant"), _text(content["parts"])


def _write_gemini(body, text, calls):
    parts = [{"text": text}] * bool(text) + [{"functionCall": {"name": name, "args": args}} for name, args, _ in calls]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "modelVersion": "gemini-2.5-flash",
        "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110},
    }


APIS = {
    "/chat/completions": (_read_chat, _write_chat),
    "/responses": (_read_responses, _write_responses),
    ":generateContent": (_read_gemini, _write_gemini),
}
