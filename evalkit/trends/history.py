"""`history.jsonl`."""

from operator import attrgetter
from pathlib import Path
from typing import Literal

from evalkit.records.base import Amount, Count, Positive, PositiveCount, Record, Share
from evalkit.records.run import CanaryGroup, Cost
from evalkit.records.settings import Sweep
from evalkit.records.verdict import Status
from evalkit.store.documents import read_lines, write_lines
from evalkit.store.files import locked


class CaseEntry(Record, frozen=True, kw_only=True, gc=False):
    """One case in one run. Counts and means cover the first round, because later draws go to cases that looked bad.

    `toolless` is the share with no tool call among the draws that every judge passed.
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


class Entry(Record, frozen=True, kw_only=True):
    """A line of `history.jsonl`. `judges` has their fingerprints."""

    started: str
    status: Status
    commit: str | None = None
    simulated: bool = False
    score: Share | None = None
    baseline_score: Share | None = None
    k: int | None = None
    judges: dict[str, str] = {}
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


class Signal(Record, frozen=True, kw_only=True, omit_defaults=False):
    """One way in which a gate misleads. It is `unchecked` when the history lacks what it needs."""

    name: str
    title: str
    state: Literal["fired", "quiet", "unchecked"]
    message: str
    remedy: str = ""
    case_ids: list[str] = []


HISTORY_FILE = "history.jsonl"


def read_history(path: Path) -> list[Entry]:
    """The oldest run first, in whatever order they were added."""
    return sorted(read_lines(path, Entry), key=attrgetter("started"))


def add_entry(path: Path, entry: Entry) -> bool:
    """False if the run is there already. A file that is no history is refused and left as it is."""
    with locked(path):
        entries = read_history(path) if path.exists() else []
        if entry in entries:
            return False
        write_lines(path, [*entries, entry])
        return True
