"""Drawing traces with no verdict, whole or as one shard of a CI matrix."""

from dataclasses import replace

import msgspec

from evalkit.pipeline.gate import set_up
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions
from evalkit.store.parsing import raise_problems
from evalkit.store.run_folder import RunFolder
from evalkit.store.suite import judge_names

DRAWS_WITHOUT_A_VERDICT = 3


def draw_traces(options: RunOptions, *, draws: int | None = None) -> Run:
    """Write `traces.jsonl`. With no verdict to steer them, `draws = "auto"` means 3."""
    folder = options.folder()
    with folder.claimed("run"), set_up(replace(options, no_judges=True)) as setup:
        runner = Runner(setup, folder, "run")
        count = draws or (DRAWS_WITHOUT_A_VERDICT if runner.policy.draws == "auto" else runner.policy.draws)
        wanted = _part([(case, draw) for case in setup.cases for draw in range(count)], options.shard or "1/1")
        folder.forget_verdict()
        runner.complete(lambda: runner.draw_each(wanted))
        run = runner.log.close()
        runner.log.save(msgspec.structs.replace(run, findings=[*run.findings, *_unjudged(setup.cases, folder)]))
    raise_unless_complete(run, runner.policy, scored=False)
    return run


def _part(draws: list[tuple[Case, int]], shard: str) -> list[tuple[Case, int]]:
    """Whole cases stay together where they can, so a shard is a slice and not a stride."""
    number, count = map(int, shard.split("/"))
    if count > len(draws):
        raise InputError(f"--shard {shard}: there are only {len(draws)} draws to share; use fewer shards")
    return draws[len(draws) * (number - 1) // count : len(draws) * number // count]


def _unjudged(cases: list[Case], folder: RunFolder) -> list[Finding]:
    """Or `--from` would pass these traces on their code checks alone."""
    message = "evalkit run saved these traces, so no judge has scored them."
    remedy = f"Gate them with --traces {folder.path} in place of --from."
    return [Finding(code="not_judged", level="error", message=message, remedy=remedy)] if judge_names(cases) else []


def raise_unless_complete(run: Run, policy: Policy, *, scored: bool = True) -> None:
    """Refuse a run with missing evidence."""
    problems = [finding.text for finding in run.findings if finding.level == "error"]
    raise_problems(problems)
    missing = {draw.case_id: draw.error or "unavailable" for draw in run.draws if draw.unavailable}
    for score in run.scores if scored else ():
        if score.status == "error" and (not score.calls or policy.rule(score.evaluator).on_miss != "warn"):
            missing[score.case_id] = f"{score.evaluator}: {score.reason}"
    if run.draws and not missing and all(draw.error is not None for draw in run.draws):
        raise InputError(f"the agent crashed on every draw: {run.draws[0].error}")
    problems = [f'case "{case_id}": {reason}' for case_id, reason in missing.items()]
    raise_problems(problems and [*problems, "Fix that, then add --resume to keep the draws that are already paid for."])
