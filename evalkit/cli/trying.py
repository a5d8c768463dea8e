"""`evalkit try` shows one draw of one case in full."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from evalkit.cli import options, say
from evalkit.pipeline.trying import Trial, try_case
from evalkit.records.base import written
from evalkit.records.policy import COST, LATENCY
from evalkit.records.trace import Message, Missing, ToolCall
from evalkit.records.wording import amount
from evalkit.views.text import caveats

_ENDINGS = {
    "pass": (0, "It passed."),
    "fail": (1, "It failed."),
    "crash": (1, "It failed, because the agent crashed."),
    "error": (2, "It could not be checked."),
}
_SPEAKERS = {"user": "User", "assistant": "Agent", "system": "System"}
_MARGIN = 9


@click.command("try")
@options.suite
@click.argument("case")
@click.option("--no-judges", is_flag=True, help="Run the code checks alone.")
def command(suite: str, case: str, *, no_judges: bool) -> None:
    """Run CASE once and show all that happened. It exits 0 if the case passed."""
    trial = try_case(Path(suite), case, no_judges=no_judges)
    exit_code, ending = _ENDINGS[trial.outcome]
    parts = [_conversation(trial), _results(trial), _notes(trial), [f"{trial.case.id}: {ending}"]]
    say("\n\n".join(filter(None, map("\n".join, parts))))
    sys.exit(exit_code)


def _conversation(trial: Trial) -> Iterator[str]:
    case, trace = trial.case, trial.trace
    for message in case.history:
        yield _row("Before", f"{message['role']}: {written(message.get('content') or message.get('tool_calls'))}")
    if not any(isinstance(event, Message) and event.role == "user" for event in trace.timeline):
        yield _row("User", case.prompt)
    for event in trace.timeline:
        if isinstance(event, Message):
            yield _row(_SPEAKERS[event.role], event.content or "(nothing)")
        elif isinstance(event, ToolCall):
            yield _row("Call", f"{event.name} {'' if event.arguments is None else written(event.arguments)}")
            if event.error or event.result is not None:
                yield _row("  failed" if event.error else "  gave", written(event.error or event.result))
        elif isinstance(event, Missing) and trace.error is None:
            yield _row("Unknown", f"its {event.part.replace('_', ' ')}, because {event.reason}")
    endings = {"Files": trace.files, "Found": trace.retrieved, "State": trace.state}
    yield from (_row(label, written(value)) for label, value in endings.items() if value is not None)
    if trace.error is not None:
        yield _row("Outage" if trace.unavailable else "Crash", trace.traceback or trace.error)


def _results(trial: Trial) -> Iterator[str]:
    for each in trial.tried:
        detail = f"\n{each.detail}" if each.detail else ""
        yield _row("FAIL" if each.outcome == "fail" else each.outcome, f"{each.name}: {each.expected}{detail}")


def _notes(trial: Trial) -> Iterator[str]:
    trace = trial.trace
    used = [amount(value, unit) for value, unit in ((trace.latency_s, LATENCY), (trace.cost_usd, COST)) if value]
    if trace.input_tokens is not None and trace.output_tokens is not None:
        used.append(f"{trace.input_tokens:,} tokens in and {trace.output_tokens:,} out")
    if used:
        yield _row("Used", ", ".join(used))
    yield from (f"{finding.level}: {finding.text}" for finding in trial.run.findings)
    yield from caveats(trial.run.info)


def _row(label: str, text: str) -> str:
    """Further lines are indented, so that nothing the agent said can pass for a row of ours."""
    return label.ljust(_MARGIN) + textwrap.indent(text.rstrip(), " " * _MARGIN)[_MARGIN:]
