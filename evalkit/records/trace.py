"""A trace: what the agent did on one draw. `None` means unknown, never empty or zero."""

from typing import Any

from msgspec import field

from evalkit.records.base import Amount, Count, Record, Share
from evalkit.records.score import Score


class ToolCall(Record, frozen=True, kw_only=True, forbid_unknown_fields=False, gc=False):
    """Calls that share a `step` were issued together, so their order means nothing."""

    name: str
    arguments: Any = None
    result: Any = None
    error: str | bool | dict[str, Any] | None = None
    step: int | None = None


class CommandResult(Record, frozen=True, kw_only=True):
    """How the case's `assert.command` ended in the draw's copy of the repository."""

    exit_code: int
    output: str = ""


class OriginalChecks(Record, frozen=True, kw_only=True):
    """What a case's checks made of a trace before a secret was redacted from it. A leak must still fail later."""

    fingerprint: str
    scores: list[Score]


class Trace(Record, frozen=True, kw_only=True, forbid_unknown_fields=False, omit_defaults=True, gc=False):
    """`case_id` is empty until another tool's trace has been matched to a case.

    `error` means the draw gave no answer: the agent's own crash, or with `unavailable`, the infrastructure's.
    `round` counts from 1 and is set only on draws that `draws = "auto"` chose.
    """

    case_id: str = ""
    draw: Count = field(default_factory=int)  # unlike a plain default, a factory's 0 is written out
    output: str | None = None
    tool_calls: list[ToolCall] | None = None
    files: dict[str, str | list[str]] | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None
    latency_s: Amount | None = None
    span_count: Count | None = None
    session_id: str | None = None
    error: str | None = None
    unavailable: bool = False
    prompt: str | None = None
    model: str | None = None
    command: CommandResult | None = None
    round: Count | None = None
    shard: str | None = None
    original_checks: OriginalChecks | None = None


class FrozenTrace(Trace, frozen=True, kw_only=True):
    """A line of the canary: a trace from the baseline, whether it passed, and each judge's repeated scores."""

    passed: bool
    case_fingerprint: str | None = None
    scores: dict[str, list[Share]] = {}


class Draw(Record, frozen=True, kw_only=True, gc=False):
    """A trace without its text: all that a verdict needs, and small enough to keep for every draw."""

    case_id: str
    draw: int
    round: int | None = None
    error: str | None = None
    unavailable: bool = False
    tool_call_count: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    latency_s: float | None = None

    @classmethod
    def of(cls, trace: Trace) -> "Draw":
        return cls(
            case_id=trace.case_id,
            draw=trace.draw,
            round=trace.round,
            error=trace.error,
            unavailable=trace.unavailable,
            tool_call_count=None if trace.tool_calls is None else len(trace.tool_calls),
            input_tokens=trace.input_tokens,
            output_tokens=trace.output_tokens,
            cost_usd=trace.cost_usd,
            latency_s=trace.latency_s,
        )
