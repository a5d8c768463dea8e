"""A saved run, restated on the suite as it is today so that it can be decided again with no calls."""

import shutil

from msgspec.structs import replace

from evalkit.records.case import Case
from evalkit.records.run import Run
from evalkit.records.settings import Suite
from evalkit.running.setup import RunOptions, unknown_rules
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted
from evalkit.store.run_folder import RunFolder, SavedRun


def restated(saved: SavedRun, suite: Suite, cases: list[Case], options: RunOptions) -> Run:
    """The run on today's cases, whose weights, tiers and `critical` flags may have changed."""
    run, traces = saved.run, RunFolder(options.saved or "").traces
    advice = f"new or edited since the saved run; gate it afresh, or check the saved traces with --traces {traces}"
    edited = [f"{suite.place(case)}: {advice}" for case in cases if run.fingerprints.get(case.id) != case.fingerprint]
    raise_problems([*unknown_rules(suite, options), *edited])
    ids = {case.id for case in cases}
    no_judges = run.info.no_judges or options.no_judges
    return redacted(
        replace(
            run,
            info=replace(
                run.info, suite=options.name, tier=options.tier, no_judges=no_judges, is_partial=bool(options.cases)
            ),
            cases=cases,
            draws=[draw for draw in run.draws if draw.case_id in ids],
            scores=[score for score in run.scores if score.case_id in ids],
            suite_changes=list(suite.changes) or run.suite_changes,
            findings=[*run.findings, *(finding for finding in suite.findings if finding not in run.findings)],
        )
    )


def copy_run(saved: SavedRun, suite: Suite, source: RunFolder, folder: RunFolder) -> None:
    """Save the run in `folder`, which may be its own, under the suite's present baseline and rules."""
    if folder.path.resolve() != source.path.resolve():
        folder.forget_run()
        saved = replace(saved, command="gate")
        for original, copy in ((source.traces, folder.traces), (source.scores, folder.scores)):
            if original.exists():
                shutil.copyfile(original, copy)
    folder.write_run(replace(saved, baseline=suite.baseline, policy=suite.settings.policy))
