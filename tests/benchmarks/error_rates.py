"""Predicted error rates beside those measured through `evalkit.run_gate`, on simulated agents and judges.

    python -m tests.benchmarks.error_rates [SUITES] [RUNS_A_SUITE] [SCENARIO]...

Each suite has its own true pass rates and its own baseline. The prediction sees only the baseline.
"""

import os
import sys
from dataclasses import dataclass, field

import msgspec
import numpy as np

import evalkit
from evalkit.policy import Drop, error_rates
from evalkit.records.case import Asserts, Case
from evalkit.records.policy import Policy

JUDGE = "GoalSuccessRate"


@dataclass(frozen=True)
class Scenario:
    """`judge` is None, "binary" or "continuous". `options` are those of `run_gate`."""

    drop: Drop
    options: dict = field(default_factory=dict)
    cases: int = 12
    critical: int = 0
    judge: str | None = None
    deterministic: bool = False


SCENARIOS = {
    "defaults": Scenario(Drop(cases=3, by=0.4)),
    "deterministic": Scenario(Drop(cases=1, by=0.5), critical=2, deterministic=True),
    "strict": Scenario(Drop(cases=1), {"ratchet": "strict"}),
    "3-draws": Scenario(Drop(cases=None, by=0.15), {"draws": 3}),
    "2-critical": Scenario(Drop(cases=None, by=0.1), critical=2),
    "binary-judge": Scenario(
        Drop(cases=None, by=0.1, judge=JUDGE), {"rules": {JUDGE: {"floor": 0.8, "delta": 0.08}}}, judge="binary"
    ),
    "continuous-judge": Scenario(
        Drop(cases=None, by=0.04, judge=JUDGE), {"rules": {JUDGE: {"delta": 0.03}}}, judge="continuous"
    ),
    "50-cases": Scenario(Drop(cases=3, by=0.4), cases=50),
}


class World:
    """One suite, and the truth about its agent. With a judge, the agent's faults show in the judge's score."""

    def __init__(self, scenario, rng):
        self.scenario, self.rng = scenario, rng
        size = scenario.cases
        solid = (rng.random(size) < 0.8) | (np.arange(size) < scenario.critical)
        self.rates = np.where(solid, rng.uniform(0.97, 1, size), rng.uniform(0.5, 0.95, size))
        if scenario.deterministic:
            self.rates = np.ones(size)
        self.levels = rng.uniform(0.7, 0.85, size)
        judged = {"judges": [JUDGE]} if scenario.judge else {"asserts": Asserts(must_match=["^1"])}
        self.cases = [
            Case(id=f"case-{i}", prompt=str(i), critical=i < scenario.critical, **judged) for i in range(size)
        ]

    def agent(self, drop=None):
        """It answers with the score it deserves."""
        rates, lowered, rng = self.rates.copy(), np.zeros(len(self.rates)), self.rng
        if drop:
            hit = slice(None) if drop.cases is None else rng.permutation(np.flatnonzero(rates > 0.9))[: drop.cases]
            if self.scenario.judge == "continuous":
                lowered[hit] = drop.by
            else:
                rates[hit] *= 1 - (drop.by / rates.mean() if drop.judge else drop.by)
        streams = rng.spawn(len(rates))

        async def answer(prompt):
            case = int(prompt)
            if self.scenario.judge == "continuous":
                return str(max(min(streams[case].normal(self.levels[case], 0.12), 1) - lowered[case], 0))
            return str(int(streams[case].random() < rates[case]))

        return answer


async def judge(name, case, trace):
    return float(trace.output)


def compare(scenario, suites, runs, seed=0):
    """For each suite, predicted and then measured: false blocks, catches, and agent calls when unchanged."""
    rng, rows = np.random.default_rng(seed), []
    judged = {"judge": judge} if scenario.judge else {}
    for _ in range(suites):
        world = World(scenario, rng)
        baseline = evalkit.record_baseline(world.cases, world.agent(), **judged)
        rates = error_rates(world.cases, baseline, msgspec.convert(scenario.options, Policy), drop=scenario.drop)
        unchanged, dropped = (
            [
                evalkit.run_gate(
                    world.cases, world.agent(drop), baseline=baseline, **judged, **scenario.options
                ).verdict
                for _ in range(runs)
            ]
            for drop in (None, scenario.drop)
        )
        measured = (
            np.mean([verdict.status != "pass" for verdict in unchanged]),
            np.mean([verdict.status == "blocked" for verdict in dropped]),
            np.mean([verdict.cost.agent_calls for verdict in unchanged]),
        )
        rows.append([(rates.false_blocks, rates.catches, rates.agent_calls), measured])
    return np.array(rows)


def main(suites=60, runs=12, *names):
    os.environ["TQDM_DISABLE"] = "1"
    print(f"{'predicted / measured':20}{'false blocks %':>24}{'catches %':>24}{'agent calls':>24}")
    for name in names or SCENARIOS:
        rows = compare(SCENARIOS[name], int(suites), int(runs)) * (100, 100, 1)
        errors = (rows[:, 0] - rows[:, 1]).std(0, ddof=1) / np.sqrt(len(rows))
        cells = (f"{a:.1f} / {b:.1f} (±{error:.1f})" for a, b, error in zip(*rows.mean(0), errors, strict=True))
        print(f"{name:20}" + "".join(f"{cell:>24}" for cell in cells), flush=True)
    print("± is the standard error of the difference, over suites.")


if __name__ == "__main__":
    main(*sys.argv[1:])
