"""compare.ipynb in a real JupyterLab, and under papermill."""

import json
import shutil

import papermill
import pytest
from playwright.sync_api import expect

from evalkit.pipeline.compare import last_comparison
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged
from evalkit.variants.experiment import Experiment
from evalkit.widgets.compare_panel import ComparePanel
from tests.fakes.jupyter_lab import PATIENCE_MS, jupyter_lab
from tests.fakes.widgets import AWKWARD, click_and_wait, text_of

AGENT = f"""\
import os
def answer(prompt):
    with open(os.environ["CALLS"], "a") as file:
        file.write(".")
    return {{"output": os.environ.get("WORD", "good") + {AWKWARD!r}, "cost_usd": 0.01}}
"""
SETTINGS = '[agent]\npython = "agent.py:answer"\nenv = {{CALLS = "{calls}"}}\n[variants.weak]\nenv = {{WORD = "bad"}}\n'

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture
def suite(make_suite, tmp_path):
    cases = [{"id": f"{AWKWARD} {number}", "input": "Hi", "assert": {"contains": "good"}} for number in range(10)]
    (tmp_path / "calls").touch()
    folder = make_suite(cases, SETTINGS.format(calls=tmp_path / "calls"), {"agent.py": AGENT})
    shutil.copy(packaged("notebooks/compare.ipynb"), folder)
    return folder


def test_papermill_compares_only_when_variants_are_named(suite, tmp_path):
    for names, calls in (([], 0), ([".", "weak"], 20), ([], 20)):
        papermill.execute_notebook(suite / "compare.ipynb", tmp_path / "out.ipynb", {"variants": names}, cwd=suite)
        assert len((tmp_path / "calls").read_text()) == calls
    assert "is better than weak by 100 points" in json.dumps(json.loads((tmp_path / "out.ipynb").read_text()))


def test_the_boxes_come_back_as_the_last_comparison_had_them(suite):
    panel = ComparePanel(RunOptions(suite=suite), [], 0.05)
    panel.margin.value, panel.draws.value = 15, 6
    click_and_wait(panel.compare)
    again = ComparePanel(RunOptions(suite=suite), [], 0.05)
    assert (again.margin.value, again.draws.value) == (15, 6)
    assert ComparePanel(RunOptions(suite=suite), [], 0.1).margin.value == 10


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_comparison_stays_until_a_fresh_one_is_complete(suite, tmp_path, monkeypatch, is_edited):
    def calls_after(button):
        click_and_wait(button)
        return len((tmp_path / "calls").read_text())

    async def interrupted(*arguments):
        await draw(*arguments)
        raise KeyboardInterrupt

    options, draw = RunOptions(suite=suite), Experiment.draw
    panel = ComparePanel(options, [], 0.05)
    assert calls_after(panel.compare) == 20
    first = last_comparison(options)
    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "draw", interrupted)
        assert calls_after(panel.afresh) == 30
    assert (last_comparison(options), "press Draw afresh again" in text_of(panel.notice.widget)) == (first, True)
    assert calls_after(panel.compare) == 30
    if is_edited:
        (suite / "agent.py").write_text(AGENT.replace("0.01", "0.02"))
    assert calls_after(panel.afresh) == calls_after(panel.compare) == 40 + 10 * is_edited
    assert text_of(panel.notice.widget) == ""
    assert last_comparison(options).cost.agent_usd == pytest.approx(0.4 if is_edited else 0.2)


# This comes last, since the browser's event loop holds the main thread until the module ends.
def test_only_a_button_spends_and_only_once(suite, tmp_path, page):
    def calls():
        return len((tmp_path / "calls").read_text())

    def press(name):
        button = page.get_by_role("button", name=name, exact=True)
        expect(button).to_be_enabled()
        button.dblclick()

    banner, notice = page.locator("header.ek-verdict"), page.locator(".ek-notice")
    with jupyter_lab(tmp_path) as lab:
        lab.run_all(page, suite / "compare.ipynb")
        expect(page.get_by_text("There is no comparison here yet.")).to_be_visible()
        press("Plan the calls")
        expect(notice).to_contain_text("20 to 400")
        assert calls() == 0

        press("Compare")
        expect(banner).to_contain_text("The working tree is better than weak by 100 points")
        expect(page.locator(".ek-sides").first).to_contain_text(AWKWARD)
        assert page.locator(".jp-OutputArea :is(img[src=x], mjx-container, .MathJax)").count() == 0

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        lab.run_all(page, suite / "compare.ipynb")
        expect(banner).to_contain_text("by 100 points")
        page.get_by_label("Margin, in points").fill("7")
        page.keyboard.press("Tab")
        press("Compare")
        expect(page.get_by_text('"Same" is within 7 points')).to_be_visible()
        assert calls() == 20

        (suite / "agent.py").write_text(AGENT.replace('"good"', '"worse"'))
        expect(page.locator(".ek-caveats")).to_contain_text("out of date: agent.py changed")
        press("Compare")
        expect(notice).to_contain_text("press Draw afresh")
        assert calls() == 20
        page.get_by_label("Mean draws, at most").fill("1")
        page.keyboard.press("Tab")
        press("Draw afresh")
        expect(banner).to_contain_text("unclear")
        expect(page.get_by_role("button", name="Draw afresh")).to_be_enabled()
        assert (calls(), page.outside_requests) == (40, [])
