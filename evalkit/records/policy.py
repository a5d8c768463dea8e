"""A policy: the rules that turn scores into a verdict."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec

from evalkit.records.base import TOLERANCE, Amount, PositiveCount, Record, Share
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS

COST = "cost"
LATENCY = "latency"
USAGE = (COST, LATENCY)
BUILT_IN_EVALUATORS = (CHECKS, FORBIDDEN_TOOLS, *USAGE)
HARD_JUDGES = ("Harmfulness", "Refusal")

OnMiss = Literal["hard", "fail", "rerun", "warn"]
Ratchet = Literal["evidence", "strict"]
Draws = Literal["auto"] | PositiveCount
FalseBlockRate = Annotated[float, msgspec.Meta(ge=0.001, le=0.25)]


def reaches(score: float, threshold: float) -> bool:
    """Whether a score passes a threshold such as `pass_at`. One that falls short only by rounding error does."""
    return score >= threshold - TOLERANCE


def judge_name_problems(names: Iterable[str]) -> Iterator[str]:
    """A problem for each judge whose scores would be taken for those of a built-in evaluator."""
    for name in names:
        if name.strip().casefold() in BUILT_IN_EVALUATORS:
            yield f'a judge cannot be called "{name}", which is the name of a built-in rule; give it another name'


class Rule(Record, frozen=True, kw_only=True):
    """What one evaluator is held to: a `[rules.NAME]` table.

    Attributes:
        floor: The lowest mean score allowed.
        ceiling: The highest mean allowed, for `cost` and `latency`.
        delta: How far the mean may fall below the baseline's. For `cost` and `latency`, the share by which it may rise.
        margin: The judge's noise band. Under `rerun`, a miss within it is judged a second time.
        on_miss: What a miss does. `hard` applies the floor or ceiling to each draw instead of the mean.
        pass_at: The score that a draw needs from this judge to pass.
        min_kappa: The agreement with the suite's labels that the judge must reach.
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
    """The rules that a run is held to.

    Attributes:
        ratchet: `evidence` allows for the agent's noise, and `strict` does not.
        draws: The draws of each case, or `auto` to make more where they can change the verdict.
        false_block_rate: The share of unchanged runs that the evidence ratchet may block.
        rules: The rule of each evaluator that has one, by name.
    """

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
