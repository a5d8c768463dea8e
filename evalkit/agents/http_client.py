"""The one HTTP client, for agents and models alike: which addresses it takes, and when it goes through a proxy.

aiohttp is slow to import, so it loads only when a client is opened.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from evalkit.records.errors import Unavailable
from evalkit.store.redaction import redact

if TYPE_CHECKING:
    import aiohttp

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
CONNECT_TIMEOUT_S = 10


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def open_client(url: str, *, has_key: bool) -> "aiohttp.ClientSession":
    """A client for one address. It keeps no cookies, which would carry one draw's session into the next.

    Pass headers with each request: aiohttp would copy a client's own into what it tells a proxy before TLS starts.
    Follow no redirects, which could carry a key to a host that nobody named.
    """
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        proxy=_proxy_for(url, has_key),
    )


@contextmanager
def connection_faults(opening: str) -> Iterator[None]:
    """Raise a failed connection as `Unavailable`, with a message that starts with `opening`."""
    import aiohttp

    try:
        yield
    except aiohttp.ClientError as error:
        retry = not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
        is_proxy = isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError)
        cause = redact(str(error)) or type(error).__name__
        raise Unavailable(f"{opening}: {'the proxy failed: ' if is_proxy else ''}{cause}", retry=retry) from None


def _proxy_for(url: str, has_key: bool) -> str | None:
    """The environment's proxy. A proxy reads all of a request without TLS, so one that holds a key goes direct."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    shows_key = parts.scheme == "http" and (has_key or parts.username or redact(url) != url)
    if shows_key or parts.hostname in LOOPBACK_HOSTS or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
