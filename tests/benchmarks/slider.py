"""Milliseconds from a key press on the floor slider to the redrawn line and verdict, in JupyterLab, at 200 cases.

python -m tests.benchmarks.slider
"""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged
from tests.fakes.jupyter_lab import lab_page

CASES = 200
MOVES = 20
TARGET_MS = 150
CODE = """
import random
luck = random.Random(0)

async def answer(prompt):
    return "refund" if luck.random() < 0.97 else "sorry"

async def score(name, case, trace):
    return min(luck.gauss(0.7, 0.08), 1.0)
"""
# The floor stays above the mean, so that every move changes the verdict's sentence as well as the line.
SETTINGS = """
[agent]
python = "simulated.py:answer"
[judge]
python = "simulated.py:score"
[rules.GoalSuccessRate]
floor = 0.85
delta = 0.10
"""
WATCH = """floor => {
    const shows = selector => [...document.querySelectorAll(selector)].some(each => each.textContent.includes(floor));
    window.redrawn = new Promise(done => addEventListener("keydown", key => {
        const look = () => shows(".legendtext") && shows(".ek-tuned")
            ? setTimeout(() => done(performance.now() - key.timeStamp))
            : requestAnimationFrame(look);
        requestAnimationFrame(look);
    }, {once: true, capture: true}));
}"""


def write_suite(folder):
    check = {"assert": {"must_match": "refund"}, "judges": ["GoalSuccessRate"]}
    cases = [{"id": f"case-{number}", "input": f"Refund order {number}."} | check for number in range(CASES)]
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    (folder / "simulated.py").write_text(CODE)
    (folder / "evalkit.toml").write_text(SETTINGS)
    shutil.copy(packaged("notebooks") / "gate.ipynb", folder)
    update_baseline(RunOptions(suite=folder))
    return gate(folder)


def moves(page, pause_ms):
    """Up and down by one step, each timed to the end of the frame that shows both."""
    for number in range(MOVES):
        key, floor = ("ArrowLeft", "0.85") if number % 2 else ("ArrowRight", "0.86")
        page.wait_for_timeout(pause_ms)
        page.evaluate(WATCH, floor)
        page.keyboard.press(key)
        yield page.evaluate("window.redrawn")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        result = write_suite(folder)
        print(f"{CASES} cases, {len(result.run.draws):,} draws; the target is {TARGET_MS} ms")
        with lab_page(folder, folder / "gate.ipynb", height=1000) as page:
            page.locator(".ek-floor .noUi-handle").focus()
            page.wait_for_function("!document.querySelector('.ek-stale') && document.querySelector('.legendtext')")
            for name, pause_ms in (("one move after another", 50), ("while error rates are simulated", 500)):
                times = list(moves(page, pause_ms))
                print(f"{name:34}median {statistics.median(times):4.0f} ms, longest {max(times):4.0f} ms")
            start = time.perf_counter()
            for name, selector in (("error rates", ".ek-stale .ek-rates"), ("trade-off curve", ".ek-stale .ek-chart")):
                page.wait_for_function(f"!document.querySelector('{selector}')")
                print(f"{name:34}{time.perf_counter() - start:.1f} s after the last move")


if __name__ == "__main__":
    main()
