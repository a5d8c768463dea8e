"""A judge behind HTTP: its address, its key, and one POST a call."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from evalkit.records.errors import InputError, Unavailable
from evalkit.records.settings import JudgeSettings
from evalkit.scoring.judges.service import Complete, Completion, http_error, quoted, with_options
from evalkit.scoring.judges.wire import WIRES
from evalkit.store.redaction import redact

CONNECT_TIMEOUT_S = 5


class Endpoint:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._wire = WIRES[settings.provider]
        base = _parse_url(settings.base_url or os.environ.get(self._wire.url_variable) or self._wire.base_url)
        self._parts = base._replace(path=self._wire.path(base.path.rstrip("/")))
        self.url = self._parts.geturl()
        is_providers_own = base[:2] == urlsplit(self._wire.base_url)[:2]
        # The provider's key goes to another host only if the environment that holds the key names that host too.
        may_send_default = is_providers_own or not settings.base_url
        self._key_variable = settings.api_key_env or (self._wire.key_variable if may_send_default else "")
        self._needs_key = is_providers_own or bool(settings.api_key_env)
        self._key = os.environ.get(self._key_variable, "").strip()

    def problems(self) -> list[str]:
        if self._needs_key and not re.fullmatch(r"[A-Za-z_]\w*", self._key_variable):
            return ["api_key_env in [judge] takes the name of an environment variable, never the key itself"]
        if self._needs_key and not self._key:
            return [f"the judge has no key: set {self._key_variable}, or run the code checks alone with --no-judges"]
        if not (self._key.isascii() and self._key.isprintable()):
            return [f"{self._key_variable} holds a line break or another character that no key has; set it again"]
        if self._parts.username and self._key:
            return ["the judge's base_url holds a user name and there is a key as well; keep one"]
        return []

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Complete]:
        import aiohttp

        headers = {"Content-Type": "application/json", **self._wire.headers(self._parts, self._key)}
        proxy = _proxy_for(self._parts)

        async def complete(instructions: str, transcript: str) -> Completion:
            request = msgspec.json.encode(self._request(instructions, transcript))
            try:
                # A redirect could carry the key and the trace to a host that nobody named.
                async with session.post(self.url, data=request, proxy=proxy, allow_redirects=False) as response:
                    body = await response.read()
            except aiohttp.ClientError as error:
                cause = quoted(str(error)) or type(error).__name__
                retry = not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
                raise Unavailable(f"cannot reach the judge at {self._parts.hostname}: {cause}", retry=retry) from None
            if response.status != 200:
                raise http_error(response.status, body.decode(errors="replace"), response.headers)
            return self._read(body)

        async with aiohttp.ClientSession(
            headers=headers | self._settings.headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            yield complete

    def _request(self, instructions: str, transcript: str) -> dict[str, Any]:
        request = self._wire.request(self._settings, self._parts, instructions, transcript)
        return with_options(request, self._settings.options)

    def _read(self, body: bytes) -> Completion:
        try:
            return self._wire.read(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            shown = quoted(body.decode(errors="replace")) or "(empty)"
            raise Unavailable(f"the judge's service sent something other than a reply: {shown}") from None


def _parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InputError(f'the judge\'s base_url "{redact(url)}" is not an address; write it as "https://host/v1"')


def _proxy_for(url: SplitResult) -> str | None:
    """Looked up once: aiohttp's `trust_env` does it for each request, on a thread."""
    from urllib.request import getproxies, proxy_bypass

    if url.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(url.netloc):
        return None
    return getproxies().get(url.scheme)
