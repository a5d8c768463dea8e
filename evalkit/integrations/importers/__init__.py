"""Importers of other tools' case files, and how to tell which tool a file is from."""

from pathlib import Path

from evalkit.agents.values import as_object, first
from evalkit.integrations.importers import goldens, promptfoo, tau
from evalkit.integrations.importers.draft import Converted, Draft, Note, finish
from evalkit.integrations.importers.files import Row, read_rows, rows_of
from evalkit.records.errors import InputError
from evalkit.store.parsing import raise_problems

LIST_KEYS = ("eval_cases", "evalCases", "scenarios", "goldens", "test_cases", "cases")
WHAT_WE_READ = (
    "evalkit imports promptfoo configs and tests (YAML, JSON, CSV), DeepEval goldens (JSON, CSV), ADK eval sets, "
    'AgentCore datasets, tau2-bench tasks, and any list of cases with an "input", "prompt", "query" or "question"'
)


def convert_cases(path: Path | str, *, prompt: str | None = None) -> Converted:
    """`prompt` is a template such as "{{name}} asks: {{question}}", for promptfoo tests or any CSV of variables."""
    path = Path(path)
    rows = read_rows(path, promptfoo.known_columns(prompt) + goldens.COLUMNS)
    cases, notes = finish(*_drafts(path, rows, prompt))
    if not cases:
        raise_problems(
            [f"{path}: no cases to import; {WHAT_WE_READ}", *(f"{note.place}: {note.text}" for note in notes)]
        )
    return Converted(cases, notes)


def _drafts(path: Path, rows: list[Row], template: str | None) -> tuple[list[Draft], list[Note]]:
    whole = as_object(rows[0].value) if len(rows) == 1 else {}
    if promptfoo.is_config(whole):
        config = promptfoo.Config(path, whole, template)
        return [draft for row in config.tests() for draft in config.drafts(row)], config.notes
    if isinstance(items := first(whole, *LIST_KEYS), list):
        rows = rows_of(items, path)
    values = [row.value for row in rows]
    if any(map(tau.is_task, values)):
        return [tau.read_task(row) for row in rows], []
    if template or any(map(promptfoo.is_test, values)):
        config = promptfoo.Config(path, {}, template)
        return [draft for row in rows for draft in config.drafts(row)], config.notes
    if any(map(goldens.is_old_adk_turn, values)):
        rows = [Row(rows[0].place, {"name": path.name.partition(".")[0], "data": values})]
    if any(goldens.is_adk_case(row.value) for row in rows):
        criteria = goldens.read_adk_criteria(path)
        return [goldens.read_adk_case(row, criteria) for row in rows], []
    if rows and not any(map(goldens.is_golden, values)):
        raise InputError(f"{path}: not a known format of cases; {WHAT_WE_READ}")
    return [goldens.read_golden(row) for row in rows], []
