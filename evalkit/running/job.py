"""A job: what is to be run, checked in full before anything is paid for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from evalkit.leakage.signs import PULL_REQUEST_TIER, held_out_ids
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Finding, Run, RunInfo, SuiteChange
from evalkit.records.score import CHECKS, JudgeIdentity
from evalkit.records.settings import AgentSettings, JudgeSettings, Suite
from evalkit.running.recording import Recording
from evalkit.scoring.checks import Checker
from evalkit.store.git import current_commit
from evalkit.store.parsing import did_you_mean, raise_problems
from evalkit.store.redaction import current_redactor
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import judge_names

AgentSource = AgentSettings | Callable[..., Any]
JudgeSource = JudgeSettings | Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Job:
    """`cases` are those of the suite that will run. With a `recording`, the agent is not called.

    `name` is the suite's folder as the user gave it, and empty for a Python call that has none.
    """

    suite: Suite
    cases: list[Case]
    agent: AgentSource | None
    judge: JudgeSource | None
    recording: Recording | None = None
    no_judges: bool = False
    name: str = ""
    tier: str | None = None
    shard: str | None = None
    base: str | None = None
    suite_changes: tuple[SuiteChange, ...] = ()
    findings: tuple[Finding, ...] = ()

    @cached_property
    def judge_names(self) -> list[str]:
        return [] if self.no_judges else judge_names(self.cases)

    @cached_property
    def checkers(self) -> dict[str, Checker]:
        checkers, problems = {}, []
        for case in self.cases:
            try:
                folder = self.suite.agent_folder if case.id in self.suite.added else self.suite.folder
                checkers[case.id] = Checker(case, folder)
            except InputError as error:
                problems.append(f"{self.suite.place(case)}: {error}")
        raise_problems(problems)
        return checkers

    @cached_property
    def judge_identity(self) -> JudgeIdentity | None:
        if not self.judge_names:
            return None
        if self.judge is None:
            case = next(case for case in self.cases if case.judge_names)
            raise InputError(
                f"{self.suite.place(case)}: it names the judge {case.judge_names[0]}, but no judge is set; "
                "add a [judge] table to evalkit.toml, or run the code checks alone with --no-judges"
            )
        from evalkit.scoring.judges import check_judge, identify

        check_judge(self.judge, names=self.judge_names, folder=self.suite.folder)
        return identify(self.judge, names=self.judge_names, folder=self.suite.folder)

    @cached_property
    def agent_description(self) -> str:
        if self.recording:
            return ", ".join(["recorded traces", *(path.name for path in self.recording.paths[:3])])
        if self.agent is None:
            raise InputError("there is no agent; add an [agent] table to evalkit.toml, or give traces with --traces")
        from evalkit.agents.fingerprint import describe
        from evalkit.agents.validation import check_agent

        check_agent(self.agent, folder=self.suite.agent_folder, dask=self.suite.settings.run.dask)
        return describe(self.agent)

    def empty_run(self) -> Run:
        """The run before its first call. `InputError` lists everything that would stop it."""
        problems = [*self.unknown_rules(), *self._secret_ids()]
        for part in ("checkers", "judge_identity", "agent_description"):
            try:
                getattr(self, part)
            except InputError as error:
                problems += error.problems
        raise_problems(problems)
        info = RunInfo(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            suite=self.name,
            commit=current_commit(self.suite.agent_folder) if self.name else None,
            base=self.base,
            tier=self.tier,
            agent=self.agent_description,
            agent_simulated=isinstance(self.agent, AgentSettings) and self.agent.simulated,
            judge=self.judge_identity,
            no_judges=self.no_judges,
            live=self.recording is None,
        )
        return Run(
            info=info,
            cases=self.cases,
            fingerprints={case.id: case.fingerprint for case in self.cases},
            suite_changes=list(self.suite_changes),
            findings=list(self.findings),
        )

    def inputs(self, run: Run) -> dict[str, str]:
        """A fingerprint for each thing whose change would make this run's draws or scores stale."""
        inputs = {
            "cases": fingerprint(run.fingerprints),
            "judge": fingerprint(run.info.judge),
            "shard": self.shard or "",
        }
        if self.recording or self.agent is None:
            return inputs | {"recorded traces": self.recording.fingerprint if self.recording else ""}
        from evalkit.agents.fingerprint import agent_fingerprint

        return inputs | {"agent": agent_fingerprint(self.agent, folder=self.suite.agent_folder)}

    def unknown_rules(self) -> Iterator[str]:
        known = [CHECKS, COST, LATENCY, *judge_names(self.suite.cases)]
        if unknown := [name for name in self.suite.settings.rules if name not in known]:
            from evalkit.scoring.judges.rubric import rubric_files

            known += rubric_files(self.suite.folder)
            for name in unknown:
                if name not in known:
                    advice = did_you_mean(name, dict.fromkeys(known))
                    yield f"{Path(self.name, SETTINGS_FILE)}: rules.{name} is for a judge that no case names; {advice}"

    def _secret_ids(self) -> Iterator[str]:
        redact = current_redactor().text
        for case in self.cases:
            if redact(case.id) != case.id:
                yield f"{self.suite.place(case)}: the id holds a secret, or looks like a key; rename the case"


def cases_in_tier(suite: Suite, tier: str | None, started: str = "") -> list[Case]:
    """For a pull request, less those held out in the month that the run `started`."""
    held_out = held_out_ids(suite, started) if tier == PULL_REQUEST_TIER else set()
    cases = [case for case in suite.cases if tier in (None, case.tier) and case.id not in held_out]
    if tier and not cases:
        tiers = sorted({case.tier for case in suite.cases})
        raise InputError(f'no case has the tier "{tier}"; {did_you_mean(tier, tiers)}')
    return cases
