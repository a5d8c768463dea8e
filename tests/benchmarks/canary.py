"""The canary's error rates and calls on simulated judges: `python -m tests.benchmarks.canary [RUNS]`."""

import sys

from tests.fakes.noisy_judges import continuous, simulate, steady, stepped

JUDGES = {
    "never varies": (steady, {}),
    "continuous, SD 0.05": (continuous(0.05), {}),
    "continuous, SD 0.10": (continuous(0.10), {}),
    "continuous, SD 0.15": (continuous(0.15), {"good": 0.7, "bad": 0.3}),
    "five steps": (stepped(4), {"good": 0.85, "bad": 0.15}),
    "binary, flips 5%, margin 0.15": (stepped(1), {"good": 0.95, "bad": 0.05, "margin": 0.15}),
    "binary, flips 5%": (stepped(1), {"good": 0.95, "bad": 0.05}),
    "three judges, SD 0.05": (continuous(0.05), {"judges": ("Correctness", "Helpfulness", "GoalSuccessRate")}),
}

if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    print("| Simulated judge | False alarms | Caught | Calls to freeze | Calls a gate |\n|---|---|---|---|---|")
    for name, (noise, options) in JUDGES.items():
        rates = simulate(noise, runs=runs, **options)
        cells = f"{rates.false_alarms:.1%} | {rates.caught:.1%} | {rates.freeze_calls:.0f} | {rates.gate_calls:.0f}"
        print(f"| {name} | {cells} |", flush=True)
