"""The lines that end a run in the terminal."""

from collections.abc import Iterator

from evalkit.records.verdict import Result, Verdict
from evalkit.views.text import HEADLINES, caveats, counted, listed, log_line, ordered_findings, score_line, shorten

_MOST_FINDINGS = 8
_LONGEST_FINDING = 400
_LONGEST_ERROR = 2000


def closing_lines(result: Result) -> str:
    """The reasons, then the figures, the status and where to read more, so that the last lines say the most."""
    verdict = result.verdict
    findings = list(_finding_lines(verdict))
    lines = [
        *findings,
        *([""] if findings else []),
        *caveats(result.run.info),
        *(f"{label + ':':<11}{value}" for label, value in _facts(result) if value),
    ]
    return "\n".join(log_line(line) for line in lines)


def _finding_lines(verdict: Verdict) -> Iterator[str]:
    # Notes say how far a pass can be trusted. Beside anything else they would bury the reason.
    findings = [each for each in ordered_findings(verdict) if each.level != "note" or verdict.status == "pass"]
    # Bad input is reported all at once, however much of it there is.
    shown = [finding for place, finding in enumerate(findings) if place < _MOST_FINDINGS or finding.level == "error"]
    for finding in shown:
        first, *rest = finding.message.split("\n")
        yield f"{finding.level}: {shorten(first, _LONGEST_ERROR if finding.level == 'error' else _LONGEST_FINDING)}"
        yield from (f"  {shorten(line, _LONGEST_ERROR)}" for line in rest)
    if len(shown) < len(findings):
        yield f"{counted(len(findings) - len(shown), 'more finding')} in verdict.json"
    remedies = list(dict.fromkeys(finding.remedy for finding in findings if finding.remedy))
    yield from (f"Next: {remedy}" for remedy in remedies[:_MOST_FINDINGS])


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    verdict = result.verdict
    yield "Score", score_line(verdict)
    yield "Fixed", listed(verdict.fixed)
    yield "Regressed", listed(verdict.regressed)
    yield "Flaky", listed(verdict.flaky)
    if verdict.cost.agent_calls or verdict.cost.judge_calls:
        yield "Calls", f"{verdict.cost.agent_calls:,} to the agent, {verdict.cost.judge_calls:,} to the judge"
    yield "Status", f"{verdict.status} (exit {verdict.exit_code}). {HEADLINES[verdict.status]}"
    if result.out is not None:
        report = result.out / "report.html"
        yield ("Report", str(report)) if report.exists() else ("Summary", str(result.out / "summary.md"))
