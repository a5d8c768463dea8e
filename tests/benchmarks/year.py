"""A simulated year of pull requests, in which nobody records the baseline again.

    python -m tests.benchmarks.year SEED... [--rules NAME,...] [--cases 30] [--pull-requests 500] [--verbose]

The year is made first, and is the same for every rule: each innocent change is merged and no regression is. Every case
has a true pass rate, and a draw is one model call. `command` is the shipped gate again, through the command in a
scratch repository, which is slow. `released` is the commit RELEASED, exported from this repository's history.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

import evalkit

PROJECT = Path(__file__).parents[2]
RELEASED = "443d22a"

KINDS = {"harmless": 0.68, "regression": 0.2, "fix": 0.06, "new case": 0.06}
REACHES = {"unseen": 0.5, "tool": 0.25, "prompt": 0.25}
TOOLS = 5  # Each case uses one.
BROKEN, RELIABLE_FROM = 0.02, 0.9
# The chances, before each pull request, that the provider takes a case to 0.3 until someone fixes it, and that it takes
# 15% from every case for the next ten.
CASE_DRIFT, BROAD_DRIFT = 0.024, 0.006
HOUR_SD, BAD_HOUR_SD, BAD_HOURS = 0.5, 1.0, 0.2  # on the log-odds of every case in one run


@dataclass(frozen=True)
class PullRequest:
    """One change, with the true pass rate of each case during each run that goes with it.

    Attributes:
        reach: What the model sees of it: nothing, one tool's output, or the prompt.
        touched: The cases whose requests to the model it alters. A new case is among them.
        broken: The case that it breaks. If that is not touched, the fault is in code after the model's last reply.
        main, change: The rates while it is gated. `main` also has a case that the change adds.
        merged: The rates during the run on main after its merge, if it is merged.
        night: The rates during the nightly run, if the day ends with it.
    """

    kind: str
    reach: str
    touched: list[int]
    broken: int | None
    main: np.ndarray
    change: np.ndarray
    merged: np.ndarray | None
    night: np.ndarray | None


def make_year(seed, cases=30, pull_requests=500):
    """The rates when the baseline is recorded, and the pull requests."""
    rng = np.random.default_rng(seed)

    def pick(chances):
        return str(rng.choice(list(chances), p=list(chances.values())))

    def usual(count):
        return np.where(rng.random(count) < 0.8, rng.uniform(0.97, 1, count), rng.uniform(0.5, 0.95, count))

    def in_one_hour(*sides):
        hour = rng.normal(0, BAD_HOUR_SD if rng.random() < BAD_HOURS else HOUR_SD)
        sides = (rates * (0.85 if number < drift_ends else 1) for rates in sides)
        return [rates / (rates + (1 - rates) * np.exp(-hour)) for rates in sides]

    main, number, drift_ends, year = usual(cases), 0, 0, []
    main[rng.choice(cases, cases // 10, replace=False)] = BROKEN
    (at_baseline,) = in_one_hour(main)
    for number in range(pull_requests):
        if rng.random() < CASE_DRIFT:
            main[rng.choice(np.flatnonzero(main >= RELIABLE_FROM))] = 0.3
        if rng.random() < BROAD_DRIFT:
            drift_ends = number + 10
        kind, reach = pick(KINDS), pick(REACHES)
        if kind == "fix" and main.min() >= RELIABLE_FROM:
            kind = "harmless"
        if kind == "new case":
            main = np.append(main, usual(1))
        change, subject = main.copy(), int(rng.integers(len(main)))
        if kind == "regression":
            subject = int(rng.choice(np.flatnonzero(main >= RELIABLE_FROM)))
            change[subject] = BROKEN
        elif kind == "fix":
            subject = int(main.argmin())
            change[subject] = rng.uniform(0.97, 1)
        seen = {"unseen": [], "tool": range(subject % TOOLS, len(main), TOOLS), "prompt": range(len(main))}[reach]
        touched = sorted({*seen, *[len(main) - 1] * (kind == "new case")})
        gated, broken = in_one_hour(main, change), subject if kind == "regression" else None
        main = change if broken is None else main
        merged = in_one_hour(main)[0] if broken is None else None
        night = in_one_hour(main)[0] if (number + 1) * 365 // 500 > number * 365 // 500 else None
        year.append(PullRequest(kind, reach, touched, broken, *gated, merged, night))
    return at_baseline, year


def cases_for(rates):
    return [{"id": str(case), "input": str(case), "assert": {"must_match": "right"}} for case in range(len(rates))]


class Rule:
    """A way to gate the year. `gate` gives the status and the cases that it blames."""

    def __init__(self, seed, at_baseline):
        self.rng, self.calls = np.random.default_rng([seed, 1]), 0
        self.start(at_baseline)

    def agent(self, rates):
        async def answer(prompt):  # A plain function would be given a thread, which takes most of the time.
            self.calls += 1
            return "right" if self.rng.random() < rates[int(prompt)] else "wrong"

        return answer

    def start(self, rates):
        self.baseline = evalkit.record_baseline(cases_for(rates), self.agent(rates), concurrency=1)

    def run(self, rates, **options):
        return evalkit.run_gate(cases_for(rates), self.agent(rates), baseline=self.baseline, concurrency=1, **options)

    def on_main(self, rates, *, is_night):
        """What the rule runs on main. Only the shipped gate gets anything out of that."""


class Shipped(Rule):
    """The gate as the generated workflows run it: main is the control, and its runs are the history."""

    def start(self, rates):
        super().start(rates)
        self.history = []

    def gate(self, pull):
        result = self.run(pull.change, main=self.agent(pull.main), history=self.history)
        return result.status, result.regressed

    def on_main(self, rates, *, is_night):
        from evalkit.trends.entries import entry_of

        self.history.append(entry_of(self.run(rates, history=None if is_night else self.history), written=""))


class Replayed(Shipped):
    """`Shipped` with [agent.proxy].

    The replay itself is simulated: it finds exactly the cases whose requests or answers a change alters. As in the
    real one, a case with no baseline entry is untouched only if its recorded draws passed.
    """

    def start(self, rates):
        super().start(rates)
        self.touched, self.all_passed = set(), set()

    def gate(self, pull):
        self.touched = {str(case) for case in [*pull.touched, *np.flatnonzero(pull.change != pull.main)]}
        with self.replaying():
            return super().gate(pull)

    def on_main(self, rates, *, is_night):
        with nullcontext() if is_night else self.replaying(records=True):
            super().on_main(rates, is_night=is_night)

    def replaying(self, *, records=False):
        from evalkit.pipeline.gate import run_and_decide

        def replay_first(setup, folder):
            known = self.all_passed.union(setup.suite.baseline.cases)
            setup.run = replace(setup.run, untouched=sorted(known - self.touched))
            result = run_and_decide(setup, folder)
            for case in (case for case in result.verdict.cases if records and case.draws):
                (self.all_passed.add if case.passes == case.draws else self.all_passed.discard)(case.case_id)
            return result

        return patch("evalkit.pipeline.api.run_and_decide", replay_first)


class NoControl(Shipped):
    """The history alone, as for an agent at a fixed URL."""

    def gate(self, pull):
        result = self.run(pull.change, history=self.history)
        return result.status, result.regressed


class NoHistory(Shipped):
    """The control alone."""

    on_main = Rule.on_main


class Released(Rule):
    """The baseline alone. It blocks every new case that fails once, so each gets its entry, as by `baseline --new`."""

    def gate(self, pull):
        if pull.kind == "new case":
            added = evalkit.record_baseline(cases_for(pull.change)[-1:], self.agent(pull.change), concurrency=1)
            self.baseline = replace(self.baseline, cases=self.baseline.cases | added.cases)
        result = self.run(pull.change)
        return result.status, result.regressed


class ThreeEach(Rule):
    """Three draws of each side, blocking if a case passes all of main's and none of the change's."""

    lost = 3

    def start(self, rates):
        pass

    def gate(self, pull):
        self.calls += 6 * len(pull.change)
        blamed = np.flatnonzero(self.rng.binomial(3, pull.main) - self.rng.binomial(3, pull.change) >= self.lost)
        return "blocked" if len(blamed) else "pass", [str(case) for case in blamed]


class ThreeEachByTwo(ThreeEach):
    """The same, blocking if a case has two passes fewer."""

    lost = 2


AGENT = """\
import json, os, pathlib, random

RATES = json.loads(pathlib.Path(__file__).with_name("rates.json").read_text())

def answer(prompt):
    with open(os.environ["YEAR_CALLS"], "a") as calls:
        calls.write(".")
    return "right" if random.SystemRandom().random() < RATES[int(prompt)] else "wrong"
"""


class Command(Rule):
    """`Shipped` by the workflows' own commands. Its draws are not seeded."""

    def start(self, rates):
        from tests.fakes.git_repository import GitRepository

        self.scratch = TemporaryDirectory()
        self.home = Path(self.scratch.name)
        self.repository, self.history = GitRepository(self.home / "repository"), self.home / "history.jsonl"
        self.repository.write({"evalkit.toml": '[agent]\npython = "agent.py:answer"\n', "agent.py": AGENT})
        self.repository.write({".gitignore": "__pycache__\n"})
        self.write(rates, len(rates))
        self.evalkit("baseline", ".")

    def write(self, rates, cases):
        lines = "".join(json.dumps(case) + "\n" for case in cases_for(rates)[:cases])
        self.repository.write({"rates.json": json.dumps(rates.tolist()), "cases.jsonl": lines})

    def evalkit(self, *arguments):
        calls = self.home / "calls"
        calls.touch()
        command, env = [sys.executable, "-m", "evalkit", *arguments], os.environ | {"YEAR_CALLS": str(calls)}
        done = subprocess.run(command, cwd=self.repository.path, env=env, capture_output=True, text=True)
        assert done.returncode != 2, done.stdout + done.stderr
        self.calls = calls.stat().st_size

    def gate(self, pull):
        self.write(pull.main, len(pull.main) - (pull.kind == "new case"))
        base = self.repository.commit()
        self.write(pull.change, len(pull.change))
        self.evalkit("gate", ".", "--no-report", "--tier", "pr", "--base", base, "--history", self.history)
        verdict = json.loads((self.repository.path / ".evalkit/gate/verdict.json").read_text())
        return verdict["status"], verdict["regressed"]

    def on_main(self, rates, *, is_night):
        self.write(rates, len(rates))
        self.repository.commit()
        self.evalkit("gate", ".", "--no-report", *([] if is_night else ["--tier", "pr", "--history", self.history]))
        self.evalkit("history", "add", ".evalkit/gate", "--to", self.history)


RULES = {
    "shipped": Shipped,
    "replayed": Replayed,
    "command": Command,
    "no-control": NoControl,
    "no-history": NoHistory,
    "released": Released,
    "three-each": ThreeEach,
    "three-each-by-two": ThreeEachByTwo,
}


def live_through(name, seed, options):
    """What one rule made of one year, as counts. Any status but a pass counts against an innocent change."""
    at_baseline, year = make_year(seed, options.cases, options.pull_requests)
    rule, counts = RULES[name](seed, at_baseline), Counter()
    for number, pull in enumerate(year):
        before = rule.calls
        status, blamed = rule.gate(pull)
        counts.update(pull_requests=1, cases=len(pull.change), calls=rule.calls - before)
        if pull.broken is None:
            is_right = status == "pass"
            counts.update(innocent=1, stopped=int(not is_right))
        else:
            is_right = status == "blocked" and str(pull.broken) in blamed
            counts.update(broken=1, caught=int(is_right))
        if options.verbose and not is_right:
            named = blamed if pull.broken is None else [pull.broken]
            rates = {case: f"{pull.main[int(case)]:.2f}" for case in named}
            print(f"seed {seed}, #{number}, {pull.kind}: {status} {blamed}; on main {rates}", file=sys.stderr)
        for rates, is_night in ((pull.merged, False), (pull.night, True)):
            if rates is not None:
                before = rule.calls
                rule.on_main(rates, is_night=is_night)
                counts["night_calls" if is_night else "merge_calls"] += rule.calls - before
    return counts


def report(name, label, counts):
    def share(part, whole):
        return f"{counts[part] / counts[whole]:.1%} ({counts[part]} of {counts[whole]})"

    calls = [f"{counts[kind] / counts['pull_requests']:.0f}" for kind in ("calls", "merge_calls", "night_calls")]
    cells = [
        share("stopped", "innocent"),
        share("caught", "broken"),
        f"{counts['calls'] / counts['cases']:.1f}",
        *calls,
    ]
    print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


def run_released():
    """Run this script again, with the released package first on the path."""
    archive = subprocess.check_output(["git", "archive", RELEASED, "evalkit"], cwd=PROJECT)
    with TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        command = [sys.executable, __file__, *sys.argv[1:], "--rules", "released", "--exported"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": folder}, check=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--rules", default="shipped,released,three-each,three-each-by-two", help=", ".join(RULES))
    parser.add_argument("--cases", type=int, default=30, help="at the start of the year")
    parser.add_argument("--pull-requests", type=int, default=500)
    parser.add_argument("--verbose", action="store_true", help="list the wrong verdicts")
    parser.add_argument("--exported", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.exported:
        assert not Path(evalkit.__file__).is_relative_to(PROJECT)
    else:
        print("| Rule | Seed | Innocent, not passed | Broken, blocked and named | Calls a case ", end="")
        print("| Calls a pull request | Its share of those after merges | And of the nights' |\n" + "|---" * 8 + "|")
    for name in options.rules.split(","):
        if name == "released" and not options.exported:
            sys.stdout.flush()
            run_released()
            continue
        total = Counter()
        for seed in options.seeds:
            report(name, seed, counts := live_through(name, seed, options))
            total += counts
        if len(options.seeds) > 1:
            report(name, "all", total)


if __name__ == "__main__":
    main()
