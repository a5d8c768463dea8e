"""The price of a model call, from the table that genai-prices ships. The table loads on first use, in about 0.2 s."""

import re
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from msgspec.structs import replace

from evalkit.records.base import total
from evalkit.records.trace import ModelCall, Trace

_SOLD_ONLY_AS_A_SERVICE = re.compile(r"gpt-(?!oss)|\bo\d|claude|gemini|grok|nova-")


def price(call: ModelCall, *, url: str | None = None) -> float | None:
    """What the call cost in dollars, or None if its model, its tokens or their price is unknown.

    Args:
        call: A cost that it states already is returned as it is.
        url: Where the model was called, if that is known, since each seller has its own prices.
    """
    if call.cost_usd is not None or not call.model or call.input_tokens is None or call.output_tokens is None:
        return call.cost_usd
    if (seller_id := seller(call.model, url)) is None:
        return None
    cached_tokens = min(call.cached_tokens or 0, call.input_tokens)
    return _listed_price(call.model, seller_id, call.input_tokens, cached_tokens, call.output_tokens)


def priced(trace: Trace) -> Trace:
    """The trace with its cost, if it states none and has a model and tokens."""
    if trace.cost_usd is not None or not trace.model:
        return trace
    calls = [event for event in trace.events if isinstance(event, ModelCall)]
    if total([call.input_tokens for call in calls]) != trace.input_tokens or not calls:
        calls = [ModelCall(input_tokens=trace.input_tokens, output_tokens=trace.output_tokens)]
    return replace(trace, cost_usd=total([price(replace(call, model=call.model or trace.model)) for call in calls]))


@lru_cache(maxsize=256)
def seller(model: str, url: str | None) -> str | None:
    """Whose prices apply: those at that address, or behind a gateway that the table does not know, the maker's.

    Nobody's apply to a model with open weights on the user's own network.
    """
    if url and _is_local(urlsplit(url).hostname or "") and not _SOLD_ONLY_AS_A_SERVICE.search(model.lower()):
        return None
    from genai_prices import Usage, calc_price

    for address in (url, None):
        with suppress(LookupError):
            return calc_price(Usage(input_tokens=1), model, provider_api_url=address).provider.id
    return None


@lru_cache(maxsize=4096)
def _listed_price(model: str, seller_id: str, input_tokens: int, cached_tokens: int, output_tokens: int) -> float:
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=input_tokens, cache_read_tokens=cached_tokens, output_tokens=output_tokens)
    return float(calc_price(usage, model, provider_id=seller_id).total_price)


def _is_local(host: str) -> bool:
    try:
        return ip_address(host).is_private
    except ValueError:
        return "." not in host or host.endswith((".local", ".localhost", ".internal"))
