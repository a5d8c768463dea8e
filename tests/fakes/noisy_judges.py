"""Simulated judges with a known noise, and gates run against them through the real canary."""

import random
from dataclasses import dataclass, field

from evalkit.agents.event_loop import run_sync
from evalkit.records.case import Case
from evalkit.records.policy import Policy, Rule
from evalkit.records.score import Score
from evalkit.records.trace import FrozenTrace
from evalkit.running.canary import check_canary, freeze


def steady(rng, mean):
    return mean


def continuous(sd):
    return lambda rng, mean: min(1.0, max(0.0, rng.gauss(mean, sd)))


def stepped(steps):
    """Rounds up or down at random, so that its mean is exact. One step makes it binary."""
    return lambda rng, mean: int(mean * steps + rng.random()) / steps


@dataclass
class NoisyJudge:
    """Its mean score is `means[trace.output]`."""

    noise: object = steady
    means: dict = field(default_factory=lambda: {"good": 0.8, "bad": 0.2})
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    calls: int = 0

    async def __call__(self, name, case, trace, repeat):
        self.calls += 1
        value = self.noise(self.rng, self.means[trace.output])
        return Score(case_id=case.id, draw=trace.draw, evaluator=name, status="scored", value=value, repeat=repeat)


def suite_of(passing=12, failing=4, judges=("Correctness",)):
    """The cases, and the traces to freeze."""
    cases = [Case(id=f"case-{number}", prompt="Hello", judges=list(judges)) for number in range(passing)]
    good = [FrozenTrace(case_id=case.id, output="good", passed=True) for case in cases]
    return cases, good + [FrozenTrace(case_id=case.id, draw=1, output="bad", passed=False) for case in cases[:failing]]


@dataclass
class Rates:
    false_alarms: float
    caught: float
    freeze_calls: float
    gate_calls: float


def simulate(noise, *, runs, margin=0.05, good=0.8, bad=0.2, judges=("Correctness",), seed=0):
    """Each run freezes afresh, then gates the same judge, and one that moved one group by twice the margin."""
    cases, candidates = suite_of(judges=judges)
    policy = Policy(rules={name: Rule(margin=margin) for name in judges})
    rng = random.Random(seed)
    means = {"good": good, "bad": bad}
    shifts = [{"good": good - 2 * margin}, {"bad": bad + 2 * margin}]

    async def drifts(judge, frozen):
        groups, _ = await check_canary(judge, cases, frozen, policy, judges)
        return {group.judge for group in groups if group.drifted}

    async def run(number):
        first, same = NoisyJudge(noise, means, rng), NoisyJudge(noise, means, rng)
        frozen = await freeze(first, cases, candidates, policy)
        alarm = bool(await drifts(same, frozen))
        caught = judges[0] in await drifts(NoisyJudge(noise, means | shifts[number % 2], rng), frozen)
        return alarm, caught, first.calls, same.calls

    outcomes = [run_sync(run(number)) for number in range(runs)]
    return Rates(*(sum(column) / runs for column in zip(*outcomes, strict=True)))
