"""The transcript that every reader writes a draw's events to, and the readers of chat messages and usage."""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec.structs import replace

from evalkit.agents.chat import ChatMessage, Request, ToolOutcome, Unread, message_fields, read_message, unread
from evalkit.agents.plain import plain
from evalkit.agents.values import (
    Json,
    as_amount,
    as_count,
    as_list,
    as_name,
    as_object,
    at,
    first,
    known_sum,
    objects_in,
)
from evalkit.records.errors import InputError
from evalkit.records.trace import Event, Message, Missing, ModelCall, ToolCall, Trace

# Some chat templates put the opening tag in the prompt, so that the reply has only the closing one.
REASONING = re.compile(r"(?:\s*<(think|thinking)>.*?</\1>\s*)+|(?:(?!<think>).)*?\n</think>\n\s*", re.DOTALL)
OPENS_REASONING = re.compile(r"\s*<think(?:ing)?>")
CUT_OFF = "the reply was cut off"

USAGE_KEYS = ("usage", "usage_metadata", "usageMetadata")
INPUT_KEYS = ("input_tokens", "prompt_tokens", "inputTokens", "promptTokens", "promptTokenCount", "prompt_token_count")
OUTPUT_KEYS = (
    *("output_tokens", "completion_tokens", "outputTokens", "completionTokens"),
    *("candidatesTokenCount", "candidates_token_count"),
)
TOTAL_KEYS = ("total_tokens", "totalTokens", "totalTokenCount", "total_token_count")
# Anthropic and Bedrock count these beside the input tokens. The others count cached tokens among them.
CACHE_READ_KEYS = ("cache_read_input_tokens", "cacheReadInputTokens")
CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "cacheWriteInputTokens")
CACHED_KEYS = ("cached_tokens", "cached_input_tokens", "cachedInputTokens", "cachedContentTokenCount", "cache_read")
DETAIL_KEYS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")


class Transcript:
    """The events of one draw as they are read, with each outcome matched to its call."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._steps: dict[Hashable, int] = {}
        self._waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
        self._calls: dict[int, ToolCall] = {}
        self._answered: set[int] = set()
        self._group = 0
        self._continues = False
        # How the turn ends unless the assistant goes on: with an empty reply, or with one that is missing.
        self._ending: Event | None = None
        self._pending_call: int | None = None

    def add(self, message: ChatMessage, group: Hashable = None) -> None:
        """Add a whole message. `group` says which calls were issued together, where the messages do not."""
        self._group += not (self._continues and message.continues)
        self._continues = message.continues
        parts = [part for part in message.parts if not isinstance(part, Unread)]
        for is_text, run in groupby(parts or [""], lambda part: isinstance(part, str)):
            if is_text:
                self._add_words(message, [str(part) for part in run])
                continue
            for part in run:
                if isinstance(part, Request):
                    self.request(part, ("message", self._group) if group is None else group)
                elif isinstance(part, ToolOutcome):
                    self.answer(part)
                    self._group += 1
        if message.role in ("system", "user", "tool"):
            return
        self.skip(message.unread)
        if message.unread and not any(parts):
            self.miss("reply", message.unread[0].reason)
        if message.cut_off:
            self._ending = Missing(part="reply", reason=cut_off_reason(message.cut_off))
            self._pending_call = None

    def _add_words(self, message: ChatMessage, texts: list[str]) -> None:
        if message.role == "assistant":
            if any(texts) or not (message.requests or message.outcomes):
                self.say("".join(texts))
        elif message.role in ("user", "system"):
            self.hear("\n".join(texts), "user" if message.role == "user" else "system")
        elif message.role != "tool" and any(texts):
            self.skip([Unread(f"role {message.role}", may_be_reply=True)])

    def hear(self, text: str | None, role: Literal["user", "system"] = "user") -> None:
        """Add what the agent was told. A message from the user ends the turn before it."""
        if text:
            if role == "user":
                self._end_turn()
            self._events.append(Message(role=role, content=text))

    def say(self, text: str) -> None:
        """Add the assistant's words, without the reasoning that leads them."""
        answer = without_reasoning(text)
        self._ending = self._pending_call = None
        if answer is None:
            self._ending = Missing(part="reply", reason=cut_off_reason("its reasoning never ends"))
        elif answer:
            self._events.append(Message(role="assistant", content=answer))
        else:
            self._ending = Message(role="assistant", content="")

    def use(self, call: ModelCall | None) -> None:
        if call:
            self._events.append(call)

    def miss(self, part: Literal["tool_calls", "reply"], reason: str) -> None:
        missing = Missing(part=part, reason=reason)
        if missing not in self._events[-2:]:
            self._events.append(missing)
        if part == "reply":
            self._ending = self._pending_call = None

    def skip(self, parts: list[Unread]) -> None:
        """Mark the place of what could not be read."""
        for part in parts:
            self.miss("tool_calls", part.reason)
            if part.may_be_reply:
                self.miss("reply", part.reason)

    def request(self, request: Request, group: Hashable, outcome: ToolOutcome | None = None) -> None:
        """Add a call, with its outcome if that is known already. Calls with equal `group` were issued together."""
        step = self._steps.setdefault(group, len(self._steps))
        index = len(self._events)
        for key in {request.id, request.name, None}:
            waiting = self._waiting[key]
            # Ids get reused, and an outcome never belongs to an earlier step's call when a later one fits.
            if waiting and self._calls[waiting[-1]].step != step:
                waiting.clear()
            waiting.append(index)
        self._calls[index] = ToolCall(name=request.name, arguments=request.arguments, step=step)
        self._events.append(self._calls[index])
        self._ending, self._pending_call = None, index
        if outcome:
            self._finish(index, outcome)

    def answer(self, outcome: ToolOutcome) -> None:
        """Give an outcome to the waiting call with its id, or failing that its name. Repeats are ignored."""
        waiting = self._waiting[outcome.id or outcome.name]
        while waiting and waiting[0] in self._answered:
            waiting.popleft()
        if waiting:
            self._finish(waiting.popleft(), outcome)

    def _finish(self, index: int, outcome: ToolOutcome) -> None:
        self._answered.add(index)
        self._events[index] = replace(self._calls[index], result=outcome.result, error=outcome.error)

    def close(self, reply: str) -> None:
        """End with the reply that the source states, whose words may have been added already."""
        last = next((event for event in reversed(self._events) if not isinstance(event, ModelCall)), None)
        if last != Message(role="assistant", content=without_reasoning(reply) or ""):
            self.say(reply)
        elif not isinstance(self._ending, Missing):
            self._ending = None

    def trace(self, **fields: Any) -> Trace:
        """The finished trace, with any further fields."""
        if self._pending_call is not None and self._pending_call not in self._answered:
            self.miss("reply", "the run stopped while it was waiting for a tool")
        self._end_turn()
        heard = (event.content for event in self._events if isinstance(event, Message) and event.role == "user")
        return Trace(events=self._events, **{"prompt": next(heard, None), **fields})

    def _end_turn(self) -> None:
        if self._ending:
            self._events.append(self._ending)
        self._ending = None


class NoReply(InputError):
    """None of the messages is the assistant's."""


def trace_from_messages(messages: Sequence[Any]) -> Trace:
    """Read a conversation as one trace.

    Args:
        messages: Chat messages or Responses items of any provider or framework that evalkit reads, as dicts or as
            their SDK's objects.
    """
    documents = [message_fields(each if isinstance(each, dict) else plain(each)) for each in messages]
    conversation = [(fields, read_message(fields)) for fields in _chunks_joined(documents)]
    if not any(_is_reply(fields, message) for fields, message in conversation):
        raise NoReply("the messages hold no reply from the assistant; record the conversation after the agent ran")
    transcript = Transcript()
    for number, (fields, message) in enumerate(conversation, 1):
        transcript.use(model_call(first(fields, *USAGE_KEYS), fields.get("model")))
        if message and not all(request.name for request in message.requests):
            raise InputError(f"message {number} has a tool call without a name; record the name of each tool")
        if message:
            transcript.add(message)
        elif fields.get("type") is None:
            raise InputError(f'message {number} is not a chat message; write {{"role": ..., "content": ...}}')
        elif fields["type"] == "reasoning" and number == len(conversation):
            transcript.say("")
        else:
            transcript.skip(unread(fields))
    return transcript.trace()


def without_reasoning(text: str) -> str | None:
    """A reply without its leading `<think>` block. None if that block never ends."""
    if "think" not in text:
        return text
    reasoning = REASONING.match(text)
    answer = text[reasoning.end() :] if reasoning else text
    return None if OPENS_REASONING.match(answer) else answer


def cut_off_reason(cause: str) -> str:
    return f"{CUT_OFF} ({cause})"


def is_cut_off(trace: Trace) -> bool:
    """Whether the trace has no `output` because the model did not get to the end of it."""
    reasons = (event.reason for event in trace.events if isinstance(event, Missing))
    return trace.output is None and any(reason.startswith(CUT_OFF) for reason in reasons)


def model_call(usage: Any, model: Any = None) -> ModelCall | None:
    """Any provider's usage, with the cached tokens among the input and the reasoning among the output."""
    counts = as_object(usage)
    if not counts and model is None:
        return None
    read, wrote, total, cache_read, cache_write = (
        as_count(first(counts, *keys))
        for keys in (INPUT_KEYS, OUTPUT_KEYS, TOTAL_KEYS, CACHE_READ_KEYS, CACHE_WRITE_KEYS)
    )
    cached = as_count(first(as_object(first(counts, *DETAIL_KEYS)) | counts, *CACHED_KEYS))
    beside = (cache_read or 0) + (cache_write or 0)
    # LiteLLM repeats Anthropic's cache counts beside a `prompt_tokens` that has them already.
    is_counted = "prompt_tokens" in counts or total == known_sum([read, wrote])
    if read is not None and (beside > read or not is_counted):
        read += beside
    if read is not None and cached and cached > read:
        read += cached
    wrote = known_sum([wrote, as_count(first(counts, "thoughtsTokenCount", "thoughts_token_count"))])
    # xAI and Gemini's other interfaces count the reasoning only in the total.
    if read is not None and total is not None and total > read + (wrote or 0):
        wrote = total - read
    call = ModelCall(
        model=as_name(model),
        input_tokens=read,
        cached_tokens=cache_read if cached is None else cached,
        output_tokens=wrote,
        cost_usd=as_amount(first(counts, "cost_usd", "cost")),
    )
    return None if call == ModelCall() else call


def joined_calls(pieces: list[Json]) -> list[Json]:
    """The calls that OpenAI and LangChain stream in pieces. Some servers give every call one index, or none."""
    calls: list[Json] = []
    latest: dict[str | None, Json] = {}
    for piece in pieces:
        function, index = as_object(piece.get("function")) or piece, as_name(piece.get("index"))
        name, call_id, text = as_name(function.get("name")), piece.get("id"), first(function, "arguments", "args")
        call = latest.get(index)
        if call is None or (name and call["name"] and (call_id != call["id"] if call_id else index is None)):
            call = latest[index] = {"type": "tool_call_chunk", "id": None, "name": None, "arguments": ""}
            calls.append(call)
        call["id"], call["name"] = call["id"] or call_id, call["name"] or name
        if text is not None:
            is_piece = isinstance(text, str) and isinstance(call["arguments"], str)
            call["arguments"] = call["arguments"] + text if is_piece else text
    return calls


def _is_reply(fields: Json, message: ChatMessage | None) -> bool:
    return message is not None and message.role == "assistant" and bool(message.parts or "content" in fields)


def _chunks_joined(documents: list[Json]) -> Iterator[Json]:
    """LangChain's chunks of one message as that message, for an agent that did not add them up."""
    chunks: list[Json] = []
    for fields in [*documents, None]:
        is_chunk = at(fields, "type") == "AIMessageChunk"
        if chunks and not (is_chunk and _goes_on(chunks[-1], as_object(fields))):
            yield chunks[0] if len(chunks) == 1 else _added_up(chunks)
            chunks = []
        if fields is not None and is_chunk:
            chunks.append(fields)
        elif fields is not None:
            yield fields


def _goes_on(chunk: Json, following: Json) -> bool:
    """A provider's id may be on a message's first chunk alone, and the rest then have LangChain's id for the run."""
    ids = {
        name for each in (chunk, following) if (name := as_name(each.get("id"))) and not name.startswith(("lc_", "run"))
    }
    is_empty = not (following.get("content") or following.get("tool_call_chunks") or following.get("tool_calls"))
    return is_empty or (len(ids) < 2 and chunk.get("chunk_position") != "last")


def _added_up(chunks: list[Json]) -> Json:
    contents = [chunk.get("content") for chunk in chunks]
    blocks = [block for content in contents for block in (content if isinstance(content, list) else [content])]
    pieces = [piece for chunk in chunks for piece in objects_in(chunk.get("tool_call_chunks"))]
    whole = [call for chunk in chunks if not chunk.get("tool_call_chunks") for call in as_list(chunk.get("tool_calls"))]
    usages = [as_object(chunk.get("usage_metadata")) for chunk in chunks]
    metadata = [as_object(chunk.get("response_metadata")) for chunk in chunks]
    in_pieces = ("input_json_delta", "function_call", "tool_call_chunk") if pieces else ()
    return {
        "type": "ai",
        "content": [block for block in blocks if at(block, "type") not in in_pieces],
        "tool_call_chunks": whole + joined_calls(pieces),
        "additional_kwargs": {
            key: value for chunk in chunks for key, value in as_object(chunk.get("additional_kwargs")).items()
        },
        "response_metadata": {key: value for each in metadata for key, value in each.items() if value},
        "usage": {
            key: known_sum(as_count(each.get(key)) for each in usages) for key in ("input_tokens", "output_tokens")
        },
    }
