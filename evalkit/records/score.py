"""A score: what one evaluator made of one trace."""

from typing import Literal

from msgspec.structs import replace

from evalkit.records.base import Record, Share

CHECKS = "checks"
FORBIDDEN_TOOLS = "forbidden_tools"


class Miss(Record, frozen=True, kw_only=True):
    """One code check that did not hold.

    Attributes:
        turn: From 1, the turn that the check was on. It is None for a check on the whole conversation.
        call: The index of the tool call at fault, among all those of the trace.
        param: The argument at fault.
    """

    check: str = ""
    expected: str = ""
    actual: str
    turn: int | None = None
    call: int | None = None
    param: str | None = None

    def __str__(self) -> str:
        return f"{self.check}: expected {self.expected}, but {self.actual}"


class Score(Record, frozen=True, kw_only=True, gc=False):
    """What one evaluator made of one trace. `value` is None unless scored: an outage says nothing of the agent.

    Every answered draw has one score from the evaluator `checks`, 1 if all its code checks held and 0 with `misses`
    if not. A judge's score is `skipped` when the draw had already failed them. A draw with no answer has no scores.
    """

    case_id: str
    draw: int
    evaluator: str
    status: Literal["scored", "error", "skipped"]
    value: Share | None = None
    repeat: int = 0
    reason: str = ""
    misses: tuple[Miss, ...] = ()
    calls: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    model: str | None = None

    def unpaid(self) -> "Score":
        """This score as another run reuses it, with no call and no cost of its own."""
        return replace(self, calls=0, input_tokens=None, output_tokens=None, cost_usd=None)


class JudgeIdentity(Record, frozen=True, kw_only=True):
    """Who scored. `fingerprints` has one hash for each judge name, over the model, its settings and the rubric."""

    model: str
    fingerprints: dict[str, str]
    simulated: bool = False
