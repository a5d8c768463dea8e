"""A streamed reply's pieces, put together as the messages that they make up.

It knows the streams of OpenAI's chat and Responses, Anthropic, Gemini, Ollama and the Vercel AI SDK, which Mastra
shares, and it recognises a failure in any of them or in a whole reply.
"""

import re
from typing import Any

from evalkit.agents.chat import CALL_ITEMS, cut_off, read_message, unread
from evalkit.agents.messages import joined_calls, trace_from_messages
from evalkit.agents.outages import is_outage
from evalkit.agents.process import with_tail
from evalkit.agents.values import Json, as_list, as_name, as_object, as_text, at, first, first_object, objects_in
from evalkit.records.base import written
from evalkit.records.trace import Trace

ANTHROPIC_EVENT = re.compile(r"(?:message|content_block)_(?:start|delta|stop)")
VERCEL_EVENT = re.compile(r"text-(?:start|delta|end)|tool-(?:input-|output-|call|result|error).*|(?:start|finish)-step")
# These are common words, so they are Vercel's only in a stream that has the events above.
VERCEL_MARKS = ("start", "finish", "abort", "step-start", "step-finish", "message-metadata")
VERCEL_CALL_KEYS = ("toolName", "input", "args", "output", "result", "error", "errorText")
CHAT_DELTA_KEYS = ("role", "content", "refusal", "tool_calls", "toolCalls", "function_call", "annotations", "channel")
PIECES: Json = {}  # This holds the place, among the blocks, of the calls that are arriving in pieces.
FAILED_STATUSES = ("error", "failed", "401", "408", "429", "500", "502", "503", "504", "529")
DECISION = re.compile(r"(?!.*(?:err|fail|fatal|exception|crash|internal|unavail|time))[a-z _-]+")
FAILURE_TYPES = ("error", "response.failed", "RUN_ERROR")
# An object with an `error` and only these beside it is a failure. With other keys it may be a structured answer.
ENVELOPE_KEY = re.compile(
    r"errors?(?:_?(?:type|code|message|description))?|message|msg|code|details?|status(?:_?code)?|success|ok|type|title"
    r"|(?:.*_|request|trace|session|user)?id|timestamp|path|stack(?:trace)?|retry_?after|jsonrpc|model|provider|created",
    re.IGNORECASE,
)


def failure_in(value: Any, *, is_envelope: bool = False) -> Trace | None:
    """The failed draw that a reply or an event reports. An error that a tool gave along the way is none.

    `is_envelope` says that the value is known to be a wrapping around the answer, and not the answer itself.
    """
    fields = as_object(value)
    choice = first_object(fields.get("choices"))
    from_model = fields.get("type") == "response.failed" or "choices" in fields or fields.get("object") == "response"
    is_bare = all(ENVELOPE_KEY.fullmatch(key) for key, item in fields.items() if item)
    error = first(fields, "error", "errors", "errorMessage")
    status = as_name(first(fields, "status", "statusCode", "status_code", "code"))
    # A status such as "rejected" is the agent's decision, which the error only explains.
    is_bare &= not (DECISION.fullmatch(str(fields.get("status", ""))) and not is_outage(f"{status} {written(error)}"))
    has_failed = status in FAILED_STATUSES or first(fields, "success", "ok") is False
    if choice.get("error") or choice.get("finish_reason") == "error":
        reason = choice.get("error") or error or "finish_reason is error: the provider is unavailable"
    elif fields.get("type") in FAILURE_TYPES or "error" in (fields.get("object"), fields.get("event")):
        reason = at(fields, "response", "error") or fields
    elif error and (from_model or is_envelope or is_bare or (isinstance(error, dict) and is_outage(written(error)))):
        reason = {key: item for key, item in fields.items() if ENVELOPE_KEY.fullmatch(key) and item}
    elif is_bare and has_failed and first(fields, "message", "msg", "detail", "title"):
        reason = fields
    else:
        return None
    text = written(reason)
    unavailable = is_outage(text, of_a_model_call=from_model)
    return Trace(error=with_tail("the reply reported an error", text), unavailable=unavailable)


def is_stream(events: list[Any]) -> bool:
    """Whether any of the events belongs to a stream that we can read."""
    return any(map(_dialect, objects_in(events)))


def trace_from_stream(events: list[Any], *, has_ended: bool = False) -> Trace:
    """The trace of a stream's events. `has_ended` says that the transport marked the end, as `[DONE]` does."""
    if failure := next(filter(None, map(failure_in, events)), None):
        return failure
    trace = trace_from_messages(
        messages_in_stream(events, has_ended=has_ended) or [{"role": "assistant", "content": []}]
    )
    if trace.known_calls or _is_vercel(events):
        return trace
    # A server that runs its tools itself often streams only the words, so that no call in it proves nothing.
    return trace.without_calls("the stream shows only the reply; set [agent] tool_calls or [agent.spans]")


def messages_in_stream(events: list[Any], *, has_ended: bool = False) -> list[Json]:
    """A stream's events put together as whole messages."""
    stream = _Stream(is_vercel=_is_vercel(events))
    for event in events:
        stream.add(event if isinstance(event, dict) else {"type": written(event)[:40], "text": event})
    if stream.is_open and not has_ended:
        stream.about["finish_reason"] = cut_off(stream.about) or "incomplete"
    stream.end_message()
    return stream.documents


def _is_vercel(events: list[Any]) -> bool:
    return any(_dialect(event) == "vercel" for event in objects_in(events))


def _dialect(event: Json) -> str | None:
    kind = as_text(event.get("type")) or ""
    choices = objects_in(event.get("choices"))
    if event.get("object") == "chat.completion.chunk" or any("delta" in choice for choice in choices):
        return "chat"
    if kind.startswith("response."):
        return "responses"
    if ANTHROPIC_EVENT.fullmatch(kind):
        return "anthropic"
    if VERCEL_EVENT.fullmatch(kind) and "role" not in event:
        return "vercel"
    if any(at(candidate, "content", "role") == "model" for candidate in as_list(event.get("candidates"))):
        return "gemini"
    return "ollama" if "done" in event and at(event, "message", "role") else None


class _Stream:
    """The messages so far, and the blocks of the one that is arriving.

    Attributes:
        about: The arriving message's model, usage and finish reason.
        is_open: The stream's protocol marks its end, and that mark has not come.
    """

    def __init__(self, *, is_vercel: bool) -> None:
        self.is_vercel = is_vercel
        self.documents: list[Json] = []
        self.about: Json = {}
        self.is_open = False
        self._blocks: dict[object, Json] = {}
        self._pieces: list[Json] = []

    def add(self, event: Json) -> None:
        dialect = _dialect(event)
        if dialect == "chat" or event.get("choices") == []:
            self._add_chat(event)
        elif dialect == "responses":
            self._add_responses(event)
        elif dialect == "anthropic":
            self._add_anthropic(event)
        elif dialect == "vercel" or (self.is_vercel and event.get("type") in VERCEL_MARKS):
            self._add_vercel(event | as_object(event.get("payload")))
        elif dialect == "ollama":
            self._add_ollama(event)
        elif "candidates" in event or "usageMetadata" in event:
            self._add_gemini(event)
        elif read_message(event):
            self.end_message()
            self.documents.append(event)
        elif unread(event):
            self._add_block(event)

    def end_message(self) -> None:
        calls = iter(joined_calls(self._pieces))
        blocks = [each for block in self._blocks.values() for each in (calls if block is PIECES else [block])]
        if any(block.get("type") in ("message", *CALL_ITEMS) for block in blocks):
            # These are Responses items, each a message of its own.
            self.documents += [{"type": "usage", **self.about}, *({"type": "event"} | block for block in blocks)]
            if reason := cut_off(self.about):
                self.documents.append({"role": "assistant", "content": [], "finish_reason": reason})
        elif blocks or self.about:
            self.documents.append({"role": "assistant", "content": blocks, **self.about})
        self._blocks, self._pieces, self.about = {}, [], {}

    def _add_block(self, block: Json) -> None:
        self._blocks[object()] = block

    def _add_text(self, content: Any) -> None:
        if content:
            for block in objects_in(content) or [{"type": "text", "text": content}]:
                self._add_block(block)

    def _extend(self, key: object, field: str, piece: Any, start: Json) -> None:
        block = self._blocks.setdefault(key, start)
        block[field] = (as_text(block.get(field)) or "") + (as_text(piece) or "")

    def _note(self, **about: Any) -> None:
        self.about |= {name: value for name, value in about.items() if value}

    def _add_chat(self, event: Json) -> None:
        choice = next((choice for choice in objects_in(event.get("choices")) if not choice.get("index")), {})
        delta = as_object(choice.get("delta"))
        pieces = objects_in(first(delta, "tool_calls", "toolCalls"))
        pieces += [{"index": 0, "function": call} for call in objects_in([delta.get("function_call")])]
        words = delta.get("content") or delta.get("refusal")
        if delta.get("role") == "tool" or (self.about.get("finish_reason") and (words or pieces)):
            self.end_message()
        if delta.get("role") == "tool":
            self.documents.append(delta)
            return
        self._add_text(words)
        if pieces:
            self._pieces += pieces
            self._blocks.setdefault("pieces", PIECES)
        rest = {key: value for key, value in delta.items() if key not in CHAT_DELTA_KEYS}
        if unread(rest):
            self._add_block(rest)
        self._note(model=event.get("model"), usage=event.get("usage"), finish_reason=choice.get("finish_reason"))
        if "finish_reason" in choice or (choice and "object" in event):
            self.is_open = not self.about.get("finish_reason")

    def _add_responses(self, event: Json) -> None:
        kind, key = event["type"].removeprefix("response."), as_name(event.get("output_index"))
        response = as_object(event.get("response"))
        if kind == "created":
            self.end_message()
        self.is_open = kind not in ("completed", "incomplete")
        if kind in ("output_item.added", "output_item.done"):
            self._blocks[key] = as_object(event.get("item")) | ({"status": None} if kind.endswith("added") else {})
        elif kind in ("output_text.delta", "refusal.delta"):
            self._extend(key, "content", event.get("delta"), {"type": "message", "role": "assistant"})
        elif kind == "function_call_arguments.delta":
            self._extend(key, "arguments", event.get("delta"), {"type": "tool_call_chunk"})
        elif not self.is_open:
            self._blocks = dict(enumerate(map(dict, objects_in(response.get("output"))))) or self._blocks
            self._note(model=response.get("model"), usage=response.get("usage"), finish_reason=kind)

    def _add_anthropic(self, event: Json) -> None:
        kind, key, delta = event["type"], as_name(event.get("index")), as_object(event.get("delta"))
        self.is_open = kind != "message_stop" and not delta.get("stop_reason")
        if kind == "message_start":
            self.end_message()
            self._note(model=at(event, "message", "model"), usage=at(event, "message", "usage"))
        elif kind == "content_block_start":
            self._blocks[key] = dict(as_object(event.get("content_block")))
        elif kind == "message_delta":
            counts = {name: count for name, count in as_object(event.get("usage")).items() if count is not None}
            self._note(usage=as_object(self.about.get("usage")) | counts, finish_reason=delta.get("stop_reason"))
        elif "text" in delta:
            self._extend(key, "text", delta["text"], {"type": "text"})
        elif "partial_json" in delta:
            self._extend(key, "input", delta["partial_json"], {"type": "tool_call_chunk"})
        elif delta.get("type") != "signature_delta" and unread(delta):
            self._add_block(delta)

    def _add_vercel(self, event: Json) -> None:
        kind, key = event["type"], as_name(first(event, "toolCallId", "id"))
        if kind != "message-metadata":
            self.is_open = kind != "finish"
        if kind == "abort":
            self._note(status="aborted")
        elif kind == "text-delta":
            self._add_text(first(event, "delta", "textDelta", "text"))
        elif kind in ("start-step", "step-start"):
            self._add_block({"type": "step-start"})
        elif kind == "finish":
            reason = event.get("finishReason") or at(event, "stepResult", "reason")
            self._note(finish_reason=reason, usage=first(event, "totalUsage", "usage"))
        elif kind in ("finish-step", "step-finish"):
            self.about["finish_reason"] = event.get("finishReason")
        elif kind.startswith("tool-"):
            call = self._blocks.setdefault(("tool", key), {"type": "dynamic-tool", "toolCallId": key})
            call |= {name: event[name] for name in VERCEL_CALL_KEYS if name in event}
            if kind in ("tool-result", "tool-error") or kind.startswith("tool-output-"):
                call |= {"state": "result", "isError": event.get("isError") or kind.endswith(("error", "denied"))}

    def _add_gemini(self, event: Json) -> None:
        candidate = first_object(event.get("candidates"))
        parts = objects_in(at(candidate, "content", "parts"))
        if parts and self.about.get("finish_reason"):
            self.end_message()
        self._add_text(parts)
        reason, usage = (
            first(candidate, "finishReason", "finish_reason"),
            first(event, "usageMetadata", "usage_metadata"),
        )
        self._note(model=event.get("modelVersion"), usage=usage, finish_reason=reason)
        self.is_open = not self.about.get("finish_reason")

    def _add_ollama(self, event: Json) -> None:
        usage = {"input_tokens": event.get("prompt_eval_count"), "output_tokens": event.get("eval_count")}
        reason = (event.get("done_reason") or "stop") if event["done"] else None
        choice = {"delta": event["message"], "finish_reason": reason}
        self._add_chat({"choices": [choice], "model": event.get("model"), "usage": reason and usage})
