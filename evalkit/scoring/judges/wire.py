"""The requests and replies of OpenAI's chat completions and Anthropic's messages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import SplitResult

import msgspec

from evalkit.records.base import Count
from evalkit.records.settings import JudgeSettings
from evalkit.scoring.judges.prompt import REPLY_SCHEMA
from evalkit.scoring.judges.service import Completion

ANTHROPIC_MAX_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class Wire:
    """`read` raises `msgspec.DecodeError` on anything but a reply."""

    base_url: str
    url_variable: str
    key_variable: str
    path: Callable[[str], str]
    headers: Callable[[SplitResult, str], dict[str, str]]
    request: Callable[[JudgeSettings, SplitResult, str, str], dict[str, Any]]
    read: Callable[[bytes], Completion]


class _Block(msgspec.Struct):
    type: str
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Block] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class _ChatUsage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _ChatReply(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1, max_length=1)]
    usage: _ChatUsage | None = None
    model: str | None = None
    system_fingerprint: str | None = None


class _MessagesUsage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _MessagesReply(msgspec.Struct):
    content: list[_Block]
    stop_reason: str | None = None
    usage: _MessagesUsage | None = None
    model: str | None = None


def _text(content: str | list[_Block] | None) -> str:
    if isinstance(content, list):
        return "".join(block.text for block in content if block.type == "text")
    return content or ""


def _is_azure(url: SplitResult) -> bool:
    return (url.hostname or "").endswith(".azure.com") or "api-version=" in url.query


def _chat_headers(url: SplitResult, key: str) -> dict[str, str]:
    is_entra_token = key.startswith("eyJ")
    if key and _is_azure(url) and not is_entra_token:
        return {"api-key": key}
    return {"Authorization": f"Bearer {key}"} if key else {}


def _chat_request(settings: JudgeSettings, url: SplitResult, instructions: str, transcript: str) -> dict[str, Any]:
    # OpenAI's reasoning models refuse the old name for the limit, and Ollama does not know the new one.
    limit = "max_completion_tokens" if url.hostname == "api.openai.com" or _is_azure(url) else "max_tokens"
    schema = {"name": "assessment", "schema": REPLY_SCHEMA, "strict": True}
    return {
        "model": settings.model,
        "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": transcript}],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "temperature": settings.temperature,
        limit: settings.max_tokens,
    }


def _read_chat(body: bytes) -> Completion:
    reply = msgspec.json.decode(body, type=_ChatReply)
    message, usage = reply.choices[0].message, reply.usage or _ChatUsage()
    return Completion(
        text=message.refusal or _text(message.content),
        stop="refusal" if message.refusal else reply.choices[0].finish_reason,
        input_tokens=usage.prompt_tokens,
        cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
        output_tokens=usage.completion_tokens,
        model=" ".join(filter(None, (reply.model, reply.system_fingerprint))) or None,
    )


def _messages_request(settings: JudgeSettings, _: SplitResult, instructions: str, transcript: str) -> dict[str, Any]:
    return {
        "model": settings.model,
        "system": instructions,
        "messages": [{"role": "user", "content": transcript}],
        "output_config": {"format": {"type": "json_schema", "schema": REPLY_SCHEMA}},
        "temperature": settings.temperature,
        "max_tokens": settings.max_tokens or ANTHROPIC_MAX_TOKENS,
    }


def _read_messages(body: bytes) -> Completion:
    reply = msgspec.json.decode(body, type=_MessagesReply)
    usage = reply.usage or _MessagesUsage()
    uncounted = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return Completion(
        text=_text(reply.content),
        stop=reply.stop_reason,
        input_tokens=None if usage.input_tokens is None else usage.input_tokens + uncounted,
        cached_tokens=usage.cache_read_input_tokens,
        output_tokens=usage.output_tokens,
        model=reply.model,
    )


WIRES = {
    "openai": Wire(
        base_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variable="OPENAI_API_KEY",
        path=lambda base: base.removesuffix("/chat/completions") + "/chat/completions",
        headers=_chat_headers,
        request=_chat_request,
        read=_read_chat,
    ),
    "anthropic": Wire(
        base_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variable="ANTHROPIC_API_KEY",
        path=lambda base: base.removesuffix("/messages").removesuffix("/v1") + "/v1/messages",
        headers=lambda _, key: {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {}),
        request=_messages_request,
        read=_read_messages,
    ),
}
