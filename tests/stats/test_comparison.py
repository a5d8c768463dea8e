"""The comparison of two live sides."""

from itertools import product
from math import comb

import numpy as np
import pytest

from evalkit.stats.comparison import Tally, compare, fall_in_one, log_fall_in_all


def side(passes, draws):
    return Tally(*np.broadcast_arrays(np.array(passes), np.array(draws)))


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.97])
def test_the_mean_e_value_of_equal_sides_is_one_whatever_their_rate(rate):
    first, second = np.array(list(product(range(8), range(6)))).T
    chances = [
        comb(7, a) * comb(5, b) * rate ** (a + b) * (1 - rate) ** (12 - a - b)
        for a, b in zip(first, second, strict=True)
    ]
    e_values = np.exp(compare(side(first[:, None], 7), side(second[:, None], 5)).log_e_value)
    assert e_values @ chances == pytest.approx(1)


def test_only_the_case_that_differs_is_blamed_and_only_in_one_direction():
    first, second = side([8, 0, 8, 4], 8), side([8, 0, 0, 4], 8)
    found = compare(first, second)
    assert (found.is_worse(0.02), found.blame.tolist()) == (True, [False, False, True, False])
    assert not compare(second, first).is_worse(0.02)


def test_a_small_loss_in_every_case_adds_up():
    assert compare(side([5] * 40, 5), side([4] * 40, 5)).is_worse(0.02)
    assert not compare(side([5], 5), side([4], 5)).is_worse(0.02)


def test_very_many_draws_and_none_stay_finite():
    assert compare(side([5000, 0], [5000, 0]), side([0, 0], [5000, 0])).is_worse(0.001)
    assert compare(side([0], 0), side([0], 0)).log_e_value == pytest.approx(0)


def test_equal_counts_rule_a_fall_out_and_unequal_ones_do_not():
    earlier = side([10, 10], 10)
    cleared, open_ = fall_in_one(side([12, 12], 12), side([12, 6], 12), earlier)
    assert cleared < 0.01 < 10 < open_
    assert log_fall_in_all(side([4] * 12, 4), side([4] * 12, 4), 0.15) < -4
    assert log_fall_in_all(side([4] * 12, 4), side([3] * 12, 4), 0.15) > 4
