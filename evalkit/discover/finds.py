"""Discovery's finds in a terminal."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from evalkit.records.base import Count, Positive, Record
from evalkit.records.trace import Trace
from evalkit.views.text import counted, log_line, shorten


class Find(Record, frozen=True, kw_only=True):
    """`trace` carries its `prompt`. It stands for `similar` traces, from which `weight` is proposed for the case."""

    trace: Trace
    reasons: list[str] = []
    similar: Count = 1
    weight: Positive = 1.0


SHOWN = 10


def finds_text(finds: Sequence[Find], path: Path, *, notebook: Path, parameters: dict[str, str]) -> str:
    """`parameters` are those that the authoring notebook needs in order to find them."""
    if not finds:
        return "Nothing was found."
    lines = []
    for number, find in enumerate(finds[:SHOWN], 1):
        prompt = shorten(log_line(find.trace.prompt or "(no prompt)"), 100)
        lines.append(f"{number:2}. {prompt}" + f"  [x{find.similar:,}]" * (find.similar > 1))
        lines += [f"      {shorten(log_line(reason), 200)}" for reason in find.reasons]
    settings = " and ".join(f"{name} = {value!r}" for name, value in parameters.items())
    return "\n".join(
        [
            *lines,
            "",
            f"Wrote {counted(len(finds), 'find')} to {path}",
            f"To make cases of them: jupyter lab {shlex.quote(str(notebook))}",
            *([f"and in its first cell set {settings}"] if settings else []),
        ]
    )
