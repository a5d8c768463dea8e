"""The first screen: the status, why, and what to do next."""

from evalkit.records.run import Finding
from evalkit.records.verdict import Result, Verdict
from evalkit.views.html import section
from evalkit.views.text import HEADLINES, caveats, ordered_findings

_NEXT_STEP = {
    "pass": "",
    "blocked": "Read the failures under Cases.",
    "error": "Fix the cause and run the gate again.",
    "inconclusive": "Check the judge, then record a new baseline with `evalkit baseline`.",
}


def overview_html(result: Result) -> str:
    verdict = result.verdict
    findings = ordered_findings(verdict)
    reasons = [finding for finding in findings if finding.level not in ("warning", "note")]
    return section(
        "overview.html",
        verdict=verdict,
        run=result.run,
        headline=HEADLINES[verdict.status],
        caveats=caveats(result.run.info),
        reasons=reasons,
        next_steps=_next_steps(verdict, reasons),
        remarks=findings[len(reasons) :],
    )


def _next_steps(verdict: Verdict, reasons: list[Finding]) -> list[str]:
    remedies = [finding.remedy for finding in reasons if finding.remedy] or [_NEXT_STEP[verdict.status]]
    return [remedy for remedy in dict.fromkeys(remedies) if remedy]
