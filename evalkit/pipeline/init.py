"""Starting a suite from the example that ships with evalkit."""

from pathlib import Path

from evalkit.integrations.github.workflows import write_workflows
from evalkit.records.errors import InputError
from evalkit.store.files import packaged, read_text, write_atomic
from evalkit.store.settings import SETTINGS_FILE


def init_suite(folder: Path, *, github: bool = False) -> list[Path]:
    """Write the example suite and the notebooks, replacing nothing. A suite that is there only gains workflows."""
    written = [] if github and (folder / SETTINGS_FILE).exists() else _copy_example(folder)
    if github:
        written += write_workflows(folder)
    return written


def _copy_example(folder: Path) -> list[Path]:
    example = [path for path in sorted(packaged("data/support").iterdir()) if path.is_file()]
    sources = [*example, *sorted(packaged("notebooks").glob("*.ipynb"))]
    if taken := [source.name for source in sources if (folder / source.name).exists()]:
        raise InputError(f"{folder}: already has {', '.join(taken)}; name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        # A notebook with no suite opens the example, which a user's own copy must never do.
        write_atomic(folder / source.name, read_text(source).replace('"suite = None', '"suite = \\".\\"'))
    return [folder / source.name for source in sources]
