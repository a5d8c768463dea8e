"""Time what a suite of conversations is used for, as whole processes, at a usual size and at ten times it.

python -m tests.benchmarks.features

The agent answers at once. Each case has two turns, a fixture and an end state, and needs one rule of the prompt.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.fakes.projects import PYTHON_AGENT, project

SIZES = (20, 200)
RULES = [f"Follow rule {number}." for number in range(10)]
CODE = """
from pathlib import Path
PROMPT = (Path(__file__).parent / "prompt.md").read_text()
class Shop(list):
    def __init__(self, case): pass
    def state(self): return {"turns": len(self)}
def answer(prompt, session):
    session.fixture.append(prompt)
    return "good" if f"rule {int(session.case.id) % 10}." in PROMPT else "bad"
"""
FROM_PYTHON = """
import evalkit
from evals.agent import Shop, answer
evalkit.run_gate("evals/cases.jsonl", answer, fixture=Shop, baseline="evals/baseline.json").assert_passed()
"""
UNCHANGED = {
    "`try`": ["-m", "evalkit", "try", "evals", "0"],
    "`gate --base --no-report`, passing": ["-m", "evalkit", "gate", "evals", "--base", "main", "--no-report"],
    "The same through the notebook, with the report": ["-m", "evalkit", "gate", "evals", "--base", "main"],
    "`run_gate` from Python": ["-c", FROM_PYTHON],
    "`pytest --evalkit`": ["-m", "pytest", "--evalkit", "evals"],
    "`mutate`, 10 rules": ["-m", "evalkit", "mutate", "evals", "evals/prompt.md"],
}
BROKEN = {
    "`gate --base --no-report`, blocked after asking main": UNCHANGED["`gate --base --no-report`, passing"],
    "`blame`, 4 hunks": ["-m", "evalkit", "blame", "evals", "--base", "main"],
    "`compare`, two variants": ["-m", "evalkit", "compare", "evals", ".", "main"],
}


def timed(arguments, folder, exit_code=0):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != exit_code:
        sys.exit(f"{arguments} exited with {done.returncode}:\n{done.stdout}{done.stderr[-2000:]}")
    return f"{time.perf_counter() - started:.1f} s"


def prompt(rules):
    return {"evals/prompt.md": "".join(f"- {rule}\n" for rule in rules)}


def times(folder, size):
    files = {"evals/agent.py": CODE} | prompt(RULES)
    keys = {"input": None, "turns": ["Hello", "Go on"], "assert": {"contains": "good", "state": {"turns": 2}}}
    settings = PYTHON_AGENT + 'fixture = "agent.py:Shop"\n'
    repository = project(folder, files, settings=settings, ids=list(map(str, range(size))), **keys)
    timed(["-m", "evalkit", "baseline", "evals"], repository.path)
    repository.commit({})
    column = [timed(arguments, repository.path) for arguments in UNCHANGED.values()]
    edited = [f"Always {rule.lower()}" if number in (0, 3, 9) else rule for number, rule in enumerate(RULES)]
    repository.write(prompt([*edited[:6], "Be brief.", *edited[7:]]))
    return column + [timed(arguments, repository.path, int("gate" in arguments)) for arguments in BROKEN.values()]


if __name__ == "__main__":
    columns = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(times(Path(scratch), size))
    print("| Work | " + " | ".join(f"{size} cases" for size in SIZES) + " |\n|---|---|---|")
    for row in zip(UNCHANGED | BROKEN, *columns, strict=True):
        print(f"| {' | '.join(row)} |")
