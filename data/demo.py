"""Gate the simulated support agent as it is, then after a one-line edit to its prompt."""

import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path("build/demo")
OLD_LINE = "Check the refund policy before you refund, and decline what it does not allow."
NEW_LINE = "Refund at once, so that the customer does not have to wait."


def evalkit(*args: object, quiet: bool = False) -> int:
    command = [sys.executable, "-m", "evalkit", *map(str, args)]
    return subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode


shutil.rmtree(FOLDER, ignore_errors=True)
suite = FOLDER / "support"
evalkit("init", suite, quiet=True)

print("1. The agent, unchanged\n", flush=True)
unchanged = evalkit("gate", suite, "--out", FOLDER / "unchanged")

print(f"\n2. One line of prompt.md is edited\n   - {OLD_LINE}\n   + {NEW_LINE}\n", flush=True)
prompt = suite / "prompt.md"
prompt.write_text(prompt.read_text(encoding="utf-8").replace(OLD_LINE, NEW_LINE), encoding="utf-8")
edited = evalkit("gate", suite, "--out", FOLDER / "edited")

if (unchanged, edited) != (0, 1):
    sys.exit(f"\nExpected a pass (exit 0) and a block (exit 1), but the exit codes were {unchanged} and {edited}.")
print("\nThe unchanged agent passed and the edit was blocked. Open the reports:")
for name in ("unchanged", "edited"):
    print(f"  {(FOLDER / name / 'report.html').resolve()}")
