"""Telling an outage of the model's provider from a fault of the agent's own.

An exception is an outage when it, or one of its causes, comes from a call to a model and says that the provider
failed. The same failure of the agent's own database or service is a crash, which the agent could have handled.

Workers import this module, so it needs only the quick parts of the standard library. Other libraries are known by
name, and none is imported.
"""

import math
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from traceback import walk_tb
from types import FrameType
from typing import Any

from evalkit.records.errors import Unavailable

_NO_ACCESS = re.compile(
    r"insufficient_quota|billing_hard_limit_reached|credit_balance_exhausted|credit balance is too low"
    r"|(?:spend|usage)_limit_exceeded|specified (?:workspace )?API usage limits"
    r"|API key (?:not valid|expired)|API_KEY_INVALID|ExpiredToken|UnrecognizedClient"
)
_THROTTLED = re.compile(r"(?:code|status)\W{1,4}429\b|too many requests|rate.?limit|throttl|resource_exhausted", re.I)
_AWS_THROTTLED = re.compile(r"(?:Throttling|TooManyRequests|LimitExceeded|ServiceQuotaExceeded)Exception")
FLAGGED_INPUT = re.compile(r"flagged|moderation|content_policy|content_filter|prompt injection")

_STATUS = r"(?:40[123]|408|429|50[0234]|529)"
_PROVIDER_FAILED = re.compile(
    rf"(?:^|(?:status|code|http|error)\W{{1,4}}){_STATUS}\b|overloaded|(?:service|server).?unavailable|bad gateway"
    r"|authentication.?error|api(?:connection|timeout)error|connection error|\b(?:server|api)_error\b"
    r"|server had an error|(?:internalServer|model(?:StreamError|Timeout|NotReady))Exception",
    re.I,
)
# An agent's own code can end in these too, so they count only when it was the model's call that failed.
_CALL_FAILED = re.compile(
    rf"\b{_STATUS}\b(?! tokens)|unavailable|connect|time.?out|timed out|authentic|denied|internal.?server", re.I
)
_BROKEN_CONNECTION = re.compile(
    r"Timeout|Connect|Network|Proxy|gaierror|SSL|URLError|HTTPClientError"
    r"|IncompleteRead|ChunkedEncoding|ClientPayload|(?<!Local)ProtocolError|DeadlineExceeded"
)

_MODEL_SDK = re.compile(
    r"(?:openai|anthropic|litellm|ollama|cohere|mistralai|groq|together|fireworks|cerebras|openrouter|xai_sdk|vertexai"
    r"|google\.(?:genai|generativeai|ai|adk\.models)|azure\.ai\.inference|huggingface_hub\.inference"
    r"|langchain_\w+\.(?:chat_models|llms|language_models)|llama_index\.llms|(?:agents|pydantic_ai|strands)\.models"
    r")(?:\.|$)"
)
_HTTP_CLIENT = re.compile(r"(?:http|httpx\d?|urllib3?|requests|aiohttp|botocore|aiobotocore)(?:\.|$)")
_MODEL_REQUEST = re.compile(
    r"/(?:completions|embeddings|(?:v1|openai)/(?:messages|responses)|api/(?:chat|generate|embed))/?(?:\?|$)"
    r"|:(?:stream)?(?:generateContent|rawPredict)|/model/.+/(?:converse|invoke)|^(?:Converse|InvokeModel)"
    r"|//[\w.-]*(?:openai\.com|openai\.azure\.com|anthropic\.com|openrouter\.ai|cohere\.(?:com|ai))\b"
    r'|^(?={)(?=.*"model": ?")(?=.*"(?:messages|prompt)": ?)',
    re.I,
)
_NAMED_REQUEST = re.compile(r"(?:(?:for|with) url:?|when calling the) '?([^\s']+)")
_NAMED_LIKE_AN_SDK_ERROR = re.compile(r"^(?:API(?:Status|Connection|Timeout)|RateLimit|Overloaded|Provider|Model|LLM)")


def http_fault(status: int, message: str, headers: Mapping[str, str] | None = None) -> Unavailable | None:
    """What an HTTP status says about the service, or None if the fault lies with the request."""
    if status == 403 and FLAGGED_INPUT.search(message):
        return None
    if status in (401, 402, 403) or (status in (400, 429) and _NO_ACCESS.search(message)):
        return Unavailable(message, retry=False)
    throttled = status == 429 or (status == 400 and bool(_AWS_THROTTLED.search(message)))
    if throttled or status in (408, 409, 424) or status >= 500:
        return Unavailable(message, throttled=throttled, retry_after_s=_retry_after_s(headers or {}))
    return None


def is_outage(error: str, *, of_a_model_call: bool = False) -> bool:
    """Whether an error that is known only by its text, as in a stream or a span, tells of a provider's outage."""
    if of_a_model_call and _CALL_FAILED.search(error):
        return True
    address = _NAMED_REQUEST.search(error)
    if address and not of_a_model_call and not _MODEL_REQUEST.search(address[1]):
        return False
    return any(pattern.search(error) for pattern in (_PROVIDER_FAILED, _THROTTLED, _NO_ACCESS))


def infrastructure_fault(error: BaseException, *, of_any_service: bool = False) -> Unavailable | None:
    """The outage behind `error`, looking through its causes. None if the function has only itself to blame.

    An agent answers for its own tools, so only its model's provider can have an outage. A judge is not under test,
    and `of_any_service` lets whatever it calls have one.
    """
    causes = list(_causes(error, set()))
    if any(isinstance(cause, TypeError) for cause in causes):
        # litellm reports a request that it could not even write as a failure of the server or the connection.
        causes = [cause for cause in causes if not type(cause).__module__.startswith("litellm")]
    for cause in causes:
        if isinstance(cause, Unavailable):
            return cause
        if (fault := _failure(cause)) and (of_any_service or _comes_from_a_model_call(cause)):
            return fault
        if fault := _error_taken_for_a_reply(cause):
            return fault
    return None


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                yield from _causes(member, seen)
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _failure(error: BaseException) -> Unavailable | None:
    """What the exception says of whichever service was called: by its status, or else its class, or else its text."""
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    response = _attribute(error, "response")
    body = str(_attribute(error, "body") or _attribute(response, "text") or "")[:500]
    if status := next((status for status in _statuses(error) if isinstance(status, int) and 400 <= status < 600), None):
        headers = _attribute(response, "headers") or _attribute(error, "headers")
        told = f"{message} {body}" if _NO_ACCESS.search(body) and not _NO_ACCESS.search(message) else message
        return http_fault(status, told, headers if hasattr(headers, "items") else None)
    if any(_BROKEN_CONNECTION.search(kind.__name__) for kind in type(error).__mro__):
        return Unavailable(message)
    # A validation error quotes what the model wrote, which may be about anything.
    return None if "Validation" in type(error).__name__ else _told_failure(message, body)


def _statuses(error: BaseException) -> Iterator[object]:
    response = _attribute(error, "response")
    yield from (_attribute(holder, name) for name in ("status_code", "status", "code") for holder in (error, response))
    if isinstance(response, dict):  # botocore
        yield response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _told_failure(message: str, body: str = "") -> Unavailable | None:
    text = f"{message} {body}"
    if not is_outage(text):
        return None
    return Unavailable(message, retry=not _NO_ACCESS.search(text), throttled=bool(_THROTTLED.search(text)))


def _comes_from_a_model_call(error: BaseException) -> bool:
    """Whether a model's SDK made the call, or else the request was one that only a model takes."""
    # A deadline cancels what it was waiting for, and only that exception shows where.
    waited = error.__cause__ if type(error.__cause__).__name__ == "CancelledError" else None
    frames = _frames(waited or error)
    own = max((place for place, frame in enumerate(frames) if not _is_library(frame)), default=-1)
    below = frames[own + 1 :]
    if any(_MODEL_SDK.match(module) for module in [type(error).__module__, *map(_module, below)]):
        return True
    clients = [frame for frame in below if _HTTP_CLIENT.match(_module(frame))]
    requests = [*_requests(error), *(text for frame in clients for text in _requests_in(frame))]
    if clients and not requests and own >= 0:
        # A body that is read in pieces no longer knows its request, but the reader holds the response.
        requests = [text for value in frames[own].f_locals.values() if _is_client(value) for text in _requests(value)]
    if requests:
        return any(_MODEL_REQUEST.search(text) for text in requests)
    return bool(_NAMED_LIKE_AN_SDK_ERROR.match(type(error).__name__))


def _error_taken_for_a_reply(error: BaseException) -> Unavailable | None:
    """A gateway may send its error with the status 200. The code that looks for the reply in it then fails."""
    if not isinstance(error, TypeError | LookupError) or not (frames := _frames(error)):
        return None
    lacks_a_reply = isinstance(error, KeyError) and error.args in (("choices",), ("candidates",))
    for value in frames[-1].f_locals.values():
        told = None
        if _MODEL_SDK.match(type(value).__module__):
            told = _attribute(value, "error")
        elif lacks_a_reply:
            told = value.get("error") if isinstance(value, dict) else _is_client(value) and _attribute(value, "text")
        if told:
            return _told_failure(f"the model's reply is an error: {str(told)[:500]}")
    return Unavailable("the model's reply has no choices") if _indexes_absent_choices(error) else None


def _indexes_absent_choices(error: BaseException) -> bool:
    """Whether it is `create(...).choices[0]` that failed, where no variable is left that holds the reply."""
    if "'NoneType' object is not subscriptable" not in str(error) or "openai" not in sys.modules:
        return False
    from dis import get_instructions

    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    if place is None:
        return False
    before = [each.argval for each in get_instructions(place.tb_frame.f_code) if each.offset < place.tb_lasti]
    return before[-2:] == ["choices", 0]


def _requests_in(frame: FrameType) -> Iterator[str]:
    for name, value in frame.f_locals.items():
        if name in ("url", "str_or_url", "body"):
            yield from _texts(value)
        elif _is_client(value):
            yield from _requests(value)


def _requests(holder: object) -> Iterator[str]:
    """The addresses, bodies and AWS operations of the requests that an exception or a client's object refers to."""
    for name in ("url", "full_url", "operation_name"):
        yield from _texts(_attribute(holder, name))
    request = _attribute(holder, "request") or _attribute(holder, "request_info")
    for name in ("url", "body", "content"):
        yield from _texts(_attribute(request, name))


def _texts(value: object) -> list[str]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value)] if value else []


def _attribute(holder: object, name: str) -> Any:
    """None also when a property raises, as the body of a response does that has not been read."""
    with suppress(Exception):
        return getattr(holder, name)
    return None


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_library(frame: FrameType) -> bool:
    return "-packages" in frame.f_code.co_filename or _module(frame).partition(".")[0] in sys.stdlib_module_names


def _is_client(value: object) -> bool:
    return bool(_HTTP_CLIENT.match(type(value).__module__))


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    values = {name.lower(): value for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(values[name]) / per_second):
                return seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(values["retry-after"]).timestamp() - time.time()
    return None
