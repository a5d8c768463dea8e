"""Telling the crash of a Python agent or judge from a fault in what it depends on."""

import re
from collections.abc import Iterator, Mapping

from evalkit.agents.calls import http_fault
from evalkit.agents.user_code import describe_exception
from evalkit.records.errors import Unavailable

_STATUS = r"(?:40[123]|408|429|50[0234]|529)"
_OUTAGE = re.compile(
    rf"(?:^|(?:status|code|http|error)\W{{1,4}}){_STATUS}\b|too many requests|rate.?limit|throttl|overloaded"
    r"|(?:service|server).?unavailable|bad gateway|insufficient_quota|authentication.?error|(?:api)?connection.?error",
    re.IGNORECASE,
)
# An agent's own code can end in these too, so they count only when it was the model's call that failed.
_FAILED_CALL = re.compile(
    rf"\b{_STATUS}\b(?! tokens)|unavailable|connect|time.?out|timed out|authentic|denied|internal.?server",
    re.IGNORECASE,
)


def is_outage(error: str, *, of_a_model_call: bool = False) -> bool:
    return bool(_OUTAGE.search(error) or (of_a_model_call and _FAILED_CALL.search(error)))


# By class name, so that no provider's SDK has to be imported: the standard library, requests and botocore,
# the OpenAI and Anthropic SDKs and their relatives, httpx, aiohttp and urllib3.
CONNECTION_ERRORS = frozenset(
    {
        *("ConnectionError", "gaierror", "HTTPClientError", "APIConnectionError"),
        *("NetworkError", "ConnectTimeout", "RemoteProtocolError", "ProxyError"),
        *("ClientConnectionError", "NewConnectionError"),
    }
)


def infrastructure_fault(error: BaseException) -> Unavailable | None:
    """The fault behind `error`, looking through its causes. None if the function has only itself to blame."""
    for cause in _causes(error, set()):
        if isinstance(cause, Unavailable):
            return cause
        if fault := _status_fault(cause):
            return fault
        names = {kind.__name__ for kind in type(cause).__mro__}
        if names & CONNECTION_ERRORS and not isinstance(cause, BrokenPipeError):
            return Unavailable(describe_exception(cause))
    return None


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                yield from _causes(member, seen)
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _status_fault(error: BaseException) -> Unavailable | None:
    response = getattr(error, "response", None)
    statuses = [getattr(holder, name, None) for holder in (error, response) for name in ("status_code", "status")]
    if isinstance(response, dict):  # botocore
        statuses.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    status = next((status for status in statuses if isinstance(status, int)), None)
    if status is None:
        return None
    headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    return http_fault(status, describe_exception(error), headers if isinstance(headers, Mapping) else None)
