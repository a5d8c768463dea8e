"""How often the evidence ratchet blocks an unchanged agent: `python -m tests.benchmarks.gate_rules_sweep [RUNS]`.

Real trials are split into a baseline and a candidate. Simulated suites are screened with a few runs each; the worst
of so many noisy figures overstates, so the worst cells are measured again, with RUNS new baselines each.
"""

import csv
import sys
from collections import defaultdict
from itertools import product

import numpy as np

from evalkit.stats.ratchet_model import RATES, binomial
from tests.fakes.ratchet_runs import SHARED, false_block_share, play, ratchet_for

rng = np.random.default_rng(1)

SHAPES = {
    "all 0.5": lambda cases: np.full(cases, 0.5),
    "all 0.9": lambda cases: np.full(cases, 0.9),
    "all 0.99": lambda cases: np.full(cases, 0.99),
    "Beta(2, 2)": lambda cases: rng.beta(2, 2, cases),
    "70% always pass, 30% at 0.6": lambda cases: np.where(rng.random(cases) < 0.7, 1, 0.6),
}
CASES = (1, 4, 12, 50, 200, 1000)
BASELINE_DRAWS = (1, 3, 10, 30)
DRAWS = ("auto", 3, 10)
MEASURED_AGAIN = 2


def real_trials():
    """For each file, one table of [task, trial] for each agent in it."""
    for path in sorted((SHARED / "corpus/trials").glob("*.csv")):
        agents = defaultdict(lambda: defaultdict(list))
        with path.open(encoding="utf-8") as lines:
            for line in csv.DictReader(lines):
                agents[line["model"]][line["task_id"]].append(int(float(line["reward"])))
        yield path.stem, [np.array(list(tasks.values())) for tasks in agents.values()]


def blocks_a_split(table, cases):
    """Whole trials go to one side or the other, so that whatever the tasks of one trial share is kept."""
    table = rng.permutation(rng.permutation(table)[:cases], axis=1)
    baseline, candidate = np.hsplit(table, [rng.integers(1, table.shape[1])])
    ratchet = ratchet_for(baseline.sum(1), baseline.shape[1])
    return ratchet.decide_fixed(candidate.sum(1), candidate.shape[1]).blocked


def report_real_trials(runs):
    print("| Real trials | 12 tasks | 50 tasks | all tasks |\n|---|---|---|---|")
    for name, tables in real_trials():
        shares = [
            np.mean([blocks_a_split(tables[run % len(tables)], cases) for run in range(runs)])
            for cases in (12, 50, None)
        ]
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def screen(shape, cases, baseline_draws, baselines):
    """The share blocked under each of DRAWS."""
    blocked = []
    for _ in range(baselines):
        rates = SHAPES[shape](cases)
        ratchet = ratchet_for(rng.binomial(baseline_draws, rates), baseline_draws)
        blocked.append([play(ratchet, [rates] * 3, rng, draws).blocked.mean() for draws in DRAWS])
    return np.mean(blocked, 0)


def measure(shape, cases, baseline_draws, **options):
    return false_block_share(lambda: SHAPES[shape](cases), baseline_draws, rng, **options)


def report_simulated(runs):
    cells = list(product(SHAPES, CASES, BASELINE_DRAWS))
    screened = np.array([screen(*cell, baselines=runs // 25) for cell in cells])
    print(f"\nMean of {len(cells)} cells at draws {DRAWS}: {', '.join(f'{share:.2%}' for share in screened.mean(0))}")
    print("\n| Draws | True rates | Cases | Baseline draws | Screened | Measured again |\n|---|---|---|---|---|---|")
    for draws, shares in zip(DRAWS, screened.T, strict=True):
        for worst in np.argsort(-shares)[:MEASURED_AGAIN]:
            again = measure(*cells[worst], baselines=runs, draws=draws)
            print(f"| {draws} | {' | '.join(map(str, cells[worst]))} | {shares[worst]:.1%} | {again:.1%} |", flush=True)


def report_other_rates(runs):
    print("\n| false_block_rate; 12 cases at 0.5, 3 baseline draws | auto | 3 draws | 10 draws |\n|---|---|---|---|")
    for rate in (0.005, 0.05, 0.1, 0.25):
        options = {"baselines": runs // 4, "runs": 4, "false_block_rate": rate}
        shares = [measure("all 0.5", 12, 3, draws=draws, **options) for draws in DRAWS]
        print(f"| {rate:.1%} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def report_one_case():
    """One case and fixed draws need no simulation: every outcome is added up, at every true rate."""
    found = []
    for baseline_draws in range(1, 31):
        ratchets = [ratchet_for([passes], baseline_draws) for passes in range(baseline_draws + 1)]
        for draws in range(1, 11):
            blocked = np.array([one.decide_fixed(np.arange(draws + 1)[:, None], draws).blocked for one in ratchets])
            shares = (binomial(baseline_draws) * (blocked @ binomial(draws))).sum(0)
            found.append((shares.max(), RATES[shares.argmax()], baseline_draws, draws))
    print("\n| One case: worst share | True rate | Baseline draws | Draws |\n|---|---|---|---|")
    for share, rate, baseline_draws, draws in sorted(found, reverse=True)[:5]:
        print(f"| {share:.1%} | {rate:.2f} | {baseline_draws} | {draws} |")


if __name__ == "__main__":
    for report in (report_real_trials, report_simulated, report_other_rates):
        report(int(sys.argv[1]) if sys.argv[1:] else 1000)
    report_one_case()
