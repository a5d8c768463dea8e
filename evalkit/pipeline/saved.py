"""Deciding a saved run again, under today's rules and with no calls."""

import shutil

from msgspec.structs import replace

from evalkit.pipeline.result import GateResult, conclude, write_verdict
from evalkit.records.run import Run
from evalkit.running.job import Job, cases_in_tier
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import RunFolder


def decide_again(job: Job, source: RunFolder, folder: RunFolder) -> GateResult:
    saved = source.read_run()
    raise_problems(list(job.unknown_rules()))
    run = restated(saved.run, job, source)
    if folder.path.resolve() != source.path.resolve():
        folder.forget_run()
        for original, copy in ((source.traces, folder.traces), (source.scores, folder.scores)):
            if original.exists():
                shutil.copyfile(original, copy)
    folder.write_run(replace(saved, baseline=job.suite.baseline, policy=job.suite.settings.policy))
    result = conclude(job, run, folder.read_traces() if run.draws else (), folder)
    write_verdict(folder, result)
    return result


def restated(run: Run, job: Job, source: RunFolder) -> Run:
    """The run on today's cases, whose weights, tiers and `critical` flags may have changed."""
    tier = job.tier or run.info.tier
    cases = cases_in_tier(job.suite, tier, run.info.started)
    advice = (
        f"new or edited since the saved run; gate it afresh, or check the saved traces with --traces {source.traces}"
    )
    raise_problems(
        [f"{job.suite.place(case)}: {advice}" for case in cases if run.fingerprints.get(case.id) != case.fingerprint]
    )
    ids = {case.id for case in cases}
    return redacted(
        replace(
            run,
            info=replace(run.info, suite=job.name, tier=tier, no_judges=run.info.no_judges or job.no_judges),
            cases=cases,
            draws=[draw for draw in run.draws if draw.case_id in ids],
            scores=[score for score in run.scores if score.case_id in ids],
            suite_changes=list(job.suite_changes) or run.suite_changes,
            findings=[*run.findings, *(finding for finding in job.findings if finding not in run.findings)],
        )
    )
