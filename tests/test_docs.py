"""The manual's examples run, its reference is complete, and its links lead somewhere."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import evalkit
from evalkit.cli import main
from evalkit.pipeline.init import init_suite
from evalkit.records.settings import Settings
from evalkit.records.verdict import Verdict
from evalkit.store.settings import parse_settings
from tests.fakes.git_repository import GIT_ENV, GitRepository

CHECKOUT = Path(__file__).resolve().parents[1]
DOCS = CHECKOUT / "docs"
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(CHECKOUT).as_posix()


def blocks(language):
    return [
        pytest.param(code, id=f"{name_of(page)}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL), 1)
    ]


def links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


def words_in_code(page):
    spans = re.findall(r"`([^`\n]+)`", (DOCS / "reference" / page).read_text())
    return set(re.findall(r"[\w-]+", " ".join(spans)))


@pytest.mark.parametrize("code", blocks("toml"))
def test_settings_are_valid(code):
    if "[variants." in code and "[agent]" not in code:
        code = '[agent]\npython = "agent.py:answer"\n' + code
    assert isinstance(parse_settings(code, "the example"), Settings)


@pytest.mark.parametrize("code", blocks("jsonl"))
def test_cases_are_valid(code, tmp_path):
    (tmp_path / "cases.jsonl").write_text(code)
    assert len(evalkit.read_cases(tmp_path / "cases.jsonl")) == code.count('{"id"')


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs_in_a_new_suite(code, tmp_path):
    init_suite(tmp_path)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_as_shown(session, folder):
    """Each command prints the lines shown under it, where `...` is any lines, and exits as they say."""
    env = GIT_ENV | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
        done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
        pattern = "".join(r"(.*\n)*" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())
        assert re.fullmatch(pattern, done.stdout), f"{command}\n{done.stdout}{done.stderr}"
        assert done.returncode == ("(exit 1)" in shown), done.stderr


def test_the_tutorial_goes_as_it_is_written(tmp_path):
    GitRepository(tmp_path)
    steps = re.findall(r"(?:`([^`\n]+)`:\n\n)?```(\w+)\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    for file, language, code in steps:
        if language == "console":
            run_as_shown(code, tmp_path)
        elif language == "diff":
            old, new = (line[1:] for line in code.splitlines())
            (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
        elif file:
            (tmp_path / file).write_text(code)
    assert json.loads((tmp_path / "evals/.evalkit/blame/blame.json").read_text())["hunks"]


@pytest.mark.parametrize(("schema", "page"), [("evalkit", "settings.md"), ("case", "cases.md")])
def test_the_reference_has_every_key(schema, page):
    root = json.loads((CHECKOUT / f"evalkit/schemas/{schema}.schema.json").read_text())
    keys = {key for table in (root, *root["$defs"].values()) for key in table.get("properties", ())}
    assert keys - words_in_code(page) == set()


def test_the_reference_has_every_public_name_and_argument():
    functions = filter(inspect.isfunction, (getattr(evalkit, name) for name in evalkit.__all__))
    arguments = {name for function in functions for name in inspect.signature(function).parameters}
    assert {*evalkit.__all__, *arguments} - words_in_code("python.md") == set()


def test_the_reference_has_every_field_of_the_verdict():
    assert set(Verdict.__struct_encode_fields__) - words_in_code("files.md") - {"format"} == set()


def names_and_options(command):
    yield from (name for option in command.params if isinstance(option, click.Option) for name in option.opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield name
            yield from names_and_options(command.get_command(context, name))


def test_the_reference_has_every_command_and_option():
    assert set(names_and_options(main)) - words_in_code("commands.md") == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


def test_pages_that_the_source_names_exist():
    names = {
        name for file in CHECKOUT.glob("evalkit/**/*.py") for name in re.findall(r"docs/\S+\.md", file.read_text())
    }
    assert {name for name in names if not (CHECKOUT / name).exists()} == set()
