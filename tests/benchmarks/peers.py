"""Time evalkit beside its peers: whole processes, the same workloads, results checked against the planted defects.

    python -m tests.benchmarks.peers [--root DIR] [--runs 3] [ROW ...]

Needs Linux and the workloads in ../shared/peers; promptfoo also needs Node.js 22.22 or newer. Each tool gets its own
environment under --root, evalkit without the `lab` extra. The runs have only loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from collections import Counter
from importlib import import_module
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PEERS = CHECKOUT.parent / "shared/peers"
PACKAGES = {"pydantic-evals": ["pydantic-evals", "pydantic-ai-slim[openai,retries]"], "deepeval": ["deepeval"]}
# row: (workload, the best peer on it)
ROWS = {
    "w1": ("w1", "pydantic-evals"),
    "w1-report": ("w1", "promptfoo"),
    "w2-10k": ("w2-10k", "pydantic-evals"),
    "w2-100k": ("w2-100k", "pydantic-evals"),
    "w3": ("w3", "deepeval"),
}
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def install(root, tool):
    folder = root / tool
    if tool == "promptfoo":
        if not folder.exists():
            subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", "promptfoo@0.126.0"], check=True)
        return
    if tool == "evalkit" or not folder.exists():
        venv.create(folder)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"]
        wanted = [CHECKOUT] if tool == "evalkit" else ["-c", PEERS / "requirements.txt", *PACKAGES[tool]]
        subprocess.run([*pip, *wanted], check=True)


def time_peer(root, row):
    workload, peer = ROWS[row]
    command = [sys.executable, PEERS / "bench.py", workload, "--root", root, "--peers", peer, "--limit", "300"]
    return json.loads(subprocess.check_output([*ONLY_LOOPBACK, *command]))


def time_evalkit(root, row):
    command = [sys.executable, "-m", "tests.benchmarks.peers", "--root", root, "--measure-evalkit", row]
    return json.loads(subprocess.check_output([*ONLY_LOOPBACK, *command], cwd=CHECKOUT))


def measure_evalkit(root, row, folder):
    sys.path.insert(0, str(PEERS))
    bench, workloads = import_module("bench"), import_module("workloads")
    planted = workloads.generate(ROWS[row][0], folder)
    env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "HOME": str(folder)}
    options = [".", "--traces", "outputs.jsonl", "--out", "out", *([] if row == "w1-report" else ["--no-report"])]
    evalkit = root / "evalkit/bin/evalkit"
    if row != "w3":
        (folder / "evalkit.toml").touch()
        figures = bench.measure([evalkit, "gate", *options], folder, env, 300)
        with (folder / "out/scores.jsonl").open() as scores:
            found = Counter("pass" if json.loads(line)["value"] else "fail" for line in scores)
        has_report = (folder / "out/report.html").exists()
        return figures | {"correct": found == planted and figures["exit"] == 1 and has_report == (row == "w1-report")}
    cases = [
        json.loads(line) | {"rubric": workloads.RUBRIC} for line in (folder / "cases.jsonl").read_text().splitlines()
    ]
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    with bench.stub([]) as (url, stats):
        (folder / "evalkit.toml").write_text(
            f'[judge]\nmodel = "gpt-4o-mini"\nbase_url = "{url}"\n[run]\nconcurrency = 64'
        )
        figures = bench.measure([evalkit, "noise", *options], folder, env, 300)
        return figures | {"correct": figures["exit"] == 0 and stats()["calls"] == planted["pass"] * workloads.REPEATS}


def fastest(runs):
    if wrong := [run for run in runs if not run["correct"]]:
        sys.exit(f"A run gave the wrong result: {wrong[0]}")
    return min(runs, key=lambda run: run["wall_s"])


def shown(run):
    return f"{run['wall_s']:.2f} / {run['cpu_s']:.2f} / {run['rss_mb']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--root", type=lambda text: Path(text).resolve(), default=CHECKOUT / "build/peers")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--measure-evalkit", metavar="ROW", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure_evalkit:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure_evalkit(args.root, args.measure_evalkit, Path(folder))))
        return
    for tool in {"evalkit", *(ROWS[row][1] for row in args.rows)}:
        install(args.root, tool)
    print("| workload | evalkit, wall s / CPU s / MB | best peer | its figures | times faster |\n|---|---|---|---|---|")
    for row in args.rows:
        pairs = [(time_evalkit(args.root, row), time_peer(args.root, row)) for _ in range(args.runs)]
        ours, theirs = map(fastest, zip(*pairs, strict=True))
        ratio = theirs["wall_s"] / ours["wall_s"]
        print(f"| {row} | {shown(ours)} | {ROWS[row][1]} | {shown(theirs)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
