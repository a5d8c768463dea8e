"""A history: one entry for each run on main, and the signals read from it."""

from typing import Literal

from evalkit.records.agentcore_settings import Sweep
from evalkit.records.base import Amount, Count, Positive, PositiveCount, Record, Share
from evalkit.records.run import CanaryGroup, Cost
from evalkit.records.verdict import Status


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
