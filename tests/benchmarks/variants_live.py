"""A sample of the runs of compare.py and blame.py, through the real commands, git and worker processes.

python -m tests.benchmarks.variants_live [RUNS] [FIRST_SEED]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.compare import CASES, rates
from tests.fakes.projects import PYTHON_AGENT, project

# It passes a case at the first of two rates, or at the second if it is the variant "b" or has every guilty rule.
AGENT = """\
import os, pathlib, random
RULES = pathlib.Path(__file__).with_name("prompt.md").read_text()
IS_WORSE = os.environ.get("VARIANT") == "b" or all(f"new rule {{rule}}." in RULES for rule in {guilty})
def answer(prompt, session):
    luck = random.Random(f"{seed} {{RULES}} {{os.environ.get('VARIANT')}} {{prompt}} {{session.draw}}").random()
    return "good" if luck < {rates}[int(prompt)][IS_WORSE] else "bad"
"""
RULES = "".join(f"old rule {number}.\n" for number in range(1, 17))


def run(seed, first, second, guilty, command, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        agent = AGENT.format(seed=seed, guilty=guilty, rates=np.transpose([first, second]).tolist())
        files, ids = {"evals/agent.py": agent, "evals/prompt.md": RULES}, [*map(str, range(len(first)))]
        settings = PYTHON_AGENT + '[variants.b]\nenv = {VARIANT = "b"}\n'
        repository = project(Path(scratch), files, settings=settings, ids=ids)
        repository.write({"evals/prompt.md": RULES.replace("old", "new")})
        line = [sys.executable, "-m", "evalkit", command, "evals", *arguments, "--no-report"]
        subprocess.run(line, cwd=repository.path, check=True, capture_output=True)
        return json.loads((repository.path / f"evals/.evalkit/{command}/{command}.json").read_text())


def compare(losers, seed):
    result = run(seed, *rates("mostly reliable", losers, np.random.default_rng(seed)), [0], "compare", ".", "b")
    is_right = result["pairs"][0]["outcome"] in (("worse",) if losers else ("same", "unclear"))
    return is_right, result["cost"]["agent_calls"]


def blame(count, seed):
    rng = np.random.default_rng(seed)
    guilty = sorted((rng.choice(16, count, replace=False) + 1).tolist())
    result = run(seed, rng.uniform(0.85, 1, 2), rng.uniform(0, 0.2, 2), guilty, "blame", "--base=main", "--case=*")
    return [hunk["line"] for hunk in result["hunks"]] == guilty, result["draws"]


def main(runs=10, first_seed=2_000_000):
    for name, trial, size in (
        ("equal variants", compare, 0),
        ("a gap in 10 cases", compare, 10),
        ("a gap in every case", compare, CASES),
        ("one bad hunk", blame, 1),
        ("two that only break together", blame, 2),
    ):
        right, draws = np.transpose([trial(size, seed) for seed in range(first_seed, first_seed + runs)])
        print(f"{name}: right in {right.sum()} of {runs}, with a median of {np.median(draws):.0f} draws", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
