"""Keeping secrets out of everything that is written or printed."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import msgspec
from ahocorasick_rs import BytesAhoCorasick, MatchKind

from evalkit.records.base import Record

T = TypeVar("T")

MARK = "[REDACTED]"
MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(^|_)(AUTH|PAT|PASS|DSN|HEADERS))(_|\d*$)", re.I
)
_NOT_SECRET_NAME = re.compile(r"^GIT_CONFIG_KEY_|_(FILE|PATH|DIR|SOCK|ENV|NAME|TYPE|MODE|METHOD|ENDPOINT)$", re.I)

# Each shape's openings let a fast scan rule it out. The whole shape must also start a word: "task-..." is no "sk-" key.
_KEY_SHAPES = {
    ("sk-",): r"sk-(?:(?:ant|proj|svcacct|admin|or)-[\w-]{16,}|(?=[\w-]*[A-Z\d_]|[a-z]{20})[\w-]{20,})",
    ("_live_", "k_test_"): r"[sr]k_(?:live|test)_\w{16,}",
    ("AKIA", "ASIA"): r"A[KS]IA[A-Z\d]{16}\b",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"): r"(?:gh[pousr]|github_pat)_\w{20,}",
    ("glpat-", "xox"): r"(?:glpat|xox[abeprs])-[\w-]{10,}",
    ("AIza",): r"AIza[\w-]{30,}",
    ("hf_", "npm_", "gsk_", "xai-"): r"(?:hf_|npm_|gsk_|xai-)[A-Za-z\d]{30,}",
    ("eyJ",): r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",
    ("PRIVATE KEY",): r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
    ("Bearer ",): r"(?<=Bearer )(?=[\w.~+/-]*\d)[\w.~+/-]{20,}=*",
}
_WORD_START = r"(?:(?<![A-Za-z\d])|(?<=\\[nrt]))"
_URL_PASSWORD = r"(?P<keep>://[^\s/:@\"']{0,200}:)[^\s/@\"']{1,200}(?=@)"
_PLAIN_WORDS = re.compile(r"[a-z]{1,15}(?:[_-](?:[a-z]{1,15}|\d{1,4}))*")

_named_secrets: set[str] = set()
_header_secrets: set[str] = set()
_case_ids: set[str] = set()


def treat_as_secret(variable: str) -> None:
    """Redact this environment variable's value whatever its name looks like."""
    _named_secrets.add(variable)


def treat_headers_as_secret(headers: Mapping[str, str]) -> None:
    """Redact a credential that is written out in a header, and not read from a variable."""
    for name, value in headers.items():
        if ("authorization" in name.lower() or _looks_secret(name.replace("-", "_"))) and "{" not in value:
            _header_secrets.update(value.split()[-1:])


def treat_as_case_id(case_id: str) -> None:
    """Plain words in it are no secret: with DB_PASSWORD=password, "password-reset" must keep its name."""
    _case_ids.add(case_id)


class Redactor:
    """Redacts the given values and every well-known shape of key."""

    def __init__(self, secrets: frozenset[str]) -> None:
        escaped = {json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets}
        self._values = sorted(secrets | escaped, key=len, reverse=True)
        openings = [*self._values, *(opening for group in _KEY_SHAPES for opening in group)]
        self._scan = BytesAhoCorasick([text.encode(errors="replace") for text in openings], MatchKind.LeftmostFirst)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        shapes = f"{_WORD_START}(?:{'|'.join(_KEY_SHAPES.values())})"
        return re.compile("|".join([*map(re.escape, self._values), shapes, _URL_PASSWORD]), re.ASCII)

    def text(self, text: str) -> str:
        encoded = text.encode(errors="replace")
        text = encoded.decode()
        return self._pattern.sub(_mask, text) if self._may_hold_one(encoded) else text

    def encode(self, record: object) -> tuple[bytes, bool]:
        """The record as JSON without its secrets, and whether anything had to change."""
        try:
            encoded = _encoder.encode(record)
        except (UnicodeEncodeError, TypeError):
            return _encoder.encode(map_text(msgspec.to_builtins(record, enc_hook=repr), self.text)), True
        if not self._may_hold_one(encoded):
            return encoded, False
        plain = msgspec.json.decode(encoded)
        clean = map_text(plain, self.text)
        return (encoded, False) if clean == plain else (_encoder.encode(clean), True)

    def record(self, record: T) -> T:
        """The very same object if it holds no secret."""
        return self.record_and_json(record)[0]

    def record_and_json(self, record: T) -> tuple[T, bytes]:
        encoded, changed = self.encode(record)
        return msgspec.json.decode(encoded, type=type(record)) if changed else record, encoded

    def _may_hold_one(self, encoded: bytes) -> bool:
        return bool(self._scan.find_matches_as_indexes(encoded)) or (b"@" in encoded and b"://" in encoded)


def current_redactor() -> Redactor:
    """A redactor for the environment as it is now: an agent may load its keys only when it is imported."""
    names = [name for name in os.environ if name in _named_secrets or _looks_secret(name)]
    values = {os.environ[name].strip() for name in names} | _header_secrets
    return _redactor(frozenset(value for value in values if len(value) >= MIN_SECRET_LENGTH))


def redact(text: str) -> str:
    return current_redactor().text(text)


def redacted(record: T) -> T:
    return current_redactor().record(record)


_encoder = msgspec.json.Encoder(enc_hook=repr)
_redactor = lru_cache(maxsize=1)(Redactor)


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)


def _mask(match: re.Match[str]) -> str:
    is_name = _PLAIN_WORDS.fullmatch(match[0]) and _is_in_a_name(match[0], len(_case_ids))
    return match[0] if is_name else (match["keep"] or "") + MARK


@lru_cache(maxsize=4096)
def _is_in_a_name(words: str, _ids_so_far: int) -> bool:
    """Files are read back by their case ids, and by our own keys and choices, as in SORT_KEY=session_id."""
    ours = (str(record.__annotations__) for record in Record.__subclasses__())
    return any(words in name for name in (*_case_ids, *ours))


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(str(key)): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value
