"""What the terminal says once a baseline is recorded."""

from pathlib import Path

from evalkit.records.run import Run
from evalkit.views.text import caveats, counted, listed


def baseline_lines(run: Run, passes: dict[str, tuple[int, int]], folder: Path) -> str:
    flaky = [f"{case} ({passed} of {draws})" for case, (passed, draws) in passes.items() if 0 < passed < draws]
    failing = [case for case, (passed, _) in passes.items() if not passed]
    facts = {
        "Measured": f"{counted(len(passes), 'case')}, {counted(len(run.draws), 'draw')}",
        "Flaky": listed(flaky),
        "Failing": failing and f"{listed(failing)} (the ratchet cannot see these get worse)",
        "Calls": f"{run.cost.agent_calls:,} to the agent, {run.cost.judge_calls:,} to the judge",
        "Wrote": f"{folder / 'baseline.json'} and {folder / 'frozen.jsonl'}; commit both",
    }
    findings = [f"{finding.level}: {finding.message} {finding.remedy}".strip() for finding in run.findings]
    return "\n".join(
        [*findings, *caveats(run.info), *(f"{key + ':':<11}{fact}" for key, fact in facts.items() if fact)]
    )
