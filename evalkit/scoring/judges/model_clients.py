"""A model client sends a system prompt and chat messages to a model, and gives back its reply and what that used.

The clients for OpenAI's chat completions and Anthropic's messages are here. Bedrock's is with the rest of AWS.
"""

import asyncio
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from evalkit.agents.calls import Rejected
from evalkit.agents.event_loop import in_thread
from evalkit.agents.http_client import connection_faults, is_web_address, open_client
from evalkit.agents.messages import model_call
from evalkit.agents.outages import FLAGGED_INPUT, http_fault
from evalkit.agents.prices import price, seller
from evalkit.agents.values import Json, as_count, as_text, at, objects_in
from evalkit.records.base import Record
from evalkit.records.errors import InputError, NoKey, Unavailable
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message, ModelCall
from evalkit.records.wording import shorten
from evalkit.store.redaction import redact

MAX_QUOTED_CHARS = 500
ANTHROPIC_MAX_TOKENS = 4096
HEAD_START_S = 0.03
SCHEMA_NAME = "assessment"

_TOO_LONG = re.compile(r"context.(length|size|window)|too long|too large|too many (input )?tokens", re.I)
_BAD_STOPS = {
    **dict.fromkeys(("length", "max_tokens"), "was cut off at the token limit; raise max_tokens in [{role}]"),
    **dict.fromkeys(("refusal", "content_filter", "content_filtered", "guardrail_intervened"), "is a refusal"),
    **dict.fromkeys(("schema_enforcement_failed", "malformed_model_output", "error"), "is malformed"),
    "model_context_window_exceeded": "was cut off because the trace is too long for the model",
}


class Completion(Record, frozen=True, kw_only=True):
    """One reply of a model.

    Attributes:
        text: What the model wrote, without the reasoning that its provider sets apart.
        call: What the call used and cost.
        flaw: Why the text is not a whole reply, in words that can follow "the reply". None if it is.
    """

    text: str
    call: ModelCall
    flaw: str | None = None


class InputRefused(Exception):
    """The model will never read this input, because it is too long or was filtered. Others are not affected."""


class Complete(Protocol):
    """A function that makes one call to a model, and raises `Unavailable` or `InputRefused` on a fault.

    With a JSON `schema`, a model that can is held to it. Not all can, so the prompt must ask for that shape too.
    """

    async def __call__(self, system: str, messages: Sequence[Message], schema: Json | None = None) -> Completion: ...


Send = Callable[[str, Sequence[Message], Json | None], Awaitable[Completion]]


class ModelClient(ABC):
    """The way to the model that a settings table names. Making one calls nothing.

    Args:
        settings: The table.
        role: Its name, which messages also use for the model.
    """

    url: str

    def __init__(self, settings: JudgeSettings, role: str = "judge") -> None:
        self.settings, self.role = settings, role
        self.model = settings.model or ""

    def problems(self) -> list[str]:
        """What would stop any call, each with its way out."""
        if (self.settings.input_usd_per_million is None) != (self.settings.output_usd_per_million is None):
            return [f"[{self.role}] has only one of input_usd_per_million and output_usd_per_million; set both"]
        return []

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Complete]:
        price_table: asyncio.Task[None] | None = None

        async def complete(system: str, messages: Sequence[Message], schema: Json | None = None) -> Completion:
            nonlocal price_table
            price_table = price_table or asyncio.create_task(self._load_price_table())
            completion = await send(system, messages, schema)
            await asyncio.shield(price_table)
            return replace(completion, call=replace(completion.call, cost_usd=self._cost(completion.call)))

        async with self._connect() as send:
            yield complete

    @abstractmethod
    def _connect(self) -> AbstractAsyncContextManager[Send]: ...

    async def _load_price_table(self) -> None:
        """The table is slow to load, which can pass while the first requests are out."""
        if self.settings.input_usd_per_million is None:
            await asyncio.sleep(HEAD_START_S)
            await in_thread(seller, self.model, self.url)

    def _cost(self, call: ModelCall) -> float | None:
        input_usd, output_usd = self.settings.input_usd_per_million, self.settings.output_usd_per_million
        if input_usd is None or output_usd is None or call.input_tokens is None or call.output_tokens is None:
            return price(replace(call, model=self.model), url=self.url)
        return (call.input_tokens * input_usd + call.output_tokens * output_usd) / 1e6

    def _with_options(self, request: Json) -> Json:
        """The request with the user's options, and without its unset keys.

        An option's table is added to ours of that name, unless it names its own `type`. An empty one removes the key.
        """
        merged = request | self.settings.options
        for key, option in self.settings.options.items():
            if isinstance(request.get(key), dict) and isinstance(option, dict) and option and "type" not in option:
                merged[key] = _set_keys(request[key] | option)
        return _set_keys(merged)

    def _completion(self, text: str, stop: object, usage: object, model: object = None) -> Completion:
        # The cost is left to `_cost`, whatever a gateway says that it charged.
        call = replace(model_call(usage, model) or ModelCall(), cost_usd=None)
        flaw = _BAD_STOPS.get(str(stop))
        return Completion(text=text, call=call, flaw=flaw and flaw.format(role=self.role))

    def _http_error(self, status: int, body: str, headers: Mapping[str, str]) -> Exception:
        message, role = f"HTTP {status}: {quoted(body)}".removesuffix(": "), self.role
        if status == 413 or (status in (400, 422) and _TOO_LONG.search(body)):
            return InputRefused(
                f"the trace is too long for the {role}; choose a model with a longer context ({message})"
            )
        if status in (400, 403) and FLAGGED_INPUT.search(body):
            return InputRefused(f"the {role}'s content filter refused the trace ({message})")
        if status in (404, 405) or status < 400:
            return Unavailable(f"{message}; check model and base_url in [{role}]", retry=False)
        if status in (401, 403):
            message += f"; check the {role}'s key"
        return http_fault(status, message, headers) or Rejected(message)


class HttpModelClient(ModelClient):
    """A model client that makes one POST a call, with a key from the environment."""

    base_url: str
    url_variable: str
    key_variable: str

    def __init__(self, settings: JudgeSettings, role: str = "judge") -> None:
        super().__init__(settings, role)
        address = (settings.base_url or os.environ.get(self.url_variable) or self.base_url).strip()
        if not is_web_address(address):
            example = '"https://host/v1"'
            raise InputError(f'the {role}\'s base_url "{redact(address)}" is not an address; write it as {example}')
        base = urlsplit(address)
        self._address = base._replace(path=self._path(base.path.rstrip("/")))
        self.url = self._address.geturl()
        is_providers_own = base[:2] == urlsplit(self.base_url)[:2]
        # The provider's key goes to another host only if the environment that holds the key names that host too.
        may_send_default = is_providers_own or not settings.base_url
        self._variable = settings.api_key_env or (self.key_variable if may_send_default else "")
        self._needs_key = is_providers_own or bool(settings.api_key_env)
        self._key = os.environ.get(self._variable, "").strip()

    def problems(self) -> list[str]:
        return [*self._key_problems(), *super().problems()]

    def _key_problems(self) -> list[str]:
        if self._needs_key and not re.fullmatch(r"[A-Za-z_]\w*", self._variable):
            return [f"api_key_env in [{self.role}] takes the name of an environment variable, never the key itself"]
        if self._needs_key and not self._key:
            way_round = ", or run the code checks alone with --no-judges" if self.role == "judge" else ""
            return [NoKey(f"the {self.role} has no key: set {self._variable}{way_round}")]
        if not (self._key.isascii() and self._key.isprintable()):
            return [f"{self._variable} holds a line break or another character that no key has; set it again"]
        if self._address.username and self._key:
            return [f"the {self.role}'s base_url holds a user name and there is a key as well; keep one"]
        return []

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Send]:
        headers = {"Content-Type": "application/json", **self._headers(), **self.settings.headers}

        async def send(system: str, messages: Sequence[Message], schema: Json | None) -> Completion:
            chat = [{"role": message.role, "content": message.content} for message in messages]
            request = msgspec.json.encode(self._with_options(self._request(system, chat, schema)))
            with connection_faults(f"cannot reach the {self.role} at {self._address.hostname}"):
                async with client.post(self.url, data=request, headers=headers, allow_redirects=False) as response:
                    body = (await response.read()).decode(errors="replace")
            return self._reply(response.status, body, response.headers)

        async with open_client(self.url, has_key=bool(self._key or self.settings.headers)) as client:
            yield send

    def _reply(self, status: int, body: str, headers: Mapping[str, str]) -> Completion:
        if status != 200:
            raise self._http_error(status, body, headers)
        try:
            reply = msgspec.json.decode(body)
        except (msgspec.DecodeError, RecursionError):
            reply = None
        if completion := self._read(reply):
            return completion
        # A gateway that has already sent its 200 puts the real status in the body.
        if 400 <= (told := as_count(at(reply, "error", "code")) or 0) < 600:
            raise self._http_error(told, body, headers)
        raise Unavailable(f"the {self.role} sent something other than a reply: {quoted(body) or '(empty)'}")

    @abstractmethod
    def _path(self, base_path: str) -> str: ...

    @abstractmethod
    def _headers(self) -> dict[str, str]: ...

    @abstractmethod
    def _request(self, system: str, chat: Sequence[Json], schema: Json | None) -> Json: ...

    @abstractmethod
    def _read(self, reply: Any) -> Completion | None:
        """None for anything but a reply."""


class OpenAIClient(HttpModelClient):
    """The client for OpenAI's chat completions, which most gateways and local servers also speak."""

    base_url = "https://api.openai.com/v1"
    url_variable = "OPENAI_BASE_URL"
    key_variable = "OPENAI_API_KEY"

    @property
    def _is_azure(self) -> bool:
        return str(self._address.hostname).endswith(".azure.com") or "api-version=" in self._address.query

    def _path(self, base_path: str) -> str:
        return base_path.removesuffix("/chat/completions") + "/chat/completions"

    def _headers(self) -> dict[str, str]:
        is_entra_token = self._key.startswith("eyJ")
        if self._key and self._is_azure and not is_entra_token:
            return {"api-key": self._key}
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def _request(self, system: str, chat: Sequence[Json], schema: Json | None) -> Json:
        # OpenAI's reasoning models refuse the old name for the limit, and Ollama does not know the new one.
        is_openai = f".{self._address.hostname}".endswith(".api.openai.com") or self._is_azure
        named_schema = {"name": SCHEMA_NAME, "schema": schema, "strict": True}
        return {
            "model": self.model,
            "messages": [{"role": "system", "content": system}, *chat],
            "response_format": schema and {"type": "json_schema", "json_schema": named_schema},
            "temperature": self.settings.temperature,
            "max_completion_tokens" if is_openai else "max_tokens": self.settings.max_tokens,
        }

    def _read(self, reply: Any) -> Completion | None:
        choices = objects_in(at(reply, "choices"))
        if len(choices) != 1 or not isinstance(message := choices[0].get("message"), dict):
            return None
        model = " ".join(filter(None, (as_text(reply.get(key)) for key in ("model", "system_fingerprint"))))
        if refusal := as_text(message.get("refusal")):
            return self._completion(refusal, "refusal", reply.get("usage"), model)
        return self._completion(
            _text(message.get("content")), choices[0].get("finish_reason"), reply.get("usage"), model
        )


class AnthropicClient(HttpModelClient):
    """The client for Anthropic's messages."""

    base_url = "https://api.anthropic.com"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variable = "ANTHROPIC_API_KEY"

    def _path(self, base_path: str) -> str:
        return base_path.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"

    def _headers(self) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": self._key} if self._key else {})

    def _request(self, system: str, chat: Sequence[Json], schema: Json | None) -> Json:
        return {
            "model": self.model,
            "system": system,
            "messages": chat,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "temperature": self.settings.temperature,
            "max_tokens": self.settings.max_tokens or ANTHROPIC_MAX_TOKENS,
        }

    def _read(self, reply: Any) -> Completion | None:
        if not isinstance(at(reply, "content"), list):
            return None
        return self._completion(
            _text(reply["content"]), reply.get("stop_reason"), reply.get("usage"), reply.get("model")
        )


HTTP_CLIENTS: dict[str, type[HttpModelClient]] = {"openai": OpenAIClient, "anthropic": AnthropicClient}


def quoted(text: str) -> str:
    """A reply or an error body on one line, for a message."""
    return shorten(redact(text), MAX_QUOTED_CHARS, one_line=True)


def _text(content: Any) -> str:
    blocks = [as_text(block.get("text")) or "" for block in objects_in(content) if block.get("type") == "text"]
    return as_text(content) or "".join(blocks)


def _set_keys(request: Json) -> Json:
    return {key: value for key, value in request.items() if value not in (None, {})}
