"""A baseline: how each case did on main."""

from typing import Literal

from evalkit.records.base import Amount, Record, Share
from evalkit.records.score import JudgeIdentity


class BaselineEntry(Record, frozen=True, kw_only=True):
    """How one case did in the baseline.

    Each list has one value a draw, so that passes can be counted again when a rule changes.

    `checks` is 0 for a crash too. `None` is a judge that skipped the draw, or a cost that was not recorded.
    """

    fingerprint: str
    checks: list[Literal[0, 1]]
    judges: dict[str, list[Share | None]] = {}
    cost_usd: list[Amount | None] = []
    latency_s: list[Amount | None] = []

    @property
    def merit(self) -> float:
        """The mean of its draws, by which two entries of one case are ranked. A draw counts as its judges' mean."""
        total = 0.0
        for draw, check in enumerate(self.checks):
            scores = [score for each in self.judges.values() for score in each[draw : draw + 1] if score is not None]
            total += check * (sum(scores) / len(scores) if scores else 1)
        return round(total / max(len(self.checks), 1), 9)


class Lowering(Record, frozen=True, kw_only=True):
    """A baseline that was accepted although the ratchet would have blocked it."""

    date: str
    reason: str
    case_ids: list[str] = []


class Baseline(Record, frozen=True, kw_only=True):
    """The content of `baseline.json`: how each case did on main, who scored it, and each time it was lowered."""

    recorded: str = ""
    commit: str | None = None
    judge: JudgeIdentity | None = None
    user: str | None = None  # The fingerprint of the simulated user.
    lowerings: list[Lowering] = []
    cases: dict[str, BaselineEntry]
