"""A result as GitHub's Markdown, for `summary.md`, the job summary and the pull-request comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from evalkit.records.policy import COST, LATENCY
from evalkit.records.run import Cost, Finding, SuiteChange
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS
from evalkit.records.verdict import CaseResult, Result, RuleResult, Status, Verdict
from evalkit.records.wording import counted, log_line, shorten
from evalkit.views.text import caveats, flaky, glossary, has_crashed, pass_rate_scope, worth_reading

HEADLINES: dict[Status, str] = {
    "pass": "✅ evalkit: pass",
    "blocked": "❌ evalkit: blocked",
    "error": "⚠️ evalkit: error (could not run; not a regression)",
    "inconclusive": "⚠️ evalkit: inconclusive (could not be compared; not a regression)",
}
_CRASHED = "⚠️ evalkit: error (the agent crashed; this change may be the cause)"

# There are seven lists, so the whole stays well within the 65,536 characters of a comment.
_LIST_CHARACTERS = 8_000
_LIST_LINES = 50
_TEXT_CHARACTERS = 700
_BARS = "▁▂▃▄▅▆▇█"
_BINS = 10
_UNITS = {COST: " (USD)", LATENCY: " (seconds)"}
_ON_MISS = {"hard": ["on every draw"], "fail": ["fail"], "warn": ["only warns"]}

_COMMAND = re.compile(r"(`(?:evalkit|git) [\w ./=-]+`)")
_PLAIN_NAME = re.compile(r"[\w./-]{1,200}")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_START = re.compile(r"^(?=[-+#])|^\d+(?=[.)](?: |$))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# GitHub finds mentions, references, links, emoji and maths in the rendered text, where a backslash is already gone,
# and a runner finds its commands in the raw text. A zero-width space at these places breaks them all.
_ACTIVE = re.compile(r"(?<=[@#])|(?<=:)(?=//|:|[\w+-]+:)|(?<=www)(?=\.)|(?<=gh)(?=-\d)|(?=\$)", re.IGNORECASE)


def summary_markdown(result: Result) -> str:
    verdict = result.verdict
    changed = [case for case in verdict.cases if case.change in ("regressed", "fixed")]
    changed.sort(key=lambda case: case.change == "fixed")
    failing = set(verdict.failing_on_main)
    on_main = [case for case in verdict.cases if case.case_id in failing]
    blocks = [
        f"## {_CRASHED if has_crashed(verdict) else HEADLINES[verdict.status]}",
        _score(verdict),
        "\n".join(f"> {literal(caveat)}" for caveat in caveats(result.run.info)),
        _findings("Why", verdict.findings, ("blocked", "error", "inconclusive")),
        _listing("Cases regressed and fixed", map(_case_line, changed), len(changed)),
        _listing("Failing on main too", (f"- {code(c.case_id)}: {literal(c.summary)}" for c in on_main), len(on_main)),
        _diffs(verdict.findings),
        _rules(verdict.rules),
        _suite_changes(result.run.suite_changes),
        _findings("Warnings", verdict.findings, ("warning",)),
        _findings("Notes", worth_reading(verdict), ("note",)),
        _cost(verdict.cost),
    ]
    text = "\n\n".join(filter(None, blocks))
    return "\n\n".join(filter(None, [text, glossary(text)])) + "\n"


def literal(text: str) -> str:
    """Anyone's text as one line that shows as written and does nothing. Only our own commands are set as code."""
    line = shorten(_UNPRINTABLE.sub(" ", text).strip(), _TEXT_CHARACTERS)
    escaped = "".join(part if index % 2 else _escape(part) for index, part in enumerate(_COMMAND.split(line)))
    return _BLOCK_START.sub(r"\g<0>\\", escaped)


def code(name: str) -> str:
    """A name set as code, if it is plain enough to be safe there."""
    return f"`{name}`" if _PLAIN_NAME.fullmatch(name) else literal(name)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _ACTIVE.sub("\u200b", text)).translate(_ENTITIES)


def _listing(title: str, lines: Iterable[str], count: int, header: Sequence[str] = ()) -> str:
    """A titled list or table, cut where it gets too long for a comment."""
    if not count:
        return ""
    shown: list[str] = []
    room = _LIST_CHARACTERS
    for line in lines:
        room -= len(line) + 1
        if room < 0 or len(shown) == _LIST_LINES:
            break
        shown.append(line)
    rest = [f"\n… and {count - len(shown):,} more in the report."] if count > len(shown) else []
    return "\n".join([f"### {title}\n", *header, *shown, *rest])


def _score(verdict: Verdict) -> str:
    if verdict.score is None:
        return ""
    if verdict.baseline_score is None:
        score = f"**{verdict.score:.3f}**, with no baseline to compare"
    else:
        score = f"{verdict.baseline_score:.3f} → **{verdict.score:.3f}**"
    return (
        f"Pass rate: {score}{pass_rate_scope(verdict)}. Cases: {len(verdict.cases):,} run, "
        f"{len(verdict.regressed):,} regressed, {len(verdict.fixed):,} fixed, {len(flaky(verdict)):,} flaky."
    )


def _findings(title: str, findings: list[Finding], levels: Sequence[str]) -> str:
    chosen = [finding for level in levels for finding in findings if finding.level == level and not finding.diff]
    return _listing(title, map(_finding_line, chosen), len(chosen))


def _diffs(findings: list[Finding]) -> str:
    """A fence is longer than any run of backticks inside it, so no text can close it."""
    blocks = []
    for finding in (finding for finding in findings if finding.diff):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", finding.diff))])
        lines = "\n".join(map(log_line, finding.diff.splitlines()))
        blocks.append(f"{_finding_line(finding).removeprefix('- ')}\n\n{fence}diff\n{lines}\n{fence}")
    return "\n\n".join(["### What differs from main", *blocks]) if blocks else ""


def _finding_line(finding: Finding) -> str:
    remedy = f"<br>{literal(finding.remedy)}" if finding.remedy else ""
    return f"- {literal(finding.message)}{remedy}"


def _case_line(case: CaseResult) -> str:
    return f"- **{case.change}** {code(case.case_id)}: {literal(case.summary)}"


def _suite_changes(changes: list[SuiteChange]) -> str:
    lines = (
        f"- {'**weakens:** ' if change.weakens else ''}{literal(change.description)}"
        for change in sorted(changes, key=lambda change: not change.weakens)
    )
    return _listing("Changes to the suite", lines, len(changes))


def _rules(rules: list[RuleResult]) -> str:
    """The code checks have a row only if their mean has a threshold. Otherwise it would be a second pass rate."""
    rules = [
        rule
        for rule in rules
        if rule.evaluator not in (CHECKS, FORBIDDEN_TOOLS) or (rule.floor, rule.delta) != (None, None)
    ]
    header = [
        "| Evaluator | Outcome | Mean (95% interval) | Baseline → now | Rule | Scored | Cases, low to high |",
        "|---|---|---|---|---|---|---|",
    ]
    return _listing("Rules", (f"| {' | '.join(_rule_cells(rule))} |" for rule in rules), len(rules), header)


def _rule_cells(rule: RuleResult) -> Iterator[str]:
    yield code(rule.evaluator) + _UNITS.get(rule.evaluator, "")
    yield rule.outcome if rule.outcome == "held" else f"**{rule.outcome}**"
    interval = f" ({_figure(rule, rule.interval[0])} to {_figure(rule, rule.interval[1])})" if rule.interval else ""
    yield _figure(rule, rule.mean) + interval
    yield f"{_figure(rule, rule.baseline_mean)} → {_figure(rule, rule.paired_mean)}" if rule.paired_cases else "–"
    limits = {"floor": rule.floor, "ceiling": rule.ceiling, "delta": rule.delta}
    settings = [f"{name} {limit:g}" for name, limit in limits.items() if limit is not None]
    yield ", ".join([*settings, *_ON_MISS.get(rule.on_miss, ())]) or "–"
    unscored = {"errored": rule.errored, "skipped": rule.skipped}
    yield ", ".join([f"{rule.scored:,} of {rule.planned:,}", *(f"{n:,} {why}" for why, n in unscored.items() if n)])
    yield _distributions(rule)


def _figure(rule: RuleResult, value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4f}" if rule.evaluator == COST else f"{value:.3f}"


def _distributions(rule: RuleResult) -> str:
    sides = {"now": rule.case_means, "baseline": rule.baseline_case_means}
    top = 1.0
    if rule.evaluator in _UNITS:
        top = max([*rule.case_means, *rule.baseline_case_means], default=0) or 1.0
    return "<br>".join(f"`{_histogram(means, top)}` {side}" for side, means in sides.items() if means) or "–"


def _histogram(values: list[float], top: float) -> str:
    """Ten bins from 0 to `top`. An empty bin is a dot, so that a single outlier still shows."""
    counts = [0] * _BINS
    for value in values:
        counts[min(int(value / top * _BINS), _BINS - 1)] += 1
    return "".join(_BARS[count * (len(_BARS) - 1) // max(counts)] if count else "·" for count in counts)


def _cost(cost: Cost) -> str:
    parts = [
        counted(cost.agent_calls, "agent call") + _price(cost.agent_calls, cost.agent_usd),
        counted(cost.judge_calls, "judge call") + _price(cost.judge_calls, cost.judge_usd),
    ]
    if cost.user_calls:
        parts.append(counted(cost.user_calls, "simulated user call") + _price(cost.user_calls, cost.user_usd))
    minutes = {"runtime": cost.runtime_minutes, "polling": cost.polling_minutes}
    parts += [f"{spent:.1f} {kind} minutes" for kind, spent in minutes.items() if spent is not None]
    retried = f" Retried because the agent was unavailable: {counted(cost.retried_draws, 'draw')}."
    return f"**Cost of this gate:** {', '.join(parts)}.{retried if cost.retried_draws else ''}"


def _price(calls: int, usd: float | None) -> str:
    if not calls:
        return ""
    return " (price unknown)" if usd is None else f" ({usd:,.4f} USD)"
