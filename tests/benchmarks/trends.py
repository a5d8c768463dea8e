"""CPU time and peak memory of trends, discovery and the search for leaks, at their usual size and ten times it.

    python -m tests.benchmarks.trends

All inputs are simulated. The two commands are timed with their start-up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evalkit.leakage.signs import leakage_findings
from evalkit.records.run import Run
from evalkit.store.documents import write_lines
from evalkit.store.files import packaged
from evalkit.store.suite import read_suite
from tests.fakes.histories import FAULTS, Shape, simulate
from tests.fakes.production import traffic


def time_command(name, *arguments):
    process = subprocess.Popen([sys.executable, "-m", "evalkit", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    print(f"| {name} | {usage.ru_utime + usage.ru_stime:.2f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def write_json_lines(path, values):
    with path.open("w") as file:
        file.writelines(json.dumps(value) + "\n" for value in values)


def time_leakage(folder, cases):
    prompts = [each["prompt"] for each in traffic(cases, free_text=12)]
    lines = ({"id": f"c{n}", "input": prompt, "expected_trajectory": []} for n, prompt in enumerate(prompts))
    write_json_lines(folder / "cases.jsonl", lines)
    (folder / "evalkit.toml").touch()
    (folder / "prompt.md").write_text("\n".join(prompts[:100]))
    suite = read_suite(folder)
    started = time.process_time()
    leakage_findings(suite, Run(cases=suite.cases), suite.settings.policy)
    print(f"| search for leaks, {cases:,} cases | {time.process_time() - started:.2f} | |")


def main(folder):
    print("| Work | CPU s | Peak MB |\n|---|---|---|")
    path = folder / "input.jsonl"
    for kind, free_text in (("repetitive", 0), ("all different", 12)):
        for count in (10_000, 100_000):
            write_json_lines(path, traffic(count, free_text=free_text))
            time_command(
                f"discover, {count:,} traces, {kind}", "discover", packaged("data/support"), path, "--out", folder
            )
    for cases in (100, 1000):
        write_lines(path, simulate(Shape(cases, 3), 0, FAULTS))
        name = f"history show --no-report, 30 runs of {cases:,} cases ({path.stat().st_size / 1e6:.1f} MB)"
        time_command(name, "history", "show", path, "--no-report")
    for cases in (1000, 10_000):
        time_leakage(folder, cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
