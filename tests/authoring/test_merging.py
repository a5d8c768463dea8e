"""The form and an editor change one case file at the same time."""

import json

import pytest

from evalkit.authoring.drafts import CaseBook
from evalkit.authoring.form import form_of
from evalkit.records.errors import InputError

OTHER = {"id": "other", "input": "Bye", "expected_trajectory": []}
BASE = {"id": "a", "turns": ["Hi", "A-1"], "assert": {"must_match": ["x"]}}
RULES = [{"tool": "pay", "param": name, "equals": 1} for name in ("sum", "to")]
CHECKED = {"input": "Hi", "forbidden_tools": ["pay"]}


def write(path, case):
    path.write_text("".join(json.dumps(each) + "\n" for each in (case, OTHER) if each))


def saved(book):
    book.save()
    return [line for line in map(json.loads, book.path.read_text().splitlines()) if line != OTHER]


@pytest.fixture
def both_edit(tmp_path):
    """Each side gives the keys that it changes, or None to delete the case."""

    def edit(mine, theirs):
        write(path := tmp_path / "cases.jsonl", BASE)
        book = CaseBook(path, lambda _: (), restore=False)
        book.drafts[0].is_deleted = mine is None
        book.drafts[0].edit(**form_of(BASE | (mine or {})))
        write(path, theirs and BASE | theirs)
        book.reload()
        return book

    return edit


@pytest.mark.parametrize(
    ("mine", "theirs", "merged"),
    [
        ({"limits": {"steps": 5}}, {"assert": {"must_match": ["x"], "equals": "y"}}, None),
        ({"assertions": RULES[:1]}, {"assertions": RULES[1:]}, {"assertions": RULES}),
        ({"limits": {"steps": 5}}, {"limits": {"tokens": 9}}, {"limits": {"steps": 5, "tokens": 9}}),
        ({"context": {"a": None}}, {"context": {"b": 1}}, {"context": {"a": None, "b": 1}}),
        ({"weight": 2.0}, {"id": "renamed"}, None),
        ({"id": "renamed"}, {"weight": 2.0}, None),
        ({"turns": [CHECKED, "A-1"]}, {"turns": ["Hi", "A-2"]}, {"turns": [CHECKED, "A-2"]}),
    ],
)
def test_changes_to_different_keys_are_both_kept(both_edit, mine, theirs, merged):
    assert saved(both_edit(mine, theirs)) == [BASE | (merged or mine | theirs)]


@pytest.mark.parametrize("side", ["mine", "theirs"])
@pytest.mark.parametrize(
    ("mine", "theirs", "key"),
    [
        ({"weight": 2.0}, {"weight": 3.0}, "weight"),
        ({"assert": {"must_match": ["y"]}}, {"assert": {"must_match": ["z"]}}, "assert.must_match"),
        ({"expected_trajectory": ["find"]}, {"expected_trajectory": ["pay"]}, "expected_trajectory"),
        ({"turns": [CHECKED, "A-1"]}, {"turns": ["A-1", "Hi"]}, "turns"),
        ({"weight": 2.0}, None, ""),
        (None, {"weight": 2.0}, ""),
    ],
)
def test_a_conflict_is_named_and_stops_the_save_until_a_side_is_chosen(both_edit, mine, theirs, key, side):
    book = both_edit(mine, theirs)
    [draft] = book.problems()
    assert [conflict.key for conflict in draft.conflicts] == [key]
    with pytest.raises(InputError):
        book.save()
    draft.settle(side)
    winner = mine if side == "mine" else theirs
    assert saved(book) == ([BASE | winner] if winner else [])


def test_a_half_typed_field_is_kept_and_merged_once_it_can_be_read(both_edit):
    book = both_edit({}, {"weight": 2.0})
    book.drafts[0].edit(rest='{"limits": ')
    write(book.path, BASE | {"min_spans": 3})
    book.reload()
    assert book.drafts[0].form["rest"] == '{"limits": '
    book.drafts[0].edit(rest='{"limits": {"steps": 5}}')
    assert saved(book) == [BASE | {"min_spans": 3, "limits": {"steps": 5}}]


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("base", "one", "other", "merged"),
    [
        ("Hi", ["Hi", "Thanks"], "Hello", ["Hello", "Thanks"]),
        ({"a": 1}, [{"input": {"a": 1}}, "Thanks"], {"a": 2}, [{"input": {"a": 2}}, "Thanks"]),
        (["Hi", "A-1"], ["Hi", "A-1", "Thanks"], ["Hi", "A-2"], ["Hi", "A-2", "Thanks"]),
        ("Hi", ["Wait", "Hi"], "Hello", None),
        ("Hi", ["Hi", "Thanks"], ["Hi", "Bye"], None),
        (["Hi", "A-1"], "Hi", ["Hi", "A-2"], None),
    ],
)
def test_input_and_turns_merge_as_one_thing(tmp_path, base, one, other, merged, is_swapped):
    def case(said):
        return {"id": "a", "turns" if isinstance(said, list) else "input": said, "expected_trajectory": []}

    mine, theirs = (other, one) if is_swapped else (one, other)
    write(path := tmp_path / "cases.jsonl", case(base))
    book = CaseBook(path, lambda _: (), restore=False)
    book.drafts[0].edit(**form_of(case(mine)))
    write(path, case(theirs))
    book.reload()
    assert book.drafts[0].conflicts == ([] if merged else [("turns", mine, theirs)])
    book.drafts[0].settle("mine")
    assert saved(book) == [case(merged or mine)]
