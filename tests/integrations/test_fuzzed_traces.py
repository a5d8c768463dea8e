"""Damaged files give traces, cases or an InputError, and nothing else."""

import json
import random

import msgspec
import pytest

from evalkit.integrations.traces import read_traces
from evalkit.pipeline.importing import import_cases
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.store.cases import case_line, parse_case

ROUNDS = 40
ODD = [
    None,
    True,
    -1,
    0,
    1e308,
    10**40,
    float("nan"),
    "",
    "²",
    "[",
    "{}",
    '[{"role": 1}]',
    [],
    {},
    [[]],
    [{}],
    [None],
    {"": {}},
]


def damaged(value, rng, rate):
    """Replace, drop or swap values anywhere, also inside text that holds JSON."""
    if rng.random() < rate:
        return rng.choice(ODD)
    if isinstance(value, dict):
        items = list(value.values())
        return {
            key: damaged(rng.choice(items) if rng.random() < rate else item, rng, rate)
            for key, item in value.items()
            if rng.random() > rate
        }
    if isinstance(value, list):
        return [damaged(item, rng, rate) for item in value if rng.random() > rate]
    try:
        return json.dumps(damaged(json.loads(value), rng, rate)) if value[:1] in ("{", "[") else value
    except (TypeError, ValueError):
        return value


def mutants(file, rounds):
    text = file.read_text(encoding="utf-8")
    rng = random.Random(file.name)
    is_json = file.suffix in (".json", ".jsonl")
    values = [
        json.loads(part) for part in (text.splitlines() if file.suffix == ".jsonl" else [text]) if part and is_json
    ]
    for number in range(rounds):
        if is_json and number % 8:
            rate = rng.choice([0.005, 0.03, 0.1])
            yield "\n".join(json.dumps(damaged(value, rng, rate)) for value in values)
        else:
            start = rng.randrange(len(text))
            yield (
                text[:start]
                + rng.choice(["", "\n", '"', "- ", ": ", "{{", "[", ","])
                + text[start + rng.randrange(40) :]
            )


def check_traces(path):
    traces = read_traces(path)
    assert traces
    for trace in traces:
        assert trace != Trace()
        msgspec.convert(msgspec.to_builtins(trace), Trace)


def check_cases(path):
    imported = import_cases(path)
    assert imported.cases == [parse_case(json.loads(case_line(case))) for case in imported.cases] != []
    assert str(imported)


@pytest.mark.parametrize(("folder", "check"), [("traces", check_traces), ("cases", check_cases)])
def test_damaged_real_files_are_read_or_refused(shared, tmp_path, folder, check):
    outcomes = set()
    for file in sorted((shared / "corpus" / folder).iterdir()):
        for text in mutants(file, min(ROUNDS, 400_000 // file.stat().st_size)):
            (tmp_path / file.name).write_text(text, encoding="utf-8")
            try:
                check(tmp_path / file.name)
                outcomes.add("read")
            except InputError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
