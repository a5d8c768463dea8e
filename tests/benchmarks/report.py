"""The size of the report for 10,000 traces, and how long Chromium takes to open it.

    python -m tests.benchmarks.report

Traces are generated: about 1 kB of answer and three tool calls each, with one draw in ten failing.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.fakes.reports import open_report

SHAPES = ((10_000, 1), (1_000, 10), (100, 100))
TOOLS = ["lookup_order", "check_policy", "issue_refund"]


def write_suite(folder, cases, draws):
    chance = random.Random(0)
    (folder / "evalkit.toml").touch()
    with (folder / "cases.jsonl").open("w") as case_file, (folder / "traces.jsonl").open("w") as trace_file:
        for number in range(cases):
            case = {"id": f"case-{number}", "prompt": f"Refund order {number}.", "expected_trajectory": TOOLS}
            print(json.dumps(case), file=case_file)
            for draw in range(draws):
                tools = TOOLS if chance.random() > 0.1 else TOOLS[::-1]
                calls = [{"name": tool, "arguments": {"order": number}, "result": "ok"} for tool in tools]
                trace = {"case_id": case["id"], "draw": draw, "output": "Refunded. " * 100, "tool_calls": calls}
                print(json.dumps(trace | {"latency_s": chance.random(), "cost_usd": 0.01}), file=trace_file)


def seconds_to_open(browser, path):
    """Until every chart is drawn: by the clock, and in CPU time of the page's main thread."""
    with browser.new_context() as context:
        page = context.new_page()
        tools = context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        started = time.perf_counter()
        open_report(page, path)
        wall = time.perf_counter() - started
        metrics = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
        return wall, metrics["TaskDuration"]


def main():
    print("| cases x draws | gate with report, s | report, MB | opening, wall s / CPU s (best of 3) |")
    print("|---|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for cases, draws in SHAPES:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_suite(folder, cases, draws)
                command = [sys.executable, "-m", "evalkit", "gate", ".", "--traces", "traces.jsonl", "--out", "out"]
                started = time.perf_counter()
                ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                gated = time.perf_counter() - started
                if ended.returncode != 1:
                    sys.exit(f"The planted failures did not block:\n{ended.stdout}{ended.stderr}")
                report = folder / "out" / "report.html"
                wall, cpu = min(seconds_to_open(browser, report) for _ in range(3))
                size = report.stat().st_size / 1e6
                print(f"| {cases:,} x {draws} | {gated:.1f} | {size:.1f} | {wall:.1f} / {cpu:.1f} |")


if __name__ == "__main__":
    main()
