"""The one parser of a model's reply. It reads one declared field and never searches prose for a number."""

import re

from evalkit.records.errors import InputError
from evalkit.store.parsing import parse_json

_WRAPPED = re.compile(r"\s*(?:<think>.*?</think>\s*)?(?:```(?:json)?\s*(?P<fenced>.*)```\s*|(?P<bare>.*))", re.S | re.I)
_VERDICT_WORDS = {"true": True, "pass": True, "passed": True, "false": False, "fail": False, "failed": False}


class BadReply(Exception):
    """Its message completes "the judge's reply ..."."""


def parse_reply(text: str) -> tuple[float, str]:
    """The score and its reason."""
    reply = _json_object(text)
    score = reply.get("score")
    if isinstance(score, bool) or not isinstance(score, int | float):
        raise BadReply('has no number under "score"')
    if not 0 <= score <= 1:
        raise BadReply("is off the scale of 0 to 1")
    for key in ("pass", "passed", "verdict", "label"):
        # In the middle of the scale, the model may just draw its line elsewhere.
        passed = _VERDICT_WORDS.get(str(reply.get(key)).lower())
        if passed is not None and (score < 0.25 if passed else score > 0.75):
            raise BadReply(f'is ambiguous, as "{key}" contradicts "score"')
    return float(score), str(reply.get("reason") or "")


def _json_object(text: str) -> dict[str, object]:
    """Local models may put a block of thought before the object, or a code fence around it."""
    if not text.lstrip().startswith("{") and (wrapped := _WRAPPED.fullmatch(text)):
        text = wrapped["fenced"] or wrapped["bare"] or ""
    try:
        reply = parse_json(text, unique_keys=True)
    except InputError:
        if text.lstrip().startswith("{") and not text.rstrip().endswith("}"):
            raise BadReply("is cut off, or runs on after the JSON object") from None
        raise BadReply("is not one JSON object with each key once") from None
    if not isinstance(reply, dict):
        raise BadReply("is not a JSON object")
    return reply
