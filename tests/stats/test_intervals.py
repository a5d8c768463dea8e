import pytest

from evalkit.stats.estimates import mean_interval, score_interval, wilson_interval


@pytest.mark.parametrize(("successes", "expected"), [(5, (0.2366, 0.7634)), (10, (0.7225, 1)), (0, (0, 0.2775))])
def test_wilson_interval_of_ten_trials(successes, expected):
    assert wilson_interval(successes, 10) == pytest.approx(expected, abs=1e-4)


def test_an_amount_cannot_be_negative():
    assert mean_interval(1, 1) == pytest.approx((0, 2.96), abs=1e-3)


def test_thirty_perfect_scores_leave_room_for_one_miss_in_ten():
    assert score_interval(1.0, 0.0, 30) == pytest.approx((0.905, 1), abs=1e-3)


def test_many_scores_give_the_normal_interval():
    assert score_interval(0.8, 0.02, 400) == pytest.approx((0.7608, 0.8392), abs=1e-4)
