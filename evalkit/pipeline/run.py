"""Drawing traces with no verdict, whole or as one shard of a CI matrix."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalkit.pipeline.gate import suite_job
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run
from evalkit.running.job import Job
from evalkit.running.run_log import Ledger
from evalkit.running.runner import gather
from evalkit.store.parsing import raise_problems
from evalkit.store.run_folder import RunFolder, SavedRun
from evalkit.store.suite import judge_names

DRAWS_WITHOUT_A_VERDICT = 3


class Shard(NamedTuple):
    number: int
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


def draw_traces(
    suite: Path | str,
    *,
    out: Path | str,
    draws: int | None = None,
    tier: str | None = None,
    shard: Shard | None = None,
    resume: bool = False,
) -> Run:
    """Write `traces.jsonl` to `out`. With no verdict to steer them, `draws = "auto"` means 3."""
    folder = RunFolder(out)
    with folder.claimed(), suite_job(suite, tier=tier, no_judges=True) as job:
        policy = job.suite.settings.policy
        count = draws or (DRAWS_WITHOUT_A_VERDICT if policy.draws == "auto" else policy.draws)
        wanted = [(case, draw) for case in job.cases for draw in range(count)]
        if shard:
            if shard.of > len(wanted):
                raise InputError(f"--shard {shard}: there are only {len(wanted)} draws to share; use fewer shards")
            # Whole cases stay together where they can, so a shard is a slice and not a stride.
            wanted = wanted[len(wanted) * (shard.number - 1) // shard.of : len(wanted) * shard.number // shard.of]
        ledger = Ledger(replace(job, shard=str(shard) if shard else None), folder, resume=resume)
        gather(ledger, lambda gatherer: gatherer.draw_each(wanted))
        run = ledger.close()
        saved = msgspec.structs.replace(run, findings=[*run.findings, *_unjudged(job, folder)])
        folder.write_run(SavedRun(run=saved, baseline=job.suite.baseline, policy=policy, inputs=ledger.inputs))
    raise_unless_complete(run, policy, scored=False)
    return run


def _unjudged(job: Job, folder: RunFolder) -> list[Finding]:
    """Or `--from` would pass these traces on their code checks alone."""
    message = "evalkit run saved these traces, so no judge has scored them."
    remedy = f"Gate them with --traces {folder.path} in place of --from."
    return [Finding(level="error", message=message, remedy=remedy)] if judge_names(job.cases) else []


def raise_unless_complete(run: Run, policy: Policy, *, scored: bool = True) -> None:
    """Refuse a run with a hole in its evidence."""
    problems = [finding.text for finding in run.findings if finding.level == "error"]
    raise_problems(problems)
    holes = {draw.case_id: draw.error or "unavailable" for draw in run.draws if draw.unavailable}
    for score in run.scores if scored else ():
        if score.status == "error" and (not score.calls or policy.rule(score.evaluator).on_miss != "warn"):
            holes[score.case_id] = f"{score.evaluator}: {score.reason}"
    if run.draws and not holes and all(draw.error is not None for draw in run.draws):
        raise InputError(f"the agent crashed on every draw: {run.draws[0].error}")
    problems = [f'case "{case_id}": {reason}' for case_id, reason in holes.items()]
    raise_problems(
        problems and [*problems, "Mend that, then add --resume to keep the draws that are already paid for."]
    )
