import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from evalkit.pipeline.init import init_suite
from evalkit.records.errors import InputError
from tests.fakes.git_repository import GitRepository

AGENT = "def agent(prompt):\n    return 'Orders and refunds.'\n"
PROJECT = '# Ours.\n[project]\nname = "shop"\nversion = "1"\n\n[tool.ruff]\nline-length = 99\n'
SETUP = "from setuptools import setup\nsetup(name='shop', version='1')\n"
PACKAGE = {"shop/__init__.py": "", "shop/bot.py": AGENT, "shop/tools/find.py": ""}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    repository = GitRepository(tmp_path.resolve() / "repository")
    monkeypatch.chdir(repository.path)
    return repository


def agent_table(folder):
    return tomllib.loads(Path(folder, "evalkit.toml").read_text())["agent"]


def test_a_bare_suite_has_no_example_files_and_runs(repository, run_evalkit):
    repository.write(PACKAGE)
    done = run_evalkit("init", "evals", "--agent", "shop/bot.py:agent", "--github", cwd=repository.path)
    assert (done.returncode, "evalkit baseline evals" in done.stdout) == (0, True)
    assert {path.name for path in Path("evals").iterdir() if path.suffix != ".ipynb"} == {"evalkit.toml", "cases.jsonl"}
    assert Path(".github/workflows/evalkit-evals.yml").exists()
    for command in (["gate", "--no-report"], ["baseline"], ["gate", "--no-report"]):
        assert run_evalkit(*command, "evals", cwd=repository.path).returncode == 0


@pytest.mark.parametrize(
    ("cwd", "typed", "written"),
    [
        (".", "shop.bot:agent", {"python": "shop.bot:agent"}),
        (".", "shop/bot.py:agent", {"python": "../../shop/bot.py:agent"}),
        (".", "laid.out:agent", {"python": "../../src/laid/out.py:agent"}),
        ("service", "inner:agent", {"python": "../../inner/__init__.py:agent"}),
        (".", "https://agent.example/chat?v=${V}", {"http": "https://agent.example/chat?v=${V}"}),
    ],
)
def test_the_agent_is_named_so_that_it_is_found_from_the_root(repository, monkeypatch, cwd, typed, written):
    repository.write(PACKAGE | {"src/laid/out.py": AGENT, "service/inner/__init__.py": AGENT})
    monkeypatch.chdir(cwd)
    init_suite(Path("tests/evals"), agent=typed)
    assert agent_table("tests/evals") == written | ({"proxy": {}} if "python" in written else {})


@pytest.mark.parametrize("typed", ["", "shop.bot", "shop/bot:agent", "absent.py:agent", "http://", "http://a:b@host"])
def test_a_bad_reference_writes_nothing(repository, typed):
    with pytest.raises(InputError, match="--agent"):
        init_suite(Path("evals"), agent=typed)
    assert not Path("evals").exists()


def test_a_suite_that_is_there_is_not_given_another_agent_and_no_link_is_written_through(repository):
    init_suite(Path("evals"), agent="a:b")
    Path("linked").mkdir()
    Path("linked/cases.jsonl").symlink_to("../elsewhere")
    for folder in ("evals", "linked"):
        with pytest.raises(InputError, match="already has"):
            init_suite(Path(folder), agent="c:d", github=True)
    assert (agent_table("evals"), Path("elsewhere").exists()) == ({"python": "a:b", "proxy": {}}, False)


@pytest.mark.parametrize(
    ("build", "sources", "folder"),
    [
        ({"pyproject.toml": PROJECT}, PACKAGE, "evals"),
        ({"pyproject.toml": PROJECT + "[tool.setuptools]\nzip-safe = false\n"}, {"shop.py": ""}, "quality/gate"),
        ({"pyproject.toml": PROJECT}, {"shop.py": ""}, "."),
        ({"setup.py": SETUP}, PACKAGE, "checks"),
        ({"setup.py": SETUP, "setup.cfg": "[options]\nzip_safe = no\n"}, {"shop.py": ""}, "evals"),
    ],
)
def test_a_flat_layout_still_builds_and_holds_what_it_held(repository, tmp_path, build, sources, folder):
    repository.write(build | sources)
    init_suite(Path(folder))
    script = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames() if name.endswith(".py")}
    assert names - {"setup.py"} == set(sources)
    for name, text in build.items():
        assert set(text.splitlines()) <= set(Path(name).read_text().splitlines())


@pytest.mark.parametrize(
    ("more", "folder"),
    [
        ("", "tests/evals"),
        ("", "agent-evals"),
        ('[tool.setuptools]\npackages = ["shop"]\n', "evals"),
        ('[build-system]\nbuild-backend = "hatchling.build"\n', "evals"),
    ],
)
def test_a_build_that_the_suite_does_not_disturb_is_left_alone(repository, more, folder):
    repository.write(PACKAGE | {"pyproject.toml": PROJECT + more})
    init_suite(Path(folder))
    assert Path("pyproject.toml").read_text() == PROJECT + more
