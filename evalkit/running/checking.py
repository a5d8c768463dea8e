"""Running a suite's code checks on its traces: the built-in ones here, and the user's own in workers."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.agents.agent import Agent
from evalkit.agents.event_loop import in_thread
from evalkit.agents.fingerprint import agent_words, digest, function_fingerprint, is_suite_file, modified_at
from evalkit.agents.reach import Code, Reach
from evalkit.agents.tree import edited_paths, lend_written
from evalkit.agents.user_code import Outcome, Role, UserFunction, call
from evalkit.agents.worker_main import Origin, Reads, watched_call
from evalkit.agents.workers import Host, ThisProcess, TimedOut, Worker, WorkerDied, Workers
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError, Unavailable
from evalkit.records.score import CHECKS, Score
from evalkit.records.settings import AgentSettings, Suite, Tree
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, OriginalChecks, Trace
from evalkit.records.wording import listed
from evalkit.scoring.checks import CannotCheck, Checker, outcome_key, turn_of
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import Redactor, current_redactor, map_text

CHECK_LIMIT_S = 60.0
_STALE = "a secret was redacted from this trace before its checks were edited; run the agent again"
_RETURN_STATE = "have the agent return it as `state`, or give it from a fixture's `state()`, and read `trace.state`"
_MERGE_MAIN = "main has changed it or its data since this branch left, so merge main"

Opened = list[tuple[Origin, str]]


class CheckedTrace(NamedTuple):
    """A trace without its secrets, and its scores on the code checks. `encoded` is the trace as JSON."""

    trace: Trace
    bookkeeping: Bookkeeping
    scores: list[Score]
    encoded: bytes


def unchecked(trace: Trace, bookkeeping: Bookkeeping) -> CheckedTrace:
    """A trace whose checks did not get to run. If it held a secret, they can no longer clear it."""
    shown, encoded = current_redactor().record_and_json(trace)
    if shown is not trace:
        bookkeeping = replace(bookkeeping, original_checks=OriginalChecks(fingerprint="", scores=[]))
    return CheckedTrace(shown, bookkeeping, [], encoded)


class ScoringCode:
    """The user's code that scores a run: what it reaches, what it opened, and what it shares with the agent.

    Attributes:
        reads: What all of the run's workers have opened.
        recalled: For each function, what it opened for the results that the run reuses.
        written: The files that the run which this one resumes wrote.
    """

    def __init__(self, suite: Suite) -> None:
        self.started = time.time()
        self.reads: Reads = {}
        self.recalled: dict[str, set[str]] = defaultdict(set)
        self._suite = suite
        self._roles = suite.scoring_functions
        self.written: set[Path] = set()
        self._edited = {tree: edited_paths(tree) for tree in {each.tree for each in (suite.base, suite.fork) if each}}
        self._committed = cache(lambda tree: edited_paths(tree, "HEAD"))
        self.at = cache(lambda folder: Code(folder, self._agent_settings(folder).python))
        self._all_checks = cache(self._reach_of_checks)
        self.state_of = cache(self._state_of)
        self.fingerprint = cache(lambda reference, folder: fingerprint(ascii(sorted(self._parts(reference, folder)))))

    def files_read(
        self, reference: str, folder: Path, during: Opened | None = None, *, with_output: bool = False
    ) -> set[str]:
        """What the function opened or names, as paths from the suite's folder, less what the run itself wrote."""
        reach = self.at(folder).reach(reference)
        paths = reach.files_read(self.reads, during) | reach.named_files
        if during is not None and reach.remembers:
            paths |= self._all_checks(folder).files_read(self.reads)
        kept = (path for path in paths if with_output or not self.is_output(path))
        return {reach.name_of(path) for path in kept if not is_suite_file(path)}

    def all_read(self, *, with_output: bool = False) -> dict[str, list[str]]:
        folders = {self._suite.folder, self._suite.agent_folder}
        read = {
            name: self.recalled[name].union(*(self.files_read(name, each, with_output=with_output) for each in folders))
            for name in self._roles
        }
        return {reference: sorted(names) for reference, names in read.items() if names}

    def edited(self, tree: Tree) -> set[Path]:
        """Where the working tree differed from the copy when the run began.

        An uncommitted difference in a file that this run writes too is taken for what an earlier run left there.
        """
        return {path for path in self._edited[tree] if not self.is_output(path) or path in self._committed(tree)}

    def is_edited(self, name: str, tree: Tree) -> bool:
        """Whether a path from the suite's folder, or anything below it, was so edited."""
        path = Path(os.path.normpath(self._suite.agent_folder.resolve() / name))
        return path in self._edited[tree] or (
            path.is_dir() and any(path in each.parents for each in self._edited[tree])
        )

    def is_output(self, path: Path) -> bool:
        return path.is_file() and (modified_at(path) >= self.started or path.resolve() in self.written)

    def is_same(self, reference: str, first: Path, second: Path) -> bool:
        return self._parts(reference, first) == self._parts(reference, second)

    def refusals(
        self, function: UserFunction, *, is_with_fixture: bool = False, advice: str = _RETURN_STATE
    ) -> Iterator[str]:
        """Why the function cannot run apart from the agent, where it would read a copy that nothing has touched."""
        if state := self.state_of(function.name, function.folder, is_with_fixture):
            yield (
                f'{function.place}"{function.name}" reads {listed(state)}, which the agent may change as it runs, '
                f"but in this run the {function.role} is in another process; {advice}"
            )

    def refusals_of_given(self, function: Callable[..., object], role: Role) -> Iterator[str]:
        """The same for a function that a Python caller handed over, which runs in the caller's process."""
        if code := getattr(getattr(function, "func", function), "__code__", None):
            yield from self.refusals(UserFunction(f"{code.co_filename}:{code.co_name}", role, self._suite.folder))

    def _parts(self, reference: str, folder: Path) -> Collection[tuple[str, list[str]]]:
        return self.at(folder).reach(reference).parts.items()

    def _reach_of_checks(self, folder: Path) -> Reach:
        return self.at(folder).reach(*(reference for reference, role in self._roles.items() if role != "fixture"))

    def _agent_settings(self, folder: Path) -> AgentSettings:
        versions = (each.suite for each in (self._suite.base, self._suite.fork) if each)
        suite = next((each for each in versions if each.folder.resolve() == folder.resolve()), self._suite)
        return suite.settings.agent or AgentSettings()

    def _state_of(self, reference: str, folder: Path, is_with_fixture: bool = False) -> list[str]:
        code, settings = self.at(folder), self._agent_settings(folder)
        words = [word for each in agent_words(settings) for word in dict.fromkeys([each, *each.split()])]
        # A server's routes are not reached from the name of its app.
        words = [word if word == settings.python else word.partition(":")[0] for word in words]
        if (reach := code.reach(reference)).is_self_contained(code.loaded(*words, settings.fixture or "")):
            return []
        agent, fixture = code.reach(*words), code.reach(*filter(None, [settings.fixture]))
        sides = [agent, fixture] if fixture.entries and not is_with_fixture else [agent]
        others, is_judge = self._all_checks(folder).statements, self._roles.get(reference) == "judge"
        state = {name for side in sides for name in reach.state_of(side, others, may_call=is_judge)}
        if is_with_fixture and fixture.entries and not agent.entries:  # An unknown agent is not the fixture.
            state -= set(reach.state_of(fixture))
        return sorted(state)


class Checks:
    """The code checks of a run's cases.

    A Python check runs in the worker that made the draw, before that worker makes another, so it sees the state that
    the agent left. It has workers of its own where the agent has none. Under `--base` it runs apart, in the base's
    copy, if its code or its data differ there.
    """

    def __init__(
        self,
        suite: Suite,
        cases: Sequence[Case],
        agent: Agent | None,
        code: ScoringCode,
        new_workers: Callable[[Path], Workers],
    ) -> None:
        self.checkers = {case.id: Checker(case) for case in cases}
        self._suite, self._code = suite, code
        self._agent_workers = agent.workers if agent else None
        self._has_agent = (
            any(each.role == "agent" for each in agent.workers.functions) if agent and agent.workers else False
        )
        # By case: its Python checks with the turn that each reads, and those of them that run in workers.
        self._python: dict[str, list[tuple[int, UserFunction]]] = {}
        self._functions: dict[str, list[UserFunction]] = {}
        self._pools = {suite.agent_folder: self._agent_workers} if self._agent_workers else {}
        self._digest = cache(digest)
        self._in_base = cache(lambda: self._pools.get(suite.folder) or new_workers(suite.folder))
        self._is_blocked = any(finding.code == "suite_weakened" for finding in suite.findings)
        for case in cases:
            for turn, part in case.parts.items():
                for name in part.asserts.python if part.asserts else ():
                    self._python.setdefault(case.id, []).append((turn, self._load(name, case, new_workers)))

    def problems(self) -> Iterator[str]:
        """The checks that could not see the state of a live agent."""
        for given in self._suite.functions.values() if self._suite.settings.agent else ():
            yield from self._code.refusals_of_given(given, "check")
        for function in {each.name: each for functions in self._functions.values() for each in functions}.values():
            is_beside = self._pools[function.folder] is self._agent_workers
            if not self._has_agent:
                yield from self._code.refusals(function, is_with_fixture=is_beside)
            elif not (is_beside or self._is_blocked):
                yield from self._code.refusals(function, advice=f"{_MERGE_MAIN}, or {_RETURN_STATE}")

    @property
    def pools(self) -> list[Workers]:
        return list(self._pools.values())

    def has_python(self, case_id: str) -> bool:
        return case_id in self._python

    def reads_only_the_trace(self, case_id: str) -> bool:
        """Whether the case's checks would find the same at any time after the draw."""
        return not any(map(self._may_observe, self._functions.get(case_id, ())))

    async def score(
        self,
        trace: Trace,
        bookkeeping: Bookkeeping = NO_BOOKKEEPING,
        *,
        host: Host | None = None,
        redactor: Redactor | None = None,
    ) -> CheckedTrace:
        """Check the trace, or recall how it did if the checks are the same.

        Args:
            trace: The trace, with its secrets unless it has been stored before.
            bookkeeping: What was stored beside it.
            host: The host of the draw, if that has only just ended.
            redactor: The run's redactor, which a caller with many traces need look up only once.
        """
        case, original = self.checkers[trace.case_id].case, bookkeeping.original_checks
        shown, encoded = (redactor or current_redactor()).record_and_json(trace)
        if original and self._still_holds(original, case):
            scores = [replace(score, case_id=case.id, draw=trace.draw) for score in original.scores]
            return CheckedTrace(shown, bookkeeping, scores, encoded)

        if host and self._suite.base and (judge := self._suite.settings.judge) and judge.python:
            await self._lend(UserFunction(judge.python, "judge", self._suite.folder))
        opened: Opened = []
        outcomes = await self._python_outcomes(trace, host, opened) if case.id in self._python else None
        scores = self.checkers[case.id](trace, shown, outcomes)
        if original and original.is_redacted:
            scores = [self._unless_blinded(case, score) for score in scores]
        elif shown is not trace or (host and outcomes):
            # Neither the secret nor the state that the checks saw can be had again.
            read = {
                name: self._digest(function.folder / name)
                for function in self._functions.get(case.id, ())
                for name in sorted(self._code.files_read(function.name, function.folder, opened))
            }
            mark, is_redacted = self._fingerprint(case), shown is not trace
            kept = OriginalChecks(fingerprint=mark, scores=scores, is_redacted=is_redacted, read=read)
            bookkeeping = replace(bookkeeping, original_checks=kept)
        return CheckedTrace(shown, bookkeeping, scores, encoded)

    async def _python_outcomes(self, trace: Trace, host: Host | None, opened: Opened) -> dict[str, Outcome]:
        """How each of the case's Python checks ended on the trace. What they open is added to `opened`."""
        outcomes = {}
        case, redactor = self.checkers[trace.case_id].case, current_redactor()
        for turn, function in self._python[case.id] if trace.error is None and not trace.unavailable else ():
            try:
                arguments = [turn_of(case, trace, turn)]
                if isinstance(function.target, str):
                    runner, placed = await self._place(function, host)
                    outcome, more = await runner.run(watched_call, placed, arguments, case, timeout_s=CHECK_LIMIT_S)
                    opened += more
                    if placed is function and (apart := self._with_bases_data(function, case, more)):
                        await self._lend(apart)
                        outcome = await self._in_base().run(call, apart, arguments, case, timeout_s=CHECK_LIMIT_S)
                else:
                    outcome = await ThisProcess().run(call, function, arguments, case, timeout_s=CHECK_LIMIT_S)
            except CannotCheck:
                outcome = Outcome()  # The checker will find the turn missing too, and say so.
            except TimedOut as late:
                raise InputError(f"{function.place}its Python check is too slow: {late}; make it faster") from None
            except (WorkerDied, Unavailable) as death:
                outcome = Outcome(error=f"no exception, but {death}")
            value, error = map_text([outcome.value, outcome.error], redactor.text)
            outcomes[outcome_key(turn, function.name)] = outcome._replace(value=value, error=error)
        return outcomes

    async def _place(self, function: UserFunction, host: Host | None) -> tuple[Host, UserFunction]:
        """Where the check runs for a draw of this host, and which copy of it."""
        pool, code = self._pools[function.folder], self._code
        if isinstance(host, Worker) and host.pool is pool:
            return host, function
        if host is None:
            raise_problems(list(code.refusals(function)))
        elif isinstance(host, Worker) and host.pool is not self._agent_workers:
            # A variant drew this, so only its own copy has the state and the files that it left.
            folder = host.pool.folder or function.folder
            if code.is_same(function.name, function.folder, folder):
                return host, function._replace(folder=folder)
            if self._may_observe(function):
                raise Unavailable("it reads what the agent left, and that version of the agent has another check")
        await self._lend(function)
        return pool, function

    def _may_observe(self, function: UserFunction) -> bool:
        reads_files = self._code.at(function.folder).reach(function.name).reads_files
        return reads_files or bool(self._code.state_of(function.name, function.folder))

    async def _lend(self, function: UserFunction) -> None:
        """The agent may have just written what a function in the base's copy looks for."""
        base, reach = self._suite.base, self._code.at(function.folder).reach(function.name)
        if base and function.folder == base.suite.folder and reach.reads_files:
            await in_thread(partial(lend_written, base.tree, self._code.started))

    def _with_bases_data(self, function: UserFunction, case: Case, opened: Opened) -> UserFunction | None:
        """The base's copy of a check that has just read, beside the agent, something that the base has otherwise."""
        suite, code = self._suite, self._code
        if not (suite.base and suite.fork) or function.folder == suite.folder or case.id in suite.added:
            return None
        names = [
            name
            for name in code.files_read(function.name, function.folder, opened)
            if code.is_edited(name, suite.base.tree)
            and self._digest(function.folder / name) != self._digest(suite.folder / name)
        ]
        apart, fork = function._replace(folder=suite.folder), suite.fork.suite.folder
        if names and (refusals := list(code.refusals(apart, advice=_MERGE_MAIN))):
            # It cannot run there. An edit of the change's own will block the run, and one of main's would go unseen.
            is_mains = any(self._digest(fork / name) != self._digest(suite.folder / name) for name in names)
            raise_problems(refusals if is_mains else [])
            return None
        return apart if names else None

    def _load(self, name: str, case: Case, new_workers: Callable[[Path], Workers]) -> UserFunction:
        place = f"{self._suite.place(case)}: "
        if given := self._suite.functions.get((case.id, name)):
            return UserFunction(given, "check", place=place)
        folder = self._folder_of(name, case)
        function = UserFunction(name, "check", folder, place)
        self._functions.setdefault(case.id, []).append(function)
        self._pools[folder] = self._pools.get(folder) or new_workers(folder)
        self._pools[folder].functions.append(function)
        return function

    def _folder_of(self, reference: str, case: Case) -> Path:
        """The base's check runs beside the change's agent whenever it is the same code there."""
        suite, head = self._suite, self._suite.agent_folder
        if case.id in suite.added or suite.folder == head:
            return head
        return head if self._agent_workers and self._code.is_same(reference, suite.folder, head) else suite.folder

    def _still_holds(self, original: OriginalChecks, case: Case) -> bool:
        functions = self._functions.get(case.id, ())
        if original.fingerprint != self._fingerprint(case):
            return False
        for name, value in original.read.items():
            if all(self._digest(function.folder / name) != value for function in functions):
                return False
        for function in functions:
            self._code.recalled[function.name].update(original.read)
        return True

    def _fingerprint(self, case: Case) -> str:
        code = [
            self._code.fingerprint(each.target, each.folder)
            if isinstance(each.target, str)
            else function_fingerprint(each.target)
            for _, each in self._python.get(case.id, ())
        ]
        return fingerprint([case.fingerprint, code]) if code else case.fingerprint

    def _unless_blinded(self, case: Case, score: Score) -> Score:
        """What a check forbids may be the very text that was redacted, so its pass means nothing."""
        may_forbid = any(each.must_not_match or each.not_contains or each.python for each in case.all_asserts)
        if score.evaluator == CHECKS and score.value and may_forbid:
            return replace(score, status="error", value=None, reason=_STALE)
        return score
