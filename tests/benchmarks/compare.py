"""How often `evalkit compare` is right and how much it draws, on simulated agents, through the shipped statistics.

python tests/benchmarks/compare.py [RUNS] [FIRST_SEED]
"""

import sys

import numpy as np

from evalkit.variants.pairs import Comparer, VariantTally

CASES, GAP = 30, 0.15
T_95 = 2.045  # with 29 degrees of freedom
SUITES = {
    "mostly reliable": lambda rng: np.where(rng.random(CASES) < 0.7, 0.98, rng.uniform(0.4, 0.9, CASES)),
    "widely spread": lambda rng: rng.beta(2, 0.6, CASES),
    "all at 0.8": lambda rng: np.full(CASES, 0.8),
}


def rates(suite, losers, rng):
    """A variant's pass rates, and those of one that is 15 points lower through its `losers` best cases."""
    first = -np.sort(-SUITES[suite](rng))
    lost = first * (np.arange(CASES) < losers)
    return first, first - lost * min(1, GAP * CASES / lost.sum()) if losers else first


def simulate(suite, losers, seed, variants=2):
    """-1 if a later variant was called worse, else 1 if one was called better, else 0; and the draws."""
    rng = np.random.default_rng(seed)
    first, second = rates(suite, losers, rng)
    truth = {str(number): second if number else first for number in range(variants)}
    tallies = {name: VariantTally(*np.zeros((4, CASES), dtype=int)) for name in truth}
    comparer = Comparer(np.ones(CASES))
    while plan := comparer.next_draws(tallies, truth):
        for name, counts in plan.items():
            passes = rng.binomial(counts, truth[name])
            tallies[name].passes[:] += passes
            tallies[name].fails[:] += counts - passes
    outcomes = {gap.outcome for gap in comparer.gaps(tallies).values()}
    return -1 if "worse" in outcomes else int("better" in outcomes), sum(each.made.sum() for each in tallies.values())


def fixed_draws(suite, losers, seed):
    """The fewest draws, equal for each case, with which a paired t-test of the cases finds the gap in 90% of runs."""
    rng = np.random.default_rng(seed)
    first, second = np.transpose([rates(suite, losers, rng) for _ in range(4000)], (1, 0, 2))
    for draws in range(1, 200):
        gaps = rng.binomial(draws, first) - rng.binomial(draws, second)
        if np.mean(gaps.mean(1) > T_95 * gaps.std(1, ddof=1) / CASES**0.5) >= 0.9:
            return 2 * CASES * draws
    raise ValueError("the fixed test never gets there")


def main(runs=500, first_seed=4_000_000):
    seeds = range(first_seed, first_seed + runs)
    print("| Suite | Equal variants | Any pair called different |\n|---|---|---|")
    for suite, count in [*((suite, 2) for suite in SUITES), ("all at 0.8", 6)]:
        share = np.mean([simulate(suite, 0, seed, count)[0] != 0 for seed in seeds])
        print(f"| {suite} | {count} | {share:.1%} |", flush=True)
    print("\n| Suite | The gap lies in | Found | Fixed test's draws | Mean draws | Median |\n|---|---|---|---|---|---|")
    for suite in SUITES:
        for losers in (6, 10, CASES):
            found, draws = np.transpose([simulate(suite, losers, seed) for seed in seeds])
            fixed = fixed_draws(suite, losers, first_seed)
            used = " | ".join(f"{each:.0f} ({each / fixed:.0%})" for each in (draws.mean(), np.median(draws)))
            print(f"| {suite} | {losers} cases | {np.mean(found == -1):.1%} | {fixed} | {used} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
