"""Simulated nightly histories: healthy ones, and ones with a single fault.

A healthy history is not a still one. Merges nudge scores and cost, some nights are better than others, some cases are
flaky throughout, cases are added and edited, a regression lands and is reverted, and a run fails now and then.

    python -m tests.fakes.histories    # writes the example in data/history
"""

from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evalkit.integrations.aws.runtimes import Sweep
from evalkit.records.run import CanaryGroup, Cost
from evalkit.store.documents import write_lines
from evalkit.trends.history import CaseEntry, Entry

FAULTS = ("judge_drift", "missing_tool_spans", "compression", "flakiness", "cost_creep", "leftover_runtimes")
JUDGES = ("GoalSuccessRate", "Helpfulness")
FLOOR = 0.7
DAYS = 30


class Shape(NamedTuple):
    cases: int
    draws: int
    judge_sd: float = 0.04
    flaky_share: float = 0.2
    merge_chance: float = 0.8
    pass_or_fail: bool = False


SHAPES = {
    "6 cases x 3 draws": Shape(6, 3),
    "30 cases x 3 draws": Shape(30, 3),
    "200 cases x 1 draw": Shape(200, 1),
    "30 x 3, noisy": Shape(30, 3, judge_sd=0.12, flaky_share=0.6),
    "60 x 3, pass-or-fail judges": Shape(60, 3, pass_or_fail=True),
    "30 x 3, few merges": Shape(30, 3, merge_chance=0.1),
}


def simulate(shape, seed, faults=(), *, ids=None, days=DAYS):
    """The faults are:

    judge_drift         one judge scores 0.08 lower from a late day with no merge (if pass or fail, 0.25 lower)
    missing_tool_spans  half of the traces lose their tool calls in the last 4 runs
    compression         one judge's scores sink steadily, to a quarter of their height above the floor
    flakiness           a tenth of the cases, and at least two, pass half of the time in the last 12 runs
    cost_creep          the cost of a draw rises steadily, by 40% in all
    leftover_runtimes   runtimes are left over on every third day of the last 10
    """
    suite = _Suite(shape, np.random.default_rng(seed), faults, days)
    return [suite.night(day, ids or [f"case-{n}" for n in range(shape.cases)]) for day in range(days)]


class _Suite:
    def __init__(self, shape, rng, faults, days):
        self.shape, self.rng, self.faults, self.days = shape, rng, faults, days
        cases = shape.cases
        self.pass_rate = np.where(rng.random(cases) < shape.flaky_share, rng.uniform(0.7, 0.98, cases), 0.998)
        self.tool_rate = rng.choice([1, 0.7, 0], cases, p=[0.8, 0.1, 0.1])
        self.quality = rng.uniform(0.8, 0.95, (len(JUDGES), cases))
        self.price = rng.lognormal(-4.5, 0.7, cases)
        self.added = np.where(rng.random(cases) < 0.1, rng.integers(days, size=cases), 0)
        self.edited = np.where(rng.random(cases) < 0.05, rng.integers(days, size=cases), days)
        self.quality[:, self.added > 0] -= 0.1
        self.price[self.added > 0] *= 3
        self.bad_day = rng.integers(days * 2)
        self.commit, self.last_commit_run = rng.bytes(20).hex(), None
        self.has_drifted = False

    def night(self, day, ids):
        rng, when = self.rng, date(2026, 3, 2) + timedelta(day)
        is_bad = day in (self.bad_day, self.bad_day + 1)
        if (when.weekday() < 5 and rng.random() < self.shape.merge_chance) or day - self.bad_day in (0, 2):
            self.commit = rng.bytes(20).hex()
            self.quality += rng.normal(0, 0.003, (len(JUDGES), 1))
            self.price *= rng.lognormal(0, 0.01)
        known = {"started": f"{when}T03:17:00+00:00", "simulated": True, "sweep": self._sweep(day)}
        if rng.random() < 0.03:
            return Entry(status="error", **known)
        self.has_drifted |= "judge_drift" in self.faults and day >= 19 and self.commit == self.last_commit_run
        self.last_commit_run = self.commit
        cases = dict(self._cases(day, ids, is_bad))
        calls = len(cases) * self.shape.draws
        agent_usd = round(sum(case.cost_usd * case.draws for case in cases.values()), 4)
        judge_usd = round(2 * calls * 0.002 * rng.lognormal(0, 0.03), 4)
        return Entry(
            status="blocked" if is_bad else "pass",
            commit=self.commit,
            score=round(sum(case.passes for case in cases.values()) / max(calls, 1), 4),
            k=1,
            judges=dict.fromkeys(JUDGES, "simulated"),
            canary=self._canary(),
            floors=dict.fromkeys(JUDGES, FLOOR),
            cost=Cost(agent_calls=calls, judge_calls=2 * calls, agent_usd=agent_usd, judge_usd=judge_usd),
            cases=cases,
            **known,
        )

    def _cases(self, day, ids, is_bad):
        rng, size, left = self.rng, (self.shape.draws, self.shape.cases), self.days - day
        pass_rate, tool_rate = self.pass_rate.copy(), self.tool_rate.copy()
        if is_bad:
            pass_rate[-max(1, len(ids) // 10) :] = 0.1
        if "flakiness" in self.faults and left <= 12:
            there_throughout = np.flatnonzero((self.added == 0) & (self.edited == self.days))
            pass_rate[there_throughout[: max(2, len(ids) // 10)]] = 0.5
        if "missing_tool_spans" in self.faults and left <= 4:
            tool_rate /= 2
        checked, scores = rng.random(size) < pass_rate, self._scores(day)
        passed = checked & (scores >= 0.5).all(0)
        toolless = passed & (rng.random(size) >= tool_rate)
        creep = 1 + 0.4 * day / (self.days - 1) * ("cost_creep" in self.faults)
        costs = (self.price * creep * rng.lognormal(0, 0.03) * rng.lognormal(0, 0.3, size)).mean(0)
        judged, passes = checked.sum(0), passed.sum(0)
        means = ((scores * checked).sum(1) / np.maximum(judged, 1)).round(3)
        for n in np.flatnonzero(self.added <= day):
            yield (
                ids[n],
                CaseEntry(
                    fingerprint="edited" if day >= self.edited[n] else "first",
                    passes=int(passes[n]),
                    draws=size[0],
                    flaky=bool(0 < passes[n] < size[0]),
                    scores=dict(zip(JUDGES, means[:, n].tolist(), strict=True)) if judged[n] else {},
                    cost_usd=round(float(costs[n]), 5),
                    toolless=round(float(toolless[:, n].sum() / passes[n]), 3) if passes[n] else None,
                ),
            )

    def _scores(self, day):
        """Judges by draws by cases. One draw in fifty is a poor answer."""
        rng, quality = self.rng, self.quality.copy()
        if "compression" in self.faults:
            quality[0] -= (quality[0] - FLOOR) * 0.75 * day / (self.days - 1)
        quality[1] -= self._drift()
        size = (len(JUDGES), self.shape.draws, self.shape.cases)
        tonight = quality[:, None] + rng.normal(0, 0.004, (len(JUDGES), 1, 1))
        if self.shape.pass_or_fail:
            return (rng.random(size) < tonight).astype(float)
        tonight = np.where(rng.random(size[1:]) < 0.02, 0.2, tonight)
        return np.clip(tonight + rng.normal(0, self.shape.judge_sd, size), 0, 1)

    def _canary(self):
        """Ten frozen traces, or fewer, scored three times. Its own alarm stays off: only trends are measured."""
        traces, groups = min(self.shape.cases, 10), []
        error = (0.3 if self.shape.pass_or_fail else self.shape.judge_sd) / np.sqrt(3 * traces)
        for name, drift in zip(JUDGES, (0, self._drift()), strict=True):
            after = round(min(1, 0.88 - drift + self.rng.normal(0, np.hypot(error, 0.004))), 3)
            figures = {"before": 0.88, "after": after, "standard_error": round(float(error), 3), "margin": 0.1}
            groups.append(CanaryGroup(judge=name, group="passing", traces=traces, drifted=False, **figures))
        return groups

    def _drift(self):
        return self.has_drifted * (0.25 if self.shape.pass_or_fail else 0.08)

    def _sweep(self, day):
        open_now = int(self.rng.integers(2, 7))
        if "leftover_runtimes" in self.faults and self.days - day <= 10 and day % 3 == 0:
            names = [f"support_{day + n}" for n in range(3)]
            return Sweep(runtimes=open_now + 2, open_pull_requests=open_now, leftover=names, deleted=names)
        return Sweep(runtimes=int(self.rng.integers(open_now)), open_pull_requests=open_now)


if __name__ == "__main__":
    topics = ("refund", "cancel", "track", "address", "stock", "invoice")
    names = [f"{topic}-{kind}" for kind in ("simple", "late", "unclear") for topic in topics]
    example = simulate(Shape(len(names), 3), 1, set(FAULTS) - {"missing_tool_spans"}, ids=names)
    write_lines(Path(__file__).parents[2] / "data/history/history.jsonl", example)
