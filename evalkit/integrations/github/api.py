"""GitHub's REST API, for the repository and token that a workflow's environment names."""

import os
from collections.abc import Iterator
from http.client import HTTPException
from itertools import count
from typing import TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import msgspec

from evalkit.records.errors import Unavailable

T = TypeVar("T")

_PAGE_SIZE = 100
_TIMEOUT_S = 30


class Numbered(msgspec.Struct):
    number: int


class User(msgspec.Struct):
    login: str
    type: str = "User"


def open_pull_requests() -> set[int]:
    """Raises `Unavailable` unless the whole list was read: a part of it would make live runtimes look abandoned."""
    return {pull.number for pull in pages("pulls", Numbered, state="open")}


def pages(path: str, kind: type[T], **query: str) -> Iterator[T]:
    """Every item of a list, however many pages it has."""
    for page in count(1):
        items = get(path, list[msgspec.Raw], **query, per_page=str(_PAGE_SIZE), page=str(page))
        yield from (_decode(item, kind, path) for item in items)
        if len(items) < _PAGE_SIZE:
            return


def get(path: str, kind: type[T], **query: str) -> T:
    return _decode(send("GET", f"{path}?{urlencode(query)}" if query else path), kind, path)


def send(method: str, path: str, body: dict[str, str] | None = None) -> bytes:
    """`path` is relative to the repository."""
    repository = os.environ.get("GITHUB_REPOSITORY")
    if not repository:
        raise Unavailable("GITHUB_REPOSITORY is not set; set it to owner/name, and GITHUB_TOKEN too", retry=False)
    request = Request(
        f"{os.environ.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{repository}/{path}",
        method=method,
        data=None if body is None else msgspec.json.encode(body),
        headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
    )
    if token := os.environ.get("GITHUB_TOKEN", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urlopen(request, timeout=_TIMEOUT_S) as response:
            return bytes(response.read())
    except HTTPError as error:
        hint = "; check the permissions of GITHUB_TOKEN" if error.code in (401, 403, 404) else ""
        raise Unavailable(f"GitHub answered {error.code} to {method} {path.partition('?')[0]}{hint}") from None
    except (OSError, HTTPException) as error:
        raise Unavailable(f"GitHub cannot be reached: {error}") from None


def _decode(content: bytes | msgspec.Raw, kind: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise Unavailable(f"GitHub's answer for {path} cannot be read: {error}") from None
