"""A replay runs the change's real code against main's recorded model calls, to find the cases that it leaves untouched.

It can spare a case its live draws, or show a failure that blocks by itself. In any doubt the case is drawn live.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalkit.agents.session import Invoker, Session
from evalkit.agents.values import Json
from evalkit.integrations.proxy.calls import seconds_shared
from evalkit.integrations.proxy.differences import Parts, request_differences, trace_differences
from evalkit.integrations.proxy.recording import (
    RecordedCase,
    RecordedDraw,
    Recorder,
    cases_in,
    inputs_of,
    judges_of,
    read_recordings,
    write_recording,
)
from evalkit.integrations.proxy.server import Proxy
from evalkit.integrations.proxy.tape import Matching, Replaying
from evalkit.policy import baseline_entries, draw_outcomes
from evalkit.policy.rules import Rules, rules_of_run
from evalkit.policy.score_table import RunScores
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.policy import LATENCY
from evalkit.records.run import Finding
from evalkit.records.trace import Bookkeeping, Draw, Message
from evalkit.records.wording import counted, listed
from evalkit.running.checking import CheckedTrace
from evalkit.running.conversation import NextMessage, drawn
from evalkit.running.run_log import RunLog
from evalkit.running.runner import together
from evalkit.running.setup import RunSetup
from evalkit.store.git import git_answer
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import current_redactor
from evalkit.store.suite import REPLAY_FILE

# How long an agent has to give up after a request was refused. Stopping it costs its worker.
GRACE_S = 2.0
# Under a rule on latency, a case whose own code got slower by more than this share, and these seconds, is drawn live.
SLOWER_SHARE, SLOWER_S = 0.05, 0.05
# A recording that is not provably main's is not trusted if it is this many standard errors below the reference.
WORSE_ERRORS = 2
MOST_DIFFS = 4

_IGNORE_HINT = "If a date or a random id is all that differs, add a regex for it to `ignore` in [agent.proxy]."


class _Played(NamedTuple):
    """A draw in which every request had a recording. `checked` has the judges' scores too, if its trace is the same."""

    recorded: RecordedDraw
    checked: CheckedTrace
    fails_anew: bool


@dataclass
class _Case:
    """One case's replay. Anything in `differences` means that it is drawn live."""

    case: Case
    line: RecordedCase
    is_hard: bool
    draws: list[RecordedDraw] = field(default_factory=list)
    played: list[_Played] = field(default_factory=list)
    differences: Parts = field(default_factory=dict)


class Replay:
    """The recording that one run replays, and the one that it makes.

    Args:
        setup: The run, before its workers start and before any history is pooled into its baseline.
        reads: Whether to replay at all.
    """

    def __init__(self, setup: RunSetup, proxy: Proxy, *, reads: bool) -> None:
        suite, options = setup.suite, setup.options
        self._setup, self._proxy, self._baseline = setup, proxy, suite.baseline
        trusted = suite.base.suite if suite.base and not options.accept_suite_change else suite
        self._ignore = [each for each in suite.settings.ignored_in_replay if each in trusted.settings.ignored_in_replay]
        self._matching = Matching(self._ignore, current_redactor())
        self._recorder: Recorder | None = None
        file = Path(options.replay) if options.replay else None
        found = read_recordings(suite, file, options.base) if reads else ({}, set(), [])
        self._lines, self._mains, self._findings = found
        self.has_recording = bool(self._lines)
        proxy.stand_in_for_keys({name for line in self._lines.values() for name in line.variables})

    def start_recording(self, folder: Path) -> None:
        """A run under `--base` is of a change, which no later run may take for main."""
        if self._setup.options.base is None:
            self._recorder = Recorder(self._matching, folder, resume=self._setup.options.resume)
            self._proxy.finished = self._recorder.add

    def save_run(self, log: RunLog, folder: Path, *, failed: bool) -> None:
        """Write what a gate drew live, and for every other case the recording that still holds."""
        recorded: list[RecordedCase] = []
        if self._recorder:
            is_edited = bool(git_answer("status", "--porcelain", "-uno", cwd=self._setup.suite.agent_folder))
            lines = self._recorder.cases(log, self._baseline)
            recorded += (replace(line, uncommitted=is_edited, failed=failed) for line in lines)
        self._write(folder, self._lines.values() if self._recorder else (), recorded)

    def save_baseline(self, log: RunLog, baseline: Baseline, folder: Path) -> None:
        self._write(
            folder, cases_in(folder / REPLAY_FILE), self._recorder.cases(log, baseline) if self._recorder else ()
        )

    def _write(self, folder: Path, old: Iterable[RecordedCase], new: Iterable[RecordedCase]) -> None:
        live = {case.id for case in self._setup.cases} - set(self._setup.run.untouched)
        lines = {line.case_id: line for line in old if line.case_id not in live} | {line.case_id: line for line in new}
        write_recording(folder / REPLAY_FILE, [lines[case.id] for case in self._setup.suite.cases if case.id in lines])

    async def run(self, invoke: Invoker, log: RunLog) -> None:
        """Replay every case that has a current recording, and tell the run which need no live draw."""
        setup = self._setup
        log.findings += self._findings
        if not self.has_recording:
            return
        hard = Rules(setup.cases, setup.suite.settings.policy).under_hard_rule.tolist()
        cases = [
            _Case(case, line, is_hard)
            for case, is_hard in zip(setup.cases, hard, strict=True)
            if (line := self._lines.get(case.id)) and line.inputs == inputs_of(case, setup.run.info)
        ]
        places = asyncio.Semaphore(setup.suite.settings.run.concurrency)
        # This bounds how many recordings are unpacked at a time.
        unpacked = asyncio.Semaphore(setup.suite.settings.run.concurrency)
        untouched: dict[str, int] = {}

        async def replay_draw(each: _Case, number: int) -> None:
            async with places:
                # A hard rule is broken by any one draw, so all of its cases' draws are worth running.
                if each.is_hard or not each.differences:
                    await self._replay_draw(invoke, each, number)

        async def replay_case(each: _Case) -> None:
            async with unpacked:
                each.draws = each.line.unpacked()
                await together(replay_draw(each, number) for number in range(min(len(each.draws), 1)))
                await together(replay_draw(each, number) for number in range(1, len(each.draws)))
                if self._conclude(each, log):
                    untouched[each.case.id] = sum(
                        draw.user_calls + sum(call.is_to_a_model for call in draw.calls) for draw in each.draws
                    )
                each.draws, each.played = [], []

        self._proxy.is_replaying = True
        try:
            await together(map(replay_case, cases), "replay")
        finally:
            self._proxy.is_replaying = False
        live = [case for case in setup.cases if case.id not in untouched]
        log.add_untouched([case.id for case in setup.cases if case.id in untouched], sum(untouched.values()))
        log.findings += _findings(cases, live, untouched)
        if live and cases and setup.agent and setup.agent.workers:
            setup.agent.workers.stop()  # A worker may have cached a recorded reply, or fallen back after a refusal.
        needs = {"judge": any(case.judge_names for case in live), "user": any(case.user for case in live)}
        raise_problems(
            [problem for role, problems in setup.missing_keys.items() if needs[role] for problem in problems]
        )

    async def _replay_draw(self, invoke: Invoker, each: _Case, number: int) -> None:
        agent, recorded = self._setup.agent, each.draws[number]
        assert agent is not None
        settings = self._setup.suite.settings
        assert settings.agent is not None
        limits = [part.limits for part in each.case.parts.values() if part.limits]
        is_timed = (
            LATENCY in settings.policy.rules
            or any(limit.latency_s is not None for limit in limits)
            or sum(map(seconds_shared, recorded.calls)) > settings.agent.timeout_s
        )
        async with agent.lease() as host:
            session = Session(each.case, number, host)
            tape = Replaying(recorded.calls, self._matching, session.id, is_timed=is_timed)
            self._proxy.tapes[session.id] = tape

            async def draw() -> CheckedTrace | None:
                with suppress(Unavailable):
                    async with drawn(agent, invoke, session, _recorded_user(each.case, recorded)) as trace:
                        if not tape.miss.done():
                            return await self._setup.checks.score(trace, Bookkeeping(), host=host)
                return None

            checked = await _until_missed(asyncio.ensure_future(draw()), tape)
        if checked is None or tape.miss.done():
            request, unplayed = tape.miss.result() if tape.miss.done() else None, tape.unplayed.values()
            found = request and request_differences(request, map(json.loads, unplayed), recorded.calls)
            each.differences = each.differences or found or {"the way that the draw ends": ""}
            return
        differences = self._trace_differences(recorded, checked, tape, session.id)
        turns_s = [end.latency_s for end in checked.trace.turn_ends] or [checked.trace.latency_s]
        if max(seconds or 0 for seconds in turns_s) > settings.agent.timeout_s:
            tape.doubt = "the time allowed for a turn"
        each.differences = each.differences or differences or ({tape.doubt: ""} if tape.doubt else {})
        own = {score.evaluator for score in checked.scores}
        passed = {score.evaluator for score in recorded.scores if score.value}
        is_judged = not differences and judges_of(each.case, self._setup.run.info).items() <= each.line.judges.items()
        judged = [score.unpaid() for score in recorded.scores if is_judged and score.evaluator in each.case.judge_names]
        fails_anew = bool((own & passed) - {score.evaluator for score in checked.scores if score.value})
        scores = [replace(score, draw=number) for score in [*checked.scores, *judged]]
        each.played.append(_Played(recorded, checked._replace(scores=scores), fails_anew))

    def _trace_differences(
        self, recorded: RecordedDraw, checked: CheckedTrace, tape: Replaying, session_id: str
    ) -> Parts:
        before, now = map(self._matching.trace, (recorded.trace, self._matching.stored(checked.trace, session_id)))
        if tape.played != sorted(tape.played):
            before, now = _in_any_order(before), _in_any_order(now)
        if before != now:
            return trace_differences(before, now)
        return {"the number of model calls": ""} if tape.unplayed else {}

    def _conclude(self, each: _Case, log: RunLog) -> bool:
        """Whether the case is untouched. Replayed draws enter the run only where a single one of them blocks."""
        if not each.played:
            return False
        setup, case, policy = self._setup, each.case, self._setup.suite.settings.policy
        draws = [Draw.of(played.checked.trace) for played in each.played]
        scores = [score for played in each.played for score in played.checked.scores]
        run = replace(setup.run, cases=[case], draws=draws, scores=scores, findings=[])
        outcomes = draw_outcomes(run, policy)[case.id]
        entry = setup.suite.baseline and setup.suite.baseline.cases.get(case.id)
        has_entry = bool(entry and entry.fingerprint == run.fingerprint(case))
        is_edited = each.line.fingerprint != run.fingerprint(case)
        fails_anew = any(played.fails_anew for played in each.played)
        failed = [played.checked for played in each.played if outcomes[played.checked.trace.draw] == "fail"]
        violates = bool(RunScores(run, rules_of_run(run, None, policy)).totals({}).violations.any())
        if fails_anew and self._ignore and not is_edited:
            violates = False  # A reply that was right on the day it was recorded may be wrong today.
        if violates or (fails_anew and is_edited and not has_entry):
            log.add_replayed(failed)
        elif not has_entry and not each.differences and set(outcomes.values()) == {"pass"}:
            log.add_replayed([played.checked for played in each.played])  # A floor has no other values for this case.
        if fails_anew:
            each.differences = each.differences or {"the outcome of a check": ""}
        if LATENCY in policy.rules and _is_slower(each.played):
            each.differences = each.differences or {"the time that the agent's own code takes": ""}
        if entry and has_entry and case.id not in self._mains and _is_worse(baseline_entries(run).get(case.id), entry):
            each.differences = each.differences or {"how well the recorded draws do": ""}
        is_known = "error" not in outcomes.values() and (has_entry or violates or set(outcomes.values()) == {"pass"})
        return is_known and not each.differences


async def _until_missed(draw: asyncio.Future[CheckedTrace | None], tape: Replaying) -> CheckedTrace | None:
    """The draw, unless it goes on after a refused request, as an agent does that tries again without end."""
    try:
        waits: list[asyncio.Future[Any]] = [draw, asyncio.wrap_future(tape.miss)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([draw], timeout=GRACE_S)
        return draw.result() if draw.done() else None
    finally:
        draw.cancel()
        await asyncio.wait([draw])


def _recorded_user(case: Case, recorded: RecordedDraw) -> NextMessage:
    """It says what the simulated user said. If the agent's side differs, so does the trace."""
    events = recorded.trace.get("events", [])
    said = iter([event["content"] for event in events if event.get("role") == "user"][len(case.inputs) :])

    async def next_message(case: Case, messages: list[Message]) -> tuple[str | None, bool]:
        return next(said, None), False

    return next_message


def _in_any_order(trace: Json) -> Json:
    """Calls that are made together reach the proxy in any order. The checks still see the order that they had."""
    lists = {name: trace[name] for name in ("events", "tool_calls") if trace.get(name)}
    return trace | {name: sorted(json.dumps(item | {"step": None}) for item in lists[name]) for name in lists}


def _is_worse(replayed: BaselineEntry | None, reference: BaselineEntry) -> bool:
    if replayed is None:
        return False
    now, before = len(replayed.checks), len(reference.checks) or 1
    mean = (replayed.merit * now + reference.merit * before) / (now + before)
    return reference.merit - replayed.merit > WORSE_ERRORS * sqrt(mean * (1 - mean) * (1 / now + 1 / before))


def _is_slower(played: list[_Played]) -> bool:
    before = [each.recorded.trace.get("latency_s") or 0 for each in played]
    now = [each.checked.trace.latency_s or 0 for each in played]
    return bool(median(now) > median(before) * (1 + SLOWER_SHARE) + SLOWER_S)


def _findings(cases: list[_Case], live: list[Case], untouched: dict[str, int]) -> Iterator[Finding]:
    if untouched:
        message = (
            f"Replay found {counted(len(untouched), 'case')} of {len(untouched) + len(live):,} untouched by this "
            f"change, with {counted(sum(untouched.values()), 'recorded model call')} in place of live ones."
        )
        yield Finding(code="replayed", level="note", message=message)
    touched = defaultdict(list)
    for each in cases:
        for part in each.differences:
            touched[part].append(each)
    for place, (part, those) in enumerate(sorted(touched.items(), key=lambda pair: -len(pair[1]))):
        ids = [each.case.id for each in those]
        diff = those[0].differences[part] if place < MOST_DIFFS else ""
        yield Finding(
            code="case_touched",
            level="note",
            message=f"This change needs the model for {listed(ids, 3)}, because {part} differs from main's.",
            remedy=_IGNORE_HINT if _looks_volatile(diff) else "",
            case_ids=ids,
            diff=diff,
        )
    explained = {each.case.id for each in cases if each.differences}
    if rest := [case.id for case in live if case.id not in explained]:
        message = f"There is no current recording of {listed(rest, 3)} to go by, so the model is needed."
        remedy = "`evalkit baseline` records one, as does a gate on main."
        yield Finding(code="not_recorded", level="note", message=message, remedy=remedy, case_ids=rest)


def _looks_volatile(diff: str) -> bool:
    """Whether both sides have digits, as dates and ids do."""
    changed = ("".join(line for line in diff.split("\n") if line.startswith(sign)) for sign in "-+")
    return all(any(map(str.isdigit, text)) for text in changed)
