"""The same kind of simulated agents through `evalkit.run_gate`: `python -m tests.benchmarks.gate_rules_live [RUNS]`.

It shows that the figures of gate_rules.py hold for the whole gate, and for cases that a noisy judge scores.
"""

import sys
from statistics import NormalDist

import numpy as np

import evalkit
from evalkit.records.case import Asserts, Case
from tests.fakes.ratchet_runs import load_scenarios, scenario_runs

rng = np.random.default_rng(1)
JUDGE_SD = 0.15


def agent_passing_at(rates):
    return lambda prompt: "right" if rng.random() < rates[int(prompt)] else "wrong"


def agent_scoring_around(rates):
    """It answers with the mean score at which `noisy_judge` passes it at its rate."""
    return lambda prompt: str(0.5 + JUDGE_SD * NormalDist().inv_cdf(rates[int(prompt)]))


def noisy_judge(name, case, trace):
    return float(np.clip(rng.normal(float(trace.output), JUDGE_SD), 0, 1))


def gate_each(main, changed, *, judged, baseline_draws=10):
    """For each row of changed rates: whether it failed to pass, whether it was blocked, and the draws a case."""
    scoring = {"judges": ["Correctness"]} if judged else {"asserts": Asserts(must_match=["right"])}
    cases = [Case(id=f"case-{number}", prompt=str(number), **scoring) for number in range(len(main))]
    agent, judge = (agent_scoring_around, noisy_judge) if judged else (agent_passing_at, None)
    baseline = evalkit.record_baseline(cases, agent(main), judge=judge, draws=baseline_draws, concurrency=1)
    results = [
        evalkit.run_gate(cases, agent(rates), baseline=baseline, judge=judge, concurrency=1) for rates in changed
    ]
    return [
        (one.status != "pass", one.status == "blocked", one.verdict.cost.agent_calls / len(main)) for one in results
    ]


def report(label, results):
    """Anything but a pass counts against an unchanged agent, and only a block counts as a catch."""
    not_passed, blocked, draws = np.mean(results, 0).T
    cells = [f"{share:.1%} / {cost:.1f}" for share, cost in zip([not_passed[0], *blocked[1:]], draws, strict=True)]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    scenarios = load_scenarios()
    print(f"| Through run_gate | {' | '.join(scenarios.CHANGES)} |\n|---|---|---|---|---|")
    for label, judged in (("pr12, code checks", False), ("pr12, noisy judge", True)):
        runs = scenario_runs(scenarios, "pr12", count, rng)
        report(label, [gate_each(main, changed, judged=judged) for main, _, changed in runs])
    halves = np.full(12, 0.5)
    thin = [gate_each(halves, [halves], judged=True, baseline_draws=3)[0] for _ in range(5 * count)]
    not_passed, blocked, _ = np.mean(thin, 0)
    print(f"\n12 unchanged cases at 0.5, noisy judge, 3 baseline draws: {blocked:.1%} blocked")
    print(f"and {not_passed - blocked:.1%} inconclusive or error")
