"""Finds a run's prompt and its answer among the many texts that its spans hold."""

import re
from typing import Any

from evalkit.agents.messages import Message, read_messages, user_texts
from evalkit.agents.values import as_text, decoded
from evalkit.integrations.otel import dialects
from evalkit.integrations.otel.activity import Activity
from evalkit.records.base import written

PROMPT_KEYS = ("messages", "new_message", "task", "prompt", "query", "question", "input", "inputs", "args", "kwargs")
ANSWER_KEYS = ("messages", "final_output", "answer", "response", "output", "outputs", "result", "raw", "content")
# Some instrumentations record a Python object's repr, or JSON that was cut short.
NOT_PROSE = re.compile(r"""\s*(\w+\(\w+=|<\w+(\.\w+)* object|\[*\{["']|None$|null$)""")
MAX_UNWRAPPING = 4


def prompt_of(wrappers: list[Activity], models: list[Activity]) -> str | None:
    """What the first turn was asked. A model sees it inside a template, so an agent span's version is better."""
    seen = next(filter(None, (_last_said(model.inputs, "user") for model in models)), None)
    for wrapper in wrappers:
        if models and wrapper.span.start_ns > models[0].span.start_ns:
            break
        value = decoded(_last_said(wrapper.inputs, "user") or wrapper.get(dialects.INPUT))
        if text := _prose(value):
            return text
        text = _unwrapped(value, PROMPT_KEYS, "user")
        if text and (seen is None or (text in seen and decoded(seen) != value)):
            return text
    return seen


def answer_of(wrappers: list[Activity], last_model: Activity | None) -> str | None:
    """What the last turn answered: an agent span's text, else the last model call's, else an agent span's data."""
    ended = last_model.span.end_ns if last_model else 0
    closing = [wrapper for wrapper in wrappers if wrapper.span.end_ns >= ended]
    closing.sort(key=lambda wrapper: wrapper.span.end_ns, reverse=True)
    for wrapper in closing:
        if text := _prose(decoded(_said(wrapper))):
            return text
    if closing and closing[0].error and not _said(closing[0]):
        return None  # The run crashed, and whatever the model said before that never reached the user.
    if last_model and (text := _reply(last_model)) is not None:
        return text
    for wrapper in closing:
        if not (said := _said(wrapper)):
            continue
        if wrapper.outputs or "final_result" in wrapper.attributes:
            return written(said)
        is_all_there_is = not last_model and isinstance(decoded(said), dict | list)
        return _unwrapped(decoded(said), ANSWER_KEYS, "assistant") or (written(said) if is_all_there_is else None)
    return None


def _said(activity: Activity) -> Any:
    return _last_said(activity.outputs, "assistant") if activity.outputs else activity.get(dialects.OUTPUT)


def _reply(model: Activity) -> str | None:
    # `output.value` on a model span may be a provider's whole response; the other names hold only the reply.
    is_raw = not model.outputs and "output.value" in model.attributes
    return _prose(_said(model)) if is_raw else as_text(_said(model))


def _last_said(messages: list[Message], role: str) -> str | None:
    if role == "user":
        return next(reversed(user_texts(messages)), None)
    return next((message.text for message in reversed(messages) if message.role == role), None)


def _prose(value: Any) -> str | None:
    return value if isinstance(value, str) and not NOT_PROSE.match(value) else None


def _unwrapped(value: Any, keys: tuple[str, ...], role: str, depth: int = MAX_UNWRAPPING) -> str | None:
    """The text inside a function's arguments or a graph's state."""
    if isinstance(value, str) or depth == 0:
        return _prose(value)
    if messages := read_messages(value if isinstance(value, list) else [value]):
        return _last_said(messages, role)
    if isinstance(value, dict):
        inner = [value[key] for key in keys if key in value] or (list(value.values()) if len(value) == 1 else [])
    else:
        inner = value[-1:] if isinstance(value, list) else []
    return next((text for item in inner if (text := _unwrapped(item, keys, role, depth - 1))), None)
