"""A history is a file with a line for each run on main. This module reads it, and lays it out as runs by cases."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from evalkit.records.base import Amount, Count, Positive, PositiveCount, Record, Share
from evalkit.records.baseline import BaselineEntry
from evalkit.records.errors import InputError
from evalkit.records.run import CanaryGroup, Cost
from evalkit.records.score import CHECKS
from evalkit.records.settings import Sweep
from evalkit.records.verdict import Status
from evalkit.stats.estimates import Floats
from evalkit.store.documents import read_lines, write_lines
from evalkit.store.files import locked
from evalkit.store.git import git, git_answer, top_level
from evalkit.trends.stats import levels

HISTORY_FILE = "history.jsonl"

WINDOW = 30


class CaseEntry(Record, frozen=True, kw_only=True, gc=False):
    """This is one case in one run of a history.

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
    """An entry is one run, as a line of `history.jsonl`. `judges` and the simulated `user` are fingerprints."""

    started: str
    status: Status
    commit: str | None = None
    tier: str | None = None
    simulated: bool = False
    score: Share | None = None
    baseline_score: Share | None = None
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
    """False if the run is there already. A file that is no history is refused and left as it is."""
    with locked(path):
        entries = read_history(path) if path.exists() else []
        if entry in entries:
            return False
        write_lines(path, [*entries, entry])
        return True


class Grid(NamedTuple):
    """A grid is one quantity as an array of runs by cases.

    An edited case, or one under another judge, gets a new column, since its values no longer compare.
    """

    values: Floats
    ids: list[str]
    weights: Floats

    @property
    def levels(self) -> Floats:
        return levels(self.values, self.weights)


class Timeline:
    """A timeline is the last `entries` of a history as arrays. `runs` are the entries that got as far as a case.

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
    def costs(self) -> dict[str, Floats]:
        """A value a run for each kind of cost that was recorded. Tokens stand in where the agent names no price."""
        kinds = {"agent": self.grid(lambda case: case.cost_usd).levels}
        if not np.nansum(kinds["agent"]):
            kinds = {"tokens": self.grid(lambda case: case.tokens).levels}
        spent = [(run.cost.judge_usd, run.cost.judge_calls) for run in self.runs]
        kinds["judge"] = np.array([usd / calls if usd and calls else np.nan for usd, calls in spent])
        return {kind: series for kind, series in kinds.items() if np.nansum(series)}

    @cached_property
    def stretches(self) -> list[range]:
        """Each set of two or more runs in a row on one commit."""
        groups = groupby(range(len(self.runs)), lambda row: self.runs[row].commit)
        rows = [list(group) for commit, group in groups if commit]
        return [range(group[0], group[-1] + 1) for group in rows if len(group) > 1]

    @cached_property
    def canaries(self) -> dict[str, Floats]:
        """Each judge's mean on the passing frozen traces, for as long as they have been the same ones."""
        passing = [group for run in self.runs for group in run.canary if group.group == "passing"]
        latest = {group.judge: group.before for group in passing}
        return {
            name: np.array([group.after for group in passing if (group.judge, group.before) == (name, before)])
            for name, before in latest.items()
        }

    def _scores_of(self, name: str) -> Grid:
        return self.grid(lambda case: case.scores.get(name), judge=name)
