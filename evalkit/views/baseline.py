"""What the terminal says once a baseline is recorded."""

from pathlib import Path

from evalkit.records.run import Run
from evalkit.views.text import caveats, counted, listed, shorten


def baseline_lines(run: Run, passes: dict[str, tuple[int, int]], folder: Path) -> str:
    flaky = [f"{case} ({passed} of {draws})" for case, (passed, draws) in passes.items() if 0 < passed < draws]
    failing = [case for case, (passed, _) in passes.items() if not passed]
    facts = {
        "Measured": f"{counted(len(passes), 'case')}, {counted(len(run.draws), 'draw')}",
        "Flaky": listed(flaky),
        "Failing": failing and f"{listed(failing)} (the ratchet cannot see these get worse)",
        "Because": failing and _first_failure(run, failing[0]),
        "Calls": f"{run.cost.agent_calls:,} to the agent, {run.cost.judge_calls:,} to the judge",
        "Wrote": f"{folder / 'baseline.json'} and {folder / 'frozen.jsonl'}; commit both",
    }
    findings = [f"{finding.level}: {finding.text}" for finding in run.findings]
    return "\n".join(
        [*findings, *caveats(run.info), *(f"{key + ':':<11}{fact}" for key, fact in facts.items() if fact)]
    )


def _first_failure(run: Run, case_id: str) -> str:
    crashes = [f"crashed: {draw.error}" for draw in run.draws if draw.case_id == case_id and draw.error is not None]
    scores = [score for score in run.scores if score.case_id == case_id and score.value is not None]
    if crashes:
        return shorten(f"{case_id} {crashes[0]}", 300)
    lowest = min(scores, key=lambda score: score.value or 0)
    return shorten(f"{case_id} got {lowest.value:g} from {lowest.evaluator}. {lowest.reason}", 300)
