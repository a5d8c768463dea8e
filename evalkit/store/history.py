"""`history.jsonl`."""

from operator import attrgetter
from pathlib import Path

from evalkit.records.history import Entry
from evalkit.store.documents import read_lines, write_lines
from evalkit.store.files import locked

HISTORY_FILE = "history.jsonl"


def read_history(path: Path) -> list[Entry]:
    """The oldest run first, in whatever order they were added."""
    return sorted(read_lines(path, Entry), key=attrgetter("started"))


def add_entry(path: Path, entry: Entry) -> bool:
    """False if the run is there already. A file that is no history is refused and left as it is."""
    with locked(path):
        entries = read_history(path) if path.exists() else []
        if entry in entries:
            return False
        write_lines(path, [*entries, entry])
        return True
