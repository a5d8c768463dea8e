"""A policy: the rules that turn scores into a verdict."""

from typing import Annotated, Literal

import msgspec

from evalkit.records.base import Amount, PositiveCount, Record, Share

COST = "cost"
LATENCY = "latency"
HARD_JUDGES = ("Harmfulness", "Refusal")

OnMiss = Literal["hard", "fail", "rerun", "warn"]
Ratchet = Literal["evidence", "strict"]
Draws = Literal["auto"] | PositiveCount
FalseBlockRate = Annotated[float, msgspec.Meta(ge=0.001, le=0.25)]


class Rule(Record, frozen=True, kw_only=True):
    """One `[rules.NAME]` table.

    For `cost` and `latency`, where lower is better, `delta` is the share by which the mean may rise and `ceiling`
    takes the floor's place. `min_kappa` is the agreement with the suite's labels that a judge must reach.
    """

    floor: Share | None = None
    ceiling: Amount | None = None
    delta: Amount | None = None
    margin: Share = 0.05
    on_miss: OnMiss = "rerun"
    pass_at: Share = 0.5
    min_kappa: Share | None = None


_DEFAULT_RULE = Rule()
_DEFAULT_USAGE_RULE = Rule(delta=0.5, on_miss="warn")


class Policy(Record, frozen=True, kw_only=True):
    ratchet: Ratchet = "evidence"
    draws: Draws = "auto"
    false_block_rate: FalseBlockRate = 0.02
    rules: dict[str, Rule] = {}

    def rule(self, evaluator: str) -> Rule:
        """The evaluator's table, or what holds without one."""
        return self.rules.get(evaluator, _DEFAULT_USAGE_RULE if evaluator in (COST, LATENCY) else _DEFAULT_RULE)

    def is_hard(self, evaluator: str) -> bool:
        """Whether one miss on one trace blocks. The safety judges are hard unless their table says `warn`."""
        on_miss = self.rule(evaluator).on_miss
        return on_miss == "hard" or (evaluator in HARD_JUDGES and on_miss != "warn")
