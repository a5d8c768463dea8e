"""The folder that a run writes to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from evalkit.records.base import Record
from evalkit.records.baseline import Baseline
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy
from evalkit.records.run import Run
from evalkit.records.score import Score
from evalkit.records.trace import Trace
from evalkit.store.documents import Reread, read_document, read_lines, write_document
from evalkit.store.files import locked, scratch_folder
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.traces import iter_own_traces


class SavedRun(Record, frozen=True, kw_only=True):
    """`run.json`. `inputs` has a fingerprint for each thing that must not change before `--resume`."""

    run: Run
    baseline: Baseline | None = None
    policy: Policy = Policy()
    inputs: dict[str, str] = {}


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        home = self.path.absolute()  # a Python agent may change the working directory
        self.saved_run = home / "run.json"
        self.traces = home / "traces.jsonl"
        self.scores = home / "scores.jsonl"
        self.canary_scores = home / "canary-scores.jsonl"
        self.baseline_traces = home / "baseline-traces.jsonl"
        self.verdict = home / "verdict.json"
        self.summary = home / "summary.md"
        self.junit = home / "junit.xml"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Become the only writer, and remove the verdict of any earlier run."""
        if (self.path / SETTINGS_FILE).exists():
            raise InputError(
                f"{self.path}: this is a suite, whose files a run would replace; give --out its own folder"
            )
        if self.path.is_file():
            raise InputError(f"{self.path}: this is a file; give --out a folder")
        if self.path.parent.name == ".evalkit":
            scratch_folder(self.path.parent.parent)
        with locked(self.verdict, wait_s=0):
            for stale in (self.verdict, self.summary, self.junit, self.path / "report.html", self.path / "gate.ipynb"):
                stale.unlink(missing_ok=True)
            yield

    def forget_run(self, *, keep_traces: bool = False) -> None:
        for path in (self.saved_run, self.scores, self.canary_scores, self.baseline_traces):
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
        return Reread(lambda: iter_own_traces(self.traces))
