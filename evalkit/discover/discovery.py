"""Discovery: what goes wrong on prompts that the suite does not have. There is no pass or fail."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from evalkit.discover.finds import FINDS_FILE, Find, finds_text, ranked_finds
from evalkit.discover.groups import Group, across_intents, grouped, without_cases
from evalkit.discover.inputs import read_production, read_prompts, read_young_suite
from evalkit.discover.symptoms import Examiner
from evalkit.integrations.connect import prepared
from evalkit.integrations.jupyter.notebook import notebook_path
from evalkit.records.case import Case
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.policy import judge_name_problems
from evalkit.records.run import Run
from evalkit.records.score import CHECKS
from evalkit.records.trace import Trace
from evalkit.records.wording import counted
from evalkit.running.run_log import RunLog
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions, RunSetup
from evalkit.store.documents import write_lines
from evalkit.store.files import scratch_folder
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.store.suite import judge_names
from evalkit.views.text import caveats

AUTHORING_NOTEBOOK = "author_cases"
MOST_FINDS = 200
DEFAULT_SAMPLE = 50
DEFAULT_DRAWS = 2


@dataclass(frozen=True, repr=False)
class Discovered:
    """The result of discovery. `notes` say what was looked at, and what could not be."""

    finds: list[Find]
    path: Path
    notes: list[str]
    suite: Path

    def __repr__(self) -> str:
        notebook, parameters = notebook_path(AUTHORING_NOTEBOOK, self.suite), {}
        if notebook.parent != self.suite:
            parameters["suite"] = str(self.suite.resolve())
        if self.path.parent != default_out(self.suite, "discover"):
            parameters["finds"] = str(self.path.resolve())
        finds = finds_text([redacted(find) for find in self.finds], self.path, notebook=notebook, parameters=parameters)
        return "\n".join([*self.notes, "", finds])


class Discovery:
    """One search for failures.

    Making one reads, groups and samples the input and checks the agent and the judge. Only `run` makes calls.
    """

    def __init__(
        self,
        suite: Path | str,
        file: Path,
        *,
        judges: Sequence[str] = (),
        sample: int = DEFAULT_SAMPLE,
        draws: int = DEFAULT_DRAWS,
    ) -> None:
        self.suite, self.file = read_young_suite(suite), file
        self.examiner = Examiner(self.suite)
        prompts = read_prompts(file)
        self.draws = draws if prompts else 0
        lines = [Trace(prompt=prompt) for prompt in prompts] if prompts else read_production(file, self.suite.cases)
        answered = [trace for trace in lines if not trace.unavailable]
        new = without_cases(answered, self.suite.cases)
        self.groups = grouped(new, self.suite.cases)
        self.sample = across_intents(self.groups)[:sample] if prompts or judges else []
        self._choose_cases(list(dict.fromkeys(judges)))
        self.notes = [
            f"Read {counted(len(lines), 'prompt' if prompts else 'trace')}, and merged near-duplicates into "
            f"{counted(len(self.groups), 'group')} in {counted(len({each.intent for each in self.groups}), 'intent')}.",
            *self._blind_spots(new, covered=len(answered) - len(new), lost=len(lines) - len(answered)),
        ]

    def planned_calls(self) -> str:
        agent = len(self.sample) * self.draws
        judge = (agent or len(self.sample)) * len(judge_names(self.cases))
        notes = list(self.notes)
        if self.sample:
            with self._set_up(resume=False) as setup:
                notes += caveats(setup.run.info)
        return "\n".join(["Dry run: no call was made.", *notes, f"Agent calls: {agent:,}", f"Judge calls: {judge:,}"])

    def run(self, out: Path | None = None, *, resume: bool = False) -> Discovered:
        folder = RunFolder(out or default_out(self.suite.folder, "discover"))
        path = folder.path / FINDS_FILE
        if self.file.resolve() == path.resolve() or (self.draws and folder.holds([self.file])):
            raise InputError(f"{self.file}: this run would write over it; give --out another folder")
        if out is None:
            scratch_folder(self.suite.folder)
        groups, notes = self.groups, list(self.notes)
        if self.sample:
            with self._set_up(resume=resume) as setup:
                log = self._draw(setup, folder) if self.draws else self._judge(setup)
                notes += [*caveats(setup.run.info), *_account(log.close(), len(self.sample))]
                groups = self._with_results(log)
        elif self.draws:
            groups = []
        finds = ranked_finds(groups, self.examiner)
        if len(finds) > MOST_FINDS:
            notes.append(f"Kept the first {MOST_FINDS} of {len(finds):,} finds.")
        write_lines(path, finds[:MOST_FINDS])
        return Discovered(finds[:MOST_FINDS], path, notes, self.suite.folder)

    def _choose_cases(self, judges: list[str]) -> None:
        """Each sampled prompt is a case with no checks, so that it is drawn, judged and paid for as in a gate."""
        settings = self.suite.settings
        if problems := [f"--judge: {problem}" for problem in judge_name_problems(judges)]:
            raise InputError(*problems)
        if judges and settings.judge is None:
            raise InputError(f"--judge {judges[0]}: no judge is set; add a [judge] table to evalkit.toml")
        if self.draws and settings.agent is None:
            raise InputError(f"{self.file}: these prompts need an agent; add an [agent] table, or give traces")
        typical = {f"sample-{number}": group.traces[group.typical] for number, group in enumerate(self.sample, 1)}
        self.cases = [Case(id=case_id, prompt=trace.prompt or "", judges=judges) for case_id, trace in typical.items()]
        recorded = [msgspec.structs.replace(trace, case_id=case_id, draw=0) for case_id, trace in typical.items()]
        self._recorded = None if self.draws else recorded

    def _set_up(self, *, resume: bool) -> AbstractContextManager[RunSetup]:
        rules = {name: rule for name, rule in self.suite.settings.rules.items() if name in judge_names(self.cases)}
        suite = replace(
            self.suite, cases=self.cases, settings=msgspec.structs.replace(self.suite.settings, rules=rules)
        )
        return prepared(suite, RunOptions(resume=resume), traces=self._recorded)

    def _blind_spots(self, traces: list[Trace], *, covered: int, lost: int) -> list[str]:
        nameless = sum(not trace.prompt for trace in traces)
        said = [
            (covered, f"Left out {covered:,} that the suite has as cases."),
            (lost, f"Left out {lost:,} that an outage cut short."),
            (nameless, f"No prompt was recorded in {counted(nameless, 'trace')}, which cannot become cases."),
            (not self.examiner.routes, "The suite has no frozen traces, so no tool sequence counts as unseen."),
        ]
        return [sentence for applies, sentence in said if applies]

    def _judge(self, setup: RunSetup) -> RunLog:
        runner = Runner(setup)
        runner.check_recording()
        runner.complete(runner.judge_recording)
        return runner.log

    def _draw(self, setup: RunSetup, folder: RunFolder) -> RunLog:
        with folder.claimed("discover"):
            runner = Runner(setup, folder, "discover")
            runner.complete(lambda: runner.draw_each((case, draw) for case in self.cases for draw in range(self.draws)))
        return runner.log

    def _with_results(self, log: RunLog) -> list[Group]:
        """For prompts, the sample with its draws. For traces, every group, and the sample with its scores."""
        drawn, judged = defaultdict(list), defaultdict(list)
        for trace in log.traces():
            if not trace.unavailable:
                drawn[trace.case_id].append(trace)
        for score in log.scores:
            if score.evaluator != CHECKS:
                judged[score.case_id, score.draw].append(score)
        results = {}
        for case, group in zip(self.cases, self.sample, strict=True):
            if not self.draws:
                results[group] = replace(group, scores={group.typical: judged[case.id, 0]})
            elif draws := drawn[case.id]:
                traces = [msgspec.structs.replace(trace, case_id="", prompt=case.prompt) for trace in draws]
                scores = {at: judged[case.id, trace.draw] for at, trace in enumerate(draws)}
                results[group] = replace(group, traces=traces, scores=scores)
        return list(results.values()) if self.draws else [results.get(group, group) for group in self.groups]


def _account(run: Run, sampled: int) -> list[str]:
    """A run that was cut short still gives its finds, unless the agent gave nothing to look at."""
    problems = [f"{finding.message} {finding.remedy if run.info.live else ''}".strip() for finding in run.findings]
    if lost := [draw.error for draw in run.draws if draw.unavailable]:
        problems.append(f"The agent was unavailable for {counted(len(lost), 'draw')}: {lost[0]}")
    if unscored := [score.reason for score in run.scores if score.status == "error"]:
        problems.append(f"The judge could not give {counted(len(unscored), 'score')}: {unscored[0]}")
    if len(lost) == len(run.draws):
        raise EvalkitError("\n".join(problems))
    calls = f"Calls: {run.cost.agent_calls:,} to the agent, {run.cost.judge_calls:,} to the judge."
    return [f"Sampled {counted(sampled, 'group')} across the intents. {calls}", *problems]
