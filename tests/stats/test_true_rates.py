import numpy as np
import pytest

from evalkit.stats.estimates import sample_true_rates


def rates(passes, draws=10):
    return sample_true_rates(np.array(passes), np.full(len(passes), draws), 2000, np.random.default_rng(0))


def test_an_agent_that_never_wavered_is_deterministic():
    assert (rates([10, 10, 0]) == [1, 1, 0]).all()


def test_two_flaky_cases_do_not_make_a_hundred_steady_ones_flaky():
    found = rates([10] * 100 + [5, 6]).mean(0)
    assert found[0] > 0.999
    assert found[100:] == pytest.approx(0.55, abs=0.06)


def test_ten_of_ten_is_luck_in_a_suite_where_every_case_passes_nine_times_in_ten():
    passes = np.random.default_rng(1).binomial(10, 0.9, 300)
    assert rates(passes)[:, passes == 10].mean() == pytest.approx(0.9, abs=0.02)


def test_a_very_long_record_does_not_underflow():
    assert rates([2500, 5000], draws=5000).mean(0) == pytest.approx([0.5, 1], abs=0.01)
