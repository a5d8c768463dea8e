"""A case: one prompt and what a right answer to it looks like."""

import html
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import UNSET, field, to_builtins
from msgspec.structs import replace

from evalkit.records.base import Amount, Count, Name, Positive, Record, fingerprint

RUBRIC_JUDGE = "Rubric"
TrajectoryMatch = Literal["exact", "in_order", "any_order"]


class ExpectedCall(Record, frozen=True, kw_only=True):
    """A step of an expected trajectory that also pins arguments."""

    name: Name
    arguments: dict[str, Any] = {}
    match: Literal["subset", "equals"] = "subset"


class Assertion(Record, frozen=True, kw_only=True):
    """Holds for every call of `tool`. `param` is a dotted path; without it, the arguments as a whole."""

    tool: Name
    param: Name | None = None
    regex: str | None = None
    equals: Any = UNSET
    subset: Any = UNSET


class CallCount(Record, frozen=True, kw_only=True):
    min: Count = 0
    max: Count | None = None


class Asserts(Record, frozen=True, kw_only=True):
    """The `assert` table. In a file, each list may also be one string; `command` is then split as a shell would."""

    must_match: list[Name] = []
    must_not_match: list[Name] = []
    must_call: list[Name] = []
    must_not_call: list[Name] = []
    contains: list[Name] = []
    equals: str | None = None
    json_schema: dict[str, Any] | None = None
    call_counts: dict[str, Count | CallCount] = {}
    python: list[Name] = []
    command: list[Name] = []


class Limits(Record, frozen=True, kw_only=True):
    """The most that one draw may use."""

    cost_usd: Amount | None = None
    latency_s: Amount | None = None
    tokens: Count | None = None
    steps: Count | None = None


class Case(Record, frozen=True, kw_only=True):
    OTHER_KEYS: ClassVar = ("input",)

    id: Name
    prompt: Name
    expected_trajectory: list[Name | ExpectedCall] | None = None
    trajectory_match: TrajectoryMatch = "in_order"
    assertions: list[Assertion] = []
    asserts: Asserts | None = field(default=None, name="assert")
    limits: Limits | None = None
    forbidden_tools: list[Name] = []
    judges: list[Name] = []
    rubric: Name | None = None
    reference: Name | None = None
    min_spans: Count | None = None
    critical: bool = False
    tags: list[Name] = []
    weight: Positive = 1.0
    tier: Name = "pr"

    @property
    def input(self) -> str:
        """The prompt, under the other name that case files use for it."""
        return self.prompt

    @property
    def judge_names(self) -> list[str]:
        """The judges it names, and the one that reads its one-line rubric."""
        return list(dict.fromkeys([*self.judges, RUBRIC_JUDGE] if self.rubric else self.judges))

    @property
    def has_code_checks(self) -> bool:
        """Whether it has any besides `forbidden_tools`."""
        has_asserts = self.asserts not in (None, Asserts()) or self.limits not in (None, Limits())
        return self.expected_trajectory is not None or bool(self.assertions) or has_asserts

    @property
    def fingerprint(self) -> str:
        """Changes when the meaning of a pass does, which voids the case's baseline entry."""
        return fingerprint(replace(self, min_spans=None, critical=False, tags=[], weight=1.0, tier="pr"))

    def _repr_html_(self) -> str:
        """How a notebook shows it: as indented JSON, without the keys that have their default."""
        return f"<pre>{html.escape(json.dumps(to_builtins(self), indent=2, ensure_ascii=False))}</pre>"


def named_judges(cases: Sequence[Case]) -> set[str]:
    return {name for case in cases for name in case.judge_names}
