"""Cases that a change adds must not hide a drop in the ones that were there."""

from collections.abc import Collection

from msgspec.structs import replace

from evalkit.policy.analysis import Hearing
from evalkit.policy.decision import standing
from evalkit.records.baseline import Baseline
from evalkit.records.policy import Policy
from evalkit.records.run import Finding, Run


def padding_findings(run: Run, baseline: Baseline | None, policy: Policy, added: Collection[str]) -> list[Finding]:
    """Means and the strict ratchet's green share can be propped up by easy cases. The evidence ratchet cannot."""
    existing = [case for case in run.cases if case.id not in added]
    if not run.draws or len(existing) in (0, len(run.cases)):
        return []
    whole, part = Hearing(run, baseline, policy), Hearing(replace(run, cases=existing), baseline, policy)
    remedy = "Fix the agent: the cases that were there before are held to the rules on their own."
    findings = []
    if policy.ratchet == "strict" and part.ruling.ratchet.blocked and not whole.ruling.ratchet.blocked:
        message = "Fewer of the existing cases are green than on main; only the added cases make up for it."
        blamed = part.ids(part.ruling.ratchet.blame)
        findings.append(Finding(level="blocked", message=message, remedy=remedy, case_ids=blamed))
    for name in part.terms.blocking_means:
        alone, padded = (standing(hearing.terms, name, hearing.sums[name]) for hearing in (part, whole))
        # The draws were planned for the whole suite, so a miss that more of them could undo does not count.
        if alone.clearly_missed and not padded.missed:
            message = f"On the existing cases, {name} misses its rule; only the added cases make up for it."
            findings.append(Finding(level="blocked", message=message, remedy=remedy))
    return findings
