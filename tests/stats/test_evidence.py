from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.stats.ratchet import ROUNDS, BlindSpot
from tests.fakes.ratchet_runs import play, ratchet_for


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@st.composite
def suites(draw):
    """A baseline's passes and draws, and a run's, uneven on both sides."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    rates = rng.choice([0, 0.3, 0.6, 0.9, 1, 1], draw(st.integers(1, 20)))
    baseline_draws, draws = rng.choice([1, 3, 10, 30], len(rates)), rng.choice([0, 1, 3, 10], len(rates))
    kept = rng.choice([1, 1, 0.7, 0.2], len(rates))
    return rng.binomial(baseline_draws, rates), baseline_draws, rng.binomial(draws, rates * kept), draws


any_suite = settings(max_examples=100, deadline=None, derandomize=True)


@pytest.mark.parametrize("draws", ["auto", 3, 10])
@pytest.mark.parametrize(("passing", "failing"), [(1, 0), (1, 1), (1, 500), (2, 0), (6, 6), (200, 3), (5000, 5000)])
def test_deterministic_agent_is_blocked_when_one_case_breaks_and_only_then(passing, failing, draws, rng):
    main = np.array([1] * passing + [0] * failing)
    broken = np.append(0, main[1:])
    played = play(ratchet_for(main * 10), [main, broken], rng, draws)
    assert played.blocked.tolist() == [False, True]
    assert np.flatnonzero(played.blame[1]).tolist() == [0]


@pytest.mark.parametrize("rate", [0.001, 0.25])
@pytest.mark.parametrize("cases", [1, 12, 1000])
def test_deterministic_agent_is_judged_alike_at_either_end_of_the_false_block_rates(rate, cases, rng):
    main = np.ones(cases, int)
    played = play(ratchet_for(main * 10, false_block_rate=rate), [main, np.append(0, main[1:])], rng)
    assert played.blocked.tolist() == [False, True]


@pytest.mark.parametrize("flaky", [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_one_dead_and_two_flaky_cases_block_at_three_draws_a_side_although_another_was_fixed(flaky):
    look = ratchet_for([3, 3, 3, 3, 3, 0], 3).decide_fixed([0, *flaky, 3, 3, 3], 3)
    assert look.blocked
    assert look.blame.tolist() == [True, True, True, False, False, False]


def test_broken_case_blocks_however_many_others_were_fixed():
    look = ratchet_for([10] + [0] * 50 + [4] * 5).decide_fixed([0] + [10] * 55, 10)
    assert np.flatnonzero(look.blame).tolist() == [0]


def test_broad_loss_blocks_although_gains_leave_the_mean_higher():
    look = ratchet_for([10] * 20 + [3] * 20).decide_fixed([8] * 20 + [10] * 20, 10)
    assert look.blame.tolist() == [True] * 20 + [False] * 20


def test_pass_rate_falling_from_40_to_18_percent_blocks_at_two_draws_a_side():
    sizes = [22, 8, 8, 7, 5]
    main, here = np.repeat([0, 1, 1, 2, 2], sizes), np.repeat([0, 1, 0, 0, 2], sizes)
    look = ratchet_for(main, 2).decide_fixed(here, 2)
    assert look.blocked
    assert look.blame[(main == 2) & (here == 0)].all()


@pytest.mark.parametrize(("passes", "draws"), [([1] * 12, 3), ([4] * 12, 10)])
def test_agent_that_fails_everything_is_blocked_although_every_case_was_flaky(passes, draws, rng):
    assert play(ratchet_for(passes, draws), np.zeros(12), rng).blocked


def test_dip_means_more_where_nothing_wavers_than_where_everything_does():
    among_steady = ratchet_for([10] * 30).decide_fixed([4] + [10] * 29, 10)
    wavering = [9, 8, 7, 6, 5, 7, 6, 8, 7] * 3
    among_wavering = ratchet_for([10, *wavering]).decide_fixed([4, *wavering], 10)
    assert among_steady.blocked
    assert not among_wavering.blocked


@pytest.mark.parametrize("cases", [1, 12, 100])
@pytest.mark.parametrize(("baseline_draws", "draws"), [(10, 1), (10, 3), (20, 2), (30, 3)])
def test_one_failed_draw_alone_does_not_block(cases, baseline_draws, draws):
    ratchet = ratchet_for([baseline_draws] * cases, baseline_draws)
    assert not ratchet.decide_fixed([draws - 1] + [draws] * (cases - 1), draws).blocked


@any_suite
@given(suites())
def test_turning_a_pass_into_a_failure_never_lifts_a_block(suite):
    baseline_passes, baseline_draws, _, draws = suite
    failing_order = np.random.default_rng(0).permutation(np.repeat(np.arange(len(draws)), draws))
    failures = np.eye(len(draws), dtype=int)[failing_order].cumsum(0)
    blocked = (
        ratchet_for(baseline_passes, baseline_draws).decide_fixed(np.vstack([draws, draws - failures]), draws).blocked
    )
    assert not blocked[0]
    assert blocked.tolist() == sorted(blocked.tolist())


@any_suite
@given(suites())
def test_gains_change_neither_the_verdict_nor_the_blame(suite):
    baseline_passes, baseline_draws, passes, draws = suite
    held = passes * baseline_draws >= baseline_passes * draws
    ratchet = ratchet_for(baseline_passes, baseline_draws)
    # Against a thin baseline a net loss is a second way to block, which gains do bear on. `look` leaves it out.
    decide = partial(ratchet.look, round=ROUNDS) if ratchet.thin else ratchet.decide_fixed
    look = decide([passes, np.where(held, draws, passes)], draws)
    assert look.blocked[0] == look.blocked[1]
    assert look.blame[0].tolist() == look.blame[1].tolist()


@any_suite
@given(suites())
def test_block_blames_some_case_and_only_cases_that_fell(suite):
    baseline_passes, baseline_draws, passes, draws = suite
    look = ratchet_for(baseline_passes, baseline_draws).decide_fixed(passes, draws)
    assert look.blame.any() == look.blocked
    assert (passes * baseline_draws < baseline_passes * draws)[look.blame].all()


@any_suite
@given(suites())
def test_order_of_cases_changes_nothing(suite):
    forward, backward = (
        ratchet_for(baseline_passes, baseline_draws).look(passes, draws, 2)
        for baseline_passes, baseline_draws, passes, draws in (suite, [counts[::-1] for counts in suite])
    )
    assert forward.blame.tolist() == backward.blame[::-1].tolist()
    assert forward.next_draws.tolist() == backward.next_draws[::-1].tolist()


def test_runs_in_a_batch_are_decided_as_they_are_alone(rng):
    ratchet = ratchet_for([10, 10, 9, 7, 10, 0])
    passes = rng.binomial(3, 0.75, (4, 5, 6))
    together = ratchet.look(passes, 3, 1)
    assert 0 < together.blocked.mean() < 1
    for run in np.ndindex(4, 5):
        alone = ratchet.look(passes[run], 3, 1)
        assert (alone.blocked, alone.settled) == (together.blocked[run], together.settled[run])
        assert alone.next_draws.tolist() == together.next_draws[run].tolist()


def test_further_draws_go_to_the_case_in_doubt_and_none_to_one_that_never_passed():
    look = ratchet_for([10] * 49 + [0]).look([2] + [3] * 48 + [0], 3, 1)
    assert not look.settled
    assert look.next_draws[0] >= 4
    assert look.next_draws[1:].max() <= 1
    assert look.next_draws[-1] == 0


@pytest.mark.parametrize("cases", [12, 200, 10_000])
def test_steady_agent_is_cleared_with_at_most_three_draws_a_case(cases, rng):
    played = play(ratchet_for([10] * cases), np.ones(cases), rng)
    assert played.draws <= 3
    assert played.rounds <= 2


def test_cases_under_a_hard_rule_get_three_draws_and_every_case_gets_one():
    assert ratchet_for([10] * 10 + [0, 0], min_draws=[1] * 11 + [3]).first_draws()[-2:].tolist() == [1, 3]


def test_last_round_settles_what_is_still_in_doubt():
    ratchet, passes = ratchet_for([10] * 12), [2] + [3] * 11
    assert not ratchet.look(passes, 3, ROUNDS - 1).settled
    assert ratchet.look(passes, 3, ROUNDS).settled


@pytest.mark.parametrize("cases", [1, 12, 100])
def test_no_run_takes_more_than_the_most_draws(cases, rng):
    ratchet = ratchet_for([8] * cases)
    played = play(ratchet, np.full((300, cases), 0.7), rng)
    assert played.draws.max() * cases <= ratchet.first_draws().sum() + ratchet.most_draws()


@pytest.mark.parametrize(
    ("passes", "draws", "needed"), [([10] * 12, 10, 1), ([10], 10, 2), ([10] + [0] * 99, 10, 2), ([0] * 12, 10, None)]
)
def test_draws_needed_to_be_able_to_block(passes, draws, needed):
    assert ratchet_for(passes, draws).draws_needed() == needed


def test_blind_spot_of_a_clean_run_is_where_its_passes_become_a_one_in_ten_chance():
    ratchet = ratchet_for([10] * 12)
    assert ratchet.blind_spot([3] * 12, 3) == BlindSpot(one_case=0.55, every_case=0.07)  # 0.45**3 and 0.93**36 < 0.1
    assert ratchet.blind_spot([10] * 12, 10) == BlindSpot(one_case=0.25, every_case=0.02)


def test_run_with_no_draws_rules_nothing_out():
    assert ratchet_for([10] * 3).blind_spot([0] * 3, 0) == BlindSpot(one_case=1, every_case=1)


def test_baseline_is_thin_below_five_draws():
    assert [ratchet_for([draws] * 3, draws).thin for draws in (1, 4, 5, 10)] == [True, True, False, False]


def test_tens_of_thousands_of_draws_of_one_case_are_still_told_apart():
    look = ratchet_for([41_234], 50_000).decide_fixed([[41_100], [30_000]], 50_000)
    assert look.blocked.tolist() == [False, True]
