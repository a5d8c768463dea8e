"""What a judge's call cost: by the suite's own prices, or else by the table that genai-prices ships."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from evalkit.agents.event_loop import in_thread
from evalkit.records.settings import JudgeSettings
from evalkit.scoring.judges.service import Completion

HEAD_START_S = 0.03

Price = Callable[[int, int, int], float]


class Prices:
    def __init__(self, settings: JudgeSettings, model: str, url: str) -> None:
        self._input, self._output = settings.input_usd_per_million, settings.output_usd_per_million
        self._model, self._url = model, url
        self._listed: asyncio.Task[Price | None] | None = None

    def problems(self) -> list[str]:
        if (self._input is None) != (self._output is None):
            return ["[judge] has only one of input_usd_per_million and output_usd_per_million; set both"]
        return []

    def start_loading(self) -> None:
        """The table takes 0.2 s to import, which can pass while the first requests are out."""
        if self._listed is None and self._input is None:
            self._listed = asyncio.create_task(self._load())

    async def usd(self, completion: Completion) -> float | None:
        if completion.input_tokens is None or completion.output_tokens is None:
            return None
        if self._input is not None and self._output is not None:
            return (completion.input_tokens * self._input + completion.output_tokens * self._output) / 1e6
        price = await asyncio.shield(self._listed) if self._listed else None
        cached_tokens = min(completion.cached_tokens or 0, completion.input_tokens)
        return price(completion.input_tokens, cached_tokens, completion.output_tokens) if price else None

    async def _load(self) -> Price | None:
        await asyncio.sleep(HEAD_START_S)
        return await in_thread(_listed_price, self._model, self._url)


def _listed_price(model: str, url: str) -> Price | None:
    """The price at that address. Behind a gateway that the table does not know, the maker's own."""
    from genai_prices import Usage, calc_price

    @cache
    def price(seller: str, input_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        usage = Usage(input_tokens=input_tokens, cache_read_tokens=cached_tokens, output_tokens=output_tokens)
        return float(calc_price(usage, model, provider_id=seller).total_price)

    for address in (url, None):
        with suppress(LookupError):
            return partial(price, calc_price(Usage(input_tokens=1), model, provider_api_url=address).provider.id)
    return None
