"""The gate and trends notebooks in a real JupyterLab, when a person reloads, restarts, repeats and edits files."""

import json
import shutil
import sys
import threading

import pytest
from playwright.sync_api import expect

from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.running.setup import RunOptions
from evalkit.store.documents import write_lines
from evalkit.store.files import packaged
from evalkit.trends.history import read_history
from tests.fakes.judge_server import JudgeServer
from tests.fakes.jupyter_lab import (
    button,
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

KEY = "sk-proj-" + "Zx81" * 10
AGENT = f"""
import sys
from pathlib import Path

def answer(prompt):
    from words import ANSWER
    print("calling with", {KEY[:9]!r} + {KEY[9:]!r}, file=sys.stderr)
    with Path(__file__).parents[1].joinpath(Path(__file__).parent.name + ".calls").open("a") as calls:
        calls.write(".")
    return ANSWER
"""
PYTHON = 'python = "agent.py:answer"'
RULES = '[run]\ndraws = 3\n[gate]\nratchet = "strict"\n[rules.Helpfulness]\nfloor = 0.5\n'
PRICES = {"input_usd_per_million": 100, "output_usd_per_million": 500}
CASES = [
    {"id": name, "input": f"Refund {name}", "assert": {"contains": "Refunded"}, "judges": ["Helpfulness"]}
    for name in ("first", "second")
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
    (folder / "words.py").write_text("ANSWER = 'Refunded'")
    (folder / "evalkit.toml").write_text(f"[agent]\n{PYTHON}\n{judge.toml(**PRICES)}{RULES}")
    yield folder
    assert page.outside_requests == []
    end_kernel(page)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def calls_of(suite):
    return len(path.read_text()) if (path := suite.with_suffix(".calls")).exists() else 0


def press(page, name="Run again"):
    """Press a button that runs the gate, twice as a hasty hand does, and wait until the run is on show."""
    before = page.evaluate("window.runs ??= 0")
    button(page, "Run again").or_(button(page, "Run the gate")).evaluate(
        """b => new MutationObserver((_, seen) => b.disabled || (window.runs++, seen.disconnect()))
            .observe(b, {attributeFilter: ['disabled']})"""
    )
    button(page, name).dblclick()
    page.wait_for_function(f"window.runs > {before}")


def test_the_verdict_follows_the_files_through_reloads_and_restarts(lab, suite, page):
    update_baseline(RunOptions(suite=suite), draws=3)
    paid = calls_of(suite)
    lab.run_all(page, suite / "gate.ipynb")
    status, warning = page.locator("header.ek-verdict h1"), page.locator(".ek-outdated")
    dimmed, banner = page.locator(".ek-stale header.ek-verdict"), page.locator(".ek-tuned")
    expect(warning).to_contain_text("holds no run")
    press(page, "Run the gate")
    expect(status).to_have_text("Pass")
    expect(page.locator(".ek-facts").first).to_be_attached()
    assert calls_of(suite) == paid + 6
    cost = json.loads((suite / ".evalkit/gate/verdict.json").read_text())["cost"]
    expect(page.locator(".ek-rates")).to_contain_text(f"6 agent and {cost['judge_calls']} judge calls")
    expect(page.get_by_text(f"{cost['judge_calls']} calls, ${cost['judge_usd']:.2f}")).to_be_visible()

    tab_to(page, field(page, "Floor").and_(page.locator("[type=text]")))
    page.keyboard.type("0,875")
    expect(page.locator(".ek-diff")).to_contain_text("floor = 0.875")
    run_cell(page, "page")
    reload_page(page)
    assert KEY not in (suite / "gate.ipynb").read_text()
    edit(suite / "evalkit.toml", "floor = 0.5", "floor = 0.6")
    expect(page.get_by_text("floor became 0.6 on disk")).to_be_visible()
    button(page, "Save").press("Enter")
    wait_until(lambda: "floor = 0.875" in (suite / "evalkit.toml").read_text())
    expect(warning).to_contain_text("Under today's, this run is: pass")

    edit(suite / "words.py", "Refunded", "Sorry")
    expect(warning).to_contain_text("words.py")
    expect(dimmed).to_be_visible()
    press(page)
    expect(status).to_have_text("Blocked")
    expect(banner).to_contain_text("Blocked")
    expect(warning.or_(dimmed)).to_have_count(0)
    page.get_by_role("searchbox", name="Search cases").fill("second")
    expect(page.locator(".ek-case:not([hidden])")).to_have_count(1)
    switch_tab_and_back(page)
    expect(page.locator(".ek-chart .gtitle").first).to_be_visible()

    edit(suite / "agent.py", "def answer", "def def answer")
    press(page)
    expect(status).to_have_text("Error")
    edit(suite / "gate.ipynb", "no_judges = False", "no_judges = True")
    restart_kernel(page)
    lab.run_all(page, suite / "gate.ipynb")
    expect(warning.first).to_contain_text("the one before it was kept")
    expect(warning.last).to_contain_text("no_judges")
    expect(page.locator(".ek-case")).to_have_count(2)
    assert calls_of(suite) == paid + 12

    edit(suite / "agent.py", "def def answer", "def answer")
    edit(suite / "words.py", "Sorry", "Refunded")
    gate(suite)
    expect(status).to_have_text("Pass")
    (suite / "cases.jsonl").write_text("{")
    expect(warning.first).to_contain_text("cases.jsonl:1")
    run_all_again(page)


def test_other_agents_run_and_a_stopped_run_is_finished_without_paying_twice(lab, suite, page):
    def program(code):
        return json.dumps([sys.executable, "-c", code])

    def respond(request):
        requests.append(request.json)
        if len(requests) == hold_at:
            released.wait()
        return 200, "Refunded, deployed" if deployed.exists() else "Refunded, served", {}

    def use(table):
        (suite / "evalkit.toml").write_text(settings.replace(PYTHON, table))

    requests, hold_at, released, deployed = [], 0, threading.Event(), suite.with_suffix(".deployed")
    edit(suite / "evalkit.toml", "[run]", "[run]\nconcurrency = 1")
    settings, cases = (suite / "evalkit.toml").read_text(), page.locator(".ek-cases")
    use("command = " + program("print('Refunded, commanded')"))
    lab.run_all(page, suite / "gate.ipynb")
    press(page, "Run the gate")
    expect(cases).to_contain_text("Refunded, commanded")
    with serving(respond) as url:
        deploy, teardown = program(f"open({str(deployed)!r}, 'w')"), program(f"import os; os.remove({str(deployed)!r})")
        use(f'http = "{url}"\ndeploy = {deploy}\nteardown = {teardown}')
        press(page)
        expect(cases).to_contain_text("Refunded, deployed")
        assert (len(requests), deployed.exists()) == (6, False)

        use(f'http = "{url}"')
        hold_at = 10
        button(page, "Run again").click()
        wait_until(lambda: len(requests) == hold_at)
        expect(page.locator(".ek-stale .ek-cases")).to_be_visible()
        expect(page.get_by_text("To stop, interrupt the kernel")).to_be_visible()
        field(page, "Floor").and_(page.locator("[type=text]")).fill("0.75")
        button(page, "Save").click()
        expect(page.get_by_text("Saved evalkit.toml.")).to_be_visible(timeout=8000)
        assert "floor = 0.75" in (suite / "evalkit.toml").read_text()
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.interrupt()")
        expect(page.get_by_text("press Finish the run")).to_be_visible()
        released.set()
        press(page, "Finish the run")
    expect(page.locator("header.ek-verdict h1")).to_have_text("Pass")
    expect(cases).to_contain_text("Refunded, served")
    assert len(requests) == hold_at + 3


def test_trends_follow_the_history_and_keep_their_charts(lab, suite, page):
    def assert_charts_are_drawn():
        heights = "[...document.querySelectorAll('.ek-panel .main-svg:first-child')].map(each => each.clientHeight)"
        page.wait_for_function(f"{heights}.length > 4 && {heights}.every(height => height > 200)")

    lab.run_all(page, suite / "trends.ipynb")
    expect(page.get_by_text("This is not your history")).to_be_visible()
    assert_charts_are_drawn()
    history = read_history(packaged("data/history") / "history.jsonl")
    write_lines(suite / "history.jsonl", history[:14])
    expect(page.get_by_text("The last 14 runs")).to_be_visible()
    switch_tab_and_back(page)
    assert_charts_are_drawn()
    run_cell(page, "open")
    reload_page(page)
    (suite / "history.jsonl").write_text("{")
    expect(page.get_by_role("alert").filter(has_text="history.jsonl:1")).to_be_visible()
    expect(page.locator(".main-svg")).to_have_count(0)
    write_lines(suite / "history.jsonl", history[:15])
    expect(page.locator(".ek-panel table.dataframe tbody tr")).to_have_count(15)
    restart_kernel(page)
    run_all_again(page)
    expect(page.get_by_text("The last 15 runs")).to_be_visible()
    assert_charts_are_drawn()
