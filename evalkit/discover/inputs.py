"""Discovery's input: prompts to try, or traces that have already happened."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.integrations.runs import CONTENT_KEYS
from evalkit.integrations.tables import read_csv_rows
from evalkit.integrations.traces import SUFFIXES, iter_traces
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import Suite
from evalkit.records.trace import Trace
from evalkit.store.files import EditedFile, read_text, reading
from evalkit.store.parsing import json_texts, parse_json, raise_problems, read_json_values
from evalkit.store.run_folder import RunFolder
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import read_suite, suite_folder

PROMPT_KEYS = ("prompt", "input", "query", "question", "message", "text")
_SIGNS_OF_A_TRACE = {*CONTENT_KEYS, "tool_calls", "error", "role", "spans"}
_DECIDING_VALUES = 3


def read_young_suite(suite: Path | str) -> Suite:
    """The suite, even if it has no case yet, since discovery is one way to get the first."""
    folder = suite_folder(suite).absolute()
    if (folder / SETTINGS_FILE).is_file():
        settings = read_settings(folder / SETTINGS_FILE)
        if is_blank(EditedFile(folder / settings.cases).text):
            return Suite(folder=folder, agent_folder=folder, settings=settings, cases=[])
    return read_suite(suite)


def is_blank(case_file: str) -> bool:
    return not case_file.strip("\ufeff[] \t\r\n")


def read_prompts(path: Path) -> list[str] | None:
    """The prompts in a text, CSV or JSON file, or None if the path holds traces."""
    if path.is_dir():
        return None
    if path.suffix.lower() in (".csv", ".tsv"):
        prompts = [_prompt_in(row) for _, row in read_csv_rows(path, PROMPT_KEYS)]
    elif path.suffix.lower() in SUFFIXES or _opens_an_object(path):
        if not _holds_prompts(path):
            return None
        prompts = _json_prompts(path)
    else:
        prompts = [*read_text(path).split("\n")]
    filled = [prompt.strip() for prompt in prompts if prompt and not prompt.isspace()]
    if any("\0" in prompt for prompt in filled):
        raise InputError(f"{path}: not UTF-8 text; save it again with the encoding UTF-8")
    if not filled:
        raise InputError(f"{path}: no prompts in this file; write one on each line")
    return filled


def read_production(path: Path, cases: list[Case]) -> list[Trace]:
    """A trace that names a case and no prompt is given the case's."""
    prompts, folder = {case.id: case.prompt for case in cases}, RunFolder(path)
    traces = iter_traces(folder.traces if folder.saved_run.exists() else path)
    return [trace if trace.prompt else replace(trace, prompt=prompts.get(trace.case_id)) for trace in traces]


def _opens_an_object(path: Path) -> bool:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        return "".join(file.read(200).split()).lstrip("[").startswith('{"')


def _holds_prompts(path: Path) -> bool:
    """The first few values decide, so that one bad line is reported as what it is."""
    values = []
    for _, text in islice(json_texts(path), _DECIDING_VALUES):
        with suppress(InputError):
            values.append(parse_json(text))
    keys = {key for value in values if isinstance(value, dict) for key in value}
    return any(map(_prompt_in, values)) and _SIGNS_OF_A_TRACE.isdisjoint(keys)


def _json_prompts(path: Path) -> list[str | None]:
    numbered = [(line, _prompt_in(value)) for line, value in read_json_values(path)]
    advice = 'no prompt here; write a string, or an object with a string under "prompt"'
    raise_problems([f"{path}:{line}: {advice}" for line, prompt in numbered if prompt is None])
    return [prompt for _, prompt in numbered]


def _prompt_in(value: Any) -> str | None:
    candidates = [value.get(key) for key in PROMPT_KEYS] if isinstance(value, dict) else [value]
    return next((candidate for candidate in candidates if isinstance(candidate, str)), None)
