"""How often the trend signals fire on simulated 30-day histories, healthy and faulty.

python -m tests.benchmarks.signal_rates [HISTORIES]
"""

import sys

from evalkit.trends.history import Timeline
from evalkit.trends.signals import read_signals
from tests.fakes.histories import DAYS, FAULTS, SHAPES, simulate


def fired(history):
    return {signal.name for signal in read_signals(Timeline(history)) if signal.state == "fired"}


def main(healthy=200):
    few = healthy // 4
    print(f"| Suite | Healthy, day 30 (of {healthy}) | Healthy, any night (of {few}) | {' | '.join(FAULTS)} |")
    print("|---" * (3 + len(FAULTS)) + "|")
    for name, shape in SHAPES.items():
        histories = [simulate(shape, 30_000 + seed) for seed in range(healthy)]
        alarms = [fired(history) for history in histories]
        nightly = [set().union(*(fired(each[:day]) for day in range(2, DAYS + 1))) for each in histories[:few]]
        found = [
            sum(fault in fired(simulate(shape, 40_000 + seed, [fault])) for seed in range(few)) for fault in FAULTS
        ]
        rates = [sum(map(bool, alarms)) / healthy, sum(map(bool, nightly)) / few]
        cells = [*(f"{rate:.1%}" for rate in rates), *(f"{count / few:.0%}" for count in found)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
