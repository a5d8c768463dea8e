"""A noise study, which scores the same traces again and again, and the labels that a judge is compared with."""

from typing import Literal

import msgspec

from evalkit.records.base import Count, Name, Record, Share, fingerprint
from evalkit.records.case import Case
from evalkit.records.run import Cost, Finding
from evalkit.records.score import JudgeIdentity
from evalkit.records.trace import ToolCall, Trace

Interval = tuple[float, float]
TraceSource = Literal["frozen", "recorded", "fresh"]


def trace_id(case: Case, trace: Trace) -> str:
    """A hash of all that a judge reads, given without secrets. The letter stops a spreadsheet making a number of it."""
    calls = None if trace.tool_calls is None else [_hashed_fields(call) for call in trace.tool_calls]
    read = [case.id, case.prompt, case.rubric, case.reference, trace.output, calls, trace.files]
    return "t" + fingerprint(msgspec.to_builtins(read, enc_hook=repr, str_keys=True))[:12]


def _hashed_fields(call: ToolCall) -> dict[str, object]:
    fields = {name: getattr(call, name) for name in ("name", "arguments", "result", "error", "step")}
    return {name: value for name, value in fields.items() if value is not None}


class Label(Record, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """Whether a trace should pass a judge. `trace` is its `trace_id`; a recorded one may go by case and draw."""

    trace: Name | None = None
    case_id: Name | None = None
    draw: Count | None = None
    judge: Name
    label: Literal["pass", "fail"]
    note: str = ""

    @property
    def key(self) -> tuple[str, object]:
        return self.judge, self.trace or (self.case_id, self.draw)


class StudiedTrace(Record, frozen=True, kw_only=True):
    """`reasons` holds each judge's words for its lowest and its highest score."""

    id: str
    prompt: str
    trace: Trace
    scores: dict[str, list[Share]]
    reasons: dict[str, list[str]] = {}


class LabelledScore(Record, frozen=True, kw_only=True):
    trace: str
    case_id: str
    label: Literal["pass", "fail"]
    score: float
    note: str = ""


class Agreement(Record, frozen=True, kw_only=True, omit_defaults=False):
    """One judge against the labels. A positive is a trace labelled `pass`. Intervals are 95%, and None is undefined.

    `unmatched` counts the labels whose trace was not scored, which are left out.
    """

    both_pass: int
    both_fail: int
    judge_only_pass: int
    label_only_pass: int
    kappa: float | None
    kappa_interval: Interval | None
    true_positive_rate: float | None
    true_positive_interval: Interval | None
    true_negative_rate: float | None
    true_negative_interval: Interval | None
    unmatched: int
    disagreements: list[LabelledScore]

    @property
    def labels(self) -> int:
        return self.both_pass + self.both_fail + self.judge_only_pass + self.label_only_pass


class JudgeNoise(Record, frozen=True, kw_only=True, omit_defaults=False):
    """None is unknown. `sd` is within one trace, and `suite_sd` that of the mean over the cases, each judged once.

    `agent_sd` is between the draws of one case, net of the judge's. `margin` is the proposal.
    """

    traces: int
    cases: int
    planned: int
    scored: int
    pass_at: float
    current_margin: float
    mean: float | None = None
    sd: float | None = None
    sd_interval: Interval | None = None
    flip_rate: float | None = None
    suite_sd: float | None = None
    agent_sd: float | None = None
    margin: float | None = None


class Study(Record, frozen=True, kw_only=True, omit_defaults=False):
    """`noise.json`."""

    started: str
    suite: str
    source: TraceSource
    repeats: int
    judge: JudgeIdentity
    judges: dict[str, JudgeNoise]
    agreement: dict[str, Agreement] = {}
    findings: list[Finding] = []
    cost: Cost = Cost()
    traces: list[StudiedTrace] = []
