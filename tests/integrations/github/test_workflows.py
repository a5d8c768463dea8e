import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from evalkit.integrations.github.workflows import install_source, remaining_steps, render_workflows, write_workflows
from evalkit.store.settings import parse_settings, read_settings
from tests.conftest import missing
from tests.fakes.ci_suite import suite_files, under
from tests.fakes.git_repository import GitRepository

PROJECT = Path(__file__).parents[3]
AGENTCORE = '[agent.agentcore]\nruntime = "pr_${EVALKIT_PR}"\nprefix = "pr_"\n[judge]\nmodel = "m"\n'
HTTP = """
[agent]
http = "https://agent.example"
headers = {Authorization = "Bearer ${AGENT_KEY}", Other = "${GITHUB_TOKEN}"}
[judge]
model = "m"
api_key_env = "JUDGE_KEY"
"""
COMMIT = {"vcs": "git", "commit_id": "abc123"}


@pytest.fixture
def repository(tmp_path):
    repository = GitRepository(tmp_path.resolve() / "repository")
    repository.write(under("evals", suite_files()))
    return repository


@pytest.fixture
def installed_from(monkeypatch):
    def pretend(record):
        distribution = SimpleNamespace(read_text=lambda _: record and json.dumps(record))
        monkeypatch.setattr(
            "evalkit.integrations.github.workflows.metadata", SimpleNamespace(distribution=lambda _: distribution)
        )

    return pretend


def rendered(toml, suite="evals", source="./", repository=PROJECT):
    return render_workflows(repository, Path(suite), parse_settings(toml, "evalkit.toml"), source)


def test_actionlint_accepts_every_workflow_we_ship_or_write(repository):
    if not shutil.which("actionlint"):
        missing("no actionlint on PATH")
    repository.write({"requirements.txt": ""})
    variants = [("", ".", None), (AGENTCORE, "a/b", "./"), (HTTP, "it's: #é", "git+https://example.com/e@abc")]
    for toml, suite, source in variants:
        repository.write(rendered(toml, suite, source, repository.path))
    paths = [path for root in (repository.path, PROJECT) for path in root.glob(".github/workflows/*.yml")]
    done = subprocess.run(["actionlint", *paths], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert len(paths) >= 8


def test_this_repository_gates_its_example_with_what_the_generator_writes():
    settings = read_settings(PROJECT / "data/support/evalkit.toml")
    for path, text in render_workflows(PROJECT, Path("data/support"), settings, "./").items():
        assert (PROJECT / path).read_text(encoding="utf-8") == text


def test_the_agent_gets_its_keys_and_never_the_token():
    for text in rendered(HTTP).values():
        (job,) = yaml.safe_load(text)["jobs"].values()
        (env,) = [step["env"] for step in job["steps"] if step.get("id") == "gate"]
        assert {name for name, value in env.items() if "secrets." in value} == {"AGENT_KEY", "JUDGE_KEY"}
        assert "token" not in str(env).lower()
        assert job["steps"][0]["with"] == {"persist-credentials": False}


def test_only_an_agentcore_suite_is_swept_and_may_assume_a_role():
    assert ["evalkit sweep" in text for text in rendered(AGENTCORE).values()] == [False, True]
    assert "secrets.EVALKIT_PR" not in str(rendered(AGENTCORE))
    assert not any(word in text for text in rendered(HTTP).values() for word in ("sweep", "id-token"))


@pytest.mark.parametrize("toml", ['[agent]\npreset = "claude"', '[gate]\nagent_files = ["../*.md"]'])
def test_a_readme_that_the_agent_reads_is_not_harmless(toml):
    assert "README.md" not in str(rendered(toml))


def test_suites_with_like_names_get_different_workflows():
    suites = (".", "a/b", "a-b", "a b", "a/b-nightly", "a/b/nightly")
    assert len({path for suite in suites for path in rendered("", suite)}) == 12


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "https://me:secret@example.com/e.git", "vcs_info": COMMIT}, "git+https://example.com/e.git@abc123"),
        (
            {"url": "ssh://git@example.com/e", "vcs_info": COMMIT, "subdirectory": "lib"},
            "git+ssh://git@example.com/e@abc123#subdirectory=lib",
        ),
        ({"url": "https://secret@example.com/e.whl?signature=secret"}, "https://example.com/e.whl"),
        ({"url": "file:///home/someone/e.whl"}, None),
        ({"url": "file:///home/someone/e", "vcs_info": COMMIT}, None),
        (None, None),
    ],
)
def test_the_source_holds_no_secret_and_no_local_path(repository, installed_from, record, source):
    installed_from(record)
    assert install_source(repository.path) == source
    assert any("EVALKIT_SOURCE" in step for step in remaining_steps(repository.path / "evals")) == (source is None)


def test_a_wheel_in_the_repository_is_installed_from_there_unless_it_is_ignored(repository, installed_from):
    repository.write({"my tools/e.whl": ""})
    installed_from({"url": (repository.path / "my tools/e.whl").as_uri()})
    assert install_source(repository.path) == "./my tools/e.whl"
    for pattern in ("my tools/", "*.whl"):
        repository.write({".gitignore": pattern, "my tools/notes.txt": ""})
        assert install_source(repository.path) is None


def test_a_local_clone_stands_for_its_remote(repository, installed_from, tmp_path):
    clone = GitRepository(tmp_path / "clone")
    commit = clone.commit({"evalkit/__init__.py": ""})
    clone.git("remote", "add", "origin", "git@example.com:acme/evalkit.git")
    installed_from({"url": clone.path.as_uri()})
    assert install_source(repository.path) == f"git+https://example.com/acme/evalkit.git@{commit}"


def test_nothing_is_overwritten_and_present_owners_keep_their_paths(repository):
    mine = {".github/workflows/evalkit-evals.yml": "mine", "CODEOWNERS": "* @acme/all\n/.github/ @acme/ops # CI"}
    repository.write(mine)
    written = write_workflows(repository.path / "evals")
    assert [path.name for path in written] == ["evalkit-evals-nightly.yml", "CODEOWNERS"]
    assert write_workflows(repository.path / "evals") == []
    assert (repository.path / ".github/workflows/evalkit-evals.yml").read_text() == "mine"
    assert (repository.path / "CODEOWNERS").read_text().splitlines()[2:] == [
        "/evals/ @acme/all",
        "/.github/workflows/evalkit-evals*.yml @acme/ops",
    ]


def test_a_suite_at_the_root_gives_the_repositorys_owner_only_its_own_files(repository):
    repository.write(suite_files())
    repository.git("remote", "add", "origin", "https://github.com/acme/agent.git")
    write_workflows(repository.path)
    lines = (repository.path / ".github/CODEOWNERS").read_text().splitlines()
    assert {"/evalkit.toml @acme", "/cases.jsonl @acme", "/baseline.json @acme"} < set(lines)
    assert not any(line.startswith(("/ ", "*", "/./")) for line in lines)


@pytest.mark.parametrize(("project", "ending"), [("[build-system]\n", " ."), ("[tool.ruff]\n", "")])
def test_a_repository_that_is_a_package_is_installed_for_its_agent(repository, project, ending):
    repository.write({"pyproject.toml": project})
    for text in rendered("", source="./vendor/evalkit.whl", repository=repository.path).values():
        assert f'pip install "$EVALKIT_SOURCE"{ending}\n' in text
