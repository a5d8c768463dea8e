"""The evidence ratchet beside rival rules, on simulated agents: `python -m tests.benchmarks.gate_rules [RUNS [SEED]]`.

The suites, changes and rivals are those of ../shared/gate_rules.py. Every run has a new suite and a new baseline,
and all rules meet the same ones. A cell is the share of runs blocked, then the mean draws a case.
"""

import sys

import numpy as np

from tests.fakes.ratchet_runs import load_scenarios, play, ratchet_for, scenario_runs

OUR_DRAWS = {"**evalkit, auto**": "auto", "evalkit, 3 draws": 3, "evalkit, 10 draws": 10}


def row(label, blocked, draws):
    cells = [f"{share:.1%} / {cost:.1f}" for share, cost in zip(np.mean(blocked, 0), np.mean(draws, 0), strict=True)]
    return f"| {label} | {' | '.join(cells)} |"


def naming(runs, played, change):
    """Whom the blocks blamed when one case was broken."""
    broken = np.array([changed[change] != main for main, _, changed in runs])
    blocked = np.array([one.blocked[change] for one in played])
    blame = np.array([one.blame[change] for one in played])
    named, innocent = (blame & broken).any(-1)[blocked].mean(), (blame & ~broken).any(-1)[blocked].mean()
    return f"one-broken: the broken case is named in {named:.1%} of blocks, an innocent one in {innocent:.1%}"


def report(scenarios, suite, count, rng):
    runs = list(scenario_runs(scenarios, suite, count, rng))
    ours = {label: [] for label in OUR_DRAWS}
    for _, baseline, changed in runs:
        ratchet = ratchet_for(baseline, scenarios.BASE_DRAWS)
        for label, draws in OUR_DRAWS.items():
            ours[label].append(play(ratchet, changed, rng, draws))

    print(f"\n| {suite} | {' | '.join(scenarios.CHANGES)} |\n|---|---|---|---|---|")
    for label, played in ours.items():
        print(row(label, [one.blocked for one in played], [one.draws for one in played]))
    for label, rule in scenarios.RULES.items():
        results = np.array(
            [[rule(main, rates, baseline, rng) for rates in changed] for main, baseline, changed in runs]
        )
        print(row(label, results[..., 0], results[..., 1]))

    auto = next(iter(ours.values()))
    print(f"\n{naming(runs, auto, scenarios.CHANGES.index('one-broken'))}")
    rounds, draws = np.mean([one.rounds[0] for one in auto]), [one.draws[0] for one in auto]
    spent = f"{np.mean(draws):.2f} draws a case, and over {np.quantile(draws, 0.99):.0f} in 1% of runs"
    print(f"unchanged: {rounds:.1f} rounds, {spent}", flush=True)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    rng = np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 1)
    scenarios = load_scenarios()
    for suite in scenarios.SUITES:
        report(scenarios, suite, count, rng)
