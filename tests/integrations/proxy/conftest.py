import os

import pytest

from evalkit.integrations.proxy.upstreams import PROVIDERS
from tests.fakes.shop_model import PLAIN_AGENT, shop_model


@pytest.fixture
def model(monkeypatch):
    """Every provider's address is this model's, so that no test can reach a real one."""
    with shop_model() as served:
        for name in [*(name for each in PROVIDERS for name in each.variables + each.keys), "NO_PROXY", "no_proxy"]:
            monkeypatch.delenv(name, raising=False)
        served.key = f"key{os.urandom(8).hex()}"
        for provider in PROVIDERS:
            monkeypatch.setenv(provider.variables[0], served.url + "/v1" * provider.url.endswith("/v1"))
            monkeypatch.setenv(provider.keys[0], served.key)
        yield served


@pytest.fixture
def shop(make_suite, model):
    """A suite in which every fifth case uses the stock tool."""

    def make(code=PLAIN_AGENT, *, count=5, agent='python = "bot.py:agent"', toml="", each=None, files=None):
        cases = [
            {"id": f"{tool}-{number}", "input": f"{tool} A{number}", "expected_trajectory": [tool]}
            | {"assert": {"must_match": f"(shipped|plenty) A{number}"}}
            | (each or {})
            for number, tool in enumerate((["order"] * 4 + ["stock"]) * count)
        ]
        return make_suite(cases[:count], f"[agent]\n{agent}\n[agent.proxy]\n{toml}", {"bot.py": code} | (files or {}))

    return make
