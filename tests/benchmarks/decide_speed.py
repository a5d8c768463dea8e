"""CPU seconds that the decision and the error rates take.

python -m tests.benchmarks.decide_speed
"""

import time

import numpy as np

from evalkit.policy import decide, error_rates, plan_next, suggest, trade_off
from evalkit.records.policy import Policy, Rule
from tests.fakes.runs import baseline_of, case, recorded

POLICY = Policy(rules={"GoalSuccessRate": Rule(floor=0.75, delta=0.1)})


def suite(size, rng):
    """Mostly reliable cases under one noisy judge: the cases, a baseline and a run of 10 draws each."""
    cases = [case(f"case-{number}", judges=["GoalSuccessRate"]) for number in range(size)]
    rates = np.where(rng.random(size) < 0.8, rng.uniform(0.97, 1, size), rng.uniform(0.5, 0.95, size))

    def results():
        passed = rng.random((size, 10)) < rates[:, None]
        return {one.id: "".join("01"[flag] for flag in row) for one, row in zip(cases, passed.tolist(), strict=True)}

    def judge(*_):
        return min(rng.normal(0.85, 0.08), 1.0)

    return cases, baseline_of(results(), cases, judge), recorded(results(), cases, judge)


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return f"{time.process_time() - start:12.3f}"


def main():
    rng = np.random.default_rng(0)
    columns = ["cases", "decide", "again", "plan_next", "error_rates", "suggest", "trade_off"]
    print("".join(f"{column:>12}" for column in columns))
    for size in (12, 200, 1_000, 10_000):
        cases, baseline, run = suite(size, rng)
        cells = [seconds(function, run, baseline, POLICY) for function in (decide, decide, plan_next)]
        if size <= 1_000:
            cells += [seconds(function, cases, baseline, POLICY) for function in (error_rates, suggest, trade_off)]
        print(f"{size:12}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
