import pytest

from evalkit.integrations.tables import read_csv_rows
from evalkit.records.errors import InputError
from evalkit.store.cases import read_cases
from evalkit.store.parsing import convert, did_you_mean

NAMES = ["contains", "must_match", "must_not_match", "expected_trajectory", "reference", "min_spans", "Helpfulness"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("contians", "contains"),
        ("mustNotMatch", "must_not_match"),
        ("expcted_trajectroy", "expected_trajectory"),
        ("not_match", "must_not_match"),
        ("expected_output", "reference"),
        ("icontains", None),
        ("contains_any", None),
        ("max_spans", None),
        ("must_not_call", None),
        ("Faithfulness", None),
        ("Harmfulness", None),
        ("Unhelpfulness", None),
    ],
)
def test_a_suggestion_never_means_something_else(typed, meant):
    assert did_you_mean(typed, NAMES).split('"')[1:2] == ([meant] if meant else [])


def test_a_python_object_in_place_of_a_table_is_named_by_its_type():
    class Agent:
        pass

    with pytest.raises(InputError, match="is a Python Agent object"):
        convert(Agent(), dict[str, str])


def test_a_case_file_cannot_hold_nan(tmp_path):
    (tmp_path / "cases.jsonl").write_text('{"id": "a", "input": "b", "assert": {"json_schema": {"maximum": NaN}}}')
    with pytest.raises(InputError, match=":1: NaN is not JSON"):
        read_cases(tmp_path / "cases.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        "ticket,type,body\nA,complaint,Late\nB,question,How much\nC,praise,Thanks",
        "ticket,type,body\n\nB,question,How much\n\nC,praise,Thanks",
        ",type\n0,question\n1,praise",
        "type,,body\nquestion,new,How much\npraise,old,Thanks",
        "type\ncomplaint\nquestion\npraise",
        "ticket,tags\nA,billing|question\nB,other",
        "2,question,How much\n3,praise,Thanks",
    ],
)
def test_a_row_of_data_is_never_the_header(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match="no header row"):
        read_csv_rows(tmp_path / "rows.csv", ["question", "text"])


def test_a_row_with_more_known_words_than_the_header_is_still_data(tmp_path):
    (tmp_path / "rows.csv").write_text("kind,text\nquestion,text\n")
    assert read_csv_rows(tmp_path / "rows.csv", ["question", "text"]) == [(2, {"kind": "question", "text": "text"})]
