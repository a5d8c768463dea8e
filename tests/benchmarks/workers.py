"""How close a gate with worker processes comes to the time that its agent alone takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

AGENTS = {
    "sync": "import time\ndef answer(prompt):\n    time.sleep(1)\n    return 'ok'",
    "async": "import asyncio\nasync def answer(prompt):\n    await asyncio.sleep(1)\n    return 'ok'",
}
TOML = '[agent]\npython = "agent.py:answer"\n[run]\ndraws = 10\nconcurrency = 64\n'


def seconds(suite, out):
    started = time.perf_counter()
    command = [Path(sys.executable).with_name("evalkit"), "gate", suite, "--no-report", "--out", out]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as scratch:
    suite = Path(scratch, "suite")
    suite.mkdir()
    cases = [{"id": f"c{number}", "input": "hi", "assert": {"contains": "ok"}} for number in range(64)]
    (suite / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    (suite / "evalkit.toml").write_text(TOML)
    for kind, code in AGENTS.items():
        (suite / "agent.py").write_text(code)
        print(f"640 draws of a one-second {kind} agent at concurrency 64: {seconds(suite, Path(scratch, kind)):.2f} s")
    example = Path(__file__).parents[2] / "data/support"
    print(f"The example, median of 9: {median(seconds(example, Path(scratch, 'example')) for _ in range(9)):.2f} s")
