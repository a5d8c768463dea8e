import threading
from pathlib import Path

import pytest

from evalkit.integrations.tables import read_csv_rows
from evalkit.records.baseline import Baseline, BaselineEntry, Lowering
from evalkit.records.errors import InputError
from evalkit.records.trace import FrozenTrace, ToolCall, Trace
from evalkit.store.documents import write_lines
from evalkit.store.files import Busy, locked, write_atomic
from evalkit.store.settings import parse_settings
from evalkit.store.suite import read_baseline, read_frozen, read_suite, write_baseline
from evalkit.store.traces import iter_own_traces


def saved(tmp_path, text, name="file"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n[run]\ndraw = 3", 'evalkit.toml:3: unknown key "draw" in run; did you mean "draws"?'),
        ("[run]\ndraws = 0", "evalkit.toml:2: run.draws is 0; write a whole number >= 1"),
        ("[rules.A]\nfloor = 80", "evalkit.toml:2: rules.A.floor is 80; write a number <= 1"),
        ("[rules.A]\nfloor = nan", "evalkit.toml:2: rules.A.floor is NaN"),
        ("[rules.A]\ndelta = 10", "evalkit.toml:2: rules.A.delta is above 1"),
        ("\n[rules.A]\nmargin = 0.1", "evalkit.toml:2: rules.A has neither floor nor delta"),
        ("[rules.cost]\nfloor = 0.1", "evalkit.toml:2: rules.cost has no use for floor"),
        ("[rules.A]\nfloor = 0,8", "not TOML"),
        ("format = 2", "format 2 is newer"),
    ],
)
def test_a_mistake_in_the_settings_names_its_line(text, message):
    with pytest.raises(InputError) as raised:
        parse_settings(text, "evalkit.toml")
    assert message in str(raised.value)


def test_a_floor_of_zero_is_a_value():
    assert parse_settings("[rules.A]\nfloor = 0", "x").rules["A"].floor == 0


def test_problems_in_all_of_a_suites_files_come_together(make_suite):
    suite = make_suite([{"id": "a", "input": "b"}], "[gat]", {"baseline.json": "<<<<<<< HEAD"})
    with pytest.raises(InputError) as raised:
        read_suite(suite)
    files = {Path(problem.split(":")[0]).name for problem in raised.value.problems}
    assert files == {"evalkit.toml", "cases.jsonl", "baseline.json"}


def test_a_baseline_comes_back_whole_with_one_line_a_case(tmp_path):
    entry = BaselineEntry(fingerprint="f", checks=[1, 0], judges={"A": [0.5, None]}, cost_usd=[0.1, None])
    baseline = Baseline(cases={"a": entry, 'b"\n': entry}, lowerings=[Lowering(date="2027-01-02", reason="why")])
    frozen = [FrozenTrace(case_id="a", output="x", passed=True, scores={"A": [0.5]})]
    write_baseline(tmp_path, baseline, frozen)
    assert read_baseline(tmp_path / "baseline.json") == baseline
    assert list(read_frozen(tmp_path / "frozen.jsonl")) == frozen
    assert (tmp_path / "baseline.json").read_text().count('{"fingerprint": "f", "checks": [1, 0], ') == 2


def test_traces_come_back_whole_and_unknown_stays_unknown(tmp_path):
    traces = [Trace(case_id="a"), Trace(case_id="a", draw=1, output="", tool_calls=[ToolCall(name="t", arguments={})])]
    write_lines(tmp_path / "t.jsonl", traces)
    assert [trace for trace, _ in iter_own_traces(tmp_path / "t.jsonl")] == traces
    assert (tmp_path / "t.jsonl").read_text().startswith('{"format":1,"case_id":"a","draw":0}\n')


def test_traces_as_other_programs_write_them_are_read(tmp_path):
    lines = ['{"case_id": 7, "extra": 1}', '{"case_id": "7", "output": "\\ud83d", "score": NaN}']
    traces = [trace for trace, _ in iter_own_traces(saved(tmp_path, "\r\n".join(lines)))]
    assert [(trace.case_id, trace.draw) for trace in traces] == [("7", 0), ("7", 1)]


def test_every_bad_trace_line_is_named(tmp_path):
    lines = [
        '{"case_id": "a", "draw": 0}',
        '{"case_id": "a", "draw": 0}',
        '{"case_id": "b", "cost_usd": "1"}',
        '{"case',
    ]
    with pytest.raises(InputError) as raised:
        list(iter_own_traces(saved(tmp_path, "\n".join(lines))))
    twice, wrong_type, cut = raised.value.problems
    assert ':2: draw 0 of case "a" is also on line 1' in twice
    assert ':3: cost_usd is "1"; write a number' in wrong_type
    assert ":4: not JSON" in cut


@pytest.mark.parametrize(
    "text",
    [
        'id,label\n007,"no; NA"\n',
        '\ufeffID ; Label\r\n\r\n007;"no; NA";\r\n;\r\n',
        "My labels, 2027\n\nid\tLABEL\n007\tno; NA",
    ],
)
def test_csv_as_spreadsheets_save_it_gives_the_same_text(tmp_path, text):
    assert [row for _, row in read_csv_rows(saved(tmp_path, text), ["id", "label"])] == [
        {"id": "007", "label": "no; NA"}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "no header row"),
        ("id\n1,2", ":2: more cells"),
        ('id,x\n1,"2\n3,4', ":2: not CSV"),
        ("id,ID", "twice"),
    ],
)
def test_a_broken_csv_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_csv_rows(saved(tmp_path, text), ["id"])


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def chunks():
        yield b"new"
        raise OSError("No space left on device")

    path = saved(tmp_path, "old")
    with pytest.raises(OSError, match="No space"):
        write_atomic(path, chunks())
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


def test_a_locked_file_has_one_writer(tmp_path):
    refused = []

    def second():
        try:
            with locked(tmp_path / "file", wait_s=0):
                pass
        except Busy as error:
            refused.append(error)

    with locked(tmp_path / "file"):
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()
    assert len(refused) == 1
