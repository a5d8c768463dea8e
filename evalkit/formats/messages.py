"""A conversation, as a list of chat messages, read as one trace."""

from collections.abc import Sequence
from typing import Any

from evalkit.formats.call_log import CallLog
from evalkit.formats.parts import Message, Outcome, Request, read_message
from evalkit.formats.values import as_amount, as_count, as_name, as_object, at, first, known_sum
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace


class NoReply(InputError):
    """None of the messages is the assistant's."""


def trace_from_messages(messages: Sequence[Any]) -> Trace:
    """Read OpenAI chat messages, Responses items or Anthropic messages, as dicts or as their SDK's objects."""
    documents = [message.model_dump() if hasattr(message, "model_dump") else message for message in messages]
    conversation = _conversation(documents)
    log = log_calls(conversation)
    usages = [as_object(first(document, "usage", "usage_metadata")) for document in documents]
    models = [as_name(document.get("model")) for document in documents]
    return Trace(
        prompt=next(iter(user_texts(conversation)), None),
        output=_answer(conversation, log),
        tool_calls=log.calls,
        input_tokens=known_sum(as_count(first(usage, "input_tokens", "prompt_tokens")) for usage in usages),
        output_tokens=known_sum(as_count(first(usage, "output_tokens", "completion_tokens")) for usage in usages),
        cost_usd=known_sum(as_amount(usage.get("cost")) for usage in usages),
        model=next(filter(None, reversed(models)), None),
    )


def user_texts(conversation: list[Message]) -> list[str]:
    return [text for message in conversation if message.role == "user" and (text := message.text)]


def log_calls(conversation: list[Message]) -> CallLog:
    log = CallLog()
    group = 0
    continuing = False
    for message in conversation:
        if not (continuing and message.continues):
            group += 1
        continuing = message.continues
        for part in message.parts:
            if isinstance(part, Request):
                log.request(part, group)
            elif isinstance(part, Outcome):
                log.answer(part)
                group += 1
    return log


def _conversation(documents: list[Any]) -> list[Message]:
    messages = [read_message(document) for document in documents]
    if not any(message and message.role == "assistant" and message.parts for message in messages):
        raise NoReply("the messages hold no reply from the assistant; record the conversation after the agent ran")
    for number, (message, document) in enumerate(zip(messages, documents, strict=True), 1):
        if message is None and at(document, "type") is None:
            raise InputError(f'message {number} is not a chat message; write {{"role": ..., "content": ...}}')
        if message and not all(request.name for request in message.requests):
            raise InputError(f"message {number} has a tool call without a name; record the name of each tool")
    return [message for message in messages if message]


def _answer(conversation: list[Message], log: CallLog) -> str | None:
    """The assistant's last words, unless it was stopped while waiting for a tool."""
    for message in reversed(conversation):
        if message.role != "assistant":
            continue
        if message.text is not None:
            return message.text
        if message.requests and log.last_is_waiting:
            return None
        if before_calls := "".join(part for part in message.parts if isinstance(part, str)):
            return before_calls
    return None
