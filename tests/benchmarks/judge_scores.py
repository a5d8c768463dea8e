"""The ratchet on a judge's scores, with no control: `python -m tests.benchmarks.judge_scores [BASELINES [SEED]]`.

A cell is the share of simulated runs blocked, over fresh baselines with 10 runs on each.
"""

import sys

import numpy as np
from threadpoolctl import threadpool_limits

from evalkit.policy.reference import Reference
from evalkit.policy.rules import Rules
from evalkit.policy.simulation import play
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.policy import Policy
from tests.fakes.ratchet_runs import totals_of_draws
from tests.fakes.runs import case

RUNS = 10
# The cases, the baseline's draws, and how far every case's mean score falls.
SHAPES = [(1, 10, 0), (12, 3, 0), (12, 10, 0), (164, 3, 0), (164, 10, 0), (12, 10, 0.04), (12, 10, 0.15), (12, 10, 0.3)]
JUDGES = {
    "SD 0.05": lambda means, cases, rng: rng.normal(means, 0.05),
    "SD 0.15": lambda means, cases, rng: rng.normal(means, 0.15),
    "SD 0.02, but 0.2 in one case of five": lambda means, cases, rng: rng.normal(means, np.where(cases % 5, 0.02, 0.2)),
    "Five levels, SD 0.08 before rounding": lambda means, cases, rng: np.round(4 * rng.normal(means, 0.08)) / 4,
}


def blocked(judge, size, draws, fall, rng):
    cases, means = [case(str(number), judges=["Goal"]) for number in range(size)], rng.uniform(0.85, 1, size)

    def scores(of, fall):
        return judge(means[of] - fall, of, rng).clip(0, 1)

    rows = scores(np.tile(np.arange(size)[:, None], draws), 0).tolist()
    entries = [BaselineEntry(fingerprint="", checks=[1] * draws, judges={"Goal": row}) for row in rows]
    reference = Reference(
        Rules(cases, Policy()), Baseline(cases={str(n): e for n, e in enumerate(entries)}), lambda _: ""
    )

    def draw(runs, wanted, on_main):
        return totals_of_draws(reference, wanted, "Goal", lambda _, of: scores(of, fall))

    return sum(ended.assessment.blocked.sum() for ended in play(reference, draw, RUNS)) / RUNS


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    rng = np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 1)
    print("| Judge | " + " | ".join(f"{size} x {draws}, falls {fall}" for size, draws, fall in SHAPES) + " |")
    with threadpool_limits(1, "blas"):
        for name, judge in JUDGES.items():
            shares = [np.mean([blocked(judge, *shape, rng) for _ in range(count)]) for shape in SHAPES]
            print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in shares) + " |", flush=True)
