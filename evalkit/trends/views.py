"""A history's signals as text, Markdown and HTML, and its runs as a table."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evalkit.trends.history import Entry, Signal
from evalkit.trends.timeline import Timeline
from evalkit.views.html import section
from evalkit.views.markdown import literal
from evalkit.views.text import counted, log_line

if TYPE_CHECKING:
    import pandas as pd

_STATES = ("fired", "quiet", "unchecked")


def signals_text(timeline: Timeline, signals: Sequence[Signal]) -> str:
    lines = [_period(timeline), ""]
    for signal in _ordered(signals):
        lines.append(f"{signal.state.upper() if signal.state == 'fired' else signal.state:<10} {signal.title}")
        lines += [f"{'':<10} {log_line(text)}" for text in (signal.message, signal.remedy) if text]
    return "\n".join([*lines, "", _headline(signals)])


def signals_markdown(timeline: Timeline, signals: Sequence[Signal]) -> str:
    lines = [
        f"- **{signal.title}: {signal.state}.** {literal(signal.message)} {signal.remedy}".rstrip()
        for signal in _ordered(signals)
    ]
    return "\n".join(["", "## Trends", "", f"{_headline(signals)} {literal(_period(timeline))}", "", *lines, ""])


def signals_html(timeline: Timeline, signals: Sequence[Signal], *, is_example: bool) -> str:
    return section(
        "trends.html",
        headline=_headline(signals),
        period=_period(timeline),
        signals=_ordered(signals),
        entries=timeline.entries,
        is_example=is_example,
    )


def runs_table(history: Sequence[Entry]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {
            "started": entry.started,
            "commit": entry.commit,
            "status": entry.status,
            "score": entry.score,
            "k": entry.k,
            "cases": len(entry.cases),
            "flaky": sum(case.flaky for case in entry.cases.values()),
            "agent_usd": entry.cost.agent_usd,
            "judge_usd": entry.cost.judge_usd,
        }
        for entry in history
    )


def _ordered(signals: Sequence[Signal]) -> list[Signal]:
    return sorted(signals, key=lambda signal: _STATES.index(signal.state))


def _headline(signals: Sequence[Signal]) -> str:
    states = Counter(signal.state for signal in signals)
    fired = f"{states['fired']} of {len(signals)} signals fired" if states["fired"] else "No signal fired"
    return f"{fired}; {states['unchecked']} could not be checked." if states["unchecked"] else f"{fired}."


def _period(timeline: Timeline) -> str:
    entries = timeline.entries
    statuses = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in entries).items())
    simulated = " They are simulated." * any(entry.simulated for entry in entries)
    return f"The last {counted(len(entries), 'run')}, {entries[0].day} to {entries[-1].day}: {statuses}.{simulated}"
