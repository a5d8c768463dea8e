"""Whatever a file holds, the gate gives a verdict or a message, and never a crash."""

import json
import random
import shutil

import pytest

import evalkit
from evalkit.integrations.tables import read_csv_rows
from evalkit.noise.labels import read_labels
from evalkit.records.errors import InputError
from evalkit.store.files import packaged

ROUNDS = 60
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2,
    0.5,
    1e308,
    10**30,
    float("nan"),
    "",
    " ",
    "(",
    "\ud800",
    "\0",
    [],
    [[]],
    [None],
    {},
]
ODD_VALUES += [{"": None}, {"format": 2}, ["a", 1], "x" * 5000]
ODD_BYTES = [b"", b"\0", b"\xff", b"\r", b"\n", b'"', b"\\", b",", b";", b"=", b"{", b"]", b"[" * 3000, b"9" * 5000]
ODD_BYTES += [b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"-", b".", b"e999", b"nan", b"null", b"\\ud800", b"1979-05-27"]
RICH_CASE = {
    "id": "a",
    "input": "Refund A-1",
    "expected_trajectory": ["look", {"name": "pay", "arguments": {"id": "A-1"}}],
    "assertions": [{"tool": "pay", "param": "id", "regex": "^A"}, {"tool": "pay", "subset": {"id": "A-1"}}],
    "assert": {"must_match": "ok", "must_call": ["pay"], "call_counts": {"pay": {"max": 1}}, "contains": "o"},
    "limits": {"tokens": 9, "cost_usd": 1},
    "forbidden_tools": ["drop"],
    "weight": 2,
}
RICH_TRACE = {
    "case_id": "a",
    "output": "ok",
    "tool_calls": [{"name": "look", "step": 0}, {"name": "pay", "arguments": {"id": "A-1"}, "result": 1, "step": 1}],
    "files": {"a.py": ["x"]},
    "input_tokens": 1,
    "output_tokens": 1,
    "cost_usd": 0.1,
    "round": 1,
}


def with_odd_value(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = with_odd_value(value[key], rng)
    if rng.random() < 0.1:
        del changed[key]
    return changed


def damaged(path, clean, rng):
    """Half the time a JSON file stays JSON, so that the damage gets past the parser."""
    if path.suffix.startswith(".json") and rng.random() < 0.5:
        texts = clean.splitlines() if path.suffix == ".jsonl" else [clean]
        values = with_odd_value([json.loads(text) for text in texts], rng)
        return "\n".join(map(json.dumps, values if isinstance(values, list) else [values])).encode()
    start = rng.randrange(len(clean))
    return clean[:start] + rng.choice(ODD_BYTES) + clean[start + rng.choice([0, 1, 5, len(clean)]) :]


def crashes(suite, name, traces, rounds=ROUNDS):
    path, rng = suite / name, random.Random(name)
    clean, statuses, found = path.read_bytes(), set(), []
    for _ in range(rounds):
        path.write_bytes(damaged(path, clean, rng))
        verdict = evalkit.gate(suite, traces=[suite / traces]).verdict
        statuses.add(verdict.status)
        found += [(reason, path.read_bytes()[:2000]) for reason in verdict.reasons if "evalkit crashed" in reason]
    assert {"error"} < statuses
    return found


@pytest.mark.parametrize("name", ["cases.jsonl", "traces.jsonl"])
def test_damaged_cases_and_traces_never_crash_the_gate(make_suite, name):
    suite = make_suite([RICH_CASE], files={"traces.jsonl": json.dumps(RICH_TRACE)})
    assert evalkit.gate(suite, traces=[suite / "traces.jsonl"]).status == "pass"
    assert crashes(suite, name, "traces.jsonl") == []


@pytest.mark.parametrize("name", ["evalkit.toml", "baseline.json", "frozen.jsonl"])
def test_damaged_settings_and_baselines_never_crash_the_gate(tmp_path, name):
    suite = shutil.copytree(packaged("data/thresholds"), tmp_path / "suite", ignore=shutil.ignore_patterns(".*"))
    assert crashes(suite, name, "candidate.jsonl", ROUNDS // 2) == []


@pytest.mark.parametrize(
    ("name", "clean", "read"),
    [
        ("rows.csv", b'Title\r\nID;Note\r\n007;"a;\r\nb"\r\nNA;no\r\n', lambda path: read_csv_rows(path, ["id"])),
        ("labels.csv", b"case_id,draw,judge,label\na,0,Tone,pass\na,1,Tone,0\n", read_labels),
        ("labels.jsonl", b'{"case_id": "a", "draw": 0, "judge": "Tone", "label": "pass"}\n' * 2, read_labels),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_table_gives_rows_or_a_message_that_names_the_file(tmp_path, name, clean, read):
    path, rng = tmp_path / name, random.Random(name)
    messages = []
    for _ in range(ROUNDS * 5):
        path.write_bytes(damaged(path, clean, rng))
        try:
            read(path)
        except InputError as error:
            messages.append(str(error))
    assert 0 < len(messages) < ROUNDS * 5
    assert all(message.startswith(str(path)) for message in messages)
