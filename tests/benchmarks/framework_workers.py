"""Measure what an agent that imports LangGraph costs in start-up time and memory, against a simulated model.

make test-frameworks && build/frameworks/bin/python -m tests.benchmarks.framework_workers
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.fakes.chat_model import chat_model

AGENT = """
import os
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
agent = create_agent(ChatOpenAI(model="gpt-4o-mini", base_url=os.environ["MODEL_URL"], api_key="none"))
"""
REPEATS = 3
# Draws, the seconds that the model takes, and settings.
RUNS = {
    "One worker, one draw": (1, 0, "[run]\nconcurrency = 1"),
    "Concurrency 8": (80, 1, "[run]\nconcurrency = 8"),
    "Concurrency 8, `isolate = false`": (80, 1, "isolate = false\n[run]\nconcurrency = 8"),
}


def measure(draws, delay_s, settings):
    """Seconds to the model's first request, seconds in all, CPU seconds, workers, and peak MB of one and of all."""
    asked = []

    def reply(messages):
        asked.append(time.perf_counter())
        time.sleep(delay_s)
        return "ok"

    with chat_model(reply) as url, tempfile.TemporaryDirectory() as folder:
        cases = [{"id": f"case-{n}", "input": "Hello.", "assert": {"equals": "ok"}} for n in range(draws)]
        Path(folder, "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
        Path(folder, "bot.py").write_text(AGENT)
        Path(folder, "evalkit.toml").write_text(f'[agent]\npython = "bot.py:agent"\n{settings}\ndraws = 1')
        command = [sys.executable, "-P", "-m", "evalkit", "gate", ".", "--no-report"]
        env = os.environ | {"MODEL_URL": url, "LANGSMITH_TRACING": "false"}
        started = time.perf_counter()
        gate = psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        cpu, workers, one, whole = {}, 0, 0, 0
        while gate.poll() is None:
            with suppress(psutil.Error):
                children = gate.children()
                cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in (gate, *children)}
                workers = max(workers, len(children))
                one = max([one, *(each.memory_info().rss for each in children)])
                # The proportional size counts a library that the processes share only once.
                whole = max(whole, sum(each.memory_full_info().pss for each in (gate, *children)))
            time.sleep(0.1)
        if gate.returncode:
            sys.exit(f"the gate exited with {gate.returncode}")
    return asked[0] - started, time.perf_counter() - started, sum(cpu.values()), workers, one >> 20, whole >> 20


def main():
    print("| Gate | First model call | Whole run | CPU | Workers | One worker | All processes |\n" + "|---" * 7 + "|")
    for name, run in RUNS.items():
        medians = map(statistics.median, zip(*(measure(*run) for _ in range(REPEATS)), strict=True))
        print("| {} | {:.1f} s | {:.1f} s | {:.1f} s | {} | {} MB | {} MB |".format(name, *medians))


if __name__ == "__main__":
    main()
