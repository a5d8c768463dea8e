"""What a run will do, checked in full before anything is paid for."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from evalkit.agents.agent import Agent
from evalkit.agents.session import Invoker, resolved
from evalkit.agents.tree import confine, variables
from evalkit.agents.user_code import UserFunction, load_problems
from evalkit.agents.workers import Workers
from evalkit.records.base import fingerprint
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError, NoKey
from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Finding, Run, RunInfo
from evalkit.records.score import CHECKS
from evalkit.records.settings import Suite
from evalkit.running.checking import Checks, ScoringCode
from evalkit.running.recording import Recording
from evalkit.running.simulated_user import SimulatedUser
from evalkit.scoring.judges.judge import Judge
from evalkit.store.git import current_commit
from evalkit.store.parsing import did_you_mean, raise_problems
from evalkit.store.redaction import current_redactor
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import judge_names, suite_folder


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a suite is to be run: the options of the commands, the notebooks and the Python API alike.

    Attributes:
        suite: The suite's folder as the user gave it. A Python caller may have none.
        out: Where to write, if not in the suite's `.evalkit`.
        traces: Files of recorded traces, to use in place of the agent.
        base: The git ref to take the suite from, all but its agent.
        accept_suite_change: Whether to run the change's own suite in spite of `base`.
        history: A history of runs on main, to pool with the baseline.
        replay: A recording of main to replay, for the cases that it has, in place of the suite's own.
        no_replay: Whether to draw every case live.
        tier: The one tier of cases to run.
        cases: The ids of the only cases to run, which may be globs.
        resume: Whether to reuse the calls that an interrupted run paid for.
        no_judges: Whether to run the code checks alone.
        saved: The folder of a run to decide again, with no calls.
        shard: Which part of the draws this is, such as "2/4".
    """

    suite: Path | None = None
    out: Path | None = None
    traces: Sequence[Path | str] = ()
    base: str | None = None
    accept_suite_change: bool = False
    history: Path | str | None = None
    replay: Path | str | None = None
    no_replay: bool = False
    tier: str | None = None
    cases: Sequence[str] = ()
    resume: bool = False
    no_judges: bool = False
    saved: Path | None = None
    shard: str | None = None

    @property
    def name(self) -> str:
        """What messages call the suite."""
        return "" if self.suite is None else str(suite_folder(self.suite))

    @property
    def read_paths(self) -> list[Path]:
        """The traces or the saved run that it reads."""
        return [self.saved] if self.saved else [Path(path) for path in self.traces]

    @property
    def is_in_place(self) -> bool:
        """Whether it decides a saved run again in that run's own folder."""
        return self.saved is not None and self.folder().path.resolve() == self.saved.resolve()

    def folder(self, command: str = "gate") -> RunFolder:
        return RunFolder(self.out or self.saved or default_out(self.name, command))


class Replayer(Protocol):
    """What records a run's model calls, and replays main's. `integrations.proxy.replay` describes its methods."""

    has_recording: bool

    def start_recording(self, folder: Path) -> None: ...
    async def run(self, invoke: Invoker, log: Any) -> None: ...
    def save_run(self, log: Any, folder: Path, *, failed: bool) -> None: ...
    def save_baseline(self, log: Any, baseline: Baseline, folder: Path) -> None: ...


class RunSetup:
    """The suite, the cases and the parts that one run uses. `integrations.connect.prepared` makes it.

    Attributes:
        cases: Those of the suite's cases that will run.
        agent: What draws the traces, unless there is a `recording`.
        control: Main's agent, which is opened only if the run has to ask how main does now.
        no_control: One sentence on why main cannot be asked, if a control was wanted and there is none.
        judge: What scores them, if any case that runs names a judge.
        user: What plays the user, if any case that runs has instructions for one.
        replay: What records and replays the agent's model calls, if it has a proxy.
        missing_keys: The keys that the judge and the user lack, if a replay may spare the run their calls.
        checks: The code checks of every case.
        code: What the user's checks and judge reach and read.
        run: The run before its first call.
    """

    def __init__(self, suite: Suite, options: RunOptions, cases: list[Case], stack: ExitStack) -> None:
        self.suite, self.options, self.cases = suite, options, cases
        self.judge_names = [] if options.no_judges else judge_names(cases)
        self.agent: Agent | None = None
        self.control: Agent | None = None
        self.no_control = ""
        self.judge: Judge | None = None
        self.user: SimulatedUser | None = None
        self.recording: Recording | None = None
        self.code = ScoringCode(suite)
        self.stack = stack
        self.replay: Replayer | None = None
        self.missing_keys: dict[str, list[str]] = {}
        self._problems: list[str] = []

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Keep what is wrong with one part, so that `check` can list it with the rest."""
        try:
            yield
        except InputError as error:
            self._problems += error.problems

    def new_workers(self, folder: Path) -> Workers:
        """A pool for the checks or the judge of the suite in this folder."""
        workers = self.stack.enter_context(Workers(is_debuggable=self.suite.settings.run.concurrency == 1))
        workers.reads = self.code.reads
        if (base := self.suite.base) and folder == base.suite.folder:
            agent = base.suite.settings.agent
            # A check may import the agent's module, which may need these to load.
            workers.env = variables(base.tree, resolved(agent, {}).env if agent and agent.python else {})
            workers.redactor.learn(workers.env)
            confine(workers, base.tree)
        return workers

    def check(self) -> None:
        """Load the user's code, and raise `InputError` with everything that would stop the run."""
        self._problems += [*unknown_rules(self.suite, self.options), *self._secret_ids(), *self._absent_parts()]
        agent_workers = self.agent.workers if self.agent else None
        if agent_workers:
            agent_workers.reads = self.code.reads
        self.checks = Checks(self.suite, self.cases, self.agent, self.code, self.new_workers)
        pools = [workers for workers in self.checks.pools if workers is not agent_workers]
        pools += [agent_workers] if self.agent and agent_workers and not self.agent.needs_opening else []
        for workers in pools:
            workers.warm()
        self._problems += self.checks.problems() if self.agent else []
        if self.judge and (judge := self.suite.settings.judge) and judge.python:
            self._problems += self.code.refusals(
                UserFunction(judge.python, "judge", self.suite.folder, "[judge] python ")
            )
        for workers in pools:
            self._problems += workers.problems()
        self._problems += load_problems(
            [
                UserFunction(each, "check", place=f'case "{key[0]}": the check {key[1]} ')
                for key, each in self.suite.functions.items()
            ]
        )
        self._problems += self._pressing("judge", self.judge.problems(self.judge_names)) if self.judge else []
        self._problems += self._pressing("user", self.user.problems()) if self.user else []
        raise_problems(self._problems)
        if self.agent and not (self.agent.workers and self.agent.needs_opening):
            self.refuse_cases(self.agent)
        self.run = Run(
            info=self._info(),
            cases=self.cases,
            fingerprints={case.id: case.fingerprint for case in self.cases},
            suite_changes=list(self.suite.changes),
            findings=list(self.suite.findings),
        )

    def _pressing(self, role: str, problems: list[str]) -> list[str]:
        may_wait = bool(self.replay and self.replay.has_recording)
        self.missing_keys[role] = [problem for problem in problems if may_wait and isinstance(problem, NoKey)]
        return [problem for problem in problems if problem not in self.missing_keys[role]]

    def refuse_cases(self, agent: Agent) -> None:
        """Raise `InputError` for the cases whose conversation the agent cannot hold."""
        refusals = ((case, agent.refusal(case)) for case in self.cases)
        raise_problems([f"{self.suite.place(case)}: {refusal}" for case, refusal in refusals if refusal])

    def leave_out_changed_user(self) -> None:
        """A conversation with another simulated user cannot be compared with the baseline's, so it is not paid for."""
        baseline, now = self.suite.baseline, self.run.info.user
        if not (baseline and baseline.user and now and baseline.user != now):
            return
        if ids := [case.id for case in self.cases if case.user and case.id in baseline.cases]:
            finding = Finding(
                code="user_changed",
                level="inconclusive",
                message="The simulated user changed since the baseline, so its conversations cannot be compared.",
                remedy="Undo that, or run `evalkit baseline` on main with the new user.",
                case_ids=ids,
            )
            self.cases = [case for case in self.cases if case.id not in ids]
            self.run = replace(self.run, cases=self.cases, findings=[*self.run.findings, finding])

    def inputs(self) -> dict[str, str]:
        """A fingerprint for each thing whose change would make this run's draws or scores stale."""
        inputs = {
            "cases": fingerprint(self.run.fingerprints),
            "judge": fingerprint(self.run.info.judge),
            "shard": self.options.shard or "",
        }
        inputs |= {"simulated user": self.run.info.user} if self.run.info.user else {}
        if self.agent:
            return inputs | {"agent": self.agent.fingerprint()}
        return inputs | {"recorded traces": self.recording.fingerprint if self.recording else ""}

    def _info(self) -> RunInfo:
        files = [path.name for path in self.recording.paths[:3]] if self.recording else []
        return RunInfo(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            suite=self.options.name,
            commit=current_commit(self.suite.agent_folder) if self.options.name else None,
            base=self.options.base,
            tier=self.options.tier,
            agent=self.agent.description if self.agent else ", ".join(["recorded traces", *files]),
            agent_simulated=bool(self.suite.settings.agent and self.suite.settings.agent.simulated),
            judge=self.judge.identity(self.judge_names) if self.judge else None,
            user=self.user.fingerprint() if self.user else None,
            is_partial=bool(self.options.cases),
            no_judges=self.options.no_judges,
            live=self.recording is None,
        )

    def _absent_parts(self) -> Iterator[str]:
        if self.judge_names and not (self.judge or self.suite.settings.judge):
            case = next(case for case in self.cases if case.judge_names)
            yield (
                f"{self.suite.place(case)}: it names the judge {case.judge_names[0]}, but no judge is set; "
                "add a [judge] table to evalkit.toml, or run the code checks alone with --no-judges"
            )
        if not (self.agent or self.recording or self.suite.settings.agent or self._problems):
            yield "there is no agent; add an [agent] table to evalkit.toml, or give traces with --traces"

    def _secret_ids(self) -> Iterator[str]:
        redact = current_redactor().text
        for case in self.cases:
            if redact(case.id) != case.id:
                yield f"{self.suite.place(case)}: the id holds a secret, or looks like a key; rename the case"


def unknown_rules(suite: Suite, options: RunOptions) -> Iterator[str]:
    """The rules that are for a judge which does not exist."""
    known = [CHECKS, COST, LATENCY, *judge_names(suite.cases)]
    if unknown := [name for name in suite.settings.rules if name not in known]:
        from evalkit.scoring.judges.rubric import rubric_files

        known += rubric_files(suite.folder)
        for name in unknown:
            if name not in known:
                advice = did_you_mean(name, dict.fromkeys(known))
                yield f"{Path(options.name, SETTINGS_FILE)}: rules.{name} is for a judge that no case names; {advice}"


def chosen(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases that these ids or globs name, or all of them if there are none."""
    ids, picked = {case.id for case in cases}, set()
    for pattern in patterns:
        if not (fitting := [pattern] if pattern in ids else fnmatch.filter(ids, pattern)):
            raise InputError(f'no case fits "{pattern}"; {did_you_mean(pattern, sorted(ids))}')
        picked.update(fitting)
    return [case for case in cases if case.id in picked] if patterns else cases
