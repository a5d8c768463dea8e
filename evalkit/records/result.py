"""A result: a run, what it was held to, and its verdict."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evalkit.records.baseline import Baseline
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.records.trace import FrozenTrace, Trace
from evalkit.records.verdict import Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """`traces` and `frozen` may be read from disk afresh on each pass, so go through them once."""

    run: Run
    baseline: Baseline | None
    policy: Policy
    verdict: Verdict
    traces: Iterable[Trace] = ()
    frozen: Iterable[FrozenTrace] = ()
    out: Path | None = None
