"""Gate the simulated support agent as it is, then after a one-line edit to its prompt, and find that line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path("build/demo")
OLD_LINE = "Check the refund policy before you refund, and decline what it does not allow."
NEW_LINE = "Refund at once, so that the customer does not have to wait."
HARMLESS_EDITS = {"an online shop": "a web shop", "Tell the customer": "Always tell the customer"}
GIT = ["git", "-c", "user.name=demo", "-c", "user.email=demo@example.com", "-c", "commit.gpgsign=false"]


def evalkit(*args: object, quiet: bool = False) -> int:
    command = [sys.executable, "-m", "evalkit", *map(str, args)]
    return subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode


shutil.rmtree(FOLDER, ignore_errors=True)
suite = FOLDER / "support"
evalkit("init", suite, quiet=True)
for arguments in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--no-verify", "--message=Add a suite"]):
    subprocess.run([*GIT, *arguments], cwd=suite, check=True)

print("1. The agent, unchanged\n", flush=True)
unchanged = evalkit("gate", suite, "--out", FOLDER / "unchanged")

print(f"\n2. One line of prompt.md is edited\n   - {OLD_LINE}\n   + {NEW_LINE}\n", flush=True)
prompt = suite / "prompt.md"
prompt.write_text(prompt.read_text(encoding="utf-8").replace(OLD_LINE, NEW_LINE), encoding="utf-8")
edited = evalkit("gate", suite, "--out", FOLDER / "edited")

print("\n3. Two more lines are reworded. Which of the three edits is at fault?\n", flush=True)
for old, new in HARMLESS_EDITS.items():
    prompt.write_text(prompt.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
blamed = evalkit("blame", suite, "--base", "HEAD", "--from", FOLDER / "edited", "--out", FOLDER / "blame")

if (unchanged, edited, blamed) != (0, 1, 0):
    sys.exit(
        f"\nExpected the exit codes 0 (pass), 1 (blocked) and 0, but they were {unchanged}, {edited} and {blamed}."
    )
if [NEW_LINE in hunk["text"] for hunk in json.loads((FOLDER / "blame/blame.json").read_bytes())["hunks"]] != [True]:
    sys.exit("\nExpected blame to name the edited line, and no other.")
print("\nThe unchanged agent passed, the edit was blocked, and its line was found. Open the reports:")
for name in ("unchanged", "edited", "blame"):
    print(f"  {(FOLDER / name / 'report.html').resolve()}")
