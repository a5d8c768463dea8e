"""The history, a file with a line for each run on main, read and laid out as runs by cases."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from evalkit.integrations.aws.runtimes import Sweep
from evalkit.records.base import Amount, Count, Positive, PositiveCount, Record, Share
from evalkit.records.baseline import BaselineEntry
from evalkit.records.errors import InputError
from evalkit.records.run import CanaryGroup, Cost
from evalkit.records.score import CHECKS
from evalkit.records.verdict import Status
from evalkit.stats.estimates import Floats
from evalkit.store.documents import read_lines, write_lines
from evalkit.store.files import locked
from evalkit.store.git import git, git_answer, top_level
from evalkit.trends.stats import levels, means

WINDOW = 30


class CaseEntry(Record, frozen=True, kw_only=True, gc=False):
    """One case in one run of a history.

    Counts and means cover the first round, because later draws go to cases that looked bad. `toolless` is the share
    with no tool call among the draws that every judge passed. `first_round` has those draws one by one, and `regressed`
    says whether the gate found that it fell.
    """

    fingerprint: str
    passes: Count
    draws: PositiveCount
    flaky: bool = False
    scores: dict[str, Share] = {}
    cost_usd: Amount | None = None
    tokens: Amount | None = None
    toolless: Share | None = None
    needs_tools: bool = False
    weight: Positive = 1.0
    first_round: BaselineEntry | None = None
    regressed: bool = False


class Entry(Record, frozen=True, kw_only=True):
    """One run, as a line of `history.jsonl`. `judges` and the simulated `user` are fingerprints.

    `baseline` is when the run's baseline was recorded. Older lines have none.
    """

    started: str
    status: Status
    commit: str | None = None
    tier: str | None = None
    simulated: bool = False
    score: Share | None = None
    baseline_score: Share | None = None
    baseline: str | None = None
    k: int | None = None
    judges: dict[str, str] = {}
    user: str | None = None
    canary: list[CanaryGroup] = []
    floors: dict[str, Share] = {}
    cost: Cost = Cost()
    sweep: Sweep | None = None
    cases: dict[str, CaseEntry] = {}

    @property
    def day(self) -> str:
        return self.started[:10]

    def is_same_run(self, other: "Entry") -> bool:
        """Whether both have the same draws, whatever rules they were decided under."""
        shared = self.cases.keys() & other.cases.keys()
        is_alike = (self.started, self.commit, self.cost) == (other.started, other.commit, other.cost)
        return is_alike and all(self.cases[name].scores == other.cases[name].scores for name in shared)

    @property
    def drifted(self) -> set[str]:
        return {group.judge for group in self.canary if group.drifted}


def read_history(path: Path) -> list[Entry]:
    """The oldest run first, in whatever order they were added."""
    return sorted(read_lines(path, Entry), key=attrgetter("started"))


def read_mains_history(path: Path, folder: Path, base: str | None) -> list[Entry]:
    """The same, but a file that the repository around `folder` tracks is read from `base`, so no change can edit it."""
    repository = top_level(folder.resolve())
    for spelling in (path.parent.resolve() / path.name, path.resolve()):
        if base is None or repository is None or not spelling.is_relative_to(repository):
            continue
        name = spelling.relative_to(repository).as_posix()
        if git_answer("cat-file", "-t", f"{base}:{name}", cwd=repository) == "blob":
            with TemporaryDirectory() as scratch:
                copy = Path(scratch, path.name)
                copy.write_bytes(git("cat-file", "blob", f"{base}:{name}", cwd=repository))
                return read_history(copy)
        if git_answer("--literal-pathspecs", "ls-files", "--", name, cwd=repository):
            raise InputError(f"{path}: this change adds it, and only the base's counts")
    return read_history(path)


def add_entry(path: Path, entry: Entry) -> bool:
    """False if the run is there already, whose line it then replaces. A file that is no history is refused."""
    with locked(path):
        entries = read_history(path) if path.exists() else []
        same = next((each for each in entries if each.is_same_run(entry)), None)
        entry = replace(entry, sweep=entry.sweep or (same and same.sweep))
        if entry != same:
            write_lines(path, [*(each for each in entries if each is not same), entry])
        return same is None


class Grid(NamedTuple):
    """One quantity as an array of runs by cases.

    An edited case, or one under another judge, gets a new column, since its values no longer compare.
    """

    values: Floats
    ids: list[str]
    weights: Floats

    @property
    def means(self) -> Floats:
        return means(self.values, self.weights)

    @property
    def levels(self) -> Floats:
        return levels(self.values, self.weights)


class Timeline:
    """The last `entries` of a history as arrays. `runs` are the entries that got as far as a case.

    Runs of one tier are left out where there are others, or a busy week's merges would crowd out the month's nights.
    """

    def __init__(self, history: Sequence[Entry]) -> None:
        self.entries = ([entry for entry in history if entry.tier is None] or list(history))[-WINDOW:]
        self.runs = [entry for entry in self.entries if entry.cases]

    def grid(self, value_of: Callable[[CaseEntry], float | None], judge: str = "") -> Grid:
        columns: dict[tuple[str, str, str | None], int] = {}
        weights, cells = {}, []
        for row, run in enumerate(self.runs):
            for case_id, case in run.cases.items():
                if (value := value_of(case)) is not None:
                    column = columns.setdefault((case_id, case.fingerprint, run.judges.get(judge)), len(columns))
                    weights[column] = case.weight
                    cells.append((row, column, value))
        values = np.full((len(self.runs), len(columns)), np.nan)
        for row, column, value in cells:
            values[row, column] = value
        return Grid(values, [case_id for case_id, _, _ in columns], np.array(list(weights.values())))

    @cached_property
    def scores(self) -> dict[str, Grid]:
        """For the code checks and each judge."""
        names = {name for run in self.runs for case in run.cases.values() for name in case.scores}
        return {name: self._scores_of(name) for name in sorted(names)}

    @property
    def judges(self) -> list[str]:
        return [name for name in self.scores if name != CHECKS]

    @property
    def floors(self) -> dict[str, float]:
        """As they are now: raising a floor does not bring the scores down to it."""
        latest = self.runs[-1].floors if self.runs else {}
        return {name: floor for name, floor in latest.items() if name in self.scores}

    @cached_property
    def failures(self) -> Grid:
        return self.grid(lambda case: 1 - case.passes / case.draws)

    @cached_property
    def toolless(self) -> Grid:
        return self.grid(lambda case: case.toolless)

    @cached_property
    def costs(self) -> dict[str, Grid]:
        """Each kind of cost that was recorded. Tokens stand in where the agent names no price."""
        kinds = {"agent": self.grid(lambda case: case.cost_usd)}
        if not np.nansum(kinds["agent"].values):
            kinds = {"tokens": self.grid(lambda case: case.tokens)}
        spent = [(run.cost.judge_usd, run.cost.judge_calls) for run in self.runs]
        kinds["judge"] = Grid(
            np.array([[usd / calls if usd and calls else np.nan] for usd, calls in spent]), [""], np.ones(1)
        )
        return {kind: grid for kind, grid in kinds.items() if np.nansum(grid.values)}

    @cached_property
    def stretches(self) -> list[range]:
        """Each set of two or more runs in a row on one commit."""
        groups = groupby(range(len(self.runs)), lambda row: self.runs[row].commit)
        rows = [list(group) for commit, group in groups if commit]
        return [range(group[0], group[-1] + 1) for group in rows if len(group) > 1]

    def canary(self, judge: str, group: str) -> list[CanaryGroup | None]:
        """For each run, the judge's scores on the passing or the failing frozen traces, if it has any."""
        return [next((g for g in run.canary if (g.judge, g.group) == (judge, group)), None) for run in self.runs]

    @cached_property
    def canary_judges(self) -> list[str]:
        return sorted({group.judge for run in self.runs for group in run.canary})

    def since_baseline(self, judge: str) -> int:
        """The first run since the judge's scores were last frozen, which accepted whatever it had done before."""
        marks = [
            (row, run.baseline or (run.judges.get(judge), group.before))
            for row, (run, group) in enumerate(zip(self.runs, self.canary(judge, "passing"), strict=True))
            if group
        ]
        # A line that names its baseline cannot be compared with an older one that does not.
        changes = (row for (_, old), (row, new) in pairwise(marks) if type(old) is type(new) and old != new)
        return max(changes, default=0)

    def _scores_of(self, name: str) -> Grid:
        return self.grid(lambda case: case.scores.get(name), judge=name)
