"""Making a run's paid calls: draws from the agent and scores from the judges, overlapping."""

import asyncio
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace
from tqdm import tqdm

from evalkit.agents.calls import Budget, Caller
from evalkit.agents.event_loop import in_thread, run_sync
from evalkit.integrations.connect import open_agent
from evalkit.policy import plan_next, untrusted_judges
from evalkit.records.case import Case
from evalkit.records.errors import InputError, SpendCapReached, Unavailable
from evalkit.records.score import Score
from evalkit.records.trace import Trace
from evalkit.running.canary import check_canary
from evalkit.running.errors import findings_for
from evalkit.running.notebook import is_headless
from evalkit.running.run_log import Ledger
from evalkit.scoring.judges import open_judge
from evalkit.store.redaction import current_redactor, redacted


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0


_Bar.set_lock(threading.RLock())  # the default lock starts multiprocessing's machinery


def progress(total: int, label: str) -> "tqdm[NoReturn]":
    """Quiet for runs that end at once, and sparing in a log that is not a terminal."""
    # Under papermill, sys.stderr goes into the notebook, where nobody is watching.
    stream: Any = sys.__stderr__ if is_headless() else sys.stderr
    is_watched = stream.isatty() or (stream is sys.stderr and "ipykernel" in sys.modules)
    return _Bar(total=total, desc=label, unit="", file=stream, delay=0.5, mininterval=0.1 if is_watched else 5)


T = TypeVar("T")


def gather(ledger: Ledger, steps: Callable[["Gatherer"], Awaitable[T]]) -> T | None:
    """Open the agent and the judge, and take the steps. If they end early, the ledger's findings say why."""

    async def opened_steps() -> T:
        gatherer = Gatherer(ledger)
        async with gatherer.opened():
            return await steps(gatherer)

    try:
        return run_sync(opened_steps())
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and not ledger.folder:
            raise
        ledger.findings += findings_for(error)
        return None


class Gatherer:
    """Everything it learns goes into the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.job = job = ledger.job
        self.policy = job.suite.settings.policy
        self._cases = {case.id: case for case in job.cases}
        self._settings = job.suite.settings.run
        self._budget = Budget(self._settings.max_usd, self._settings.max_calls)
        self._caller = Caller(concurrency=self._settings.concurrency, budget=self._budget)
        self._untrusted: set[str] = set()
        self._canary_done = asyncio.Event()
        self._canary_done.set()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        job = self.job
        async with AsyncExitStack() as stack:
            if job.judge_names and job.judge:
                judge = open_judge(
                    job.judge,
                    names=job.judge_names,
                    folder=job.suite.folder,
                    concurrency=self._settings.concurrency,
                    budget=self._budget,
                )
                self._judge = await stack.enter_async_context(judge)
            if job.agent and not job.recording:
                stack.callback(self._note_minutes)  # pushed first, so it runs after the teardown
                agent = open_agent(
                    job.agent,
                    folder=job.suite.agent_folder,
                    dask=self._settings.dask,
                    findings=self.ledger.findings,
                    check_folder=job.suite.folder,
                )
                self._agent = await stack.enter_async_context(agent)
            yield

    async def follow_policy(self) -> None:
        """Rescore the canary, then call for whatever the policy still wants to know."""
        self._canary_done.clear()
        alongside: list[Awaitable[None]] = [self._check_canary()]
        if self.job.recording:
            await self.judge_recording(alongside)
            alongside = []
        while plan := plan_next(self.ledger.run(), self.job.suite.baseline, self.policy):
            drawn = Counter(draw.case_id for draw in self.ledger.draws)
            draws = [
                self._draw(self._cases[case_id], drawn[case_id] + index, plan.round)
                for index in range(max(plan.draws.values(), default=0))
                for case_id, count in plan.draws.items()
                if index < count
            ]
            repeats = [
                self.score(
                    each.judge, self._cases[each.case_id], self.ledger.kept[each.case_id, each.draw], each.repeat
                )
                for each in plan.repeats
            ]
            label = f"draws, round {plan.round}" if plan.round and draws else "draws" if draws else "repeats"
            await _all([*draws, *repeats], label, alongside)
            alongside = []

    async def draw_each(self, draws: Iterable[tuple[Case, int]]) -> None:
        await _all([self._draw(case, draw, None) for case, draw in draws], "draws")

    async def judge_recording(self, alongside: Iterable[Awaitable[None]] = ()) -> None:
        checks = defaultdict(list)
        for score in self.ledger.scores:
            checks[score.case_id, score.draw].append(score)
        await _all(
            [self._judge_draw(trace, checks[key]) for key, trace in self.ledger.kept.items()], "judging", alongside
        )

    async def score(self, name: str, case: Case, trace: Trace, repeat: int = 0, *, on_frozen: bool = False) -> Score:
        paid = self.ledger.paid_canary_scores if on_frozen else self.ledger.paid_scores
        earlier = paid.pop((case.id, trace.draw, name, repeat), None)
        score = earlier or redacted(await self._judge.score(name, case, trace, repeat))
        self.ledger.add_judge_score(score, on_frozen=on_frozen, is_new=earlier is None)
        return score

    async def _check_canary(self) -> None:
        ledger, baseline = self.ledger, self.job.suite.baseline
        try:
            if self.job.judge_names and baseline:
                changed = untrusted_judges(ledger.run(), baseline)
                names = [name for name in self.job.judge_names if name not in changed]
                score = partial(self.score, on_frozen=True)
                ledger.canary, found = await check_canary(
                    score, self.job.cases, self.job.suite.frozen, self.policy, names
                )
                ledger.findings += found
                self._untrusted = untrusted_judges(ledger.run(), baseline)
        finally:
            self._canary_done.set()

    async def _draw(self, case: Case, draw: int, round: int | None) -> None:
        if earlier := self.ledger.paid_traces.pop((case.id, draw), None):
            self.ledger.agent_calls += 1
        trace = replace(earlier or await self._call_agent(case, draw), round=round, shard=self.job.shard)
        check = partial(self.ledger.checked, trace, current_redactor())
        try:
            trace, scores, _ = await in_thread(check) if case.asserts and case.asserts.python else check()
        except (InputError, asyncio.CancelledError):
            self.ledger.add_draw(redacted(trace), [], is_new=not earlier)
            raise
        self.ledger.add_draw(trace, scores, is_new=not earlier)
        await self._judge_draw(trace, scores)

    async def _call_agent(self, case: Case, draw: int) -> Trace:
        async def attempt() -> Trace:
            self.ledger.agent_calls += 1
            trace = await self._agent.draw(case, draw)
            self._budget.spend(trace.cost_usd)
            return trace

        try:
            return await self._caller.call(attempt)
        except Unavailable as error:
            return Trace(case_id=case.id, draw=draw, error=str(error) or "unavailable", unavailable=True)

    async def _judge_draw(self, trace: Trace, checks: list[Score]) -> None:
        case = self._cases[trace.case_id]
        if self.job.no_judges or not case.judge_names or trace.error is not None or trace.unavailable:
            return
        await self._canary_done.wait()
        calls = []
        for name in case.judge_names:
            if reason := self._reason_to_skip(name, checks):
                skipped = Score(case_id=case.id, draw=trace.draw, evaluator=name, status="skipped", reason=reason)
                self.ledger.scores.append(skipped)
            else:
                calls.append(self.score(name, case, trace))
        await _all(calls)

    def _reason_to_skip(self, judge: str, checks: list[Score]) -> str | None:
        if judge in self._untrusted:
            return "the judge drifted or changed"
        if any(score.status == "error" for score in checks):
            return "the code checks could not run"
        if not all(score.value for score in checks) and not self.policy.is_hard(judge):
            return "the draw failed its code checks"
        return None

    def _note_minutes(self) -> None:
        if agent := getattr(self, "_agent", None):
            self.ledger.minutes = {"runtime_minutes": agent.runtime_minutes, "polling_minutes": agent.polling_minutes}


async def _all(calls: Iterable[Awaitable[object]], label: str = "", alongside: Iterable[Awaitable[None]] = ()) -> None:
    """Run them together. At the spend cap, calls in flight are still waited for: they are paid for."""
    tasks = [asyncio.ensure_future(call) for call in (*alongside, *calls)]
    bar = progress(len(tasks), label) if label else None
    capped = None
    try:
        for task in asyncio.as_completed(tasks):
            try:
                await task
            except SpendCapReached as error:
                capped = error
            if bar is not None:
                bar.update()
    except BaseException:
        for pending in tasks:
            pending.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    finally:
        if bar is not None:
            bar.close()
    if capped:
        raise capped
