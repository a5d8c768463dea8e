"""The generated Install step, really run.

With EVALKIT_TEST_INSTALLS=1, and uv, poetry, python3.12 and python3.13 on PATH, it is run on each kind of project
against the package index. That takes about a minute for each.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from evalkit.integrations.github.workflows import remaining_steps, render_workflows
from evalkit.pipeline.init import init_suite
from evalkit.store.settings import read_settings
from tests.fakes.git_repository import GitRepository

CHECKOUT = Path(__file__).parents[3]
AGENT = """\
from importlib.metadata import version
import six

def answer(prompt):
    assert (version("click"), six.__version__) == ("8.2.1", "1.15.0")
    return prompt
"""
PINS = "click==8.2.1\nsix==1.15.0\n"
PROJECT = '[project]\nname = "bot"\nversion = "1"\nrequires-python = ">=3.11"\n'
PROJECT += 'dependencies = ["click==8.2.1", "six==1.15.0"]\n'
SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
POETRY = '[build-system]\nrequires = ["poetry-core"]\nbuild-backend = "poetry.core.masonry.api"\n'
POETRY += '[tool.poetry.dependencies]\npython = "^3.11"\nclick = "==8.2.1"\nsix = "==1.15.0"\n[tool.poetry]\n'
WORKSPACE = '[tool.uv.workspace]\nmembers = ["services/*"]\n'
UV = "uv sync --inexact --locked"
EDITABLE = "python -m pip install --editable ."
REQUIREMENTS = "python -m pip install --requirement requirements.txt"

# The service's folder, the files from the root, the lock file, and the command expected in the workflow.
PROJECTS = {
    "uv": (".", {"pyproject.toml": PROJECT + SETUPTOOLS}, "uv.lock", UV),
    "uv_python": (".", {"pyproject.toml": PROJECT.replace("3.11", "3.13"), ".python-version": "3.13\n"}, "uv.lock", UV),
    "uv_workspace": (
        "services/bot",
        {"pyproject.toml": WORKSPACE, "services/bot/pyproject.toml": PROJECT + SETUPTOOLS},
        "uv.lock",
        f"(cd ./services/bot && {UV})",
    ),
    "poetry": (
        ".",
        {"pyproject.toml": POETRY + 'name = "bot"\nversion = "1"\n'},
        "poetry.lock",
        "poetry install --no-interaction",
    ),
    "poetry_application": (
        ".",
        {"pyproject.toml": POETRY + "package-mode = false\n"},
        "poetry.lock",
        "poetry install --no-interaction --no-root",
    ),
    "requirements": (".", {"requirements.txt": PINS, "pyproject.toml": "[tool.ruff]\n"}, None, REQUIREMENTS),
    "no_build_system": (".", {"pyproject.toml": PROJECT}, None, "uv pip install --requirement pyproject.toml"),
    "flat_layout": (".", {"pyproject.toml": PROJECT + SETUPTOOLS}, None, EDITABLE),
    "monorepo": (
        "services/my bot",
        {"services/my bot/requirements.txt": PINS, "services/my bot/pyproject.toml": PROJECT + SETUPTOOLS},
        None,
        f"(cd './services/my bot' && {REQUIREMENTS})",
    ),
}


@pytest.fixture
def repository(tmp_path):
    return GitRepository(tmp_path.resolve() / "repository")


def start_suite(repository, monkeypatch, service, files):
    repository.write(files | {f"{service}/bot/__init__.py": "", f"{service}/bot/agent.py": AGENT})
    monkeypatch.chdir(repository.path / service)
    init_suite(Path("evals"), agent="bot.agent:answer")
    return Path(service, "evals")


def install_steps(repository, suite, source="./evalkit.whl"):
    """The inputs of setup-python, and the Install step."""
    settings = read_settings(repository.path / suite / "evalkit.toml")
    text, _ = render_workflows(repository.path, suite, settings, source).values()
    steps = yaml.safe_load(text)["jobs"]["gate"]["steps"]
    index = [step.get("name") for step in steps].index("Install")
    return steps[index - 1]["with"], steps[index]


def run_step(step, repository, python, **variables):
    """Returns how it ended, and the environment of the steps after it."""
    temp = repository.path.parent / "runner"
    (temp / "bin").mkdir(parents=True)
    (temp / "bin/python").symlink_to(python)
    env = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}
    env |= {"RUNNER_TEMP": str(temp), "GITHUB_PATH": str(temp / "path"), "GITHUB_ENV": str(temp / "env")}
    env |= {"PATH": f"{temp / 'bin'}:{os.defpath}", "PIP_COMPILE": "0", **step["env"], **variables}
    done = subprocess.run(
        ["bash", "-e", "-c", step["run"]], cwd=repository.path, env=env, capture_output=True, text=True
    )
    return done, env | {"PATH": ":".join([*(temp / "path").read_text().splitlines()[::-1], env["PATH"]])}


def write_wheel(folder, name, version, requires=""):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.mark.parametrize("kind", PROJECTS)
def test_each_kind_of_project_is_installed_with_its_owners_command(repository, monkeypatch, kind):
    service, files, lock, command = PROJECTS[kind]
    suite = start_suite(repository, monkeypatch, service, files | ({lock: ""} if lock else {}))
    assert command in install_steps(repository, suite)[1]["run"].splitlines()
    assert not any("Install step" in step for step in remaining_steps(repository.path / suite))


@pytest.mark.parametrize(
    ("files", "gap"),
    [
        ({"pyproject.toml": "[tool.ruff]\n"}, "Nothing of the agent's"),
        ({"pyproject.toml": PROJECT, "pdm.lock": ""}, "pdm.lock"),
        ({"requirements.txt": "", ".python-version": "3.9.18\n"}, "a Python that evalkit does not run on"),
    ],
)
def test_init_says_what_the_workflow_will_not_install(repository, monkeypatch, files, gap):
    start_suite(repository, monkeypatch, ".", files)
    assert gap in remaining_steps(repository.path / "evals")[0]


@pytest.mark.parametrize(
    ("wanted", "version"),
    [
        (">=3.9", "3.12"),
        (">=3.13", "3.13"),
        (">=3.10,<3.12", "3.11"),
        (">=3.12.4", "3.12"),
        ("==3.12.3", "3.12.3"),
        ("^3.13", "3.13"),
        ("~3.11", "3.11"),
        ("~=3.11.2", "3.11"),
        ("3.10.* || 3.14.*", "3.14"),
    ],
)
def test_the_python_is_one_that_the_project_allows(repository, monkeypatch, wanted, version):
    suite = start_suite(repository, monkeypatch, ".", {"pyproject.toml": PROJECT.replace(">=3.11", wanted)})
    assert install_steps(repository, suite)[0] == {"python-version": version}


def test_a_workspace_member_gets_a_python_that_the_whole_workspace_allows(repository, monkeypatch):
    files = {"pyproject.toml": PROJECT.replace("3.11", "3.13") + WORKSPACE, "services/bot/pyproject.toml": PROJECT}
    suite = start_suite(repository, monkeypatch, "services/bot", files)
    assert install_steps(repository, suite)[0] == {"python-version": "3.13"}


def test_a_pinned_python_is_read_from_its_file_unless_a_checkout_would_lack_it(repository, monkeypatch):
    suite = start_suite(repository, monkeypatch, "bot", {"bot/requirements.txt": "", ".python-version": "3.13.1\n"})
    assert install_steps(repository, suite)[0] == {"python-version-file": ".python-version"}
    repository.write({".gitignore": ".python-version"})
    assert install_steps(repository, suite)[0] == {"python-version": "3.13.1"}


def test_evalkit_takes_the_version_of_its_own_dependency_that_leaves_the_agents_alone(
    repository, monkeypatch, tmp_path
):
    for version in ("1", "2"):
        write_wheel(tmp_path, "shared", version)
        write_wheel(tmp_path, "ours", version, f"Requires-Dist: shared=={version}\n")
    stand_in = write_wheel(tmp_path, "stand_in", "1", "Requires-Dist: ours\n")
    suite = start_suite(repository, monkeypatch, "a b", {"a b/requirements.txt": "shared==1"})
    _, step = install_steps(repository, suite, str(stand_in))
    done, env = run_step(step, repository, sys.executable, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path))
    assert done.returncode == 0, done.stderr
    versions = "from importlib.metadata import version; print(*map(version, ['shared', 'ours', 'stand_in']))"
    assert subprocess.check_output(["python", "-c", versions], env=env, text=True) == "1 1 1\n"


@pytest.mark.skipif(not os.environ.get("EVALKIT_TEST_INSTALLS"), reason="needs the package index; see the docstring")
@pytest.mark.parametrize("kind", PROJECTS)
def test_after_the_install_step_the_agent_runs_with_its_locked_versions(repository, monkeypatch, kind):
    service, files, lock, _ = PROJECTS[kind]
    suite = start_suite(repository, monkeypatch, service, files)
    if lock:
        # The lock keeps the old versions once the project allows newer ones.
        command, project = [lock.removesuffix(".lock"), "lock"], Path("pyproject.toml")
        subprocess.run(command, check=True)
        project.write_text(project.read_text().replace("==", ">="))
        subprocess.run(command, check=True)
    setup, step = install_steps(repository, suite, str(CHECKOUT))
    version = setup.get("python-version") or (repository.path / setup["python-version-file"]).read_text().strip()
    done, env = run_step(step, repository, shutil.which(f"python{version}"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert subprocess.run(["evalkit", "gate", suite, "--no-report"], cwd=repository.path, env=env).returncode == 0
