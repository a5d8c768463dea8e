import json

import pytest

from evalkit.authoring.editor import CaseEditor, FindPicker
from evalkit.authoring.workbench import Authoring
from evalkit.discover.finds import Find
from evalkit.records.trace import ToolCall, Trace
from evalkit.store.cases import read_cases
from evalkit.store.documents import write_lines
from evalkit.widgets.author_page import AuthorPage
from tests.fakes.widgets import click_and_wait, text_of, wait_until

HELLO = {"id": "hello", "input": "Hi", "assert": {"must_match": "Hello"}}
AGENT = '[agent]\npython = "agent.py:answer"\n'


def type_in(editor, **values):
    for name, value in values.items():
        editor.fields.inputs[name].value = value


def choose(editor, case_id):
    editor.browser["case"].value = next(draft for draft in editor.book.drafts if draft.id == case_id)


@pytest.fixture
def editor(support):
    return CaseEditor(Authoring(support))


def test_browsing_every_case_changes_nothing(editor):
    for draft in editor.book.drafts:
        choose(editor, draft.id)
        assert editor.fields.inputs["input"].value == draft.saved.prompt
    editor.bar.save.click()
    assert text_of(editor.bar.notice.widget) == "✓ Nothing to save."


def test_add_edit_and_delete_touch_only_their_own_lines(editor, support):
    before = (support / "cases.jsonl").read_text().splitlines()
    type_in(editor, tags="refund, lamp")
    choose(editor, "late-refund")
    editor.delete.click()
    editor.new.click()
    type_in(editor, id="thanks", input="Thank you!", no_tools=True)
    editor.bar.save.click()
    assert (support / "cases.jsonl").read_text().splitlines() == [
        before[0].replace('["refund"]', '["refund", "lamp"]'),
        *before[2:],
        '{"id": "thanks", "input": "Thank you!", "expected_trajectory": []}',
    ]


def test_an_invalid_case_says_so_at_once_stops_the_save_and_keeps_its_text(editor, support):
    before = (support / "cases.jsonl").read_bytes()
    type_in(editor, must_match="(refund")
    assert "the regex '(refund' is not valid" in text_of(editor.state)
    choose(editor, "late-refund")
    type_in(editor, id="track-order")
    assert "another case has this id" in text_of(editor.state)
    editor.bar.save.click()
    assert '✕ case "simple-refund": the regex' in text_of(editor.bar.notice.widget)
    assert (support / "cases.jsonl").read_bytes() == before
    choose(editor, "simple-refund")
    assert editor.fields.inputs["must_match"].value == "(refund"


def test_a_file_changed_meanwhile_is_refused_and_reload_keeps_both_edits(editor, support):
    path = support / "cases.jsonl"
    type_in(editor, weight=3.0)
    theirs = path.read_text().replace("flickers", "hums")
    path.write_text(theirs)
    editor.bar.save.click()
    assert "changed on disk" in text_of(editor.bar.notice.widget)
    assert path.read_text() == theirs
    editor.bar.reload.click()
    editor.bar.save.click()
    first = read_cases(path)[0]
    assert ("hums" in first.prompt, first.weight) == (True, 3)


def test_undo_restores_a_saved_case_and_drops_a_new_one(editor):
    type_in(editor, input="")
    editor.undo.click()
    editor.copy.click()
    assert editor.draft.id == "simple-refund-2"
    editor.undo.click()
    assert editor.fields.inputs["input"].value.startswith("The lamp")
    assert (editor.book.diff(), editor.book.problems()) == ([], {})


def test_a_suite_can_start_with_no_case_file(tmp_path):
    (tmp_path / "evalkit.toml").touch()
    editor = CaseEditor(Authoring(tmp_path))
    type_in(editor, input="Hi", must_match="Hello")
    editor.bar.save.click()
    assert [case.prompt for case in read_cases(tmp_path / "cases.jsonl")] == ["Hi"]


def test_running_the_notebook_again_keeps_unsaved_edits(support):
    AuthorPage(support).authoring.book.add(HELLO).edit(must_match="(")
    draft = AuthorPage(support).authoring.book.drafts[-1]
    assert (draft.id, draft.form["must_match"]) == ("hello", "(")


def test_search_finds_ids_prompts_and_tags(editor):
    editor.browser["search"].value = "HAND-over"
    assert [label for label, _ in editor.browser["case"].options] == [
        "wants-a-person",
        "disputed-charge",
        "simple-refund",
    ]


def test_each_check_is_tried_on_a_recorded_trace_as_it_is_typed(editor):
    assert "This trace passes the code checks" in text_of(editor.trial.results)
    type_in(editor, must_not_call="check_policy")
    shown = text_of(editor.trial.results)
    assert "✓ pass expected_trajectory" in shown
    assert "✕ fail must_not_call: no call of check_policy, but it called lookup_order, check_policy" in shown


def test_judges_are_asked_only_on_request(editor):
    assert "not asked" in text_of(editor.trial.results)
    click_and_wait(editor.trial.judge)
    assert "✓ pass GoalSuccessRate: a score of at least 0.5; it gave 0." in text_of(editor.trial.results)


def test_a_prompt_alone_becomes_a_case_through_the_agent_and_suggested_checks(editor):
    editor.new.click()
    type_in(editor, input="Where is order A-4472?")
    click_and_wait(editor.trial.draw)
    editor.trial.good.click()
    editor.trial.suggestions.children[-1].children[0].click()
    assert editor.fields.inputs["assertions"].value == 'lookup_order order_id = "A-4472"'
    assert "This trace passes the case" in text_of(editor.trial.results)
    editor.trial.bad.click()
    editor.trial.suggestions.children[0].children[0].click()
    assert "This trace fails the case" in text_of(editor.trial.results)


def test_typing_goes_on_while_a_slow_agent_answers(make_suite, tmp_path):
    go = tmp_path / "go"
    agent = f"""
import os, time
def answer(prompt):
    while not os.path.exists({str(go)!r}):
        time.sleep(0.01)
    return "Hello"
"""
    editor = CaseEditor(Authoring(make_suite([HELLO], AGENT, {"agent.py": agent})))
    editor.trial.draw.click()
    type_in(editor, must_match="Goodbye")
    assert editor.trial.draw.disabled
    go.touch()
    wait_until(lambda: not editor.trial.draw.disabled)
    assert 'text matching /Goodbye/, but the answer was "Hello"' in text_of(editor.trial.results)


def test_a_broken_agent_is_reported_beside_the_button(make_suite):
    editor = CaseEditor(Authoring(make_suite([HELLO], AGENT, {"agent.py": "import nothing_here"})))
    click_and_wait(editor.trial.draw)
    assert "cannot be imported" in text_of(editor.trial.notice.widget)


def test_a_secret_in_the_answer_is_checked_but_not_shown(make_suite, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "swordfish-1234")
    case = {"id": "leak", "input": "Hi", "assert": {"must_not_match": "sword"}}
    editor = CaseEditor(Authoring(make_suite([case], AGENT, {"agent.py": "def answer(p): return 'swordfish-1234'"})))
    click_and_wait(editor.trial.draw)
    assert "This trace fails the case" in text_of(editor.trial.results)
    assert "swordfish" not in text_of(editor.widget)


def test_one_click_makes_a_find_a_weighted_case_that_it_fails(support):
    looping = Trace(prompt="Where is my parcel?", output="Hm.", tool_calls=[ToolCall(name="track", arguments={})] * 3)
    write_lines(support / ".evalkit/discover/finds.jsonl", [Find(trace=looping, similar=14, weight=3)])
    authoring = Authoring(support)
    editor = CaseEditor(authoring)
    picker = FindPicker(authoring, editor)
    picker.bad.click()
    assert "This trace fails the case" in text_of(editor.trial.results)
    assert picker.inputs["find"].label == "✓ Where is my parcel?"
    editor.bar.save.click()
    assert json.loads((support / "cases.jsonl").read_text().splitlines()[-1]) == {
        "id": "where-is-my-parcel",
        "input": "Where is my parcel?",
        "assert": {"call_counts": {"track": {"max": 2}}},
        "tags": ["golden"],
        "weight": 3,
    }


def test_recorded_traces_go_to_their_case_or_else_to_the_finds(make_suite):
    lines = [{"case_id": "hello", "output": "Hello"}, *[{"prompt": "Bye", "output": "Later"}] * 2]
    folder = make_suite([HELLO], files={"seen.jsonl": "\n".join(map(json.dumps, lines))})
    authoring = Authoring(folder, traces=[folder / "seen.jsonl"])
    assert [sample.origin for sample in authoring.samples(authoring.book.drafts[0])] == ["seen.jsonl, draw 0"]
    assert [find.trace.prompt for find in authoring.finds] == ["Bye"]
