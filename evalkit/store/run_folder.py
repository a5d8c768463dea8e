"""The folder that a run writes to."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.records.base import Record
from evalkit.records.baseline import Baseline
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.run import Run, Snapshot
from evalkit.records.score import Score
from evalkit.records.trace import Trace
from evalkit.records.verdict import Result, Verdict
from evalkit.records.wording import listed
from evalkit.store.documents import Reread, read_document, read_lines, write_document
from evalkit.store.files import locked, scratch_folder
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import read_frozen, suite_folder
from evalkit.store.traces import iter_own_traces

REPORT = "report.html"

# The notebook that is executed beside a report tells which command the report came from.
_REPORT_NOTEBOOKS = {"gate": "gate.ipynb", "noise": "judge_noise.ipynb", "history": "trends.ipynb"}
# How a file shows that evalkit wrote it. A folder downloaded from CI has nothing but its files to go by.
_STAMP = re.compile(rb'\A(\s*\{\s*"format": ?\d|\Z)')
_SIGNATURES = {
    ".json": _STAMP,
    ".jsonl": _STAMP,
    ".md": re.compile(rb"\A#+ \S* ?evalkit"),
    ".xml": re.compile(rb'<testsuites? name="evalkit'),
    ".html": re.compile(rb"\.ek\b"),
    ".ipynb": re.compile(rb'"papermill": \{'),
    ".csv": re.compile(rb"\A(\xef\xbb\xbf)?trace,"),
}
_SIGNATURE_BYTES = 2**18


class SavedRun(Record, frozen=True, kw_only=True):
    """`run.json`: a run without its scores, and what it was held to.

    Attributes:
        command: The command that paid for it. It is unknown in older files.
        inputs: A fingerprint for each thing whose change would make its draws or scores stale.
        snapshot: The code and files behind it. Older files have none.
    """

    command: str | None = None
    run: Run
    baseline: Baseline | None = None
    policy: Policy = Policy()
    inputs: dict[str, str] = {}
    snapshot: Snapshot | None = None


def default_out(suite: Path | str, command: str = "gate") -> Path:
    """Where a command writes when it is given no `--out`."""
    folder = suite_folder(suite)
    return (folder if folder.is_dir() else Path()) / ".evalkit" / command


def is_ours(path: Path) -> bool:
    """Whether evalkit wrote this file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_SIGNATURES[path.suffix].search(file.read(_SIGNATURE_BYTES)))


def require_replaceable(folder: Path, command: str, files: Iterable[str]) -> None:
    """Refuse a folder in which writing these files would replace the user's own, or another command's report."""
    taken = [name for name in files if (folder / name).exists()]
    if foreign := [name for name in taken if not is_ours(folder / name)]:
        raise InputError(f"{folder}: evalkit did not write its {listed(foreign)}; give --out another folder")
    if REPORT in taken and (owner := owner_of_report(folder)) not in (None, command):
        raise InputError(f"{folder}: its {REPORT} is that of evalkit {owner}; give --out another folder")


@contextmanager
def claimed(folder: Path, command: str, files: Sequence[str]) -> Iterator[None]:
    """Become the only writer of these files, which must be absent or this command's own. Nothing is removed."""
    if folder.is_file():
        raise InputError(f"{folder}: this is a file; give --out a folder")
    require_replaceable(folder, command, files)
    if folder.parent.name == ".evalkit":
        scratch_folder(folder.parent.parent)
    with locked(folder / files[0], wait_s=0):
        yield


def owner_of_report(folder: Path) -> str | None:
    return next((command for command, name in _REPORT_NOTEBOOKS.items() if is_ours(folder / name)), None)


class RunFolder:
    """The folder that one run is written to. With `of_control`, its paths are those that keep main's draws apart."""

    def __init__(self, path: Path | str, *, of_control: bool = False) -> None:
        self.path, prefix = Path(path), "control-" * of_control
        home = self.path.absolute()  # A function that was handed to the Python API may change the working directory.
        self.saved_run = home / f"{prefix}run.json"
        self.traces = home / f"{prefix}traces.jsonl"
        self.scores = home / f"{prefix}scores.jsonl"
        self.canary_scores = home / f"{prefix}canary-scores.jsonl"
        self.baseline_traces = home / f"{prefix}baseline-traces.jsonl"
        self.control_files = [home / f"control-{name}" for name in ("run.json", "traces.jsonl", "scores.jsonl")]
        self.verdict = home / "verdict.json"
        self.summary = home / "summary.md"
        self.junit = home / "junit.xml"
        self.report = home / REPORT
        self.notebook = home / _REPORT_NOTEBOOKS["gate"]

    @contextmanager
    def claimed(self, command: str = "gate", *, reading: Iterable[Path] = ()) -> Iterator[None]:
        """Become the folder's only writer. Nothing is removed.

        Args:
            command: The command that will write here.
            reading: What it was given to read. Traces that are among these stay as they are, whoever wrote them.
        """
        if (self.path / SETTINGS_FILE).exists():
            raise InputError(
                f"{self.path}: this is a suite, whose files a run would replace; give --out its own folder"
            )
        files = [self.verdict, self.summary, self.junit, self.saved_run, self.scores, self.canary_scores]
        files += self.control_files
        is_input = self.holds(reading)
        files += [self.baseline_traces] if is_input else [self.baseline_traces, self.traces]
        with claimed(self.path, command, [path.name for path in files]):
            if not is_input and (owner := self.command()) not in (None, command):
                raise InputError(f"{self.path}: it holds the draws of evalkit {owner}; give --out another folder")
            yield

    def holds(self, paths: Iterable[Path]) -> bool:
        """Whether these recorded traces are the folder's own `traces.jsonl`, which must then be left as it is."""
        paths = list(paths)
        inside = [path for path in paths if path.resolve() in (self.traces.resolve(), self.path.resolve())]
        if inside and len(paths) > 1:
            raise InputError(f"{inside[0]}: this run would write over it; give --out another folder")
        return bool(inside)

    def command(self) -> str | None:
        """The command whose run is saved here, if that can be told."""
        if not is_ours(self.saved_run):
            return None
        with self.saved_run.open("rb") as file:
            named = re.search(rb'^\{"format":\d+,"command":"(\w+)"', file.read(100))
        return named[1].decode() if named else "gate" if self.verdict.exists() else None

    def forget_verdict(self) -> None:
        """Remove the verdict of an earlier run in each of its forms, so that CI cannot take it for this one's."""
        if (self.path / SETTINGS_FILE).exists():
            return
        forms = [self.verdict, self.summary, self.junit]
        forms += [self.report, self.notebook] if owner_of_report(self.path) in (None, "gate") else []
        for path in filter(is_ours, forms):
            path.unlink()

    def forget_run(self, *, keep_traces: bool = False) -> None:
        for path in (self.saved_run, self.scores, self.canary_scores, self.baseline_traces, *self.control_files):
            path.unlink(missing_ok=True)
        if not keep_traces:
            self.traces.unlink(missing_ok=True)

    def write_run(self, saved: SavedRun) -> None:
        """Without its scores, which have their own file."""
        write_document(self.saved_run, replace(saved, run=replace(saved.run, scores=[])), indent=0)

    def read_run(self) -> SavedRun:
        if not self.saved_run.exists():
            raise InputError(f"{self.path}: no saved run here; name the folder that evalkit gate wrote")
        saved = read_document(self.saved_run, SavedRun)
        scores = list(read_lines(self.scores, Score)) if saved.run.draws else []
        return replace(saved, run=replace(saved.run, scores=scores))

    def read_traces(self) -> Iterable[Trace]:
        return Reread(lambda: (saved.trace for saved in iter_own_traces(self.traces)))

    def read_result(self) -> Result:
        """The verdict that is written here, and the run that it is about."""
        verdict = read_document(self.verdict, Verdict)
        saved = self.read_run() if self.saved_run.exists() else SavedRun(run=Run())
        if saved.run.draws and not verdict.cases:  # A command that was refused left the earlier run in its place.
            saved = SavedRun(run=Run())
        return Result(
            run=saved.run,
            baseline=saved.baseline,
            policy=saved.policy,
            verdict=verdict,
            traces=self.read_traces() if saved.run.draws else (),
            frozen=read_frozen(self.baseline_traces),
            out=self.path,
        )
