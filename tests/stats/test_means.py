import numpy as np
import pytest

from evalkit.stats.estimates import Sums, draw_variances, estimate


def sums_of(*cases):
    columns = [(len(values), sum(values), sum(value**2 for value in values), 0, 0) for values in cases]
    return Sums(*np.array(columns, dtype=float).T)


def test_a_case_counts_once_however_many_draws_it_has():
    sums = sums_of([1, 1, 1, 0], [0], [])
    assert estimate(sums, np.ones(3), sums.variances).mean == 0.375


def test_the_error_is_that_of_redrawing_the_same_cases():
    sums = sums_of([1, 0, 1, 0], [1, 1, 1, 1])
    assert estimate(sums, np.ones(2), sums.variances).error == pytest.approx(np.sqrt(1 / 3 / 4) / 2)


def test_no_values_give_no_mean():
    assert np.isnan(estimate(sums_of([]), np.ones(1), np.zeros(1)).mean)


def test_equal_values_have_no_variance_despite_rounding():
    assert sums_of([0.94] * 10, [0.1] * 7).variances.tolist() == [0, 0]


def test_a_change_that_every_case_shares_is_not_taken_for_noise():
    before = sums_of([1, 1], [3, 3])
    assert draw_variances(sums_of([2], [6]), before, proportional=True).tolist() == [0, 0]
    assert draw_variances(sums_of([2], [4]), before, proportional=False).tolist() == [0, 0]
    assert draw_variances(sums_of([1], [5]), before, proportional=False).tolist() == [1, 1]
