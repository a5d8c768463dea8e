"""The `import` verb, which adds another tool's cases to a case file of ours."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from evalkit.integrations.importers import convert_cases
from evalkit.integrations.importers.draft import Note
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.wording import counted, listed
from evalkit.store.cases import case_line, read_cases, write_cases
from evalkit.store.files import locked, read_text, write_atomic
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redact

MAX_NAMED_CASES = 5


class Imported(NamedTuple):
    """The result of an import. As text, it is the summary that the command prints.

    Attributes:
        cases: The cases that the file gave.
        notes: Each thing that was left out or changed, with its `place`, `case_id` and `text`.
        out: The case file that they were added to, if any.
        added: How many of them were new to it.
    """

    cases: list[Case]
    notes: list[Note]
    out: Path | None
    added: int

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.notes:
            lines += ["", "Not carried over as it was:", *_note_lines(self.notes, len(self.cases))]
        if judges := sorted({name for case in self.cases for name in case.judge_names}):
            lines += ["", f"These cases use judges ({', '.join(judges)}), so evalkit.toml needs a [judge] table."]
        return redact("\n".join(lines))

    def _headline(self) -> str:
        read = f"Imported {counted(len(self.cases), 'case')}"
        if self.out is None:
            return f"{read}."
        there = len(self.cases) - self.added
        return f"{read} into {self.out}" + (f"; {there} of them were there already." if there else ".")


def import_cases(path: Path | str, *, out: Path | str | None = None, prompt: str | None = None) -> Imported:
    """Convert a promptfoo, DeepEval, ADK or AWS case file.

    Args:
        path: The other tool's file.
        out: A case file to add the cases to. Without it, nothing is written.
        prompt: A template, such as "{{name}} asks: {{question}}", for tests that are made of variables.
    """
    cases, notes = convert_cases(path, prompt=prompt)
    if out is None:
        return Imported(cases, notes, None, 0)
    out = Path(out)
    if out.resolve() == Path(path).resolve():
        raise InputError(f"{out}: this is the file being imported; give --out another")
    try:
        with locked(out):
            return Imported(cases, notes, out, _add(cases, out))
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror}; give --out another file") from None


def _add(cases: list[Case], out: Path) -> int:
    text = read_text(out) if out.exists() else ""
    existing = {case.id: case for case in read_cases(out)} if text.strip() else {}
    raise_problems(
        [
            f'{out}: already has a different case "{case.id}"; rename or delete that one, or give --out another file'
            for case in cases
            if existing.get(case.id, case) != case
        ]
    )
    new = [case for case in cases if case.id not in existing]
    if new and text.lstrip().startswith("["):
        write_cases(out, [*existing.values(), *new])
    elif new:
        write_atomic(out, "".join(f"{line}\n" for line in [text.rstrip(), *map(case_line, new)] if line))
    return len(new)


def _note_lines(notes: list[Note], case_count: int) -> list[str]:
    """A note that many cases share is one line."""
    by_text = defaultdict(list)
    for note in dict.fromkeys(notes):
        by_text[note.text, bool(note.case_id) or note.place].append(note)
    return [f"  {_where(alike, case_count)}: {text}" for (text, _), alike in by_text.items()]


def _where(alike: list[Note], case_count: int) -> str:
    if len(alike) == 1:
        return f'{alike[0].place} (case "{alike[0].case_id}")' if alike[0].case_id else alike[0].place
    if len(alike) == case_count:
        return "every case"
    return "cases " + listed([f'"{note.case_id}"' for note in alike], MAX_NAMED_CASES)
