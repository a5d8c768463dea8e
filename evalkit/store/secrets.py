"""Which values are secrets, where a suite keeps them, and how they look when encoded."""

import base64
import html
import io
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, quote_plus, unquote

import msgspec

from evalkit.records.settings import Suite
from evalkit.store.git import top_level

MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(
    r"((KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|PASSCODE|CREDENTIAL|COOKIE|AUTHORI[SZ]ATION)S?"
    r"|CONN(ECTION)?_?STR(ING)?S?|WEBHOOK(_UR[LI])?$|[A-Z_]PWD"
    r"|(^|_)(AUTH|BEARER|JWT|PAT|PASS|PW|PSK|CREDS?|DSN|HEADERS|SAS)|^SIG$|AMZ_SIGNATURE)(_|\d*$)"
)
_NOT_SECRET_NAME = re.compile(
    r"^GIT_CONFIG_KEY_|^OLDPWD$|(MON|TUR|HOC|DON|HOT|WHIS|(SORT|PARTITION|CACHE|PUBLIC|FOREIGN)_)KEYS?$"
    r"|_(FILE|PATH|DIR|SOCK|ENV|NAME|TYPE|MODE|METHOD|ENDPOINT|DOMAIN|REGION|PROVIDER|ALGORITHM|SCOPES?)$"
    r"|((MAX|MIN|NUM)_(\w+_)?TOKENS|(STOP|EOS|BOS|PAD)_TOKENS?)$|_(LIMIT|BUDGET|COUNT|TTL|TIMEOUT|SECONDS)$"
)
_TEMPLATES = (".example", ".sample", ".template", ".dist")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*["']?(?:(?:Bearer|Basic|Token)(?: |%20))?([^\s,;&"']+)""")
_ITEM = re.compile(r"""[^\s,;:="'\[\]{}]+""")
# Twelve characters in a row that mix both cases with digits are no word, path, model name or commit.
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=[a-z\d]*[A-Z])(?=[A-Z\d]*[a-z])[A-Za-z\d]{12}")


class SecretSources:
    """A suite's secrets: the `values` that its files write out, and the variables that its settings name."""

    def __init__(self, settings: Mapping[str, Any] | None = None, folders: Iterable[Path] = ()) -> None:
        self.values: set[str] = set()
        self._secret_variables: set[str] = set()
        self._passed_variables: set[str] = set()
        self._read_table(settings or {})
        for folder in {each for start in folders for each in _up_to_the_top(start.resolve())}:
            with suppress(OSError):
                for path in (folder / ".env", *folder.glob(".env.*")):
                    self.values.update(() if path.suffix in _TEMPLATES else self.secrets_in_dotenv(path))

    @classmethod
    def of_suite(cls, suite: Suite) -> Self:
        return cls(msgspec.to_builtins(suite.settings, enc_hook=repr), [suite.folder, suite.agent_folder, Path()])

    @classmethod
    def of_path(cls, path: Path) -> Self:
        """For a suite's folder or its `evalkit.toml`. Reporting a broken file is left to `read_suite`."""
        folder = path.parent if path.suffix == ".toml" else path
        settings = {}
        with suppress(OSError, ValueError, RecursionError):
            settings = tomllib.loads((folder / "evalkit.toml").read_text(encoding="utf-8-sig"))
        return cls(settings, [folder, Path()])

    def secrets_in(self, variables: Mapping[str, str]) -> Iterator[str]:
        for name, value in variables.items():
            looks_like_a_key = name in self._passed_variables and "MODEL" not in name and _is_random(value)
            yield from _secrets_of(value, name in self._secret_variables or looks_like_a_key or is_secret_name(name))

    def secrets_in_dotenv(self, path: Path) -> Iterator[str]:
        variables = read_dotenv(path)
        self._passed_variables.update(variables)
        return self.secrets_in(variables)

    def _read_table(self, table: Mapping[str, Any]) -> None:
        for key, value in table.items():
            if key in ("env", "headers") and isinstance(value, dict):
                for name, text in value.items():
                    self._read_value(name, str(text), is_sent=key == "headers")
            elif isinstance(value, dict):
                self._read_table(value)
            elif key == "api_key_env":
                self._secret_variables.add(str(value))
            elif isinstance(value, str) and ("://" in value or "?" in value):
                self._read_value("", value, is_sent=False)
                self._secret_variables.update(_VARIABLE.findall(value.partition("?")[2]))
            elif isinstance(value, str):
                self._read_value(key, value, is_sent=False)
            elif isinstance(value, list):
                self._read_arguments([str(item) for item in value])

    def _read_arguments(self, arguments: list[str]) -> None:
        """A command may be given a secret as `--name value` or as `name=value`."""
        for before, argument in pairwise(["", *arguments]):
            name, equals, text = argument.partition("=")
            if not (equals and re.fullmatch(r"[\w-]+", name) and text.strip("=")):
                is_value = before.startswith("--") and "=" not in before and not argument.startswith("-")
                name, text = before if is_value else "", argument
            self._read_value(name, text, is_sent=False)

    def _read_value(self, name: str, text: str, *, is_sent: bool) -> None:
        """A variable that `is_sent` in a header is a secret whatever its name."""
        is_secret = is_secret_name(name)
        variables = _VARIABLE.findall(text)
        (self._secret_variables if is_secret or is_sent else self._passed_variables).update(variables)
        is_literal = not re.search(r"\{\w+\}", text)
        for secret in _secrets_of(text, is_secret and is_literal):
            if named := _VARIABLE.findall(secret):
                self._secret_variables.update(named)
            elif is_literal or "{" not in secret:
                self.values.add(secret)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable, header or parameter of this name is taken to hold a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).upper()
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET_NAME.search(words)


def encodings(secret: str) -> set[str]:
    """The secret as it is, and as a URL, JSON, Python, HTML, hex and base64 write it."""
    raw = secret.encode(errors="replace")
    quoted = {quote(raw), quote(raw, safe=""), quote_plus(raw), quote(raw, safe="!*'()")}
    as_json = {json.dumps(secret, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)}
    as_html = html.escape(secret)
    return {
        secret,
        *quoted,
        *(re.sub("%..", lambda match: match[0].lower(), text) for text in quoted),
        *as_json,
        *(text.replace("/", "\\/") for text in as_json),
        *(json.dumps(text)[1:-1] for text in as_json),
        repr(secret)[1:-1],
        repr(secret + '"')[1:-2],
        repr(raw)[2:-1],
        as_html,
        as_html.replace("&#x27;", "&#39;"),
        as_html.replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),
        html.escape(secret, quote=False),
        raw.hex(),
        raw.hex().upper(),
        *_base64_forms(raw),
    }


def _base64_forms(raw: bytes) -> Iterator[str]:
    """Inside longer data a secret starts at one of three offsets. The characters it shares with a neighbour vary."""
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for offset, shared in enumerate((0, 2, 3)):
            yield encode(bytes(offset) + raw).decode()[shared : (offset + len(raw)) * 4 // 3]


@lru_cache(maxsize=1024)
def _secrets_of(value: str, is_secret: bool) -> frozenset[str]:
    """A secret value and the keys that it lists. Any other value may still be a URL or a string that holds one."""
    value = value.strip()
    found = set(_URL_PASSWORD.findall(value))
    if is_secret or "://" in value or ";" in value:
        for name, item in _PAIR.findall(value.replace("?", " ").replace("://", " ")):
            if is_secret_name(name) or name.lower() == "pwd" or (is_secret and has_letters_and_digits(item)):
                found.add(item)
    found |= set(map(unquote, found))
    if is_secret and not _is_path(value):
        found |= {value, re.sub(r"(?i)^(Bearer|Basic|Token|Api-?Key) +", "", value)}
        found.update(filter(has_letters_and_digits, _ITEM.findall(value) if "://" not in value else ()))
    return frozenset(secret for secret in found if len(secret) >= MIN_SECRET_LENGTH)


def has_letters_and_digits(text: str) -> bool:
    return bool(re.search(r"(?i)(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{8}", text))


def _is_random(value: str) -> bool:
    return bool(re.fullmatch(r"[\w+/=.-]+", value) and _RANDOM.search(value))


def _is_path(value: str) -> bool:
    """A key in base64 can start with a slash too, but it names no file and has no suffix."""
    has_suffix = re.fullmatch(r"[\w./~-]+\.[a-z]{2,4}", value)
    return value.startswith(("/", "./", "../", "~/")) and bool(has_suffix or os.access(value, os.F_OK))


def _up_to_the_top(folder: Path) -> list[Path]:
    """Outside a repository, the project is taken to be the folder above."""
    top = top_level(folder) or folder.parent
    return [each for each in (folder, *folder.parents) if each.is_relative_to(top)]


def read_dotenv(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:  # then the agent cannot read it either
        return {}
    if not text:
        return {}
    from dotenv.parser import parse_stream

    return {line.key: line.value for line in parse_stream(io.StringIO(text)) if line.key and line.value}
