"""How often `evalkit blame` names the right hunks, on simulated agents, through the shipped search.

python tests/benchmarks/blame.py [RUNS] [FIRST_SEED]
"""

import asyncio
import sys
from typing import NamedTuple

import numpy as np

from evalkit.variants.search import Search, Seen


class Scenario(NamedTuple):
    """`guilty` hunks lower the pass rate of `regressed` cases among 20 from a `good` range to a `bad` one."""

    hunks: int = 16
    guilty: int = 1
    together: bool = True
    regressed: int = 2
    good: tuple = (0.85, 1.0)
    bad: tuple = (0.0, 0.2)
    dependencies: int = 0
    after_gate: bool = True
    renamed: int = 0  # so many innocent hunks fail, with no error, unless all or none of them are kept


SCENARIOS = {
    "one bad hunk among 16": Scenario(),
    "two that only break together": Scenario(guilty=2),
    "one, with one regressed case": Scenario(regressed=1),
    "one, with four regressed cases": Scenario(regressed=4),
    "one, where 0.8 falls to 0.3": Scenario(good=(0.8, 0.8), bad=(0.3, 0.3)),
    "one, and three hunks that need another to run": Scenario(dependencies=3),
    "one, and a rename whose two halves fail apart": Scenario(renamed=2),
    "one, and no gate to name the cases": Scenario(after_gate=False),
    "two that each break it": Scenario(guilty=2, together=False),
    "three that only break together": Scenario(guilty=3),
    "no bad hunk, two flaky cases named": Scenario(guilty=0, good=(0.3, 0.8)),
    "no bad hunk, and no gate": Scenario(guilty=0, after_gate=False),
}


def simulate(scenario, seed):
    """The guilty hunks, those that were named, and the draws."""
    rng = np.random.default_rng(seed)
    guilty = set(rng.choice(scenario.hunks, scenario.guilty, replace=False).tolist())
    needs = [rng.choice(scenario.hunks, 2, replace=False).tolist() for _ in range(scenario.dependencies)]
    cases = [f"case-{number}" for number in range(20)]
    regressed = rng.choice(cases, scenario.regressed, replace=False).tolist()
    good = {case: 0.98 if rng.random() < 0.7 else rng.uniform(0.4, 0.9) for case in cases}
    good |= {case: rng.uniform(*scenario.good) for case in regressed}
    bad = good | {case: rng.uniform(*scenario.bad) for case in regressed}
    rename = (
        set(rng.permutation(sorted({*range(scenario.hunks)} - guilty))[: scenario.renamed].tolist())
        if scenario.renamed
        else set()
    )
    draws = 0

    async def draw(applied, counts):
        nonlocal draws
        draws += sum(counts.values())
        if any(hunk in applied and needed not in applied for hunk, needed in needs):
            return {}
        is_broken = guilty and (guilty <= applied if scenario.together else guilty & applied)
        is_broken = is_broken or 0 < len(rename & applied) < len(rename)
        passes = {case: int(rng.binomial(count, (bad if is_broken else good)[case])) for case, count in counts.items()}
        return {case: Seen(passes[case], count - passes[case]) for case, count in counts.items()}

    search = Search(scenario.hunks, draw)
    reliable = [case for case in cases if rng.binomial(10, good[case]) >= 9]  # as a baseline would show
    asyncio.run(search.run(regressed if scenario.after_gate else [], reliable, sorted({*cases} - {*reliable})))
    return guilty, {hunk for cause in search.causes.values() for hunk in cause.hunks}, draws


def main(runs=500, first_seed=2_000_000):
    print(
        "| Scenario | Exactly right | An innocent hunk named | Median draws | 90th percentile |\n|---|---|---|---|---|"
    )
    for name, scenario in SCENARIOS.items():
        results = [simulate(scenario, seed) for seed in range(first_seed, first_seed + runs)]
        right = np.mean([named == guilty for guilty, named, _ in results])
        innocent = np.mean([bool(named - guilty) for guilty, named, _ in results])
        median, late = np.percentile([draws for *_, draws in results], [50, 90])
        print(f"| {name} | {right:.1%} | {innocent:.1%} | {median:.0f} | {late:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
