import csv
import math
import random
from collections import defaultdict

import pytest

from evalkit.noise.agreement import Confusion
from evalkit.noise.study import agent_sd, gain_from_doubling, proposed_margin
from evalkit.stats.noise import flip_rate, pooled_variance, sd_interval, sd_of_mean
from tests.fakes.noisy_judges import continuous, stepped


def corpus_rows(shared, name, **where):
    with (shared / "corpus/judges" / name).open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if where.items() <= row.items()]


def by_item(rows, value):
    items = defaultdict(list)
    for row in rows:
        items[row["item_id"]].append(value(row))
    return list(items.values())


@pytest.mark.parametrize(("judge", "expected"), [("gpt-4o-mini", 0.0276), ("gpt-4.1-mini", 0.0793)])
def test_flip_rates_match_the_published_study(shared, judge, expected):
    rows = corpus_rows(shared, "repeats-coinflip-temp0.csv", judge=judge)
    assert round(flip_rate(by_item(rows, lambda row: row["verdict"])), 4) == expected


def test_pooled_sd_of_real_repeats_is_0_507(shared):
    scores = by_item(corpus_rows(shared, "repeats-gpt4-mt-bench.csv"), lambda row: float(row["score"]))
    low, high = sd_interval(scores)
    assert round(math.sqrt(pooled_variance(scores)), 4) == 0.5072
    assert 0.45 < low < 0.5072 < high < 0.57


@pytest.mark.parametrize(
    ("agent", "counts", "kappa"), [("OpenHands", (140, 190, 19, 17), 0.7995), ("MetaGPT", (69, 268, 17, 12), 0.7751)]
)
def test_kappa_against_real_labels(shared, agent, counts, kappa):
    rows = corpus_rows(shared, "human-vs-judge-devai-openhands-metagpt.csv", agent=agent)
    confusion = Confusion.of((row["human"] == "1", row["judge"] == "1") for row in rows)
    assert (confusion, round(confusion.kappa().value, 4)) == (counts, kappa)


def test_pooling_weighs_each_trace_by_its_repeats_and_ignores_their_means():
    assert pooled_variance([[0, 1], [0.3, 0.3, 0.3, 0.3], [0.9]]) == pytest.approx(0.5 / 4)


def test_one_score_has_an_unknown_spread():
    assert [pooled_variance([[1]]), sd_interval([[1]]), flip_rate([[True]])] == [None] * 3


def test_no_observed_noise_is_never_certain():
    few, many = [[0.1] * 10] * 3, [[0.1] * 10] * 300
    assert pooled_variance(few) == 0
    assert sd_interval(few) == (0, pytest.approx(1 / 3))
    assert 0 < sd_interval(many)[1] < 0.04
    assert proposed_margin(many, suite_sd=0, judges=1) == 0.02


@pytest.mark.parametrize(("noise", "mean", "sd"), [(continuous(0.1), 0.5, 0.1), (stepped(1), 0.9, 0.3)])
def test_the_interval_covers_the_true_sd_about_95_times_in_100(noise, mean, sd):
    rng = random.Random(0)
    intervals = [sd_interval([[noise(rng, mean) for _ in range(10)] for _ in range(12)]) for _ in range(400)]
    assert 0.92 <= sum(low <= sd <= high for low, high in intervals) / 400 <= 0.99


def test_the_mean_of_25_cases_is_five_times_steadier_than_one():
    assert sd_of_mean([0.01] * 25, [1] * 25) == pytest.approx(0.02)
    assert sd_of_mean([0.01, 0.01], [3, 1]) == pytest.approx(0.1 * math.sqrt(10) / 4)


def test_the_margin_covers_the_gap_between_two_runs():
    assert proposed_margin([[0.5, 0.51]], suite_sd=0.05, judges=1) == 0.14


def test_the_judges_noise_is_taken_out_of_the_agents():
    assert agent_sd([[0, 0.5, 1]], judge_sd=0.4, repeats=1) == pytest.approx(0.3)
    assert agent_sd([[0.5, 0.6]], judge_sd=0.4, repeats=1) == 0
    assert agent_sd([[0.5], [0.9]], judge_sd=0.4, repeats=1) is None


def test_repeats_do_nothing_for_a_steady_judge_and_as_much_as_draws_for_a_steady_agent():
    assert gain_from_doubling(agent_sd=0.2, judge_sd=0) == pytest.approx((0.293, 0), abs=0.001)
    assert gain_from_doubling(agent_sd=0, judge_sd=0.2) == pytest.approx((0.293, 0.293), abs=0.001)


def test_a_judge_that_passes_everything_has_a_kappa_of_zero():
    confusion = Confusion(both_pass=90, both_fail=0, judge_only_pass=10, label_only_pass=0)
    assert confusion.kappa().value == pytest.approx(0)
    assert (confusion.true_positive_rate().value, confusion.true_negative_rate().value) == (1, 0)


def test_labels_of_one_kind_leave_kappa_and_the_other_rate_undefined():
    confusion = Confusion(both_pass=5, both_fail=0, judge_only_pass=0, label_only_pass=0)
    assert (confusion.kappa().value, confusion.true_negative_rate().value) == (None, None)
    assert Confusion.of([]).kappa().value is None


def test_four_agreeing_labels_are_far_from_certain():
    kappa = Confusion(both_pass=2, both_fail=2, judge_only_pass=0, label_only_pass=0).kappa()
    assert (kappa.value, kappa.interval) == (1, pytest.approx((0.02, 1), abs=0.001))
