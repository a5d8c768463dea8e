"""A small seeded version of tests/benchmarks/gate_rules*.py. The bounds allow for the small number of runs."""

import numpy as np
import pytest

from tests.fakes.ratchet_runs import false_block_share, load_scenarios, play, ratchet_for, scenario_runs

# Draws a case when unchanged, then the share of one-broken, three-flaky and all-15% that must be caught.
TARGETS = {
    "pr12": (3.5, [0.99, 0.85, 0.88]),
    "mid50": (4, [0.99, 0.78, 0.99]),
    "hard50": (5, [0.99, 0.50, 0.95]),
    "real164": (4, [0.99, 0.85, 0.99]),
}
RUNS = 200


def slack(share, runs):
    """Two standard errors."""
    return 2 * np.sqrt(np.multiply(share, np.subtract(1, share)) / runs)


@pytest.mark.parametrize("suite", TARGETS)
def test_regressions_are_caught_and_named_while_unchanged_agents_pass_cheaply(shared, suite):
    rng = np.random.default_rng(1)
    runs = list(scenario_runs(load_scenarios(shared), suite, RUNS, rng))
    played = [play(ratchet_for(baseline), changed, rng) for _, baseline, changed in runs]
    blocked, blame, draws, _ = map(np.array, zip(*played, strict=True))
    most_draws, catches = TARGETS[suite]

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
