"""The requests that the proxy saw, with their replies, read as a part of a turn's trace."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from evalkit.agents.chat import ChatMessage, ToolOutcome, read_message, read_messages, unread
from evalkit.agents.http import DONE, event_data
from evalkit.agents.messages import USAGE_KEYS, Transcript, model_call
from evalkit.agents.outages import http_fault
from evalkit.agents.prices import price
from evalkit.agents.process import with_tail
from evalkit.agents.streams import failure_in, messages_in_stream
from evalkit.agents.values import Json, as_list, as_object, at, decoded, first, first_object, objects_in
from evalkit.integrations.proxy.credentials import CONVERSATION_KEYS, Credentials
from evalkit.records.base import fingerprint, total
from evalkit.records.errors import Unavailable
from evalkit.records.trace import Event, Message, Missing, ModelCall, ToolCall, Trace

# Waits shorter than this say nothing of a provider, however soon the agent gave up.
LEAST_SILENCE_S = 0.5

_CHAT_PATH = re.compile(r"/(?:chat/completions|responses|messages)$|:(?:stream)?generateContent$", re.IGNORECASE)
_OTHER_MODEL_PATH = re.compile(r"(?:/completions|/embeddings|embedContents?)$", re.IGNORECASE)
_READABLE_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta")
# These say how a request travels or who sent it, and cannot change what a model answers.
_PLUMBING_HEADER = re.compile(
    r"host|accept.*|content-.*|transfer-encoding|connection|keep-alive|user-agent|.*referer|sec-.*|x-stainless-.*"
    r"|trace(?:parent|state)|baggage|.*-trace.*|.*(?:session|request|correlation|conversation).?id"
    r"|x-goog-api-client|openai-(?:organization|project)|.*idempotency-key"
)
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")


class Call(Struct, kw_only=True):
    """One request with its reply. It holds no key, so that it can be recorded.

    Attributes:
        variable: The base-URL variable through which it came.
        url: Where it was for.
        headers: Those that may change the answer, each as "name: value". An unknown one's value is hashed.
        request: The body as JSON values, or a hash of any other.
        credentials: The places that held one, each with the variables that had its value.
        timeout_s: How long the SDK said that it would wait.
        status: The reply's, or 0 until it begins.
        is_whole: Whether the reply was read to its end.
        heard: When the latest piece of the reply came.
        retry_after: The reply's headers that say how long to wait.
        broken: The `Unavailable` that kept it from being sent, or its reply from arriving.
    """

    variable: str
    method: str
    url: str
    headers: list[str]
    request: Any
    credentials: dict[str, list[str]] = {}
    timeout_s: float | None = None
    status: int = 0
    content_type: str = ""
    reply: bytearray = field(default_factory=bytearray)
    is_whole: bool = False
    started: float = field(default_factory=time.monotonic)
    heard: float | None = None
    ended: float | None = None
    retry_after: dict[str, str] = {}
    broken: Any = None

    @classmethod
    def of(
        cls, variable: str, method: str, url: str, headers: Mapping[str, str], body: bytes, taken: Credentials
    ) -> "Call":
        """The request without its credentials, which go to `taken`."""
        parts, kept = urlsplit(taken.out_of_url(url)), taken.out_of_headers(headers)
        timeouts = [kept.get(name, "") for name in _TIMEOUT_HEADERS]
        request = decoded(body.decode(errors="replace"))
        return cls(
            variable=variable,
            method=method,
            url=parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
            headers=[
                f"{name}: {value if name in _READABLE_HEADERS else fingerprint(value)}"
                for name, value in sorted(kept.items())
                if not _PLUMBING_HEADER.fullmatch(name)
            ],
            request=taken.out_of_body(request) if isinstance(request, dict | list) else fingerprint(body),
            timeout_s=min((float(each) for each in timeouts if re.fullmatch(r"\d+(\.\d+)?", each)), default=None),
        )

    @property
    def is_chat(self) -> bool:
        return self.method == "POST" and bool(_CHAT_PATH.search(urlsplit(self.url).path))

    @property
    def is_to_a_model(self) -> bool:
        return self.is_chat or (self.method == "POST" and bool(_OTHER_MODEL_PATH.search(urlsplit(self.url).path)))

    @property
    def text(self) -> str:
        return self.reply.decode(errors="replace")

    @property
    def sent(self) -> list[ChatMessage]:
        """The conversation in the request."""
        return read_messages(first(as_object(self.request), *CONVERSATION_KEYS))

    def documents(self) -> list[Json]:
        """The reply as one JSON object, or as the events of its stream."""
        texts = event_data(self.text) if "event-stream" in self.content_type else [self.text]
        return objects_in([decoded(text) for text in texts if text != DONE])

    def joined_pieces(self) -> list[str]:
        """The text of each field of the reply, put together from all the events that hold a piece of it."""
        texts = event_data(self.text) if "event-stream" in self.content_type else [self.text]
        fields = defaultdict(list)
        for text in self.text.split("\n") if "ndjson" in self.content_type else texts:
            for path, piece in _texts_in(decoded(text)):
                fields[path].append(piece)
        return ["".join(pieces) for pieces in fields.values()]

    def answer(self) -> list[Json]:
        """The messages or items in the reply, with its model and usage among their fields."""
        if not (self.is_chat and 200 <= self.status < 300):
            return []
        documents = self.documents()
        if "event-stream" in self.content_type:
            return messages_in_stream(documents, has_ended=DONE in self.text[-32:])
        whole = documents[0] if documents else {}
        about = {"model": first(whole, "model", "modelVersion"), "usage": first(whole, *USAGE_KEYS)}
        choice = first_object(first(whole, "choices", "candidates"))
        items = objects_in(whole.get("output")) if "output" in whole else [first(choice, "message", "content") or whole]
        return [{"type": "usage", **about}, *objects_in(items)]

    def outage(self) -> Unavailable | None:
        """The provider's fault in a call to a model: in the connection, the status or, behind a gateway, the body."""
        if not self.is_to_a_model:
            return None
        if isinstance(self.broken, Unavailable):
            return self.broken
        if self.status >= 400:
            message = with_tail(f"the model's provider answered HTTP {self.status}", self.text)
            return http_fault(self.status, message, self.retry_after)
        if b'"error"' not in self.reply:
            return None
        errors = [each.error for each in map(failure_in, self.documents()) if each and each.unavailable]
        return Unavailable(f"the model's provider failed: {errors[0]}") if errors else None


def _texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """An index is a part of the path, since the pieces of two choices or tool calls may alternate."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts_in(item, f"{path}/{value.get('index') or value.get('output_index') or 0}/{key}")


def seconds_shared(*calls: Call) -> float:
    """How long all of the calls were under way."""
    return min(call.heard or call.started for call in calls) - max(call.started for call in calls)


def seconds_waited(calls: Sequence[Call]) -> float:
    """How long at least one of the calls was under way."""
    waited, until = 0.0, 0.0
    for call in sorted(calls, key=lambda call: call.started):
        end = max(until, call.ended or time.monotonic())
        waited, until = waited + end - max(until, call.started), end
    return waited


def outage_among(calls: Sequence[Call], turn_s: float, *, timed_out: bool = False) -> Unavailable | None:
    """The outage that spoilt a turn, whether the agent raised it, swallowed it or hung on it.

    A fault that the agent got past by sending the same request again spoilt nothing, unless its time then ran out.
    """
    faults = [(call, call.outage()) for call in calls if call.is_to_a_model]
    answered = [(call.url, call.request) for call, fault in faults if call.status and not fault]
    for call, fault in reversed(faults):
        if fault and (timed_out or (call.url, call.request) not in answered):
            return fault
    # An agent may drop a call that it no longer needs, so silence counts only if it filled the turn and ended it.
    unfinished = [replace(call, started=call.heard or call.started) for call, _ in faults if not call.is_whole]
    silent_s = seconds_waited(unfinished)
    if faults and not faults[-1][0].is_whole and silent_s > max(turn_s / 2, LEAST_SILENCE_S):
        return Unavailable(f"the model's provider was silent for {silent_s:.0f} s")
    return None


def with_calls(reply: Trace, calls: Sequence[Call], *, are_all: bool) -> Trace:
    """The agent's reply, completed from its calls. Its answer, and whatever else it states, stay its own.

    Args:
        reply: What the agent gave for one turn.
        calls: What the proxy saw in that turn.
        are_all: False if it may have made others, which could not be tied to it.
    """
    chats = [call for call in calls if call.is_chat and 200 <= call.status < 300]
    reported = sum(isinstance(event, ModelCall) for event in reply.events)
    if not chats or reported > len(chats):
        return reply
    seen, last_words = _read(chats)
    used = [event for event in seen if isinstance(event, ModelCall)] if are_all else []
    own = [event for event in reply.timeline if not (used and isinstance(event, ModelCall))]
    events: list[Event] = [*used, *own]
    if reply.tool_calls is None and not reply.known_calls:
        seen = [event for event in seen if are_all or not isinstance(event, ModelCall)]
        if doubt := _doubt(chats, seen, are_all, passed_on=(reply.output or "").strip() == last_words.strip()):
            seen.append(Missing(part="tool_calls", reason=doubt))
        rest = [event for event in own if not (isinstance(event, Missing) and event.part == "tool_calls")]
        # The agent may have returned the conversation before its reply, which must stay before the calls.
        start = max(
            (at + 1 for at, each in enumerate(rest) if isinstance(each, Message) and each.role == "user"), default=0
        )
        events = [*rest[:start], *seen, *rest[start:]]
    if reply.output is None and not reply.missing("reply") and any(isinstance(event, Message) for event in events):
        events.append(Missing(part="reply", reason="the agent gave none"))
    usage = {
        name: total([getattr(call, name) for call in used]) for name in ("input_tokens", "output_tokens", "cost_usd")
    }
    fields: dict[str, Any] = asdict(reply) | {
        name: value for name, value in usage.items() if getattr(reply, name) is None
    }
    fields["events"] = events
    return Trace(**fields)


def _read(calls: Sequence[Call]) -> tuple[list[Event], str]:
    """The usage, the tool calls and the words beside them, and apart from those the model's last words.

    Words with no call beside them may be a draft or a classifier's label, which the user never sees.
    """
    transcript, last_words = Transcript(), ""
    for number, call in enumerate(calls):
        for outcome in _new_outcomes(call):
            transcript.answer(outcome)
        answer = call.answer()
        used = next(filter(None, (model_call(each.get("usage"), each.get("model")) for each in answer)), ModelCall())
        used = replace(used, model=used.model or at(call.request, "model"))
        transcript.use(replace(used, cost_usd=price(used, url=call.url)))
        read = [(fields, read_message(fields)) for fields in answer]
        messages = [message for _, message in read if message]
        transcript.skip([part for fields, message in read for part in (message.unread if message else unread(fields))])
        last_words = "".join(message.text or "" for message in messages)
        for message in messages if any(message.requests for message in messages) else ():
            transcript.add(message, number)
    events = transcript.trace().events
    return [event for event in events if not (isinstance(event, Missing) and event.part == "reply")], last_words


def _new_outcomes(call: Call) -> Iterator[ToolOutcome]:
    """Those since the model last spoke. Some servers reuse ids, so an earlier one could be taken for the latest."""
    latest = list(takewhile(lambda message: message.role != "assistant", reversed(call.sent)))
    return (outcome for message in reversed(latest) for outcome in message.outcomes)


def _doubt(calls: Sequence[Call], seen: Sequence[Event], are_all: bool, *, passed_on: bool) -> str | None:
    """Why the agent may have called tools that the proxy did not see."""
    if not are_all:
        return "some of the agent's model calls could not be tied to a draw"
    offers_tools = any(as_list(first(as_object(call.request), "tools", "functions")) for call in calls)
    if offers_tools or passed_on or any(isinstance(event, ToolCall) for event in seen):
        return None
    return "the agent did not report them, and no request through the proxy offered the model a tool"
