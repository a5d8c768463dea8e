"""`evalkit try`: one draw of one case, checked and judged, with nothing written."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.authoring.trial import Tried, judged, listed_checks
from evalkit.integrations.connect import prepared
from evalkit.policy import draw_outcomes
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Run
from evalkit.records.trace import Trace
from evalkit.records.verdict import DrawOutcome
from evalkit.records.wording import listed
from evalkit.running.runner import Runner, together
from evalkit.running.setup import RunOptions, chosen
from evalkit.store.parsing import raise_problems
from evalkit.store.suite import read_suite


class Trial(NamedTuple):
    """One draw, and how each of its checks and judges went."""

    case: Case
    trace: Trace
    tried: list[Tried]
    outcome: DrawOutcome
    run: Run


def try_case(folder: Path, case_id: str, *, no_judges: bool = False) -> Trial:
    """Unlike a gate, it has the judges score a draw that failed its checks, since their reasons may help."""
    suite = read_suite(folder)
    case, *others = chosen(suite.cases, [case_id])
    if others:
        raise InputError(f'"{case_id}" fits {listed([each.id for each in (case, *others)])}; name one of them')
    # One call at a time lets a breakpoint have the terminal.
    settings = replace(suite.settings, run=replace(suite.settings.run, concurrency=1, dask=None))
    options = RunOptions(suite=folder, no_judges=no_judges)
    with prepared(dataclasses.replace(suite, settings=settings), options, cases=[case]) as setup:
        runner = Runner(setup)

        async def steps() -> None:
            await runner.draw_each([(case, 0)], judged=False)
            if (trace := runner.log.kept[case.id, 0].trace).error is None:
                await together(runner.score(name, case, trace) for name in setup.judge_names)

        runner.complete(steps)
        run = runner.log.close()
        raise_problems([finding.message for finding in run.findings if finding.level == "error"])
        [trace] = runner.log.traces()
        judges = [score for score in run.scores if score.evaluator in setup.judge_names]
        tried = listed_checks(case, trace, [score for score in run.scores if score not in judges])
        tried += [judged(score, runner.policy.rule(score.evaluator).pass_at) for score in judges]
    return Trial(run.cases[0], trace, tried, draw_outcomes(run, runner.policy)[case.id][0], run)
