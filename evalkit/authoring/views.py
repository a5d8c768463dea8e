"""One case, as a card."""

import json
from typing import Any

import msgspec

from evalkit.records.case import Case
from evalkit.views.html import section


def case_html(case: Case) -> str:
    return section("case.html", case=case, fields=case_fields(case))


def case_fields(case: Case) -> dict[str, str]:
    """What the case asks for, under the keys of its line in the case file."""
    written: dict[str, Any] = msgspec.to_builtins(case)
    asserts = {f"assert.{key}": value for key, value in written.pop("assert", {}).items()}
    return {key: _as_text(value) for key, value in (written | asserts).items() if key not in ("id", "prompt")}


def _as_text(value: object) -> str:
    if isinstance(value, list) and value:
        return "\n".join(map(_as_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
