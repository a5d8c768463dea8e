import pytest

from evalkit.noise.labels import Label, LabelEntry, read_entries, read_labels, trace_id, write_entry
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.trace import Message, Trace

GOOD = Label(trace="t1", judge="Tone", label="pass")
BAD = Label(case_id="007", draw=2, judge="Tone", label="fail", note="Curt, and wrong")


def written(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "labels.jsonl",
            '{"trace": "t1", "judge": "Tone", "label": true, "by": "me"}\n\n'
            '{"case_id": "007", "draw": 2, "judge": "Tone", "label": 0, "note": "Curt, and wrong"}',
        ),
        (
            "labels.CSV",
            "\ufeffTrace;Case_ID;draw;judge;label;note\r\nt1;;;Tone; PASS ;\r\n;007;2;Tone;FALSE;Curt, and wrong\r\n"
            "t3;;;Tone;;not labelled yet\r\nt1;;;Tone;1;said twice\r\n",
        ),
    ],
)
def test_json_lines_and_a_spreadsheet_give_the_same_labels(tmp_path, name, content):
    assert read_labels(written(tmp_path, name, content)) == [GOOD, BAD]


def test_every_problem_is_reported_with_its_line(tmp_path):
    rows = ["trace,judge,label", "t1,Tone,pass", "t1,Tone,fail", "t2,Harmfulness,yes", ",Tone,pass", "t3,,pass"]
    with pytest.raises(InputError) as raised:
        read_labels(written(tmp_path, "labels.csv", "\n".join(rows)))
    expected = [
        ":3: line 2 gives this trace the opposite",
        ':4: label is "yes"',
        ':5: the key "trace"',
        ':6: the key "judge"',
    ]
    assert [part in problem for part, problem in zip(expected, raised.value.problems, strict=True)] == [True] * 4


def test_a_misspelt_label_column_is_not_taken_for_unlabelled_rows(tmp_path):
    with pytest.raises(InputError, match='"label" is missing'):
        read_labels(written(tmp_path, "labels.csv", "trace,judge,lable\nt1,Tone,pass"))


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv"])
@pytest.mark.parametrize("note", ["- wrong; very", "'=1", "-1", "'tis"])
def test_a_label_is_replaced_or_taken_off_and_its_note_comes_back_as_typed(tmp_path, name, note):
    for trace, entry in [
        ("t1", LabelEntry("fail", "At first")),
        ("t2", LabelEntry("fail")),
        ("t1", LabelEntry("pass", note)),
    ]:
        write_entry(tmp_path / name, "Tone", trace, "a", entry)
    write_entry(tmp_path / name, "Tone", "t2", "a", LabelEntry(None, "Not sure"))
    assert read_labels(tmp_path / name) == [Label(trace="t1", case_id="a", judge="Tone", label="pass", note=note)]
    assert read_entries(tmp_path / name)["Tone", "t2"] == LabelEntry(None, "Not sure")


def test_adding_a_label_keeps_the_delimiter_other_columns_and_unlabelled_rows(tmp_path):
    path = written(tmp_path, "labels.csv", "trace;judge;label;output\nt1;Tone;;Hello, you\nt2;Tone;;-3\n")
    write_entry(path, "Tone", "t1", "a", LabelEntry("pass", "- fine"))
    assert path.read_text(encoding="utf-8-sig").splitlines() == [
        "trace;judge;label;output;case_id;note",
        "t1;Tone;pass;Hello, you;a;'- fine",
        "t2;Tone;;-3;;",
    ]


def test_a_file_that_cannot_be_read_is_not_written_over(tmp_path):
    path = written(tmp_path, "labels.jsonl", "<<<<<<< a merge conflict\n")
    with pytest.raises(InputError):
        write_entry(path, "Tone", "t1", "a", LabelEntry("pass"))
    assert path.read_text() == "<<<<<<< a merge conflict\n"


def test_conversations_that_end_alike_have_ids_of_their_own():
    def chat(first):
        return Trace(events=[Message(role="assistant", content=text) for text in (first, "Done.")])

    conversation, one_prompt = Case(id="a", turns=["one", "two"]), Case(id="a", input="one")
    assert trace_id(conversation, chat("Which?")) != trace_id(conversation, chat("No."))
    assert trace_id(one_prompt, chat("Which?")) == trace_id(one_prompt, Trace(output="Done.", tool_calls=[]))
