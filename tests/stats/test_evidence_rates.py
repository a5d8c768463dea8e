"""A small seeded version of tests/benchmarks/gate_rules*.py. The bounds allow for the small number of runs."""

import numpy as np
import pytest

from tests.fakes.ratchet_runs import false_block_share, play, ratchet_for


def mostly_reliable(size):
    return lambda rng: np.where(rng.random(size) < 0.8, rng.uniform(0.97, 1, size), rng.uniform(0.5, 0.95, size))


# Each suite's true pass rates; its draws a case when unchanged; the share of each regression that must be caught.
SUITES = {
    "12 mostly reliable": (mostly_reliable(12), 3.5, [0.99, 0.85, 0.88]),
    "50 mostly reliable": (mostly_reliable(50), 4, [0.99, 0.78, 0.99]),
    "50 hard": (lambda rng: rng.beta(0.7, 0.5, 50), 5, [0.99, 0.50, 0.95]),
    "164 nearly deterministic": (
        lambda rng: rng.choice([0.995, 0.8, 0.6, 0.4, 0.2, 0.005], 164, p=[0.8, 0.05, 0.02, 0.02, 0.02, 0.09]),
        4,
        [0.99, 0.85, 0.99],
    ),
}
RUNS = 200


def slack(share, runs):
    """Two standard errors."""
    return 2 * np.sqrt(np.multiply(share, np.subtract(1, share)) / runs)


def scenario(rates, rng):
    """True rates, a 10-draw baseline, and the rates when unchanged, with one case broken, three flaky, or all lower."""
    reliable = rng.permutation(np.argsort(rates)[-max(4, (rates > 0.9).sum()) :])
    changed = np.array([rates, rates, rates, 0.85 * rates])
    changed[1, reliable[0]], changed[2, reliable[:3]] = 0.02, 0.6
    return rates, rng.binomial(10, rates), changed


@pytest.mark.parametrize("suite", SUITES)
def test_regressions_are_caught_and_named_while_unchanged_agents_pass_cheaply(suite):
    rng, (true_rates, most_draws, catches) = np.random.default_rng(1), SUITES[suite]
    runs = [scenario(true_rates(rng), rng) for _ in range(RUNS)]
    played = [play(ratchet_for(baseline), changed, rng) for _, baseline, changed in runs]
    blocked, blame, draws, _ = map(np.array, zip(*played, strict=True))

    assert blocked[:, 0].mean() <= 0.02 + slack(0.02, RUNS)
    assert draws[:, 0].mean() <= most_draws + 2 * draws[:, 0].std() / np.sqrt(RUNS)
    assert (blocked[:, 1:].mean(0) >= catches - slack(catches, RUNS)).all()

    broken = np.array([changed[1] != main for main, _, changed in runs])
    assert (blame[:, 1] & broken).any(-1)[blocked[:, 1]].mean() >= 0.98
    assert (blame[:, 1] & ~broken).any(-1)[blocked[:, 1]].mean() <= 0.05 + slack(0.05, RUNS)


@pytest.mark.parametrize("draws", ["auto", 10])
@pytest.mark.parametrize(
    ("rates", "baseline_draws"),
    [
        ([0.5], 10),
        ([0.5] * 12, 1),
        ([0.5] * 12, 3),
        ([0.9] * 12, 1),
        ([0.9] * 12, 10),
        ([1] * 35 + [0.6] * 15, 1),
        ([0.5] * 1000, 1),
        ([0.8] * 12, np.array([1, 3, 30] * 4)),
    ],
    ids=["one case", "0.5, 1", "0.5, 3", "0.9, 1", "0.9, 10", "some flaky, 1", "1000 cases, 1", "uneven"],
)
def test_unchanged_agent_is_seldom_blocked_on_thin_baselines_and_flaky_suites(rates, baseline_draws, draws):
    rng = np.random.default_rng(1)
    assert false_block_share(lambda: np.array(rates), baseline_draws, rng, baselines=120, runs=3, draws=draws) <= 0.04


def test_higher_false_block_rate_buys_catches_and_is_kept():
    rng, main = np.random.default_rng(1), np.full(12, 0.8)

    def blocked(rate):
        ratchets = [ratchet_for(rng.binomial(10, main), false_block_rate=rate) for _ in range(60)]
        return np.mean([play(one, [main, main * 0.85] * 5, rng).blocked.reshape(5, 2) for one in ratchets], (0, 1))

    careful, eager = blocked(0.005), blocked(0.2)
    assert careful[0] <= 0.01
    assert eager[0] <= 0.2
    assert eager[1] > careful[1] + 0.2
