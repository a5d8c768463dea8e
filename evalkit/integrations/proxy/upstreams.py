"""An upstream is where an agent's model calls went before the proxy took its base-URL variable."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from evalkit.agents.http_client import is_web_address
from evalkit.agents.session import resolved
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings
from evalkit.store.secrets import read_dotenv

# An SDK will not start without a key, though a replay needs none.
PLACEHOLDER_KEY = "evalkit-placeholder"


class ModelApi(NamedTuple):
    """One provider's API, and the base-URL variables that its clients read.

    The first of its `variables` is always redirected. The others are only if set, as some clients refuse them.
    """

    url: str
    variables: tuple[str, ...]
    keys: tuple[str, ...]


PROVIDERS = (
    ModelApi("https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE"), ("OPENAI_API_KEY", "CODEX_API_KEY")),
    ModelApi(
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    ),
    ModelApi(
        "https://generativelanguage.googleapis.com", ("GOOGLE_GEMINI_BASE_URL",), ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    ),
)


class Upstream(NamedTuple):
    """The address to which the calls for one variable are forwarded."""

    url: str
    provider: ModelApi
    has_key: bool

    @property
    def is_providers_own(self) -> bool:
        return urlsplit(self.url).hostname == urlsplit(self.provider.url).hostname

    def address(self, path: str, query: str) -> str:
        """Only the path and the query are the caller's, so a request can reach no other host."""
        base = urlsplit(self.url)
        query = "&".join(filter(None, [base.query, query]))
        return base._replace(path=base.path.rstrip("/") + path, query=query).geturl()


def agent_variables(settings: AgentSettings, folder: Path) -> dict[str, str]:
    """What the agent would see with no proxy.

    A `.env` file counts too. Loading one overrides nothing, so our variables would otherwise hide its address.
    """
    source = (settings.python or "").rpartition(":")[0]
    home = folder / source if source.endswith(".py") else Path(source.replace(".", "/"))
    starts = [path.resolve() for path in (home, folder, Path())]
    places = dict.fromkeys(place for start in starts for place in (start, *start.parents))
    layers = [*(read_dotenv(place / ".env") for place in reversed(places)), os.environ, resolved(settings, {}).env]
    return {name: value.strip() for layer in layers for name, value in layer.items() if value.strip()}


def find_upstreams(variables: Mapping[str, str]) -> dict[str, Upstream]:
    """By the variable that is to be redirected."""
    found: dict[str, Upstream] = {}
    for provider in PROVIDERS:
        urls = {name: variables[name] for name in provider.variables if name in variables}
        for name, url in urls.items():
            if not is_web_address(url):
                raise InputError(f'[agent.proxy] cannot forward to {name} = "{url}"; write it like "{provider.url}"')
        urls = {provider.variables[0]: next(iter(urls.values()), provider.url)} | urls
        has_key = any(key in variables for key in provider.keys)
        found |= {name: Upstream(url, provider, has_key) for name, url in urls.items()}
    return found


def placeholder_keys(upstreams: Mapping[str, Upstream], used: Collection[str]) -> dict[str, str]:
    """Only for the variables that were used, because some frameworks choose their provider by which key is set."""
    lacking = [upstream for name, upstream in upstreams.items() if name in used and not upstream.has_key]
    return {upstream.provider.keys[0]: PLACEHOLDER_KEY for upstream in lacking}
