"""The words that every view shares, and the lines that end a command in the terminal."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from evalkit.records.run import Cost, Finding, Run, RunInfo
from evalkit.records.verdict import Result, Status, Verdict
from evalkit.records.wording import NAMED, amount, counted, listed, log_line, shorten
from evalkit.records.wording import visible as visible

_HEADLINES: dict[Status, str] = {
    "pass": "No rule blocks this change, so it can merge.",
    "blocked": "This change should not merge yet.",
    "error": "The gate could not run. This is not a regression.",
    "inconclusive": "The gate cannot tell whether this change is worse. This is not a regression.",
}
_CRASHED = "The agent crashed, so the gate has no result. This change may be the cause."

# What a reader who has never used evalkit needs to be told, by the pattern of the word.
_TERMS = {
    r"[Dd]raws?": "A draw is one run of the agent on one case.",
    r"[Ff]laky": "A flaky case passed on some runs and failed on others.",
    r"floor": "A floor is the lowest mean score allowed.",
    r"delta": "A delta is how far a mean may move from main's.",
    r"ratchet": "The ratchet is the rule that no case may do worse than on main.",
    r"canary|frozen (traces?|scores)": "Frozen traces, the canary, are saved answers that show if a judge has changed.",
}

_UTC_TIME = re.compile(r"^([\d-]+)T(\d\d:\d\d)[\d:.]*(?:Z|\+00:00)$")

_MOST_FINDINGS = 8
_LONGEST_FINDING = 400
_LONGEST_ERROR = 2000


def commands(sentence: str) -> list[tuple[str, str, str]]:
    """The sentence in pieces: some words, the `command` that follows them, and the stop after that."""
    return re.findall(r"(?s)(.*?)(?:`([^`]+)`([.,;:]?)|\Z)", sentence)


def moment(timestamp: str) -> str:
    """An ISO time in UTC to the minute. Anything else, such as a bare date, stays as it is."""
    return _UTC_TIME.sub(r"\1 \2 UTC", timestamp)


def headline(verdict: Verdict) -> str:
    """What the status means for the change."""
    return _CRASHED if has_crashed(verdict) else _HEADLINES[verdict.status]


def has_crashed(verdict: Verdict) -> bool:
    """Whether the status is `error` because the agent itself crashed, which a change can cause."""
    return verdict.status == "error" and any(finding.code == "never_answered" for finding in verdict.findings)


def worth_reading(verdict: Verdict) -> list[Finding]:
    """The findings without the notes that leave nothing to do. Those are in verdict.json, and end the report."""
    return [each for each in verdict.findings if each.level != "note" or each.remedy or each.diff]


def flaky(verdict: Verdict) -> list[str]:
    """The flaky cases that are not listed as something worse, beside which the word would invite a rerun."""
    worse = {*verdict.regressed, *verdict.failing_on_main}
    worse.update(name for finding in verdict.findings if finding.level == "blocked" for name in finding.case_ids)
    return [case_id for case_id in verdict.flaky if case_id not in worse]


def pass_rate_scope(verdict: Verdict) -> str:
    """What the pass rate counts, if that is not simply the share of draws that pass."""
    return f" (a case counts if {verdict.k} draws in a row pass)" if (verdict.k or 1) > 1 else ""


def glossary(text: str) -> str:
    """A sentence on each term of ours that the text uses."""
    return " ".join(meaning for term, meaning in _TERMS.items() if re.search(rf"\b({term})\b", text))


def caveats(info: RunInfo) -> list[str]:
    """What a reader must know before trusting the figures."""
    said = [
        (info.agent_simulated, "The agent is simulated."),
        (info.judge and info.judge.simulated and not info.no_judges, "The judge is simulated."),
        (info.no_judges, "Code checks only: no judge was run (--no-judges)."),
        (info.is_partial, "This run is partial: only the cases picked with --case ran."),
        (info.tier, f'Only the cases of tier "{info.tier}" ran.'),
    ]
    return [sentence for applies, sentence in said if applies]


def closing_lines(result: Result) -> str:
    """The reasons, then the figures, the status and where to read more, so that the last lines say the most."""
    verdict = result.verdict
    findings = list(_finding_lines(verdict))
    facts = [f"{label + ':':<11}{value}" for label, value in _facts(result) if value]
    meanings = glossary("\n".join([*findings, *facts]))
    lines = [*findings, *([""] if findings else []), *filter(None, [meanings]), *caveats(result.run.info), *facts]
    return "\n".join(log_line(line) for line in lines)


def case_lines(result: Result, case_id: str) -> str:
    """Why the verdict is not a pass, as far as that is about this case or about no case. It is empty if it is not."""
    reasons = [each for each in result.verdict.findings if each.level not in ("warning", "note")]
    ran = {case.case_id for case in result.verdict.cases}
    own = [each for each in reasons if case_id in each.case_ids or ran.isdisjoint(each.case_ids)]
    # A reason about the whole suite would only repeat what the cases that it names already say.
    if any(each.case_ids and each.level == result.verdict.status for each in reasons):
        own = [each for each in own if each.case_ids]
    return "\n".join(map(log_line, _finding_lines(replace(result.verdict, findings=own))))


def _finding_lines(verdict: Verdict) -> Iterator[str]:
    # Beside anything but a pass, notes would bury the reason.
    findings = [
        each for each in worth_reading(verdict) if each.level != "note" or each.diff or verdict.status == "pass"
    ]
    # Bad input is reported all at once, however much of it there is.
    shown = [finding for place, finding in enumerate(findings) if place < _MOST_FINDINGS or finding.level == "error"]
    for finding in shown:
        first, *rest = finding.message.split("\n")
        yield f"{finding.level}: {shorten(first, _LONGEST_ERROR if finding.level == 'error' else _LONGEST_FINDING)}"
        yield from (f"  {shorten(line, _LONGEST_ERROR)}" for line in [*rest, *finding.diff.splitlines()])
    if len(shown) < len(findings):
        yield f"{counted(len(findings) - len(shown), 'more finding')} in verdict.json"
    remedies = list(dict.fromkeys(finding.remedy for finding in findings if finding.remedy))
    yield from (f"Next: {remedy}" for remedy in remedies[:_MOST_FINDINGS])


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    verdict = result.verdict
    if verdict.score is not None and verdict.baseline_score is None:
        yield "Pass rate", f"{amount(verdict.score)}, with no baseline to compare{pass_rate_scope(verdict)}"
    elif verdict.score is not None:
        yield (
            "Pass rate",
            f"{amount(verdict.baseline_score)} before, {amount(verdict.score)} after{pass_rate_scope(verdict)}",
        )
    yield "Fixed", listed(verdict.fixed)
    yield "Regressed", listed(verdict.regressed)
    yield "On main", f"{listed(verdict.failing_on_main)} failing there too" if verdict.failing_on_main else ""
    yield "Flaky", listed(flaky(verdict))
    if verdict.cost.agent_calls or verdict.cost.judge_calls:
        yield "Calls", _calls(verdict.cost, _of_main(result.run))
    if verdict.cost.model_calls is not None:
        yield "Model", f"{counted(verdict.cost.model_calls, 'live call')}, {verdict.cost.replayed_calls:,} replayed"
    if verdict.cost.retried_draws:
        yield "Retried", f"{counted(verdict.cost.retried_draws, 'draw')}, because the agent was unavailable"
    yield "Status", f"{verdict.status} (exit {verdict.exit_code}). {headline(verdict)}"
    if result.out is not None:
        report = result.out / "report.html"
        yield ("Report", str(report)) if report.exists() else ("Summary", str(result.out / "summary.md"))


def _of_main(run: Run) -> str:
    return f" ({counted(len(run.control.draws), 'draw')} of main)" if run.control and run.control.draws else ""


def _calls(cost: Cost, of_main: str = "") -> str:
    price = "" if cost.user_usd is None else f" ({cost.user_usd:,.4f} USD)"
    user = f", {cost.user_calls:,} to the simulated user{price}" if cost.user_calls else ""
    return f"{cost.agent_calls:,} to the agent{of_main}, {cost.judge_calls:,} to the judge{user}"


def baseline_lines(run: Run, passes: dict[str, tuple[int, int]], folder: Path) -> str:
    """What the terminal says once a baseline is recorded. `passes` has each case's passes and draws."""
    unsteady = [f"{case} ({passed} of {draws})" for case, (passed, draws) in passes.items() if 0 < passed < draws]
    failing = [case for case, (passed, _) in passes.items() if not passed]
    facts = {
        "Measured": f"{counted(len(passes), 'case')}, {counted(len(run.draws), 'draw')}",
        "Flaky": listed(unsteady),
        "Failing": failing and f"{listed(failing)} (a case that never passes cannot be seen to get worse)",
        "Because": f"\n{'':<11}".join(log_line(_first_failure(run, case)) for case in failing[:NAMED]),
        "Calls": _calls(run.cost),
        "Wrote": f"{folder / 'baseline.json'} and {folder / 'frozen.jsonl'}; commit both",
        "Recorded": run.cost.model_calls and f"the model's calls in {folder / 'replay.jsonl'}; commit that too",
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
