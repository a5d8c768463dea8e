import csv
from collections import Counter
from math import comb

import numpy as np
import pytest

from evalkit.stats.estimates import pass_k


def test_two_of_four_passes_give_one_pair_in_six():
    assert pass_k([4, 2, 1, 0], 4, 2).tolist() == pytest.approx([1, 1 / 6, 0, 0])


def test_each_case_may_have_its_own_k():
    assert pass_k([9, 9, 0], [10, 10, 0], [1, 3, 0]).tolist() == pytest.approx([0.9, 0.7, 1])


def test_the_estimate_is_unbiased():
    passes = np.arange(11)
    chances = [comb(10, count) * 0.8**count * 0.2 ** (10 - count) for count in passes]
    assert chances @ pass_k(passes, 10, 3) == pytest.approx(0.8**3)


def test_k_above_the_draws_is_refused():
    with pytest.raises(ValueError, match="at least k draws"):
        pass_k([2], [2], 3)


def test_real_airline_trials_give_the_published_figures(shared):
    with (shared / "corpus/trials/tau-airline-gpt4o.csv").open() as lines:
        rows = list(csv.DictReader(lines))
    draws = Counter(row["task_id"] for row in rows)
    passes = Counter(row["task_id"] for row in rows if float(row["reward"]) == 1)
    figures = [pass_k([passes[task] for task in draws], list(draws.values()), k).mean() for k in (1, 2, 3, 4)]
    assert np.round(figures, 3).tolist() == [0.420, 0.273, 0.220, 0.200]
