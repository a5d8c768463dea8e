import pytest

from evalkit.agents.prices import price
from evalkit.records.trace import ModelCall


def call(model, **fields):
    return ModelCall(model=model, input_tokens=100_000, output_tokens=0, **fields)


def test_cached_tokens_cost_less():
    assert price(call("gpt-4o-mini")) == pytest.approx(0.015)
    assert price(call("gpt-4o-mini", cached_tokens=100_000)) == pytest.approx(0.0075)


@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-sonnet-5-5"])
def test_the_models_that_the_manual_names_have_a_price(model):
    assert price(call(model)) > 0


def test_a_stated_cost_is_kept_and_an_unknown_one_is_not_zero():
    assert price(call("gpt-4o-mini", cost_usd=3)) == 3
    assert [price(call("our-own")), price(call(None)), price(ModelCall(model="gpt-4o-mini"))] == [None] * 3


@pytest.mark.parametrize("host", ["127.0.0.1:11434", "localhost", "192.168.1.9", "ollama:11434"])
def test_on_the_users_network_only_a_model_that_cannot_run_there_has_a_price(host):
    assert price(call("deepseek-r1")) > 0
    assert price(call("deepseek-r1"), url=f"http://{host}/v1") is None
    assert price(call("gpt-4o-mini"), url=f"http://{host}/v1") > 0
