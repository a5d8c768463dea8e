"""Redaction keeps secrets out of everything that is written or printed.

A run has one `Redactor`, which `redacting` sets and `current_redactor` returns. `secrets.py` says what a secret is.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from ahocorasick_rs import BytesAhoCorasick, MatchKind

from evalkit.records.base import Record
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.settings import Suite
from evalkit.store.secrets import SecretSources, encodings

T = TypeVar("T")

MARK = "[REDACTED]"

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
_AT_SIGN = ord("@")  # a number is found in bytes faster than bytes are
_MOST_IN_A_SCAN = 64  # with more patterns, a scan cannot use SIMD and takes five times as long

_encoder = msgspec.json.Encoder(enc_hook=repr)
_run_redactor: ContextVar["Redactor | None"] = ContextVar("redactor", default=None)


class Redactor:
    """What masks the secrets of one run, in their usual encodings, and every well-known shape of key."""

    def __init__(self, sources: SecretSources, case_ids: frozenset[str] = frozenset()) -> None:
        self._sources = sources
        self._lock = threading.RLock()
        self._environment: dict[Any, Any] | None = None
        self._matcher = _matcher(frozenset(sources.values), case_ids)
        self.notice_environment()

    def learn(self, variables: Mapping[str, str]) -> None:
        """Also mask the secrets among these variables, such as those that an agent set. Any thread may call it."""
        self._add(self._sources.secrets_in(variables))

    def learn_dotenv(self, path: Path) -> None:
        self._add(self._sources.secrets_in_dotenv(path))

    def notice_environment(self) -> None:
        """Learn the environment if it changed. An agent in this process may load its keys at any time."""
        # Comparing the undecoded table takes a microsecond, and reading os.environ a hundred.
        raw = getattr(os.environ, "_data", os.environ)
        if raw != self._environment:
            with self._lock:
                seen = dict(raw)
                self.learn({os.fsdecode(name): os.fsdecode(value) for name, value in seen.items()})
                self._environment = seen

    def text(self, text: str) -> str:
        encoded = text.encode(errors="replace")
        text = encoded.decode()
        return self._matcher.masked(text) if self._matcher.may_match(encoded) else text

    def text_with_digests(self, text: str) -> str:
        """Each mark holds a digest of its secret, so that texts with different secrets still differ."""
        encoded = text.encode(errors="replace")
        text = encoded.decode()
        return self._matcher.masked(text, _mark_with_digest) if self._matcher.may_match(encoded) else text

    def encode(self, record: object) -> tuple[bytes, bool]:
        """The record as JSON without its secrets, and whether anything had to change."""
        try:
            encoded = _encoder.encode(record)
        except (UnicodeEncodeError, TypeError):
            return _encoder.encode(map_text(msgspec.to_builtins(record, enc_hook=repr), self.text)), True
        if not self._matcher.may_match(encoded):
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

    def _add(self, secrets: Iterable[str]) -> None:
        with self._lock:
            self._matcher = _matcher(self._matcher.secrets.union(secrets), self._matcher.case_ids)


@contextmanager
def redacting(suite: Suite | Path | str) -> Iterator[Redactor]:
    """Make `current_redactor` know the suite's secrets inside the block, and in the tasks that it starts.

    A suite's path serves where the suite is not read yet, or may not be readable.
    """
    if isinstance(suite, Suite):
        redactor = Redactor(SecretSources.of_suite(suite), frozenset(case.id for case in suite.cases))
    else:
        redactor = Redactor(SecretSources.of_path(Path(suite)))
    outer = _run_redactor.get()
    token = _run_redactor.set(redactor)
    try:
        yield redactor
    except EvalkitError as error:  # whoever shows it no longer knows these secrets
        error.args = tuple(map_text(error.args, redact))
        if isinstance(error, InputError):
            error.problems = error.args
        raise
    finally:
        _run_redactor.reset(token)
        if outer:  # it reports any other exception, and writes the report
            outer._add(redactor._matcher.secrets)


def current_redactor() -> Redactor:
    """The run's redactor, or outside a run one for the environment alone."""
    if redactor := _run_redactor.get():
        redactor.notice_environment()
        return redactor
    return Redactor(SecretSources())


def redact(text: str) -> str:
    return current_redactor().text(text)


def redacted(record: T) -> T:
    return current_redactor().record(record)


class _Matcher:
    """The search for a fixed set of secrets. A fast scan rules out most text before the pattern has to run."""

    def __init__(self, secrets: frozenset[str], case_ids: frozenset[str]) -> None:
        self.secrets, self.case_ids = secrets, case_ids
        # Files are read back by their case ids, and by our own keys and choices. So with DB_PASSWORD=password the case
        # "password-reset" must keep its name, and with SORT_KEY=session_id so must that field.
        names = [*case_ids, *(str(record.__annotations__) for record in Record.__subclasses__())] if secrets else []
        kept = {words for words in secrets if _PLAIN_WORDS.fullmatch(words) and any(words in name for name in names)}
        self._forms = sorted({form for secret in secrets for form in encodings(secret)} - kept, key=len, reverse=True)
        openings = {form.encode(errors="replace") for form in self._forms}
        openings |= {_encoder.encode(form.decode())[1:-1] for form in openings}
        openings |= {opening.encode() for group in _KEY_SHAPES for opening in group}
        ordered = sorted(openings)
        batches = [ordered[start : start + _MOST_IN_A_SCAN] for start in range(0, len(ordered), _MOST_IN_A_SCAN)]
        self._scans = [BytesAhoCorasick(batch, MatchKind.LeftmostFirst) for batch in batches]

    def may_match(self, encoded: bytes) -> bool:
        for scan in self._scans:
            if scan.find_matches_as_indexes(encoded):
                return True
        return _AT_SIGN in encoded and b"://" in encoded

    def masked(self, text: str, mark: Callable[[str], str] = lambda secret: MARK) -> str:
        return self._pattern.sub(lambda match: self._mask(match, mark), text)

    def _mask(self, match: re.Match[str], mark: Callable[[str], str]) -> str:
        is_name = _PLAIN_WORDS.fullmatch(match[0]) and any(match[0] in case_id for case_id in self.case_ids)
        return match[0] if is_name else (match["keep"] or "") + mark(match[0])

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        shapes = f"{_WORD_START}(?:{'|'.join(_KEY_SHAPES.values())})"
        return re.compile("|".join([*map(re.escape, self._forms), shapes, _URL_PASSWORD]), re.ASCII)


_matcher = lru_cache(maxsize=4)(_Matcher)


@lru_cache(maxsize=1024)
def _mark_with_digest(secret: str) -> str:
    """The digest is slow and short, to be of little use for guessing a password."""
    return f"[REDACTED {hashlib.scrypt(secret.encode(), salt=b'evalkit', n=2**14, r=8, p=1, dklen=3).hex()}]"


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(str(key)): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value
