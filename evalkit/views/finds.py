"""Discovery's finds in a terminal."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from evalkit.records.find import Find
from evalkit.views.text import counted, log_line, shorten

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
