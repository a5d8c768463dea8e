"""A case: a conversation to have with the agent, and what a right one looks like."""

import html
import json
import sys
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, field, to_builtins
from msgspec.structs import force_setattr

from evalkit.records.base import Amount, Count, Name, Positive, PositiveCount, Record, fingerprint, written

RUBRIC_JUDGE = "Rubric"
TrajectoryMatch = Literal["exact", "in_order", "any_order"]
Input = Name | dict[str, Any]

# Baselines store a hash of these keys. One that is added counts only in the cases that use it.
_FINGERPRINTED = (
    *("id", "prompt", "turns", "user", "max_turns", "history", "context"),
    *("expected_trajectory", "trajectory_match", "assertions", "assert", "limits", "forbidden_tools"),
    *("judges", "rubric", "reference"),
)


class _Fingerprinted(Record, frozen=True):
    """A record whose fingerprint leaves out a default text. msgspec knows one only by its identity."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), {name: getattr(self, name) for name in self.__struct_fields__})


def _unpickled(kind: type[Record], fields: dict[str, Any]) -> Record:
    return kind(**fields | {name: sys.intern(fields[name]) for name in ("match", "trajectory_match") if name in fields})


class ExpectedCall(_Fingerprinted, frozen=True, kw_only=True):
    """A step of an expected trajectory that also pins arguments."""

    name: Name
    arguments: dict[str, Any] = {}
    match: Literal["subset", "equals"] = "subset"


class Assertion(Record, frozen=True, kw_only=True):
    """A condition on every call of `tool`. `param` is a dotted path; without it, the arguments as a whole."""

    tool: Name
    param: Name | None = None
    regex: str | None = None
    equals: Any = UNSET
    subset: Any = UNSET


class CallCount(Record, frozen=True, kw_only=True):
    """How often a tool may be called."""

    min: Count = 0
    max: Count | None = None


class Asserts(Record, frozen=True, kw_only=True):
    """The `assert` table. In a file, each list may also be one string; `command` is then split as a shell would."""

    must_match: list[Name] = []
    must_not_match: list[Name] = []
    must_call: list[Name] = []
    must_not_call: list[Name] = []
    contains: list[Name] = []
    not_contains: list[Name] = []
    equals: str | dict[str, Any] | list[Any] | None = None
    state: dict[str, Any] | None = None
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


class Turn(_Fingerprinted, frozen=True, kw_only=True):
    """One of the user's messages, with the checks on that turn alone."""

    input: Input
    expected_trajectory: list[Name | ExpectedCall] | None = None
    trajectory_match: TrajectoryMatch = "in_order"
    assertions: list[Assertion] = []
    asserts: Asserts | None = field(default=None, name="assert")
    limits: Limits | None = None
    forbidden_tools: list[Name] = []

    @property
    def has_checks(self) -> bool:
        return _has_code_checks(self) or bool(self.forbidden_tools)


class Case(_Fingerprinted, frozen=True, kw_only=True):
    """A conversation to have with the agent, and what a right one looks like. The manual describes every check.

    Attributes:
        id: Its name, which the baseline and the reports go by.
        input: The user's one message, as text or a JSON object.
        prompt: How the case opens, as text. Giving it is the same as giving `input`.
        turns: In place of `input`, the user's messages in order.
        user: Instructions for a simulated user, who opens unless `input` or `turns` is given.
        max_turns: The most turns that a conversation with a simulated user may have.
        history: Chat messages that came before. The agent is given them, and they are never graded.
        context: Anything that the agent, the fixture or a check needs to know.
        description: A note for people.
    """

    id: Name
    prompt: str = ""
    input: Input | None = None
    turns: list[Name | Turn] = []
    user: Name | None = None
    max_turns: PositiveCount = 10
    history: list[dict[str, Any]] = []
    context: dict[str, Any] = {}
    description: str = ""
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

    def __post_init__(self) -> None:
        if not isinstance(self.input, dict) and self.prompt and not self.turns and self.prompt != self.user:
            force_setattr(self, "input", self.prompt)
        elif not self.prompt:
            force_setattr(self, "prompt", written(next(iter(self.inputs), self.user or "")))

    @property
    def inputs(self) -> list[Input]:
        """The user's messages that are written out."""
        first = [] if self.input is None else [self.input]
        return [turn if isinstance(turn, str) else turn.input for turn in self.turns] or first

    @property
    def parts(self) -> "dict[int, Case | Turn]":
        """All that may hold checks: the case itself as 0, and its turns by their numbers from 1."""
        return {0: self} | {number: turn for number, turn in enumerate(self.turns, 1) if isinstance(turn, Turn)}

    @property
    def all_asserts(self) -> list[Asserts]:
        """Its own `assert` table and those of its turns."""
        return [part.asserts for part in self.parts.values() if part.asserts]

    @property
    def forbids_tools(self) -> bool:
        return any(part.forbidden_tools for part in self.parts.values())

    @property
    def is_conversation(self) -> bool:
        """Whether the agent needs to know more than the latest message."""
        return bool(len(self.turns) > 1 or self.user or self.history)

    @property
    def least_turns(self) -> int:
        return len(self.inputs) or 1

    @property
    def most_turns(self) -> int:
        return max(self.least_turns, self.max_turns if self.user else 0)

    @property
    def judge_names(self) -> list[str]:
        """The judges it names, and the one that reads its one-line rubric."""
        return list(dict.fromkeys([*self.judges, RUBRIC_JUDGE] if self.rubric else self.judges))

    @property
    def has_code_checks(self) -> bool:
        """Whether it has any besides `forbidden_tools`."""
        return any(map(_has_code_checks, self.parts.values()))

    @property
    def fingerprint(self) -> str:
        """Changes when the meaning of a pass does, which voids the case's baseline entry."""
        table = to_builtins(self)
        hashed = {key: table[key] for key in _FINGERPRINTED if key in table}
        return fingerprint(hashed | {"input": self.input} if isinstance(self.input, dict) else hashed)

    def table(self) -> dict[str, Any]:
        """The case as its file has it, without the keys that have their default."""
        return {key: value for key, value in to_builtins(self).items() if key != "prompt"}

    def _repr_html_(self) -> str:
        """How a notebook shows it: as indented JSON, without the keys that have their default."""
        return f"<pre>{html.escape(json.dumps(self.table(), indent=2, ensure_ascii=False))}</pre>"


def _has_code_checks(checked: Case | Turn) -> bool:
    has_asserts = checked.asserts not in (None, Asserts()) or checked.limits not in (None, Limits())
    return checked.expected_trajectory is not None or bool(checked.assertions) or has_asserts


def named_judges(cases: Sequence[Case]) -> set[str]:
    return {name for case in cases for name in case.judge_names}
