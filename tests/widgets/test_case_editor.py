import json

import pytest

from evalkit.authoring.editor import CaseEditor, FindPicker
from evalkit.authoring.workbench import Authoring
from evalkit.discover.finds import Find
from evalkit.pipeline.gate import gate
from evalkit.records.trace import Message, ToolCall, Trace
from evalkit.store.cases import read_cases
from evalkit.store.documents import write_lines
from tests.fakes.widgets import click_and_wait, text_of, wait_until

HELLO = {"id": "hello", "input": "Hi", "assert": {"must_match": "Hello"}}
AGENT = '[agent]\npython = "agent.py:answer"\n'


def type_in(editor, **values):
    for name, value in values.items():
        (editor.fields.turns[0].inputs if name == "input" else editor.fields.inputs)[name].value = value


def choose(editor, case_id):
    editor.browser["case"].value = next(draft for draft in editor.book.drafts if draft.id == case_id)


@pytest.fixture
def editor(support):
    return CaseEditor(Authoring(support))


def test_browsing_every_case_changes_nothing(editor):
    for draft in editor.book.drafts:
        choose(editor, draft.id)
        assert editor.fields.turns[0].inputs["input"].value == (draft.saved.inputs or [""])[0]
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
    type_in(editor, weight="3")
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
    assert editor.fields.turns[0].inputs["input"].value.startswith("The lamp")
    assert (editor.book.diff(), editor.book.problems()) == ([], {})


def test_a_suite_can_start_with_no_case_file(tmp_path):
    (tmp_path / "evalkit.toml").touch()
    editor = CaseEditor(Authoring(tmp_path))
    type_in(editor, input="Hi", must_match="Hello")
    editor.bar.save.click()
    assert [case.prompt for case in read_cases(tmp_path / "cases.jsonl")] == ["Hi"]


def test_unsaved_edits_outlive_the_kernel_even_if_they_are_invalid(editor, support):
    type_in(editor, must_match="(")
    choose(editor, "late-refund")
    editor.delete.click()
    editor.new.click()
    type_in(editor, id="hello", input="Hi", no_tools=True)
    path = support / "cases.jsonl"
    path.write_text(path.read_text().replace("flickers", "hums"))

    later = CaseEditor(Authoring(support, restore=True))
    assert (later.book.restored, later.fields.inputs["must_match"].value) == (3, "(")
    type_in(later, must_match="(a)")
    later.bar.save.click()
    first, *_, last = cases = read_cases(path)
    assert ("hums" in first.prompt, first.asserts.must_match, last.id) == (True, ["(a)"], "hello")
    assert "late-refund" not in [case.id for case in cases]
    assert Authoring(support, restore=True).book.restored == 0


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
    picker = FindPicker(editor)
    picker.bad.click()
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


REFUNDS = """
def answer(prompt, session):
    if "A-1" not in prompt:
        return {"output": "What is the order number?", "tool_calls": []}
    return {"output": "Refunded.", "tool_calls": [{"name": "refund"}], "state": {"refunds": ["A-1"]}}

def user(case, messages):
    return ["I want a refund.", "It is A-1.", None][len(messages) // 2]

def polite(trace):
    return "Please" in trace.output or "it was curt"
"""


@pytest.fixture
def shop(make_suite):
    folder = make_suite([], AGENT + '[user]\npython = "agent.py:user"\n', {"agent.py": REFUNDS})
    return CaseEditor(Authoring(folder))


def saved_lines(editor):
    editor.bar.save.click()
    return [json.loads(line) for line in editor.book.path.read_text().splitlines()]


def test_turns_are_added_moved_and_removed_with_their_own_checks(shop):
    fields = shop.fields
    for place, text in enumerate(["A-1", "Oops", "I want a refund."]):
        if place:
            fields.add_turn.click()
        fields.turns[place].inputs["input"].value = text
    fields.turns[2].checks.click()
    fields.turn_checks["must_match"].value = "order number"
    fields.turns[1].remove.click()
    fields.turns[1].up.click()
    type_in(shop, state='{"refunds": ["A-1"]}', history="user: Hi\nassistant: Hello", context='{"id": 7}')
    assert [row.checks.description for row in fields.turns[:2]] == ["Checks (1)", "Checks"]
    assert saved_lines(shop) == [
        {
            "id": "new-case",
            "turns": [{"input": "I want a refund.", "assert": {"must_match": ["order number"]}}, "A-1"],
            "history": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
            "context": {"id": 7},
            "assert": {"state": {"refunds": ["A-1"]}},
        }
    ]


def test_a_conversation_is_tried_before_it_has_a_check_and_each_miss_is_at_its_turn(shop):
    shop.open(shop.book.add({"turns": ["I want a refund.", "A-1"], "history": [{"role": "user", "content": "Hey"}]}))
    click_and_wait(shop.trial.draw)
    shop.fields.turns[0].checks.click()
    shop.fields.turn_checks["rest"].value = '{"assert": {"python": "agent.py:polite"}}'
    shown = text_of(shop.trial.results).partition("The trace")[2]
    parts = ["Hey", "User, turn 1", "order number?", "but it was curt", "User, turn 2", "Refunded."]
    places = [shown.rindex(part) for part in parts]
    assert places == sorted(places)


def test_a_simulated_user_needs_no_prompt(shop):
    type_in(shop, user="You want a refund.", max_turns="4", must_call="refund")
    click_and_wait(shop.trial.draw)
    assert "This trace passes the case" in text_of(shop.trial.results)
    assert "User, turn 2It is A-1." in text_of(shop.trial.results)
    assert saved_lines(shop)[0].keys() == {"id", "user", "max_turns", "assert"}


def test_a_production_conversation_becomes_a_case_with_all_its_user_turns(shop):
    said = ["I want a refund.", "Which order?", "A-1", " "]
    events = [Message(role=["user", "assistant"][place % 2], content=text) for place, text in enumerate(said)]
    write_lines(shop.authoring.folder / ".evalkit/discover/finds.jsonl", [Find(trace=Trace(events=events))])
    picker = FindPicker(shop)
    shop.read_traces()
    picker.bad.click()
    assert "This trace fails the case" in text_of(shop.trial.results)
    [line] = saved_lines(shop)
    assert line["turns"] == ["I want a refund.", {"input": "A-1", "assert": {"must_match": ["\\S"]}}]
    click_and_wait(shop.trial.draw)
    assert "This trace passes the case" in text_of(shop.trial.results)


def test_try_it_runs_the_agent_and_the_check_as_they_are_now(make_suite):
    case = {"id": "a", "input": "Hi", "assert": {"python": "check.py:ok"}}
    files = {
        "agent.py": "def answer(prompt):\n    import words\n    return words.REPLY",
        "words.py": "REPLY = 'Hello'",
        "check.py": "def ok(trace): return trace.output == 'Hello'",
    }
    editor = CaseEditor(Authoring(folder := make_suite([case], AGENT, files)))
    click_and_wait(editor.trial.draw)
    assert "This trace passes" in text_of(editor.trial.results)
    (folder / "words.py").write_text("REPLY = 'Go away'")
    click_and_wait(editor.trial.draw)
    assert "This trace fails" in text_of(editor.trial.results)
    (folder / "check.py").write_text("def ok(trace): return True")
    editor.refresh()
    assert "This trace passes" in text_of(editor.trial.results)


def test_the_traces_of_an_old_prompt_are_not_taken_for_the_new_ones(editor, support):
    gate(support)
    type_in(editor, input="Something else")
    editor.bar.save.click()
    assert "No trace has this prompt" in text_of(CaseEditor(Authoring(support)).trial.results)


def test_the_tools_of_cases_that_are_gone_are_not_to_be_covered(support):
    assert "lookup_order" in Authoring(support).tools
    (support / "cases.jsonl").write_text(json.dumps(HELLO))
    assert Authoring(support).tools == set()


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ({"forbidden_tools": "wipe cancel_order"}, "is not one tool"),
        ({"expected_trajectory": "issue_refund amount = 25"}, "is not one tool"),
        ({"judges": "Helpfullness"}, 'did you mean "Helpfulness"'),
        ({"forbidden_tools": "lookup_order"}, "both expected and forbidden"),
        ({"must_call": "pay", "must_not_call": "pay"}, "both needed and forbidden"),
        ({"rest": '{"assert": {"python": "nowhere.py:ok"}}'}, "names no file"),
    ],
)
def test_a_case_that_cannot_work_is_not_called_valid_or_saved(editor, typed, problem):
    type_in(editor, **typed)
    editor.bar.save.click()
    assert problem in text_of(editor.state)
    assert problem in text_of(editor.bar.notice.widget)


def test_a_blank_case_does_not_stop_a_save(shop):
    shop.open(shop.book.add(HELLO))
    shop.new.click()
    assert [line["id"] for line in saved_lines(shop)] == ["hello"]


def test_a_broken_case_file_is_named_never_written_over_and_read_once_it_is_fixed(make_suite):
    path = make_suite([], files={"cases.jsonl": "{"}) / "cases.jsonl"
    editor = CaseEditor(Authoring(path.parent))
    type_in(editor, input="Bye", no_tools=True)
    editor.bar.save.click()
    assert ("cases.jsonl:1" in text_of(editor.files.widget), path.read_text()) == (True, "{")
    path.write_text(json.dumps(HELLO))
    editor.read_cases()
    assert ([line["input"] for line in saved_lines(editor)], text_of(editor.files.widget)) == (["Hi", "Bye"], "")


def test_a_draw_that_was_paid_for_outlives_the_kernel(shop):
    type_in(shop, input="Refund A-1", must_call="refund")
    click_and_wait(shop.trial.draw)
    later = CaseEditor(Authoring(shop.authoring.folder, restore=True))
    assert later.authoring.samples(later.draft) == shop.authoring.samples(shop.draft)
    assert "This trace passes the case" in text_of(later.trial.results)


def test_a_state_check_added_to_a_turn_asks_for_a_new_draw_and_leaves_the_other_rows(shop):
    shop.open(shop.book.add({"turns": ["A-1", "A-1 again"], "assert": {"must_call": ["refund"]}}))
    click_and_wait(shop.trial.draw)
    shop.fields.turns[0].checks.click()
    shop.fields.turn_checks["state"].value = '{"refunds": ["A-1"]}'
    shown = text_of(shop.trial.results)
    assert ("run the agent again" in shown, "✓ pass must_call" in shown) == (True, True)
    click_and_wait(shop.trial.draw)
    assert "This trace passes the case" in text_of(shop.trial.results)


@pytest.mark.parametrize(
    "keys",
    [
        {"turns": ["Hi", "A-1"], "expected_trajectory": ["refund"]},
        {"turns": ["Hi", {"input": "A-1", "assert": {"must_call": ["refund"]}}]},
        {"input": "Hi", "forbidden_tools": ["refund"]},
        {"input": "Hi", "expected_trajectory": []},
    ],
)
def test_no_suggestion_contradicts_the_checks_that_the_case_has(shop, keys):
    shop.authoring.use(traces=[], finds=None, tools=["refund"])
    shop.open(shop.book.add(keys))
    click_and_wait(shop.trial.draw)
    offered = shop.authoring.suggestions(shop.draft, shop.authoring.samples(shop.draft)[0], is_good=False)
    assert [list(each.keys["assert"]) for each in offered] == [["must_not_match"]]
