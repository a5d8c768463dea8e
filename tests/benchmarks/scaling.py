"""Time each command, as a whole process, at a usual size and at ten times it.

python -m tests.benchmarks.scaling
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = (200, 2000)
CODE = """
import random
def answer(prompt):
    calls = [{"name": "lookup", "arguments": {"q": prompt}}]
    return {"output": "Größe: " + ("ok " if random.random() < 0.97 else "no ") * 150, "tool_calls": calls}
def score(name, case, trace):
    return random.uniform(0.7, 1)
"""
SETTINGS = '[agent]\npython = "code.py:answer"\n[judge]\npython = "code.py:score"'
COMMANDS = {
    "`baseline`, 10 draws a case": ["baseline", "."],
    "`gate --no-report`, auto draws": ["gate", ".", "--no-report", "--out", "out"],
    "`gate --from`, with the report": ["gate", ".", "--from", "out"],
    "`noise --no-report`, 10 repeats": ["noise", ".", "--no-report"],
}


def write_suite(folder, size):
    checks = {"expected_trajectory": ["lookup"], "assert": {"must_match": r"\bok\b"}, "judges": ["Correctness"]}
    cases = [{"id": f"case-{number}", "input": f"Question {number}?", **checks} for number in range(size)]
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    (folder / "evalkit.toml").write_text(SETTINGS)
    (folder / "code.py").write_text(CODE, encoding="utf-8")


def timed(arguments, folder):
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-P", "-m", "evalkit", *arguments], cwd=folder, **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1):
        sys.exit(f"evalkit {' '.join(arguments)} exited with {child.returncode}")
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss >> 10} MB"


def main():
    columns = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_suite(Path(folder), size)
            columns.append([timed(arguments, folder) for arguments in COMMANDS.values()])
    print("| command | " + " | ".join(f"{size:,} cases" for size in SIZES) + " |\n|---|---|---|")
    for row in zip(COMMANDS, *columns, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
