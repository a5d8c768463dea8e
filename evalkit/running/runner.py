"""The runner: it makes a run's paid calls, the draws and the judges' scores, so that they overlap."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from copy import copy
from dataclasses import replace as replaced
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from msgspec.structs import replace

from evalkit.agents import terminal
from evalkit.agents.agent import Agent
from evalkit.agents.calls import Budget, Caller
from evalkit.agents.event_loop import run_sync
from evalkit.agents.prices import priced
from evalkit.agents.session import Clock, Session
from evalkit.policy import Plan, plan_next, untrusted_judges
from evalkit.records.case import Case, named_judges
from evalkit.records.errors import EvalkitError, InputError, SpendCapReached, Unavailable
from evalkit.records.run import Finding
from evalkit.records.score import Score
from evalkit.records.trace import Bookkeeping, ModelCall, Trace
from evalkit.records.wording import because
from evalkit.running.canary import check_canary
from evalkit.running.checking import CheckedTrace, unchecked
from evalkit.running.conversation import drawn
from evalkit.running.errors import findings_for
from evalkit.running.run_log import RunLog
from evalkit.running.setup import RunSetup
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import current_redactor, redacted
from evalkit.store.run_folder import RunFolder

T = TypeVar("T")

_TRACES_BETWEEN_PAUSES = 500
_QUIET_S = 0.5


class Runner:
    """The one runner, which draws, checks and judges for every command. All that it learns goes into its `log`."""

    def __init__(
        self, setup: RunSetup, folder: RunFolder | None = None, command: str = "gate", *, budget: Budget | None = None
    ) -> None:
        self.setup = setup
        self.log = RunLog(setup, folder, command)
        self.policy = setup.suite.settings.policy
        self._cases = {case.id: case for case in setup.cases}
        self._settings = setup.suite.settings.run
        self._budget = budget or Budget(self._settings.max_usd, self._settings.max_calls)
        self._caller = Caller(concurrency=self._settings.concurrency, budget=self._budget)
        self._untrusted: set[str] = set()
        self._canary_is_due, self._canary_lock = False, asyncio.Lock()
        self._control = ControlRunner(self, folder) if setup.control and setup.agent and command == "gate" else None

    def complete(self, steps: Callable[[], Awaitable[T]], *, with_agent: bool = True) -> T | None:
        """Open the agent and the judge, and take the steps. If they end early, the log's findings say why."""

        async def opened_steps() -> T:
            async with self.connected(with_agent=with_agent):
                return await steps()

        try:
            return run_sync(opened_steps())
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not (self.log.folder or self.setup.options.suite):
                raise
            self.log.findings += findings_for(error)
            return None

    def check_recording(self) -> None:
        """Run the code checks over the recorded traces, if there are any. Every case must have one."""
        if self.setup.recording:
            run_sync(self._check_recording())

    async def follow_policy(self) -> None:
        """Replay main's recording, and make whatever calls the policy wants until it wants no more."""
        if self.setup.replay:
            await self.setup.replay.run(self._invoke, self.log)
        if self.setup.judge_names and (baseline := self.setup.suite.baseline):
            self._canary_is_due = True
            self._untrusted |= untrusted_judges(self.log.run(), baseline)
        if self.setup.recording:
            await self.judge_recording()
        while plan := plan_next(self.log.run(), self.setup.suite.baseline, self.policy):
            label = f"draws, round {plan.round}" if plan.round and plan.draws else "draws" if plan.draws else "repeats"
            if not (plan.control and self._control):
                await together(self._calls(plan), label)
            elif await self._control.opened():
                # The two sides take turns, so that whatever happens to the provider happens to both.
                turns = zip_longest(self._control._calls(plan.control), self._calls(plan))
                await together(filter(None, chain.from_iterable(turns)), "asking main")
        if self._control:
            self._control.note_doubt()

    def _calls(self, plan: Plan) -> list[Awaitable[object]]:
        made = Counter(draw.case_id for draw in self.log.draws)
        draws = [
            self._draw_and_judge(self._cases[case_id], made[case_id] + index, plan.round)
            for index in range(max(plan.draws.values(), default=0))
            for case_id, count in plan.draws.items()
            if index < count
        ]
        repeats = [
            self.score(each.judge, self._cases[each.case_id], self.log.kept[each[:2]].trace, each.repeat)
            for each in plan.repeats
        ]
        return [*draws, *repeats]

    async def draw_each(self, draws: Iterable[tuple[Case, int]], *, judged: bool = True, label: str = "draws") -> None:
        """Make exactly these draws, each given as its case and its number."""
        make = self._draw_and_judge if judged else self._draw
        await together([make(case, number, None) for case, number in draws], label)

    async def judge_recording(self) -> None:
        checks = defaultdict(list)
        for score in self.log.scores:
            checks[score.case_id, score.draw].append(score)
        calls = [self._judge(saved.trace, checks[key]) for key, saved in self.log.kept.items()]
        await together(calls, "judging")

    async def score(self, name: str, case: Case, trace: Trace, repeat: int = 0, *, on_frozen: bool = False) -> Score:
        """One judge's score of one trace. `on_frozen` marks a trace of the canary, which is not one of the run's."""
        earlier = self.log.recall_score((case.id, trace.draw, name, repeat), on_frozen=on_frozen)
        score = earlier or redacted(await self._score(name, case, trace, repeat))
        self.log.add_judge_score(score, on_frozen=on_frozen, is_new=earlier is None)
        return score

    @asynccontextmanager
    async def connected(self, *, with_agent: bool = True) -> AsyncIterator[None]:
        """Keep the agent and the judge open, for a caller that has more runners than one to `complete`."""
        clock = self._clock = Clock()
        try:
            async with AsyncExitStack() as stack:
                self._stack = stack
                if judge := self.setup.judge:
                    self._score = await stack.enter_async_context(judge.open(self._settings.concurrency, self._budget))
                if with_agent and (user := self.setup.user):
                    self._user = await stack.enter_async_context(user.open(self._settings.concurrency, self._budget))
                if with_agent and (agent := self.setup.agent):
                    await self._open_agent(agent)
                    self.setup.refuse_cases(agent)
                yield
        finally:
            self.log.minutes = {"runtime_minutes": clock.runtime_minutes, "polling_minutes": clock.polling_minutes}

    async def _open_agent(self, agent: Agent) -> None:
        self._invoke = await self._stack.enter_async_context(agent.open(self._clock, self.log.findings))
        agent.takes_session()  # This asks a worker, which must not have to wait for a draw's.

    async def _check_recording(self) -> None:
        recording, checks, redactor = self.setup.recording, self.setup.checks, current_redactor()
        assert recording is not None
        with self.log.adding_recording() as add:
            for count, (trace, bookkeeping) in enumerate(recording):
                if trace.case_id in self._cases:
                    add(await checks.score(priced(trace), bookkeeping, redactor=redactor))
                if not count % _TRACES_BETWEEN_PAUSES:
                    await asyncio.sleep(0)  # This is where Ctrl-C takes effect.
            self._account_for_every_case(recording.unmatched)

    def _account_for_every_case(self, unmatched: list[str]) -> None:
        examples = ", ".join(islice(dict.fromkeys(unmatched), 3))
        strays = f"{len(unmatched)} recorded traces belong to no case ({examples})" if unmatched else ""
        recorded = {draw.case_id for draw in self.log.draws}
        advice = "no recorded trace has its id or its prompt; record one, or remove the case"
        missing = [f"{self.setup.suite.place(case)}: {advice}" for case in self.setup.cases if case.id not in recorded]
        raise_problems([strays, *missing] if strays and missing else missing)
        if strays:
            message = f"{strays} and were left out."
            self.log.findings.append(Finding(code="traces_unmatched", level="warning", message=message))

    async def _check_canary(self) -> None:
        """Score the frozen traces again, once, before a judge's first call. A run that makes none needs no canary."""
        async with self._canary_lock:
            if not self._canary_is_due:
                return
            self._canary_is_due, log, suite = False, self.log, self.setup.suite
            drawn = named_judges([case for case in self.setup.cases if case.id not in self.setup.run.untouched])
            names = [name for name in self.setup.judge_names if name in drawn and name not in self._untrusted]
            score = partial(self.score, on_frozen=True)
            log.canary, found = await check_canary(score, self.setup.cases, suite.frozen, self.policy, names)
            log.findings += found
            self._untrusted |= untrusted_judges(log.run(), suite.baseline)

    async def _draw_and_judge(self, case: Case, number: int, round: int | None) -> None:
        checked = await self._draw(case, number, round)
        await self._judge(checked.trace, checked.scores)

    async def _draw(self, case: Case, number: int, round: int | None) -> CheckedTrace:
        if earlier := self.log.recall_trace(case.id, number):
            checked = await self.setup.checks.score(earlier.trace, replace(earlier.bookkeeping, round=round))
        else:
            checked = await self._new_draw(case, number, round)
        self.log.add_draw(checked, is_new=not earlier)
        return checked

    async def _new_draw(self, case: Case, number: int, round: int | None) -> CheckedTrace:
        """The checks are part of the call, so that no other draw can disturb the state that they read."""
        agent, checks, tries, calls = self.setup.agent, self.setup.checks, 0, 0
        user_calls: list[ModelCall] = []
        assert agent is not None

        def bookkeeping() -> Bookkeeping:
            counts: dict[str, Any] = {"retries": max(tries - 1, 0), "extra_calls": max(calls - 1, 0)}
            return Bookkeeping(round=round, shard=self.setup.options.shard, user_calls=user_calls, **counts)

        def count_call(turn: int) -> None:
            nonlocal calls
            if turn:  # The caller has counted the first.
                self._budget.start_call()
            calls += 1
            self.log.agent_calls += 1

        async def attempt() -> CheckedTrace:
            nonlocal tries
            user = partial(self._user, user_calls) if case.user else None
            async with agent.lease() as host, AsyncExitStack() as stack:
                tries += 1
                hooks: dict[str, Any] = {"count_call": count_call, "spend": self._budget.spend}
                session = Session(case, number, host, warnings=self.log.findings, **hooks)
                try:
                    trace = await stack.enter_async_context(drawn(agent, self._invoke, session, user))
                except Unavailable as outage:
                    self.log.last_outage = str(outage)
                    raise
                try:
                    return await checks.score(trace, bookkeeping(), host=host)
                except (InputError, asyncio.CancelledError):
                    self.log.add_draw(unchecked(trace, bookkeeping()), is_new=True)
                    raise

        self.log.user_calls.append(user_calls)
        try:
            return await self._caller.call(attempt)
        except Unavailable as outage:
            lost = Trace(case_id=case.id, draw=number, error=str(outage) or "unavailable", unavailable=True)
            return unchecked(lost, bookkeeping())

    async def _judge(self, trace: Trace, checks: list[Score]) -> None:
        case = self._cases[trace.case_id]
        if not (self.setup.judge and case.judge_names) or trace.error is not None or trace.unavailable:
            return
        if not all(self._reason_to_skip(name, checks) for name in case.judge_names):
            await self._check_canary()
        calls = []
        for name in case.judge_names:
            if reason := self._reason_to_skip(name, checks):
                skipped = Score(case_id=case.id, draw=trace.draw, evaluator=name, status="skipped", reason=reason)
                self.log.scores.append(skipped)
            else:
                calls.append(self.score(name, case, trace))
        await together(calls)

    def _reason_to_skip(self, judge: str, checks: list[Score]) -> str | None:
        if judge in self._untrusted:
            return "the judge drifted or changed"
        if any(score.status == "error" for score in checks):
            return "the code checks could not run"
        if not all(score.value for score in checks) and not self.policy.is_hard(judge):
            return "the draw failed its code checks"
        return None


class ControlRunner(Runner):
    """The runner of main's draws. It has its own log, and shares the change's judge, checks and caps."""

    def __init__(self, change: Runner, folder: RunFolder | None) -> None:
        setup = copy(change.setup)
        setup.agent, setup.control, setup.run = setup.control, None, replace(setup.run, findings=[])
        setup.options = replaced(setup.options, suite=None)
        try:
            super().__init__(setup, RunFolder(folder.path, of_control=True) if folder else None)
        except InputError:
            raise InputError("cannot resume, because main changed since that run; run without --resume") from None
        self._change, self._budget, self._caller = change, change._budget, change._caller
        self._is_open = False
        change.log.control = self.log

    async def opened(self) -> bool:
        """Start main's agent if this is its first round, and say whether it is running."""
        if not self._is_open:
            change = self._change
            self._stack, self._clock, self._untrusted = change._stack, change._clock, change._untrusted
            if self.setup.judge:
                self._score = change._score
            if self.setup.user:
                self._user = change._user
            assert self.setup.agent is not None
            with self._noting_failure():
                await self._open_agent(self.setup.agent)
                self._is_open = True
        return self._is_open

    def note_doubt(self) -> None:
        """Once main has been drawn, say if what it used keeps it from excusing the change."""
        log, agent = self._change.log, self.setup.agent
        is_resumed = any(finding.code == "resumed" for finding in self.log.findings)
        if agent and self.log.draws and not log.no_control and (doubt := agent.doubt(is_resumed)):
            log.no_control = f"It may not be main alone, because {doubt}."

    async def _draw_and_judge(self, case: Case, number: int, round: int | None) -> None:
        if not self._change.log.no_control:
            with self._noting_failure():
                await super()._draw_and_judge(case, number, round)

    async def _check_canary(self) -> None:
        await self._change._check_canary()

    async def _new_draw(self, case: Case, number: int, round: int | None) -> CheckedTrace:
        """Main may be unable to hold the conversation of a new case, which then counts as a crash."""
        if self.setup.agent and (refusal := self.setup.agent.refusal(case)):
            return unchecked(Trace(case_id=case.id, draw=number, error=refusal), Bookkeeping(round=round))
        return await super()._new_draw(case, number, round)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except SpendCapReached:
            raise
        except EvalkitError as error:
            self._change.log.no_control = because("Main's agent could not be run", findings_for(error)[0].message)


async def together(calls: Iterable[Awaitable[object]], label: str = "") -> None:
    """Run the calls at once, under a progress bar if there is a label.

    At the spend cap, the calls in flight are still waited for, since they are paid for.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    progress = asyncio.ensure_future(_show_progress(tasks, label)) if label else None
    capped = None
    try:
        for task in asyncio.as_completed(tasks):
            try:
                await task
            except SpendCapReached as error:
                capped = error
    finally:
        pending = [task for task in [*tasks, progress] if task and not task.done()]
        for task in pending:
            task.cancel()
        await asyncio.gather(*tasks, *pending, return_exceptions=True)
    if capped:
        raise capped


async def _show_progress(tasks: Sequence[asyncio.Future[Any]], label: str) -> None:
    """Quiet for calls that end at once, and sparing in a log that is not a terminal."""
    await asyncio.sleep(_QUIET_S)
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """A progress bar without tqdm's monitoring thread."""

        monitor_interval = 0

    Bar.set_lock(threading.RLock())  # The default lock starts multiprocessing's machinery.
    stream = terminal.stream()
    is_watched = stream.isatty() or not terminal.is_headless()
    look: dict[str, Any] = {"bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]", "mininterval": 0}
    with Bar(total=len(tasks), initial=sum(task.done() for task in tasks), desc=label, file=stream, **look) as bar:
        try:
            while True:
                bar.update(sum(task.done() for task in tasks) - bar.n)
                await asyncio.sleep(0.2 if is_watched else 5)
        finally:
            bar.n = sum(task.done() and not task.cancelled() for task in tasks)
