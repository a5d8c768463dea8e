"""The credentials in a request say who sends it. They are taken out before it is compared, shown or stored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlencode

from evalkit.records.base import fingerprint
from evalkit.store.redaction import MARK
from evalkit.store.secrets import has_letters_and_digits, is_secret_name

CONVERSATION_KEYS = ("messages", "input", "contents")

# Any other name that looks secret, such as x-routing-key, may choose the model, so a digest of its value is compared.
_CREDENTIAL = re.compile(
    r".*(?:authorization|auth|api.?key|(?:access|subscription).?key|secret|password|cookie"
    r"|(?:access|api|auth|authorization|bearer|refresh|security|session).?token)",
    re.IGNORECASE,
)
_CREDENTIAL_IN_QUERY = re.compile(rf"{_CREDENTIAL.pattern}|key|token|code|sig|.*signature", re.IGNORECASE)
_SCHEME = re.compile(r"^(?:Bearer|Basic|Token|Api-?Key)(?: +|$)", re.IGNORECASE)


class Credentials:
    """What was taken out of one request.

    Args:
        session_ids: Those of the draws under way. They are no secrets, and no digest may depend on them.

    Attributes:
        sent: Each credential by its place, such as "header authorization".
        secrets: These and other values under a secret's name, except those that could be ordinary words.
    """

    def __init__(self, session_ids: Sequence[str]) -> None:
        self._session_ids = session_ids
        self.sent: dict[str, str] = {}
        self.secrets: set[str] = set()

    def out_of_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        kept = {}
        for name, value in headers.items():
            if not _CREDENTIAL.fullmatch(name):
                kept[name.lower()] = self._for_any_draw(value)
            elif name.lower() != "cookie":  # A provider sets cookies, and a replay does not.
                self._take(f"header {name.lower()}", value)
        return kept

    def out_of_url(self, url: str) -> str:
        address, _, query = url.partition("?")
        kept = []
        for name, value in parse_qsl(query, keep_blank_values=True):
            if _CREDENTIAL_IN_QUERY.fullmatch(name):
                self._take(f"query {name}", value)
            else:
                kept.append((name, self._digest(value) if is_secret_name(name) else value))
        return f"{address}?{urlencode(kept)}" if kept else address

    def out_of_body(self, value: Any, path: tuple[str, ...] = ("body",)) -> Any:
        """The conversation is left as it is, since its names are those of the agent's tools."""
        if isinstance(value, list):
            return [self.out_of_body(item, path) for item in value]
        if isinstance(value, dict):
            kept = CONVERSATION_KEYS if len(path) == 1 else ()
            return {key: item if key in kept else self.out_of_body(item, (*path, key)) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if _CREDENTIAL.fullmatch(path[-1]):
            self._take(" ".join(path), value)
            return MARK
        if any(map(is_secret_name, path[-2:])) and "properties" not in path:
            return self._digest(value)
        return self.out_of_url(value) if re.fullmatch(r"https?://\S+", value) else value

    def sources(self, variables: Mapping[str, str]) -> dict[str, list[str]]:
        """For each place that holds more than a placeholder, the variables that have its value."""
        found = {place: [name for name in variables if variables[name] == sent] for place, sent in self.sent.items()}
        return {place: names for place, names in found.items() if names or self.sent[place] in self.secrets}

    def _for_any_draw(self, value: str) -> str:
        return next((value.replace(each, "{session_id}") for each in self._session_ids if each in value), value)

    def _take(self, place: str, value: str) -> None:
        value = self.sent[place] = _SCHEME.sub("", self._for_any_draw(value).strip())
        if re.search(r"\d|[a-z][A-Z]|[A-Za-z]{20}", value):
            self.secrets.add(value)

    def _digest(self, value: str) -> str:
        if has_letters_and_digits(value := self._for_any_draw(value)):
            self.secrets.add(value)
        return f"[REDACTED {fingerprint(value)}]"
