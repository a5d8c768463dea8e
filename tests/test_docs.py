"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import evalkit
from evalkit.pipeline.init import init_suite
from evalkit.records.settings import Settings
from evalkit.store.settings import parse_settings

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(textwrap.dedent(code), id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL), 1)
    ]


@pytest.fixture
def suite(tmp_path):
    init_suite(tmp_path)
    return tmp_path


@pytest.mark.parametrize("code", blocks("toml"))
def test_settings_are_valid(code):
    assert isinstance(parse_settings(code, "the example"), Settings)


@pytest.mark.parametrize("code", blocks("jsonl"))
def test_cases_are_valid(code, tmp_path):
    (tmp_path / "cases.jsonl").write_text(code)
    assert len(evalkit.read_cases(tmp_path / "cases.jsonl")) == code.count('{"id"')


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs_in_a_new_suite(code, suite):
    done = subprocess.run([sys.executable, "-c", code], cwd=suite, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
