"""`evalkit init --github`."""

from pathlib import Path

from evalkit.integrations.github.codeowners import codeowners_path, missing_lines
from evalkit.integrations.github.event import ACCEPT_LABEL
from evalkit.integrations.github.source import install_source
from evalkit.integrations.github.workflows import WORKFLOWS_FOLDER, render_workflows, secret_names, workflow_name
from evalkit.store.files import write_atomic
from evalkit.store.git import top_level
from evalkit.store.settings import SETTINGS_FILE, read_settings


def write_workflows(suite_folder: Path) -> list[Path]:
    """Write what is missing of the two workflows and the CODEOWNERS lines. Returns the files that changed."""
    repository, suite = _locate(suite_folder)
    settings = read_settings(suite_folder / SETTINGS_FILE)
    workflows = render_workflows(repository, suite, settings, install_source(repository))
    contents = {
        repository / path: text.encode() for path, text in workflows.items() if not (repository / path).exists()
    }
    if lines := missing_lines(repository, suite, settings.cases):
        path = codeowners_path(repository)
        contents[path] = (path.read_bytes() if path.exists() else b"") + lines.encode()
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)


def remaining_steps(suite_folder: Path) -> list[str]:
    """What only the user can do, on GitHub."""
    repository, suite = _locate(suite_folder)
    name = workflow_name(suite)
    steps = []
    if install_source(repository) is None:
        steps.append(
            "A runner cannot reach the place that evalkit was installed from. Set the repository variable "
            f"EVALKIT_SOURCE to its git URL, or fill that in {WORKFLOWS_FOLDER / name}*.yml."
        )
    if secrets := secret_names(read_settings(suite_folder / SETTINGS_FILE)):
        steps.append(f"Add the repository secrets {', '.join(secrets)}.")
    return [
        *steps,
        f"Check that {codeowners_path(repository).relative_to(repository)} names a user or a team.",
        f"Create the label {ACCEPT_LABEL}, and make {name} a required status check.",
    ]


def _locate(suite_folder: Path) -> tuple[Path, Path]:
    """The repository, and the suite's path in it. A suite outside any is taken to become one."""
    folder = suite_folder.resolve()
    repository = top_level(folder) or folder
    return repository, folder.relative_to(repository)
