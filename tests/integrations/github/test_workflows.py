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
CODEX = '[agent]\npreset = "codex"\n'
AWS_JUDGE = '[judge]\nprovider = "bedrock"\nmodel = "m"\n'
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
    repository.write({"it's uv/uv.lock": "", "poetry/poetry.lock": "", "poetry/evals/requirements.txt": ""})
    variants += [(CODEX + AWS_JUDGE, "it's uv/evals", None), ('[run]\ndask = "local"', "poetry/evals", "./")]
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


def test_a_suite_at_the_root_guards_only_its_own_files_and_never_names_the_organisation(repository):
    repository.write(suite_files())
    repository.git("remote", "add", "origin", "https://github.com/acme/agent.git")
    write_workflows(repository.path)
    lines = (repository.path / ".github/CODEOWNERS").read_text().splitlines()
    assert {"/evalkit.toml @FILL_IN", "/cases.jsonl @FILL_IN", "/baseline.json @FILL_IN"} < set(lines)
    assert any("@FILL_IN" in step for step in remaining_steps(repository.path))
    assert not any(line.startswith(("/ ", "*", "/./")) for line in lines)


@pytest.mark.parametrize(("project", "is_installed"), [("[build-system]\n", True), ("[tool.ruff]\n", False)])
def test_a_repository_that_is_a_package_is_installed_for_its_agent(repository, project, is_installed):
    repository.write({"pyproject.toml": project})
    for text in rendered("", source="./vendor/evalkit.whl", repository=repository.path).values():
        assert ("pip install --editable .\n" in text) == is_installed


def steps_of(text):
    (job,) = yaml.safe_load(text)["jobs"].values()
    return job["steps"]


def test_aws_credentials_outlast_the_gate_and_boto3_keeps_its_lower_bound():
    for text in rendered(AGENTCORE).values():
        (role,) = [step["with"] for step in steps_of(text) if "configure-aws" in step.get("uses", "")]
        (gate,) = [step for step in steps_of(text) if step.get("id") == "gate"]
        assert role["role-duration-seconds"] >= (gate["timeout-minutes"] + 30) * 60
        assert "'boto3>=" in text


def test_codex_is_installed_and_only_its_runner_allows_user_namespaces():
    for text in rendered(CODEX).values():
        assert "npm install --global @openai/codex" in text
        assert "apparmor_restrict_unprivileged_userns=0" in text
    assert "sysctl" not in str(rendered('[agent]\npreset = "claude"'))


@pytest.mark.parametrize(
    ("host", "version"), [("github.com", "v7"), ("work", "v7"), ("acme.ghe.com", "v7"), ("git.acme.example", "v3.2.2")]
)
def test_enterprise_server_gets_the_upload_action_that_it_can_run(repository, host, version):
    repository.git("remote", "add", "origin", f"git@{host}:acme/agent.git")
    for text in rendered("", repository=repository.path).values():
        assert f"actions/upload-artifact@{version}" in [step.get("uses") for step in steps_of(text)]


def test_dependabot_is_named_with_the_secrets(repository):
    repository.write({"evals/evalkit.toml": HTTP})
    assert any("JUDGE_KEY" in step and "Dependabot" in step for step in remaining_steps(repository.path / "evals"))
