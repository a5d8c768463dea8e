"""Telling from an error's text alone that a service failed, and not the agent."""

import re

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
