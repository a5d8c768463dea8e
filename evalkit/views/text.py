"""The words and numbers that every view shares."""

import re

from evalkit.records.run import Finding, RunInfo
from evalkit.records.verdict import Status, Verdict
from evalkit.records.wording import amount as amount
from evalkit.records.wording import counted as counted
from evalkit.records.wording import listed as listed
from evalkit.records.wording import shorten as shorten

HEADLINES: dict[Status, str] = {
    "pass": "No rule blocks this change, so it can merge.",
    "blocked": "This change should not merge yet.",
    "error": "The gate could not run. This is not a regression.",
    "inconclusive": "The judge drifted or changed, so its scores cannot be compared. This is not a regression.",
}

_LEVELS = ("blocked", "error", "inconclusive", "warning", "note")
_UTC_TIME = re.compile(r"^([\d-]+)T(\d\d:\d\d)[\d:.]*(?:Z|\+00:00)$")
_LINE_BREAKS = re.compile(r"[\t\n\r\u2028\u2029]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CI_COMMANDS = re.compile(r"(?<!\w):(?=:)|##(?=\w*\[)")


def visible(text: str) -> str:
    """Spell out the characters that would move a cursor, reverse the text or not encode. Line breaks stay."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def log_line(text: str) -> str:
    """Untrusted text as one line that neither a terminal nor a CI runner takes for a command."""
    return visible(_CI_COMMANDS.sub(r"\g<0> ", _LINE_BREAKS.sub(" ", text)))


def commands(sentence: str) -> list[tuple[str, str, str]]:
    """The sentence in pieces: some words, the `command` that follows them, and the stop after that."""
    return re.findall(r"(?s)(.*?)(?:`([^`]+)`([.,;:]?)|\Z)", sentence)


def moment(timestamp: str) -> str:
    """An ISO time in UTC to the minute. Anything else, such as a bare date, stays as it is."""
    return _UTC_TIME.sub(r"\1 \2 UTC", timestamp)


def score_line(verdict: Verdict) -> str:
    """The score before and after, or nothing when there is none."""
    if verdict.score is None:
        return ""
    if verdict.baseline_score is None:
        return f"pass^{verdict.k} {amount(verdict.score)}, with no baseline to compare"
    return f"pass^{verdict.k} {amount(verdict.baseline_score)} before, {amount(verdict.score)} after"


def ordered_findings(verdict: Verdict) -> list[Finding]:
    """What decided the status first, then warnings, then notes."""
    return sorted(verdict.findings, key=lambda finding: _LEVELS.index(finding.level))


def caveats(info: RunInfo) -> list[str]:
    """What a reader must know before trusting the figures."""
    said = [
        (info.agent_simulated, "The agent is simulated."),
        (info.judge and info.judge.simulated and not info.no_judges, "The judge is simulated."),
        (info.no_judges, "Code checks only: no judge was run (--no-judges)."),
        (info.tier, f'Only the cases of tier "{info.tier}" ran.'),
    ]
    return [sentence for applies, sentence in said if applies]
