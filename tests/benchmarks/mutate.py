"""How often `evalkit mutate` marks a rule rightly, on simulated agents, through the shipped search.

python tests/benchmarks/mutate.py [RUNS] [FIRST_SEED] [SCENARIO_NUMBER]...
"""

import asyncio
import sys
from typing import NamedTuple

import numpy as np

from evalkit.variants.screening import CaseTally, Screening, default_draws


class Scenario(NamedTuple):
    """Deleting a `protected` rule lowers the pass rate of 1 to `most_cases` cases from a `good` range to a `bad` one.

    Besides, `flaky` cases pass 60% to 85% of draws, `failing` cases never pass, `fatal` rules crash the agent when they
    are deleted, and `exceptions` matter only while the rule before them stands.
    """

    rules: int = 40
    cases: int = 20
    protected: int = 20
    most_cases: int = 2
    good: tuple = (0.9, 1.0)
    bad: tuple = (0.0, 0.2)
    flaky: int = 0
    failing: int = 0
    fatal: int = 0
    exceptions: int = 0
    max_draws: int = 0


SCENARIOS = {
    "20 of 40 rules protected, each by 1 or 2 of 20 cases": Scenario(),
    "30 protected, each by 1 case": Scenario(protected=30, most_cases=1),
    "10 protected; 4 flaky and 2 failing cases, 1 fatal rule, 2 exceptions": Scenario(
        protected=10, flaky=4, failing=2, fatal=1, exceptions=2
    ),
    "20 protected; every case passes 85%, and 25% without its rule": Scenario(good=(0.85, 0.85), bad=(0.25, 0.25)),
    "... with --max-draws 1600": Scenario(good=(0.85, 0.85), bad=(0.25, 0.25), max_draws=1600),
}


def simulate(scenario, seed):
    """Each rule's right mark and its mark, the share of protecting cases named, the draws, and the variants."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(scenario.rules).tolist()
    protected, fatal = order[: scenario.protected], set(order[scenario.protected :][: scenario.fatal])
    good = [0.0] * scenario.failing + rng.uniform(0.6, 0.85, scenario.flaky).tolist()
    good += rng.uniform(*scenario.good, scenario.cases - len(good)).tolist()
    effects = [{} for _ in good]
    for rule in protected:
        for case in rng.choice(range(scenario.failing, len(good)), rng.integers(scenario.most_cases) + 1, False):
            effects[case][rule] = rng.uniform(*scenario.bad)
    exceptions, draws, variants = protected[: scenario.exceptions], 0, set()

    async def draw(deleted, counts):
        nonlocal draws
        draws += sum(counts.values())
        variants.add(deleted)
        if deleted & fatal:
            return {case: CaseTally(crashes=count) for case, count in counts.items()}
        felt = deleted - {rule for rule in exceptions if rule - 1 in deleted}
        tallies = {}
        for case, count in counts.items():
            rate = min([good[int(case)], *(rate for rule, rate in effects[int(case)].items() if rule in felt)])
            tallies[case] = CaseTally(passes := int(rng.binomial(count, rate)), count - passes)
        return tallies

    cases = [str(case) for case in range(scenario.cases)]
    max_draws = scenario.max_draws or default_draws(scenario.rules, scenario.cases)
    search = Screening(scenario.rules, cases, draw, max_draws)
    asyncio.run(search.run())
    right = ["caught" if rule in protected else "unclear" if rule in fatal else "missed" for rule in range(len(order))]
    marks = [search.outcome(rule) for rule in range(scenario.rules)]
    named = np.mean([str(case) in search.catching(rule) for case, rules in enumerate(effects) for rule in rules])
    return right, marks, named, draws, len(variants)


def main(runs=500, first_seed=1_000_000, *numbers):
    print("| Scenario | Right | Wrongly caught | Wrongly missed | Left unclear | Cases named | Mean draws | Variants |")
    print("|---" * 8 + "|")
    for number, (name, scenario) in enumerate(SCENARIOS.items(), 1):
        if numbers and number not in numbers:
            continue
        results = [simulate(scenario, seed) for seed in range(first_seed, first_seed + runs)]
        right, marks, named, draws, variants = map(np.array, zip(*results, strict=True))
        wrong = [(marks != right) & (marks == mark) for mark in ("caught", "missed", "unclear")]
        shares = " | ".join(f"{each.mean():.2%}" for each in (marks == right, *wrong, named))
        print(f"| {name} | {shares} | {draws.mean():.0f} | {variants.mean():.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
