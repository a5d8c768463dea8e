"""The three notebooks in a real JupyterLab, on a suite in which every text is awkward."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from evalkit.noise.labels import read_labels
from evalkit.noise.measure import measure_noise
from evalkit.store.cases import read_cases
from evalkit.store.files import packaged
from tests.fakes.jupyter_lab import button
from tests.fakes.widgets import AWKWARD

JUDGE = "<b>$1 and $2"
LONG = AWKWARD + "x" * 20_000
CODE = f"""
from pathlib import Path

def answer(prompt):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    output = "Sorry" if Path(__file__).with_name("broken").exists() else {LONG!r}
    return {{"output": output, "tool_calls": [{{"name": {LONG!r}, "arguments": {{"note": {AWKWARD!r}}}}}]}}

def score(name, case, trace):
    return 0.8
"""
SETTINGS = f"""
[agent]
python = "shop.py:answer"
[judge]
python = "shop.py:score"
[rules."{JUDGE}"]
floor = 0.78  # just under the mean
delta = 0.125
"""


@pytest.fixture
def suite(lab, run_evalkit, request):
    folder = lab.root / request.node.name[:30]
    shutil.copytree(packaged("notebooks"), folder)
    check = {"assert": {"contains": "$2"}, "judges": [JUDGE]}
    cases = [{"id": f"{AWKWARD} {number}", "input": f"{number} {LONG}"} | check for number in range(3)]
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    (folder / "shop.py").write_text(CODE)
    (folder / "evalkit.toml").write_text(SETTINGS)
    assert run_evalkit("baseline", folder).returncode == 0
    return folder


def assert_text_is_text(page):
    assert page.locator(".jp-OutputArea :is(img[src=x], mjx-container, .MathJax)").count() == 0
    assert page.locator(".ek-panel").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth + 1)")
    assert page.outside_requests == []


def test_add_a_case_and_save_it(lab, suite, page):
    before = (suite / "cases.jsonl").read_text()
    lab.run_all(page, suite / "author_cases.ipynb")
    expect(page.get_by_label("Id", exact=True)).to_have_value(f"{AWKWARD} 0")
    button(page, "New case").click()
    expect(page.get_by_label("Id", exact=True)).to_have_value("new-case")
    page.get_by_label("Prompt").press_sequentially("Is it $1 or $2?")
    expect(page.get_by_role("alert").filter(has_text="nothing to check")).to_be_visible()
    button(page, "Run the agent").click()
    button(page, "Good trace: suggest checks").click()
    expect(page.locator(".ek-suggestions")).to_contain_text(AWKWARD)
    button(page, "Add").first.click()
    expect(page.locator(".ek-tried")).to_contain_text(AWKWARD)
    expect(page.locator(".ek-diff")).to_contain_text("Is it $1 or $2?")
    assert_text_is_text(page)

    button(page, "Save").click()
    expect(page.get_by_text("Saved cases.jsonl.")).to_be_visible()
    added = read_cases(suite / "cases.jsonl")[-1]
    assert (added.id, added.prompt, added.expected_trajectory) == ("new-case", "Is it $1 or $2?", [LONG])
    assert (suite / "cases.jsonl").read_text().startswith(before)


def test_move_a_floor_until_the_verdict_flips_then_save_and_run_again(lab, suite, page, run_evalkit):
    out = suite / ".evalkit" / "gate"
    assert run_evalkit("gate", suite, "--no-report").returncode == 0
    calls = (suite / "calls").read_text()
    lab.run_all(page, suite / "gate.ipynb")
    banner = page.locator(".ek-tuned")
    expect(banner).to_contain_text("Pass under these rules")
    expect(page.locator(".gtitle", has_text=JUDGE)).to_be_visible()
    # Looking at a rule must not move it: Save is checked below to change the floor alone.
    for evaluator in ("latency", "checks", JUDGE):
        button(page, f"✓ {evaluator}").click()
        expect(page.locator(".gtitle", has_text=evaluator)).to_be_visible()
    expect(page.locator(".ek-slider:has(.ek-delta) .ek-number input")).to_have_value("0.125")
    for floor, status in (("0.790", "Pass"), ("0.800", "Pass"), ("0.810", "Blocked")):
        page.locator(".ek-floor .noUi-handle").press("ArrowRight")
        expect(page.locator(".legendtext", has_text=f"floor {floor}")).to_be_visible()
        expect(banner).to_contain_text(f"{status} under these rules")
    expect(banner).to_contain_text(f"Mean {JUDGE} is 0.80")
    expect(page.locator(".ek-rates .ek-figure").first).to_have_text("100.0%")
    assert_text_is_text(page)

    button(page, "Save").click()
    expect(page.get_by_text("Saved evalkit.toml.")).to_be_visible()
    assert (suite / "evalkit.toml").read_text() == SETTINGS.replace("0.78", "0.81")
    again = run_evalkit("gate", suite, "--from", out, "--no-report")
    assert (again.returncode, "under the floor of 0.81" in again.stdout) == (1, True)
    assert (suite / "calls").read_text() == calls

    (suite / "broken").touch()
    expect(page.locator("header.ek-verdict h1")).to_contain_text("Pass")
    button(page, "Run again").click()
    expect(page.locator("header.ek-verdict h1")).to_contain_text("Blocked")
    expect(banner).to_contain_text("on main and 0 of")
    expect(button(page, "Run again")).to_be_enabled()
    assert_text_is_text(page)


def test_label_a_trace(lab, suite, page):
    measure_noise(suite, repeats=2)
    lab.run_all(page, suite / "judge_noise.ipynb")
    labeller = page.locator(".ek-panel", has_text="Label traces")
    expect(labeller).to_contain_text(AWKWARD)
    expect(labeller).not_to_contain_text("0.8")
    page.get_by_placeholder("A note on why").fill(AWKWARD)
    button(page, "✕ Fail").click()
    expect(labeller).to_contain_text("0 of 1 label")
    labeller.locator("summary", has_text="labelled fail").click()
    assert_text_is_text(page)
    [label] = read_labels(suite / "labels.jsonl")
    assert (label.judge, label.label, label.note) == (JUDGE, "fail", AWKWARD)
