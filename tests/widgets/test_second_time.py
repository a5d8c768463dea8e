"""The authoring and noise notebooks in a real JupyterLab, when a person reloads, restarts, repeats and edits files."""

import json
import re
import shutil
import sys
import threading

import pytest
from playwright.sync_api import expect

from evalkit.discover.finds import Find
from evalkit.noise.labels import read_labels
from evalkit.records.trace import Trace
from evalkit.store.documents import write_lines
from evalkit.store.files import packaged
from tests.fakes.judge_server import JudgeServer
from tests.fakes.jupyter_lab import (
    button,
    cell_count,
    end_kernel,
    field,
    reload_page,
    restart_kernel,
    run_all_again,
    run_cell,
    switch_tab_and_back,
    tab_to,
)
from tests.fakes.loopback import serving
from tests.fakes.widgets import wait_until

AGENT = """
import uuid
from pathlib import Path

def answer(prompt, session):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    return f"Refunded, ticket {uuid.uuid4()}." if "A-1" in prompt else "What is the order number?"
"""
PYTHON = '[agent]\npython = "agent.py:answer"\n'
PRICES = {"input_usd_per_million": 100, "output_usd_per_million": 500}
CASES = [
    {"id": "refund", "input": "Refund A-1", "judges": ["Helpfulness"]},
    {"id": "again", "turns": ["Hi", "A-1"], "history": [{"role": "user", "content": "Hey"}], "judges": ["Helpfulness"]},
]


@pytest.fixture
def judge():
    with JudgeServer() as server:
        yield server


@pytest.fixture
def suite(lab, page, judge, request):
    folder = lab.root / request.node.name[:30]
    shutil.copytree(packaged("notebooks"), folder)
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in CASES))
    (folder / "agent.py").write_text(AGENT)
    (folder / "evalkit.toml").write_text(PYTHON + judge.toml(**PRICES))
    yield folder
    assert page.outside_requests == []
    end_kernel(page)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def saved_cases(page, suite):
    button(page, "Save").click()
    expect(page.get_by_text("Saved cases.jsonl.")).to_be_visible()
    return [json.loads(line) for line in (suite / "cases.jsonl").read_text().splitlines()]


def test_a_conversation_written_by_keyboard_survives_all_that_a_person_does(lab, suite, page):
    write_lines(suite / ".evalkit/discover/finds.jsonl", [Find(trace=Trace(prompt="Anyone there?", output=""))])
    lab.run_all(page, suite / "author_cases.ipynb")
    cells, keys = cell_count(page), page.keyboard
    field(page, "Search").focus()
    keys.press("Tab")
    keys.press("ArrowDown")
    expect(field(page, "Id")).to_have_value("again")
    keys.press("x")
    keys.press("ArrowUp")
    expect(field(page, "Id")).to_have_value("refund")
    assert cell_count(page) == cells

    tab_to(page, button(page, "Add a turn"))
    keys.press("Enter")
    expect(field(page, "Turn 2")).to_be_focused()
    keys.type("I want a refund.")
    tab_to(page, page.get_by_title("Move turn 2 up"))
    keys.press("Enter")
    expect(field(page, "Turn 1")).to_have_value("I want a refund.")
    field(page, "Turn 1").focus()
    tab_to(page, page.get_by_title("The checks on turn 1 alone"))
    keys.press("Enter")
    tab_to(page, page.locator(".ek-turn-checks").get_by_role("tab", name="Tools"))
    keys.press("ArrowRight")
    keys.press("Enter")
    tab_to(page, field(page, "Contains, one text a line"))
    keys.type("your name")

    button(page, "Run the agent").dblclick()
    expect(page.locator(".ek-missing.ek-reason")).to_contain_text('"your name" in turn 1')
    expect(button(page, "Run the agent")).to_be_enabled()
    assert (suite / "calls").read_text() == ".."

    run_cell(page, "open")
    button(page, "Bad trace: make a case it fails").dblclick()
    expect(field(page, "Id")).to_have_value("anyone-there")
    switch_tab_and_back(page)
    reload_page(page)
    field(page, "Description").fill("After a reload")
    expect(page.locator(".ek-diff")).to_contain_text("After a reload")

    edit(suite / "cases.jsonl", '"input": "Refund A-1"', '"input": "Refund A-1", "weight": 2')
    expect(page.get_by_text("cases.jsonl changed on disk")).to_be_visible()
    restart_kernel(page)
    expect(page.locator(".ek-panel").first).to_have_class(re.compile("disconnected|unanswered"))
    run_all_again(page)
    expect(field(page, "Turn 1")).to_have_value("I want a refund.")
    field(page, "Description").fill("Mine")
    expect(page.locator(".ek-diff")).to_contain_text("Mine")
    edit(suite / "cases.jsonl", '"weight": 2', '"weight": 2, "description": "Theirs"')
    expect(page.get_by_role("alert").filter(has_text="both changed description")).to_be_visible()
    button(page, "Take the file's").click()
    expect(field(page, "Description")).to_have_value("Theirs")

    field(page, "Id").press_sequentially("asks-first-")
    first, second, found = saved_cases(page, suite)
    turns = [{"input": "I want a refund.", "assert": {"contains": ["your name"]}}, "Refund A-1"]
    assert (first["id"], first["turns"], first["weight"]) == ("asks-first-refund", turns, 2)
    assert (second, found["description"], (suite / "calls").read_text()) == (CASES[1], "After a reload", "..")


def test_command_http_and_deployed_agents_and_a_model_judge_are_tried(lab, suite, page, judge):
    def program(code):
        return json.dumps([sys.executable, "-c", code])

    def respond(request):
        return 200, "Deployed" if (suite / "deployed").exists() else "Served", {}

    lab.run_all(page, suite / "author_cases.ipynb")
    answer = page.locator(".ek-answer")
    with serving(respond) as url:
        deploy, teardown = program("open('deployed', 'w')"), program("import os; os.remove('deployed')")
        for said, table in {
            "Commanded": "command = " + program("print('Commanded')"),
            "Served": f'http = "{url}"',
            "Deployed": f'http = "{url}"\ndeploy = {deploy}\nteardown = {teardown}',
        }.items():
            (suite / "evalkit.toml").write_text(f"[agent]\n{table}\n{judge.toml(**PRICES)}")
            button(page, "Run the agent").click()
            expect(answer).to_contain_text(said)
            expect(page.locator("button[aria-busy]")).to_have_count(0)
    button(page, "Ask the judges").dblclick()
    expect(page.locator(".ek-tried", has_text="Helpfulness")).to_contain_text("it gave 1")
    assert (len(judge.requests), (suite / "deployed").exists()) == (1, False)

    (suite / "rubrics").mkdir()
    (suite / "rubrics/Helpfulness.md").write_text("Be strict.")
    expect(page.locator(".ek-tried", has_text="Helpfulness")).to_contain_text("not asked")


def test_a_study_is_paid_for_once_and_its_labels_and_charts_survive(lab, suite, page, judge):
    edit(suite / "judge_noise.ipynb", "measure = None", "measure = True")
    lab.run_all(page, suite / "judge_noise.ipynb")
    labeller, summary = page.locator(".ek-panel", has_text="Label traces"), page.locator(".ek-panel").first
    expect(summary).to_contain_text("This is not your judge")
    field(page, "Repeats").fill("2")
    expect(page.get_by_text("This makes 8 judge calls, and 4 draws of the agent")).to_be_visible()
    assert judge.requests == []
    button(page, "Measure the judge").dblclick()
    expect(page.get_by_text("The new study is on show.")).to_be_visible()
    expect(summary).to_contain_text("8 judge calls, 2,400 tokens in and 160 out, $0.32")

    button(page, "✓ Pass").dblclick()
    expect(labeller).to_contain_text("Trace 2 of 4; 1 labelled")
    run_cell(page, "open")
    button(page, "✓ Pass").focus()
    tab_to(page, page.get_by_placeholder("A note on why"))
    page.keyboard.type("x is wrong")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(labeller).to_contain_text("Trace 3 of 4; 2 labelled")
    expect(page.get_by_placeholder("A note on why")).to_have_value("")
    labels = read_labels(suite / "labels.jsonl")
    assert [(each.label, each.note) for each in labels] == [("pass", ""), ("fail", "x is wrong")]

    button(page, "Apply the proposed margins").click()
    expect(summary).to_contain_text(re.compile(r"([\d.]+) proposed, \1 set"))
    for disturb in (switch_tab_and_back, reload_page):
        expect(page.locator(".js-plotly-plot")).to_have_count(2)
        disturb(page)
        expect(labeller).to_contain_text("Trace 3 of 4; 2 labelled")
        expect(page.locator(".js-plotly-plot")).to_have_count(2)
        page.wait_for_function("[...document.querySelectorAll('.js-plotly-plot')].every(e => e.clientHeight > 100)")
    edit(suite / "labels.jsonl", '"fail"', '"pass"')
    expect(labeller).to_contain_text("2 of 2 labels")

    restart_kernel(page)
    run_all_again(page)
    expect(labeller).to_contain_text("2 labelled")
    assert len(judge.requests) == 8
    edit(suite / "evalkit.toml", 'model = "simulated"', 'model = "another"')
    expect(summary).to_contain_text("Helpfulness changed since this study")
    expect(button(page, "Apply the proposed margins")).to_be_hidden()

    before, go_on = (suite / ".evalkit/noise/noise.json").read_bytes(), threading.Event()
    judge.answer = lambda request: go_on.wait() and 1
    try:
        button(page, "Measure the judge").click()
        wait_until(lambda: page.evaluate("1") and len(judge.requests) > 8)
        page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
        expect(page.get_by_text("The last complete study is still on show.")).to_be_visible()
    finally:
        go_on.set()
    assert (suite / ".evalkit/noise/noise.json").read_bytes() == before
    field(page, "Repeats").fill("2")
    button(page, "Measure the judge").click()
    expect(summary).to_contain_text("another scored 6 fresh traces")
    expect(labeller).to_contain_text("2 of 2 labels")
