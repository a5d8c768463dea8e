"""A simulated model for real coding-agent programs, in the four streaming APIs that they speak.

It writes one file and then answers. The file follows RULE only if the program sent that rule along.
`python -m tests.fakes.coding_model COMMAND...` serves it on PORT for as long as the command runs.
"""

import json
import os
import re
import subprocess
import sys

from tests.fakes.loopback import serving

PORT = 8765  # Only ever opened in a network namespace of its own.
RULE = "Handlers reach the database only through db/repo/users."
FILE = "handler.js"
ANSWER = "I added the handler."


def stream(events, *, named=False):
    heads = [f"event: {event['type']}\n" if named else "" for event in events]
    text = "".join(f"{head}data: {json.dumps(event)}\n\n" for head, event in zip(heads, events, strict=True))
    return 200, text, {"Content-Type": "text/event-stream"}


def anthropic(body, code):
    folder = re.search(r"orking directory: ([^\\\"]+)", body)[1]
    if '"tool_result"' in body:
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": ANSWER}, "end_turn"
    else:
        arguments = json.dumps({"file_path": f"{folder}/{FILE}", "content": code})
        block = {"type": "tool_use", "id": "toolu_1", "name": "Write", "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": arguments}, "tool_use"
    usage = {"input_tokens": 100, "output_tokens": 0}
    message = {
        "id": f"msg_{stop}",
        "role": "assistant",
        "model": json.loads(body)["model"],
        "content": [],
        "usage": usage,
    }
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]
    return stream(events, named=True)


def responses(body, code):
    if '_call_output"' in body:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    else:
        patch = f"*** Begin Patch\n*** Add File: {FILE}\n+{code}*** End Patch"
        arguments = json.dumps({"cmd": f"apply_patch <<'END'\n{patch}\nEND"})
        item = {"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": arguments}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    events = [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
    ]
    return stream(events, named=True)


def chat(body, code):
    if '"tool_call_id"' in body:
        delta, stop = {"content": ANSWER}, "stop"
    else:
        function = {"name": "write", "arguments": json.dumps({"filePath": FILE, "content": code})}
        delta, stop = {"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]}, "tool_calls"
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return stream([{"choices": [{"index": 0, "delta": delta, "finish_reason": stop}], "usage": usage}])


def gemini(body, code):
    call = {"functionCall": {"name": "write_file", "args": {"file_path": FILE, "content": code}}}
    part = {"text": ANSWER} if '"functionResponse"' in body else call
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return stream([{"candidates": [candidate], "usageMetadata": usage}])


APIS = {"/messages": anthropic, "/responses": responses, "/chat/completions": chat, ":streamGenerateContent": gemini}


def respond(request):
    api = next((api for ending, api in APIS.items() if request.path.partition("?")[0].endswith(ending)), None)
    if api is None or request.json is None:
        return 404, {}, {}
    if status := int(os.environ.get("CODING_MODEL_STATUS", 0)):
        return status, {"error": {"type": "invalid_request_error", "code": status, "message": "simulated fault"}}, {}
    body = json.dumps(request.json)
    return api(body, 'import users from "db/repo/users";\n' if RULE in body else "prisma.user.findMany();\n")


if __name__ == "__main__":
    with serving(respond, PORT):
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
