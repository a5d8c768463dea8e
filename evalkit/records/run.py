"""A run: everything that was observed, before any rule is applied to it."""

from typing import Literal

from evalkit.records.base import Record
from evalkit.records.case import Case
from evalkit.records.score import JudgeIdentity, Score
from evalkit.records.trace import Draw

Level = Literal["blocked", "error", "inconclusive", "warning", "note"]


class Finding(Record, frozen=True, kw_only=True):
    """One thing the user should know, in a plain sentence, and what to do about it.

    Attributes:
        code: What kind of finding it is, such as `floor_missed`. Programs should read this, and not the message.
            It is empty in files that were written before findings had codes.
        level: The status that it calls for, or `warning` or `note` if it calls for none.
        message: What was found.
        remedy: What to do about it.
        case_ids: The cases that it is about.
        diff: How some text changed, as the lines of a diff.
    """

    code: str = ""
    level: Level
    message: str
    remedy: str = ""
    case_ids: list[str] = []
    diff: str = ""

    @property
    def text(self) -> str:
        return f"{self.message} {self.remedy}".strip()


class Cost(Record, frozen=True, kw_only=True, omit_defaults=False):
    """What the gate itself spent. `None` is unknown."""

    agent_calls: int = 0
    model_calls: int | None = None
    replayed_calls: int = 0
    retried_draws: int = 0
    judge_calls: int = 0
    agent_input_tokens: int | None = None
    agent_output_tokens: int | None = None
    judge_input_tokens: int | None = None
    judge_output_tokens: int | None = None
    agent_usd: float | None = None
    judge_usd: float | None = None
    user_calls: int = 0
    user_input_tokens: int | None = None
    user_output_tokens: int | None = None
    user_usd: float | None = None
    runtime_minutes: float | None = None
    polling_minutes: float | None = None


class CanaryGroup(Record, frozen=True, kw_only=True, omit_defaults=False):
    """One judge's scores on the passing or the failing frozen traces, then and now."""

    judge: str
    group: Literal["passing", "failing"]
    traces: int
    before: float
    after: float
    standard_error: float
    margin: float
    drifted: bool


class SuiteChange(Record, frozen=True, kw_only=True):
    """One difference between the suite in a pull request and the suite at its base."""

    kind: Literal["rule", "baseline", "case", "judge", "code", "agent"]
    description: str
    weakens: bool


class Snapshot(Record, frozen=True, kw_only=True):
    """The code and files behind a run, so that its results are not reused after they change.

    Attributes:
        checkout: A hash of the machine and the suite's folder.
        taken: When the run began, in seconds since 1970.
        tracked: A hash of each file that git tracks, by its path from the suite's folder.
        untracked: The same for the project's other files.
        written: The files that the run itself changed.
        parts: A hash of each table, rubric and function that draws or scores, by what messages call it.
        read: For each function that scores, the files and folders that it opened.
    """

    checkout: str = ""
    taken: float = 0.0
    tracked: dict[str, str] = {}
    untracked: dict[str, str] = {}
    written: list[str] = []
    parts: dict[str, str] = {}
    read: dict[str, list[str]] = {}


class RunInfo(Record, frozen=True, kw_only=True):
    """What was run, when and how.

    Attributes:
        user: The fingerprint of the simulated user, if a case has one.
        is_partial: Whether only some cases were picked by their ids.
        live: False for recorded traces, where no further draw can be had.
    """

    started: str = ""
    suite: str = ""
    commit: str | None = None
    base: str | None = None
    tier: str | None = None
    agent: str = ""
    agent_simulated: bool = False
    judge: JudgeIdentity | None = None
    user: str | None = None
    is_partial: bool = False
    no_judges: bool = False
    live: bool = False


class Control(Record, frozen=True, kw_only=True):
    """The draws of main that were made beside the change's, and their scores. Most runs need none."""

    draws: list[Draw] = []
    scores: list[Score] = []


class Run(Record, frozen=True, kw_only=True):
    """The draws of a change, with their scores.

    Attributes:
        findings: Those made outside the policy, such as a spend cap, an unready agent or a weakened suite.
        added: The cases that the change under test added to the suite.
        untouched: The cases that are known to behave exactly as on main. They get no live draws.
        control: How main does now, or None if the run has no way to ask.
        no_control: One sentence on why main could not be asked, or not to the end.
    """

    info: RunInfo = RunInfo()
    cases: list[Case] = []
    draws: list[Draw] = []
    scores: list[Score] = []
    canary: list[CanaryGroup] = []
    suite_changes: list[SuiteChange] = []
    findings: list[Finding] = []
    cost: Cost = Cost()
    fingerprints: dict[str, str] = {}
    added: list[str] = []
    untouched: list[str] = []
    control: Control | None = None
    no_control: str = ""

    def fingerprint(self, case: Case) -> str:
        """The case's fingerprint as it ran. Redacting a prompt afterwards must not make the case look edited."""
        return self.fingerprints.get(case.id) or case.fingerprint
