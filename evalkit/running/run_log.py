"""The ledger: every draw and score of a run, on disk from the moment it is known."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.records.base import total
from evalkit.records.errors import InputError
from evalkit.records.run import CanaryGroup, Cost, Finding, Run
from evalkit.records.score import Score
from evalkit.records.trace import Draw, Trace
from evalkit.running.job import Job
from evalkit.store.documents import Reread, append_encoded, append_lines, read_document, whole_lines, write_lines
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import Redactor, current_redactor, redacted
from evalkit.store.run_folder import RunFolder, SavedRun


def cost_of(draws: Sequence[Draw], scores: Sequence[Score], *, agent_calls: int) -> Cost:
    """Give only the draws that this run paid for. A total is unknown unless every answered call reported its part."""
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


def unseen_spending(run: Run, max_usd: float | None) -> list[Finding]:
    """A cap in dollars cannot see calls that report no cost."""
    spenders = (
        ("agent", run.cost.agent_calls, run.cost.agent_usd),
        ("judge", run.cost.judge_calls, run.cost.judge_usd),
    )
    return [
        Finding(
            level="warning",
            message=f"The cost of the {name}'s calls is unknown, so run.max_usd did not limit them.",
            remedy="Set run.max_calls too.",
        )
        for name, calls, usd in spenders
        if max_usd is not None and calls and usd is None
    ]


ScoreKey = tuple[str, int, str, int]

_BATCH = 100
_UNFINISHED = Finding(level="error", message="The run did not finish.", remedy="Finish it with --resume.")


class Checked(NamedTuple):
    """A trace as it may be stored, its scores on the code checks, and its JSON."""

    trace: Trace
    scores: list[Score]
    encoded: bytes


class Ledger:
    """Without a folder it keeps everything in memory. `paid_*` hold what an interrupted run had already bought."""

    def __init__(self, job: Job, folder: RunFolder | None, *, resume: bool = False) -> None:
        self.job = job
        self.folder = folder
        self.draws: list[Draw] = []
        self.scores: list[Score] = []
        self.canary_scores: list[Score] = []
        self.canary: list[CanaryGroup] = []
        self.agent_calls = 0
        self.minutes: dict[str, float | None] = {}
        self.paid_traces: dict[tuple[str, int], Trace] = {}
        self.paid_scores: dict[ScoreKey, Score] = {}
        self.paid_canary_scores: dict[ScoreKey, Score] = {}
        self.kept: dict[tuple[str, int], Trace] = {}
        self._empty = job.empty_run()
        self.findings = list(self._empty.findings)
        self.inputs = job.inputs(self._empty) if folder else {}
        self._reads_its_own_traces = bool(folder and job.recording and holds_input(folder, job.recording.paths))
        if folder:
            if resume and folder.saved_run.exists():
                self._recall(folder)
            else:
                folder.forget_run(keep_traces=self._reads_its_own_traces)
            folder.write_run(SavedRun(run=replace(self._empty, findings=[_UNFINISHED]), inputs=self.inputs))

    def run(self) -> Run:
        """The run so far, in the order of its cases, whichever finished first."""
        order = {case.id: index for index, case in enumerate(self.job.cases)}
        self.draws.sort(key=lambda draw: (order[draw.case_id], draw.draw))
        self.scores.sort(key=lambda score: (order[score.case_id], score.draw))
        paid_draws = [] if self.job.recording else self.draws
        cost = cost_of(paid_draws, [*self.scores, *self.canary_scores], agent_calls=self.agent_calls)
        return replace(
            self._empty,
            draws=list(self.draws),
            scores=list(self.scores),
            canary=self.canary,
            findings=list(self.findings),
            cost=replace(cost, **self.minutes),
        )

    def traces(self) -> Iterable[Trace]:
        if recording := self.job.recording:
            if self.folder and not self._reads_its_own_traces:
                return self.folder.read_traces()
            return Reread(lambda: map(current_redactor().record, recording))
        return [self.kept[draw.case_id, draw.draw] for draw in self.draws]

    def check_recording(self) -> None:
        """Run the code checks over the recorded traces, keeping in memory only those that a judge will read."""
        assert self.job.recording is not None
        judged = {case.id for case in self.job.cases if case.judge_names and not self.job.no_judges}
        redactor = current_redactor()
        traces = (trace for trace in self.job.recording if trace.case_id in self.job.checkers)
        while batch := [self.checked(trace, redactor) for trace in islice(traces, _BATCH)]:
            if self.folder and not self._reads_its_own_traces:
                append_encoded(self.folder.traces, (each.encoded for each in batch))
            for trace, scores, _ in batch:
                self.draws.append(Draw.of(trace))
                self.scores += scores
                if trace.case_id in judged:
                    self.kept[trace.case_id, trace.draw] = trace
        self._account_for_every_case(self.job.recording.unmatched)

    def checked(self, trace: Trace, redactor: Redactor) -> Checked:
        checker = self.job.checkers[trace.case_id]
        shown, encoded = redactor.record_and_json(trace)
        scores = checker(trace, shown)
        stored = checker.for_storing(trace, shown, scores)
        return Checked(stored, scores, encoded if stored is shown else redactor.encode(stored)[0])

    def add_draw(self, trace: Trace, scores: list[Score], *, is_new: bool) -> None:
        self.kept[trace.case_id, trace.draw] = trace
        self.draws.append(Draw.of(trace))
        self.scores += scores
        if self.folder and is_new:
            append_lines(self.folder.traces, [trace])

    def add_judge_score(self, score: Score, *, on_frozen: bool, is_new: bool) -> None:
        (self.canary_scores if on_frozen else self.scores).append(score)
        if self.folder and is_new:
            append_lines(self.folder.canary_scores if on_frozen else self.folder.scores, [score])

    def close(self) -> Run:
        """Put the files in the order of the cases, and give the run without its secrets."""
        run = self.run()
        run = redacted(replace(run, findings=run.findings + unseen_spending(run, self.job.suite.settings.run.max_usd)))
        if self.folder:
            # What a resumed run did not get as far as using was still paid for.
            write_lines(self.folder.scores, [*run.scores, *self.paid_scores.values()])
            if not self.job.recording:
                write_lines(self.folder.traces, [*self.traces(), *self.paid_traces.values()])
        return run

    def _recall(self, folder: RunFolder) -> None:
        before = read_document(folder.saved_run, SavedRun).inputs
        if changed := [name for name, value in self.inputs.items() if before.get(name) != value]:
            raise InputError(
                f"{folder.path}: cannot resume, because the {' and the '.join(changed)} changed since that run; "
                "undo the change, or run without --resume to start afresh"
            )
        if not self.job.recording:
            traces = whole_lines(folder.traces, Trace)
            self.paid_traces = {(trace.case_id, trace.draw): trace for trace in traces if not trace.unavailable}
        if not self._reads_its_own_traces:
            write_lines(folder.traces, self.paid_traces.values())
        self.paid_scores = _recall_scores(folder.scores)
        self.paid_canary_scores = _recall_scores(folder.canary_scores)
        reused = (
            f"{len(self.paid_traces)} draws and {len(self.paid_scores) + len(self.paid_canary_scores)} judge scores"
        )
        self.findings.append(Finding(level="note", message=f"Resumed: {reused} were reused, and count in the cost."))

    def _account_for_every_case(self, unmatched: list[str]) -> None:
        examples = ", ".join(islice(dict.fromkeys(unmatched), 3))
        strays = f"{len(unmatched)} recorded traces belong to no case ({examples})" if unmatched else ""
        drawn = {draw.case_id for draw in self.draws}
        advice = "no recorded trace has its id or its prompt; record one, or remove the case"
        missing = [f"{self.job.suite.place(case)}: {advice}" for case in self.job.cases if case.id not in drawn]
        raise_problems([strays, *missing] if strays and missing else missing)
        if strays:
            self.findings.append(Finding(level="warning", message=f"{strays} and were left out."))


def key_of(score: Score) -> ScoreKey:
    return score.case_id, score.draw, score.evaluator, score.repeat


def holds_input(folder: RunFolder, paths: list[Path]) -> bool:
    """Whether the recorded traces are the folder's own `traces.jsonl`, which must then be left as it is."""
    inside = [path for path in paths if path.resolve() in (folder.traces.resolve(), folder.path.resolve())]
    if inside and len(paths) > 1:
        raise InputError(f"{inside[0]}: this run would write over it; give --out another folder")
    return bool(inside)


def _recall_scores(path: Path) -> dict[ScoreKey, Score]:
    scores = {key_of(score): score for score in whole_lines(path, Score) if score.status == "scored" and score.calls}
    write_lines(path, scores.values())
    return scores
