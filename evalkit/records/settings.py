"""A suite: its `evalkit.toml` and the files that names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from evalkit.records.base import Amount, Name, Positive, PositiveCount, Record
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case, named_judges
from evalkit.records.policy import Draws, FalseBlockRate, Policy, Ratchet, Rule
from evalkit.records.run import Finding, SuiteChange
from evalkit.records.trace import FrozenTrace

RuntimePrefix = Annotated[str, msgspec.Meta(pattern="^[a-zA-Z][a-zA-Z0-9_]*$")]


class AgentCoreSettings(Record, frozen=True, kw_only=True):
    """`runtime` is a name, an id or an ARN. A runtime named `prefix` and a number belongs to that pull request."""

    runtime: Name
    region: Name | None = None
    endpoint: Name = "DEFAULT"
    prefix: RuntimePrefix | None = None
    span_wait_s: Amount = 600
    poll_s: Positive = 10


class Sweep(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What `evalkit sweep` found. `runtimes` counts those made for a pull request, before any was deleted."""

    runtimes: int
    open_pull_requests: int
    leftover: list[str] = []
    deleted: list[str] = []
    failed: dict[str, str] = {}


Command = Annotated[list[str], Meta(min_length=1)]


class SpanSettings(Record, frozen=True, kw_only=True):
    """Spans are read from a collector's `file`, or else received on loopback. Port 0 is any free one."""

    file: Name | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    wait_s: Positive = 60
    quiet_s: Amount = 2


class ProxySettings(Record, frozen=True, kw_only=True):
    """`ignore` holds regexes for text, such as a date, in which a replay may differ from its recording."""

    ignore: list[Name] = []


class AgentSettings(Record, frozen=True, kw_only=True):
    # The kind: exactly one.
    python: Name | None = None
    command: Command | None = None
    http: Name | None = None
    preset: Literal["claude", "codex", "opencode", "gemini"] | None = None
    agentcore: AgentCoreSettings | None = None

    timeout_s: Positive = 300
    simulated: bool = False
    isolate: bool = True
    fixture: Name | None = None
    env: dict[str, str] = {}
    spans: SpanSettings | None = None
    proxy: ProxySettings | None = None

    # HTTP agents.
    request: dict[str, Any] | None = None
    headers: dict[str, str] = {}
    answer: Name | None = None
    tool_calls: Name | None = None

    # Coding agents.
    workspace: bool = False
    repository: Name | None = None
    setup: list[str] = []
    args: list[str] = []
    model: Name | None = None

    # The lifecycle. `deploy` ends by itself; `serve` runs until evalkit stops it.
    deploy: Command | None = None
    serve: Command | None = None
    ready_url: Name | None = None
    ready_command: Command | None = None
    ready_file: Name | None = None
    teardown: Command | None = None
    deploy_timeout_s: Positive = 1800
    ready_timeout_s: Positive = 600

    @property
    def is_coding_agent(self) -> bool:
        return self.preset is not None or self.workspace

    @property
    def has_lifecycle(self) -> bool:
        return any((self.deploy, self.serve, self.teardown, self.ready_url, self.ready_command, self.ready_file))

    @property
    def has_authorization(self) -> bool:
        return "authorization" in map(str.lower, self.headers)


class VariantSettings(AgentSettings, frozen=True, kw_only=True):
    """What a `[variants.NAME]` table may hold: keys of `[agent]` to override, and a git ref to take the agent from."""

    ref: Name | None = None


class JudgeSettings(Record, frozen=True, kw_only=True):
    """`options` are added to each request as they are. No sampling parameter is sent unless it is set here."""

    model: Name | None = None
    provider: Literal["openai", "anthropic", "bedrock", "agentcore"] = "openai"
    base_url: Name | None = None
    api_key_env: Name | None = None
    headers: dict[str, str] = {}
    region: Name | None = None
    python: Name | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    max_tokens: PositiveCount | None = None
    options: dict[str, Any] = {}
    max_input_chars: PositiveCount = 400_000
    input_usd_per_million: Amount | None = None
    output_usd_per_million: Amount | None = None
    timeout_s: Positive = 120
    simulated: bool = False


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
    user: JudgeSettings | None = None
    run: RunSettings = RunSettings()
    gate: GateSettings = GateSettings()
    rules: dict[str, Rule] = {}
    variants: dict[str, dict[str, Any]] = {}  # As written, since a key that is given its default still overrides.

    @property
    def simulated_user(self) -> JudgeSettings | None:
        """The `[user]` table, completed from the judge's unless it names a function or a service of its own."""
        own, judge = self.user or JudgeSettings(), self.judge
        if own.python or own.base_url or own.provider != "openai" or not (judge and judge.model):
            return own if own.python or own.model else None
        if own.model not in (None, judge.model):
            judge = replace(judge, input_usd_per_million=None, output_usd_per_million=None, options={})
        return replace(judge, **msgspec.to_builtins(own))

    @property
    def policy(self) -> Policy:
        return Policy(
            ratchet=self.gate.ratchet,
            draws=self.run.draws,
            false_block_rate=self.gate.false_block_rate,
            rules=self.rules,
        )


@dataclass(frozen=True)
class Tree:
    """A copy of the repository: `root` holds the files of `commit`, and `repository` is the working tree."""

    repository: Path
    commit: str
    root: Path


@dataclass(frozen=True)
class Version:
    """A suite as another commit has it."""

    tree: Tree
    suite: "Suite"


@dataclass(frozen=True, kw_only=True)
class Suite:
    """`folder` holds rubrics, judge and check code. It differs from `agent_folder` only when it is a base commit's.

    `added` are then the cases that only the change has, whose check code is in `agent_folder`. Under `--base`,
    `base` is the suite at that commit, and `fork` is the suite where the branch left it, from which edits are counted.
    """

    folder: Path
    agent_folder: Path
    settings: Settings
    cases: list[Case]
    baseline: Baseline | None = None
    frozen: Iterable[FrozenTrace] = ()
    added: frozenset[str] = frozenset()
    changes: Sequence[SuiteChange] = ()
    findings: Sequence[Finding] = ()
    # The checks that a Python caller gave as functions, by their case and the name that it has for them.
    functions: dict[tuple[str, str], Callable[..., Any]] = field(default_factory=dict)
    case_places: dict[str, str] = field(default_factory=dict)
    base: Version | None = None
    fork: Version | None = None

    @property
    def scoring_functions(self) -> dict[str, str]:
        """What each Python function that scores or sets up a draw is, such as a "check", by its reference."""
        settings = self.settings
        roles = {check: "check" for case in self.cases for asserts in case.all_asserts for check in asserts.python}
        others = {
            "judge": settings.judge.python if settings.judge and named_judges(self.cases) else None,
            "simulated user": settings.user.python if settings.user and any(each.user for each in self.cases) else None,
            "fixture": settings.agent.fixture if settings.agent else None,
        }
        return roles | {reference: role for role, reference in others.items() if reference}

    def place(self, case: Case) -> str:
        """Where the case is written, for messages."""
        name = f'case "{case.id}"'
        return f"{self.case_places[case.id]} ({name})" if case.id in self.case_places else name
