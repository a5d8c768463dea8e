"""The log of a run: every draw and score, on disk from the moment that it is known."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.records.base import total
from evalkit.records.errors import InputError
from evalkit.records.run import CanaryGroup, Control, Cost, Finding, Run
from evalkit.records.score import Score
from evalkit.records.trace import Draw, ModelCall, OriginalChecks, SavedTrace, Trace
from evalkit.records.wording import counted, listed
from evalkit.running.checking import CheckedTrace
from evalkit.running.saved import Watch
from evalkit.running.setup import RunSetup
from evalkit.scoring.checks.tools import near_miss_findings
from evalkit.store.documents import Reread, append_lines, read_document, whole_lines, write_lines
from evalkit.store.files import replacing
from evalkit.store.redaction import current_redactor, redacted
from evalkit.store.run_folder import RunFolder, SavedRun
from evalkit.store.traces import trace_line, whole_traces, write_traces

DrawKey = tuple[str, int]
ScoreKey = tuple[str, int, str, int]

_UNFINISHED = Finding(
    code="unfinished", level="error", message="The run did not finish.", remedy="Finish it with --resume."
)


class RunLog:
    """All that a run has drawn and scored. Without a folder it is kept only in memory.

    The folder's earlier run stays until this one has a draw of its own, so a run that cannot start loses nothing.

    Attributes:
        kept: The traces that are held in memory: all of a live run's, and the recorded ones that a judge will read.
        redacted_checks: How each trace that held a secret did on its checks before that was removed.
        replayed: The draws that were made from a recording of main's model calls, and so cost nothing.
        findings: What was found outside the policy, such as an outage or the spend cap.
        control: The log of main's draws, if the run has a control.
        no_control: Why main could not be asked, or not to the end.
    """

    def __init__(self, setup: RunSetup, folder: RunFolder | None = None, command: str = "gate") -> None:
        self.folder = folder
        self.draws: list[Draw] = []
        self.scores: list[Score] = []
        self.kept: dict[DrawKey, SavedTrace] = {}
        self.redacted_checks: dict[DrawKey, OriginalChecks] = {}
        self.replayed: set[DrawKey] = set()
        self.canary: list[CanaryGroup] = []
        self.findings = list(setup.run.findings)
        self.agent_calls = 0
        self.user_calls: list[list[ModelCall]] = []
        self._replayed_calls = 0
        self.last_outage = ""
        self.minutes: dict[str, float | None] = {}
        self.control: RunLog | None = None
        self.no_control = setup.no_control
        self._setup = setup
        self._canary_scores: list[Score] = []
        self._unread_keys: set[str] = set()
        self._tools: set[str] = set()
        self._forbids_tools = any(case.forbidden_tools or case.asserts or case.turns for case in setup.cases)
        self._paid_traces: dict[DrawKey, SavedTrace] = {}
        self._paid_scores: dict[bool, dict[ScoreKey, Score]] = {False: {}, True: {}}
        self._is_on_disk = False
        self._reads_own_traces = bool(folder and setup.recording and folder.holds(setup.recording.paths))
        owner = folder.command() if folder and self._reads_own_traces else None
        self._saved = SavedRun(command=owner or command, run=setup.run, inputs=setup.inputs() if folder else {})
        self._watch = Watch(setup) if folder and setup.options.name else None
        self._looked: set[Path] = set()
        if folder and setup.options.resume and folder.saved_run.exists():
            self._resume(folder)

    def run(self) -> Run:
        """The run so far, in the order of its cases, whichever finished first."""
        order = {case.id: index for index, case in enumerate(self._setup.cases)}
        self.draws.sort(key=lambda draw: (order[draw.case_id], draw.draw))
        self.scores.sort(key=lambda score: (order[score.case_id], score.draw))
        sides, main = [self, self.control] if self.control else [self], self.control.run() if self.control else None
        paid_draws = [] if self._setup.recording else [draw for side in sides for draw in side._live_draws()]
        scores = [score for side in sides for score in side.scores] + self._canary_scores
        cost = cost_of(paid_draws, scores, agent_calls=sum(side.agent_calls for side in sides))
        cost = _with_user(cost, [call for side in sides for calls in side.user_calls for call in calls])
        if proxies := [agent.proxy for agent in (self._setup.agent, self._setup.control) if agent and agent.proxy]:
            cost = replace(
                cost, model_calls=sum(proxy.model_calls for proxy in proxies), replayed_calls=self._replayed_calls
            )
        return replace(
            self._setup.run,
            draws=list(self.draws),
            scores=list(self.scores),
            canary=self.canary,
            added=sorted({*self._setup.run.added, *self._setup.suite.added}),
            control=Control(draws=main.draws, scores=main.scores) if main else None,
            no_control=self.no_control,
            findings=list(self.findings),
            cost=replace(cost, retried_draws=sum(draw.retries > 0 for draw in self.draws), **self.minutes),
        )

    def traces(self) -> Iterable[Trace]:
        if not (recording := self._setup.recording):
            return [self.kept[draw.case_id, draw.draw].trace for draw in self.draws]
        if self.folder and not self._reads_own_traces:
            return self.folder.read_traces()
        redactor = current_redactor()
        return Reread(lambda: (redactor.record(saved.trace) for saved in recording))

    def recall_trace(self, case_id: str, draw: int) -> SavedTrace | None:
        """The draw, if the run that this one resumes had paid for it."""
        if earlier := self._paid_traces.pop((case_id, draw), None):
            self.agent_calls += 1 + earlier.bookkeeping.extra_calls
            self.user_calls.append(earlier.bookkeeping.user_calls)
        return earlier

    def reuse(self, scores: Iterable[Score]) -> None:
        """Let the judge's scores from another run stand for these traces. They cost this run nothing."""
        self._paid_scores[False] |= {key_of(score): score.unpaid() for score in scores}

    def recall_score(self, key: ScoreKey, *, on_frozen: bool) -> Score | None:
        return self._paid_scores[on_frozen].pop(key, None)

    def add_draw(self, checked: CheckedTrace, *, is_new: bool) -> None:
        self._note(checked, keep=True)
        if self.folder and is_new:
            self._begin(self.folder)
            self._look_once(self.folder, self.folder.traces)
            with self.folder.traces.open("ab") as file:
                file.write(trace_line(checked.encoded, checked.bookkeeping))

    def add_replayed(self, draws: Sequence[CheckedTrace]) -> None:
        """Add replayed draws of one case as its first."""
        adapts = (
            self._setup.suite.settings.policy.draws == "auto" and self._setup.suite.settings.gate.ratchet != "strict"
        )
        for number, (trace, bookkeeping, scores, _) in enumerate(draws):
            trace, encoded = current_redactor().record_and_json(replace(trace, draw=number))
            scores = [replace(score, draw=number) for score in scores]
            self.replayed.add((trace.case_id, number))
            self._paid_traces.pop((trace.case_id, number), None)
            bookkeeping = replace(bookkeeping, round=1 if adapts else None)
            self.add_draw(CheckedTrace(trace, bookkeeping, scores, encoded), is_new=True)

    def add_untouched(self, case_ids: list[str], replayed_calls: int) -> None:
        """Note the cases that need no live draw. They are a result too, so the folder becomes this run's."""
        self._setup.run, self._replayed_calls = replace(self._setup.run, untouched=case_ids), replayed_calls
        if self.folder and len(case_ids) == len(self._setup.cases):
            self._begin(self.folder)

    def add_judge_score(self, score: Score, *, on_frozen: bool, is_new: bool) -> None:
        (self._canary_scores if on_frozen else self.scores).append(score)
        if self.folder and is_new and self._is_on_disk:
            self._look_once(self.folder, self.folder.scores)
            append_lines(self.folder.canary_scores if on_frozen else self.folder.scores, [score])

    @contextmanager
    def adding_recording(self) -> Iterator[Callable[[CheckedTrace], None]]:
        """Gives the function that adds a recorded trace. They reach the folder only if the block ends well."""
        judged = {case.id for case in self._setup.cases if case.judge_names and self._setup.judge_names}
        if not self.folder or self._reads_own_traces:
            yield lambda checked: self._note(checked, keep=checked.trace.case_id in judged)
            if self.folder:
                self._begin(self.folder)
            return

        def add(checked: CheckedTrace) -> None:
            self._note(checked, keep=checked.trace.case_id in judged)
            file.write(trace_line(checked.encoded, checked.bookkeeping))

        with replacing(self.folder.traces) as file:
            yield add
            self._begin(self.folder)

    def close(self) -> Run:
        """Put the files in the order of the cases, and give the run without its secrets."""
        if self.control:
            self.control.close()
            # A deployment that was left running is worth a warning, but what befell main sets no status.
            self.findings += [
                replace(each, level="warning", message=f"On main: {each.message}")
                for each in self.control.findings
                if each.level != "note"
            ]
        run = self.run()
        found = [*self._retries(run), *self._unseen_spending(run), *near_miss_findings(run.cases, self._tools)]
        if keys := sorted(self._unread_keys):
            message = f"The agent's reply has keys that evalkit does not read: {listed(keys)}."
            remedy = "Return what the checks or judges should see as `output`, `state` or `retrieved`."
            found.append(Finding(code="reply_keys_unread", level="warning", message=message, remedy=remedy))
        distinct = {(finding.code, finding.message): finding for finding in run.findings + found}
        run = redacted(replace(run, findings=list(distinct.values())))
        if self.folder and self._is_on_disk:
            # What a resumed run did not get as far as using was still paid for.
            write_lines(self.folder.scores, [*run.scores, *self._paid_scores[False].values()])
            if not self._setup.recording:
                drawn = [self.kept[draw.case_id, draw.draw] for draw in self.draws]
                write_traces(self.folder.traces, [*drawn, *self._paid_traces.values()])
        return run

    def save(self, run: Run) -> None:
        """Write the finished run, with what it was held to."""
        if self.folder and (self._is_on_disk or not self.folder.saved_run.exists()):
            suite, saved = self._setup.suite, replace(self._saved, snapshot=self._watch.look() if self._watch else None)
            self.folder.write_run(replace(saved, run=run, baseline=suite.baseline, policy=suite.settings.policy))

    def _live_draws(self) -> list[Draw]:
        return [draw for draw in self.draws if (draw.case_id, draw.draw) not in self.replayed]

    def _note(self, checked: CheckedTrace, *, keep: bool) -> None:
        trace = checked.trace
        self.draws.append(Draw.of(trace, checked.bookkeeping))
        self.scores += checked.scores
        if trace.unread_keys:
            self._unread_keys.update(trace.unread_keys)
        if self._forbids_tools:
            self._tools.update([call.name for call in trace.known_calls])
        if (original := checked.bookkeeping.original_checks) and original.is_redacted:
            self.redacted_checks[trace.case_id, trace.draw] = original
        if keep:
            self.kept[trace.case_id, trace.draw] = SavedTrace(trace, checked.bookkeeping)

    def _begin(self, folder: RunFolder) -> None:
        if not self._is_on_disk:
            folder.forget_run(keep_traces=self._reads_own_traces)
            self._mark_unfinished(folder)
            if self._canary_scores:
                append_lines(folder.canary_scores, self._canary_scores)

    def _look_once(self, folder: RunFolder, file: Path) -> None:
        """See which files the agent or the judge writes, when the first of its results is about to go in `file`."""
        if self._watch and file not in self._looked:
            self._looked.add(file)
            self._watch.look(is_first=True)
            self._mark_unfinished(folder)

    def _mark_unfinished(self, folder: RunFolder) -> None:
        run = replace(self._saved.run, findings=[_UNFINISHED])
        folder.write_run(replace(self._saved, run=run, snapshot=self._watch.snapshot if self._watch else None))
        self._is_on_disk = True

    def _resume(self, folder: RunFolder) -> None:
        before = read_document(folder.saved_run, SavedRun)
        # A run with no snapshot hashed its agent in another way, so the watch goes by the times of the files.
        is_old = bool(self._watch and before.snapshot is None and "agent" in before.inputs)
        inputs = before.inputs | ({"agent": self._saved.inputs.get("agent", "")} if is_old else {})
        changed = [f"the {name}" for name, value in self._saved.inputs.items() if inputs.get(name) != value]
        if changed := changed or (self._watch.resume(before, folder) if self._watch else []):
            raise InputError(
                f"{folder.path}: cannot resume, because {' and '.join(changed[-3:])} changed since that run; "
                "undo the change, or run without --resume to start afresh"
            )
        if not self._setup.recording:
            usable = (saved for saved in whole_traces(folder.traces) if self._is_reusable(saved, is_old=is_old))
            self._paid_traces = {(saved.trace.case_id, saved.trace.draw): saved for saved in usable}
            write_traces(folder.traces, self._paid_traces.values())
        for on_frozen, path in ((False, folder.scores), (True, folder.canary_scores)):
            paid = (score for score in whole_lines(path, Score) if score.status == "scored" and score.calls)
            self._paid_scores[on_frozen] = {
                key_of(score): score
                for score in paid
                if on_frozen or self._setup.recording or (score.case_id, score.draw) in self._paid_traces
            }
            write_lines(path, self._paid_scores[on_frozen].values())
        self._mark_unfinished(folder)
        reused = f"{len(self._paid_traces)} draws and {sum(map(len, self._paid_scores.values()))} judge scores"
        message = f"Resumed: {reused} were reused, and count in the cost."
        self.findings.append(Finding(code="resumed", level="note", message=message))

    def _is_reusable(self, saved: SavedTrace, *, is_old: bool) -> bool:
        """Checks that did not get to see a draw's end state, or its secrets, cannot see them now."""
        original = saved.bookkeeping.original_checks
        is_unchecked = not original.scores if original else self._setup.checks.has_python(saved.trace.case_id)
        if is_old and not original:
            is_unchecked = not self._setup.checks.reads_only_the_trace(saved.trace.case_id)
        return not (saved.trace.unavailable or (is_unchecked and saved.trace.error is None))

    def _retries(self, run: Run) -> Iterator[Finding]:
        if retried := [draw for draw in run.draws if draw.retries and not draw.unavailable]:
            cause = f" The last cause was: {self.last_outage}" if self.last_outage else ""
            yield Finding(
                code="draws_retried",
                level="warning",
                message=f"An outage cut short {counted(len(retried), 'draw')}, which had to be retried.{cause}",
                case_ids=list(dict.fromkeys(draw.case_id for draw in retried)),
            )

    def _unseen_spending(self, run: Run) -> Iterator[Finding]:
        """A cap in dollars cannot see calls that report no cost."""
        cost = run.cost
        for name, calls, usd in (
            ("agent", cost.agent_calls, cost.agent_usd),
            ("judge", cost.judge_calls, cost.judge_usd),
            ("simulated user", cost.user_calls, cost.user_usd),
        ):
            if self._setup.suite.settings.run.max_usd is not None and calls and usd is None:
                message = f"The cost of the {name}'s calls is unknown, so run.max_usd did not limit them."
                yield Finding(code="cost_unknown", level="warning", message=message, remedy="Set run.max_calls too.")


def _with_user(cost: Cost, calls: list[ModelCall]) -> Cost:
    answered = [call for call in calls if call != ModelCall()]
    return replace(
        cost,
        user_calls=len(calls),
        user_input_tokens=total([call.input_tokens for call in answered]),
        user_output_tokens=total([call.output_tokens for call in answered]),
        user_usd=total([call.cost_usd for call in answered]),
    )


def key_of(score: Score) -> ScoreKey:
    return score.case_id, score.draw, score.evaluator, score.repeat


def cost_of(draws: Sequence[Draw], scores: Sequence[Score], *, agent_calls: int) -> Cost:
    """What these draws and scores cost. A total is unknown unless every answered call reported its part."""
    answered = [draw for draw in draws if draw.error is None or draw.cost_usd is not None]
    judged = [score for score in scores if score.calls and (score.status == "scored" or score.input_tokens)]
    return Cost(
        agent_calls=agent_calls,
        judge_calls=sum(score.calls for score in scores),
        agent_input_tokens=total([draw.input_tokens for draw in answered]),
        agent_output_tokens=total([draw.output_tokens for draw in answered]),
        agent_usd=total([draw.cost_usd for draw in answered]),
        judge_input_tokens=total([score.input_tokens for score in judged]),
        judge_output_tokens=total([score.output_tokens for score in judged]),
        judge_usd=total([score.cost_usd for score in judged]),
    )
