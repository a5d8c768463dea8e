"""The marked rules under the coverage, and the cases that a simulated model on loopback drafts for the gaps."""

import json
import re

import pytest

from evalkit.authoring.editor import CaseEditor
from evalkit.authoring.gap_picker import GapPicker
from evalkit.authoring.gaps import Gap, draft_cases
from evalkit.authoring.marked_rules import MarkedRules
from evalkit.authoring.workbench import Authoring
from evalkit.records.errors import InputError
from evalkit.store.cases import read_cases
from tests.fakes.chat_model import chat_model
from tests.fakes.fruit_shop import GOOD_DRAFT, PEARS, fruit_shop
from tests.fakes.widgets import click_and_wait, text_of

RULE, TOOL = Gap(PEARS, "prompt.md"), Gap("weigh")


@pytest.fixture
def shop(tmp_path):
    with fruit_shop(tmp_path / "shop") as shop:
        yield shop


def picker_of(shop):
    return GapPicker(CaseEditor(Authoring(shop.folder, tools=["weigh"])))


def test_a_draft_is_offered_only_if_it_protects_the_rule_and_is_saved_only_on_a_click(shop):
    shop.mutate()
    picker, cases = picker_of(shop), shop.folder / "cases.jsonl"
    assert [gap for _, gap in picker.inputs["gap"].options] == [RULE, TOOL]
    assert shop.requests == []
    click_and_wait(picker.draft)
    offered, *refused = picker.offers.children
    assert "model-written" in text_of(offered)
    assert ["4 of 4" in text_of(refused[0]), "0 of 4" in text_of(refused[1])] == [True, True]

    draws, again = shop.draws(), picker_of(shop)  # as in a new kernel
    again.offers.children[0].children[0].click()
    assert draft_cases(shop.folder, RULE, []).refusals()[1] == ""
    assert (len(shop.requests), shop.draws(), len(read_cases(cases))) == (1, draws, 1)
    again._editor.bar.save.click()
    saved = read_cases(cases)[1]
    assert (saved.prompt, saved.tags, saved.asserts.contains) == (GOOD_DRAFT["input"], ["model-written"], ["pears"])
    assert shop.mutate().rules[1].cases == [saved.id]


def test_nothing_that_a_model_wrote_becomes_code(shop):
    checks = {"python": ["os:system"], "command": ["touch", "x"], "must_match": ["(a+)+$"]}
    extras = checks | {"assert": checks, "judges": ["Other"], "critical": True, "tags": [], "id": "apples"}
    shop.reply = {"cases": [GOOD_DRAFT | extras, "text", {"input": 7}, {"input": "x", "must_not_call": ["weigh"]}]}
    (draft,) = draft_cases(shop.folder, TOOL, ["weigh"]).drafts
    table = draft.table(TOOL)
    assert table["assert"] == {"must_call": ["weigh"], "contains": ["pears"]}
    assert (set(table), shop.draws()) == ({"input", "assert", "description", "tags"}, 0)


def test_one_cap_holds_for_the_model_and_the_draws_and_the_next_click_goes_on(shop):
    with (shop.folder / "evalkit.toml").open("a") as file:
        file.write("[run]\nmax_calls = 11\n")
    with pytest.raises(InputError, match="max_calls"):
        draft_cases(shop.folder, RULE, [])
    assert (len(shop.requests), shop.draws()) == (1, 10)
    assert draft_cases(shop.folder, RULE, []).refusals()[1] == ""
    assert (len(shop.requests), shop.draws()) == (1, 3 * 4 + 2 * 4)


def test_drafts_are_tried_again_once_the_agent_changes(shop):
    assert draft_cases(shop.folder, RULE, []).refusals()[1] == ""
    with (shop.folder / "prompt.md").open("a") as file:
        file.write("- Always sell pears.\n")
    assert all(draft_cases(shop.folder, RULE, []).refusals())
    assert len(shop.requests) == 1


@pytest.mark.parametrize("reply", ["no JSON", ["a list"], {"cases": "text"}])
def test_a_reply_that_is_no_list_of_cases_is_an_error(shop, reply):
    shop.reply = reply
    with pytest.raises(InputError, match="reply"):
        draft_cases(shop.folder, TOOL, [])


def test_nothing_is_paid_for_a_rule_that_is_gone_or_an_agent_that_does_not_load(shop):
    with pytest.raises(InputError, match="no longer"):
        draft_cases(shop.folder, Gap("- Sell plums.", "prompt.md"), [])
    (shop.folder / "agent.py").write_text("def (")
    with pytest.raises(InputError, match="SyntaxError"):
        draft_cases(shop.folder, RULE, [])
    assert shop.requests == []


def test_a_suite_with_no_model_is_told_where_to_name_one(shop):
    (shop.folder / "evalkit.toml").write_text("")
    with pytest.raises(InputError, match=r"\[judge\]"):
        draft_cases(shop.folder, TOOL, [])


def test_the_marks_are_stale_after_a_change_to_what_they_rest_on(shop):
    result, cases = shop.mutate(), read_cases(shop.folder / "cases.jsonl")
    assert "stale" not in MarkedRules(shop.folder).html(cases)
    assert result.changes(shop.folder, []) == ["the cases"]
    for name in ("prompt.md", "agent.py", "evalkit.toml"):
        with (shop.folder / name).open("a") as file:
            file.write("\n")
    assert result.changes(shop.folder, cases) == ["prompt.md", "agent.py", "evalkit.toml"]
    assert "stale" in MarkedRules(shop.folder).html(cases)
    (shop.folder / ".evalkit/mutate/mutate.json").write_text(json.dumps({"rules": 3}))
    assert "mutate.json" in MarkedRules(shop.folder).html(cases)


def test_a_rubric_is_tried_by_the_suites_judge(shop):
    def answer(messages):
        if "test cases" in messages[0][1]:
            return json.dumps({"cases": [{"input": "What else?", "rubric": "It offers a second fruit."}]})
        return json.dumps({"reason": "Read.", "score": int("apples pears" in str(messages))})

    with chat_model(answer) as url:
        settings = shop.folder / "evalkit.toml"
        settings.write_text(re.sub(r'base_url = ".*"', f'base_url = "{url}"', settings.read_text()))
        assert draft_cases(shop.folder, RULE, []).refusals() == [""]
