"""A suite: its `evalkit.toml` and the files that names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from evalkit.records.agent_settings import AgentSettings
from evalkit.records.base import Name, Positive, PositiveCount, Record
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.judge_settings import JudgeSettings
from evalkit.records.policy import Draws, FalseBlockRate, Policy, Ratchet, Rule
from evalkit.records.trace import FrozenTrace


class RunSettings(Record, frozen=True, kw_only=True):
    draws: Draws = "auto"
    concurrency: PositiveCount = 8
    max_usd: Positive | None = None
    max_calls: PositiveCount | None = None
    dask: Name | None = None


class GateSettings(Record, frozen=True, kw_only=True):
    """`agent_files` are globs for the agent's prompt and rules files, which are searched for leaked cases."""

    ratchet: Ratchet = "evidence"
    false_block_rate: FalseBlockRate = 0.02
    max_attempts: PositiveCount | None = None
    agent_files: list[Name] = []
    held_out: Annotated[float, Meta(ge=0, le=0.5)] = 0.0


class Settings(Record, frozen=True, kw_only=True):
    cases: Name = "cases.jsonl"
    labels: Name | None = None
    agent: AgentSettings | None = None
    judge: JudgeSettings | None = None
    run: RunSettings = RunSettings()
    gate: GateSettings = GateSettings()
    rules: dict[str, Rule] = {}

    @property
    def policy(self) -> Policy:
        return Policy(
            ratchet=self.gate.ratchet,
            draws=self.run.draws,
            false_block_rate=self.gate.false_block_rate,
            rules=self.rules,
        )


@dataclass(frozen=True, kw_only=True)
class Suite:
    """`folder` holds rubrics, judge and check code. It differs from `agent_folder` only when it is a base commit's.

    `added` are then the cases that only the change has, whose check code is in `agent_folder`.
    """

    folder: Path
    agent_folder: Path
    settings: Settings
    cases: list[Case]
    baseline: Baseline | None = None
    frozen: Iterable[FrozenTrace] = ()
    added: frozenset[str] = frozenset()
    case_places: dict[str, str] = field(default_factory=dict)

    def place(self, case: Case) -> str:
        """Where the case is written, for messages."""
        name = f'case "{case.id}"'
        return f"{self.case_places[case.id]} ({name})" if case.id in self.case_places else name
