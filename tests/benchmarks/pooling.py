"""How soon `history=` follows main: `python -m tests.benchmarks.pooling [TRIALS]`.

Each trial is a new simulated suite of 12 cases. After its baseline, the first case moves on main. The table has the
share of the next changes that are blocked, without a control and with one, by the number of runs on main since.
"""

import sys

import numpy as np

import evalkit
from evalkit.trends.entries import entry_of

rng = np.random.default_rng(1)
RUNS = (1, 2, 3, 5, 10)
JUDGE_SD = 0.05
# The first case's pass rate, or its mean score, in the baseline, on main since, and in the change.
SCENARIOS = {
    "Nothing changes": (False, 0.99, 0.99, 0.99),
    "Main holds a case, and the change breaks it": (False, 0.99, 0.99, 0.02),
    "Main fixed a case, and the change breaks it again": (False, 0.02, 0.99, 0.02),
    "The same, for a case that passed 30%": (False, 0.3, 0.99, 0.3),
    "Main lost a case, and the change is innocent": (False, 0.99, 0.02, 0.02),
    "The same, for a case that still passes 30%": (False, 0.99, 0.3, 0.3),
    "Main raised a score from 0.6 to 0.95, and the change undoes it": (True, 0.6, 0.95, 0.6),
    "A score fell from 0.95 to 0.6 on main, and the change is innocent": (True, 0.95, 0.6, 0.6),
}


async def judge(name, case, trace):
    return float(np.clip(rng.normal(float(trace.output), JUDGE_SD), 0, 1))


def trial(is_judged, before, on_main, changed):
    others = np.where(rng.random(12) < 0.8, rng.uniform(0.97, 1, 12), rng.uniform(0.5, 0.95, 12))
    scoring = {"judges": ["Quality"]} if is_judged else {"assert": {"must_match": "right"}}
    cases = [{"id": str(case), "input": str(case), **scoring} for case in range(12)]
    options = {"judge": judge if is_judged else None, "concurrency": 1}

    def agent(first):
        async def answer(prompt):
            if is_judged:
                return str(first if prompt == "0" else 0.9)
            return "right" if rng.random() < (first if prompt == "0" else others[int(prompt)]) else "wrong"

        return answer

    baseline, history = evalkit.record_baseline(cases, agent(before), **options), []
    for runs in RUNS:
        while len(history) < runs:
            result = evalkit.run_gate(cases, agent(on_main), baseline=baseline, history=history, **options)
            history.append(entry_of(result, written=""))
        known = {"baseline": baseline, "history": history, **options}
        results = [evalkit.run_gate(cases, agent(changed), main=main, **known) for main in (None, agent(on_main))]
        yield [result.status == "blocked" for result in results]


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 100
    print(f"| Blocked, after this many runs on main | {' | '.join(map(str, RUNS))} |\n{'|---' * (len(RUNS) + 1)}|")
    for name, scenario in SCENARIOS.items():
        shares = np.mean([list(trial(*scenario)) for _ in range(trials)], axis=0)
        print(f"| {name} | {' | '.join(f'{alone:.0%} / {asked:.0%}' for alone, asked in shares)} |", flush=True)
