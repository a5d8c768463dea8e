"""Results made by the real checks and policy from hand-made traces, and their reports."""

from evalkit.headless.export import outputs_cell, write_report
from evalkit.policy import decide
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.records.trace import Draw
from evalkit.records.verdict import Result
from evalkit.scoring.checks import Checker
from evalkit.views.report import whole_report


def result_of(cases, traces, *, judged=(), baseline=None, frozen=(), policy=None, **run_fields):
    checkers = {case.id: Checker(case) for case in cases}
    scores = [score for trace in traces for score in checkers[trace.case_id](trace)]
    run = Run(cases=cases, draws=[Draw.of(trace) for trace in traces], scores=[*scores, *judged], **run_fields)
    policy = policy or Policy(ratchet="strict")
    verdict = decide(run, baseline, policy)
    return Result(run=run, baseline=baseline, policy=policy, verdict=verdict, traces=traces, frozen=frozen)


def report_of(result, folder):
    write_report([outputs_cell(whole_report(result).outputs)], folder, title=result.verdict.status)
    return folder / "report.html"


def open_report(page, path):
    """Returns once every figure is drawn."""
    page.goto(path.as_uri())
    is_drawn = "figure => figure.querySelector('.xtick')"
    page.wait_for_function(f"() => [...document.querySelectorAll('figure')].every({is_drawn})", polling=50)
