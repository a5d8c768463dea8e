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
    """The `[agent.agentcore]` table.

    `runtime` is a name, an id or an ARN. A runtime named `prefix` and a number belongs to that pull request.
    """

    runtime: Name
    region: Name | None = None
    endpoint: Name = "DEFAULT"
    prefix: RuntimePrefix | None = None
    span_wait_s: Amount = 600
    poll_s: Positive = 10


Command = Annotated[list[str], Meta(min_length=1)]


class SpanSettings(Record, frozen=True, kw_only=True):
    """The `[agent.spans]` table.

    Spans are read from a collector's `file`, or else received on loopback. Port 0 is any free one.
    """

    file: Name | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    wait_s: Positive = 60
    quiet_s: Amount = 2


class ProxySettings(Record, frozen=True, kw_only=True):
    """The `[agent.proxy]` table.

    `ignore` holds regexes for text, such as a date, in which a replay may differ from its recording.
    """

    ignore: list[Name] = []


class AgentSettings(Record, frozen=True, kw_only=True):
    """The `[agent]` table: how the agent is called. It names exactly one kind of agent.

    Attributes:
        python: A function or a framework's agent object, as "file.py:name" or "package.module:name".
        command: A program and its arguments. It is started once a turn, never through a shell.
        http: The URL that each turn is posted to.
        preset: A coding agent, which works in a copy of the repository.
        timeout_s: The longest that one turn may take.
        simulated: Whether results should say that the agent is simulated.
        isolate: Whether draws at the same time run in separate workers.
        fixture: A generator function or context manager of the case, which is set up for each draw.
        env: Variables for the agent and its lifecycle commands. `${NAME}` reads one of yours.
        request: The JSON body of an HTTP request, with placeholders such as `{prompt}`.
        answer: A JMESPath to the answer in an HTTP reply.
        tool_calls: A JMESPath to the tool calls in an HTTP reply.
        workspace: Whether a command works in a copy of the repository, as a coding agent does.
        deploy: A command that deploys the agent and then ends.
        serve: A command that serves the agent until evalkit stops it.
        teardown: A command that runs after every run, however it ended.
    """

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
    """The `[judge]` or `[user]` table: a model or a Python function.

    Attributes:
        model: The name of the model.
        base_url: The address of its API, if that is not the provider's own.
        api_key_env: The environment variable that holds the key.
        python: A function in place of a model, as "file.py:name".
        options: Keys to add to each request. No sampling parameter is sent unless it is set.
        max_input_chars: The longest trace that the judge is given.
        timeout_s: The longest that one call may take.
    """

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
    """The `[run]` table: how many calls are made, and how many at once.

    Attributes:
        draws: The draws for each case, or "auto" for as many as the verdict needs.
        concurrency: How many calls the agent, and the judge, may have at once.
        max_usd: The run stops once the calls whose cost is known have cost this much.
        max_calls: The run stops after this many calls.
        dask: The address of a Dask scheduler to make the draws on.
    """

    draws: Draws = "auto"
    concurrency: PositiveCount = 8
    max_usd: Positive | None = None
    max_calls: PositiveCount | None = None
    dask: Name | None = None


class GateSettings(Record, frozen=True, kw_only=True):
    """The `[gate]` table: when a change counts as worse.

    Attributes:
        ratchet: "evidence" blocks on a drop that noise does not explain, and "strict" on any drop.
        false_block_rate: How often the evidence ratchet may block an unchanged agent.
        max_attempts: How often a pull request may run the gate before a person must look.
        agent_files: Globs for the agent's prompt and rules files, which are searched for leaked cases.
        held_out: The share of the cases that pull requests do not run each month.
        blame: Whether a run that is blocked under `--base` goes on to find the lines at fault.
    """

    ratchet: Ratchet = "evidence"
    false_block_rate: FalseBlockRate = 0.02
    max_attempts: PositiveCount | None = None
    agent_files: list[Name] = []
    held_out: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    blame: bool = False


class Settings(Record, frozen=True, kw_only=True):
    """A suite's `evalkit.toml`. Its paths are relative to that file.

    Attributes:
        cases: The case file.
        labels: The labels file, if it is not labels.jsonl.
        rules: A table for each judge, and for `checks`, `cost` and `latency`.
        variants: Other agents to compare, each as the keys of `[agent]` that differ.
    """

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
    def ignored_in_replay(self) -> list[str]:
        return self.agent.proxy.ignore if self.agent and self.agent.proxy else []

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
    """A suite as it was read from its folder.

    `folder` holds rubrics, judge and check code. It differs from `agent_folder` only when it is a base commit's.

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
