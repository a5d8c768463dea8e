"""Recorded traces, matched to their cases."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.history import spoken, without_history
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.trace import SavedTrace, Trace
from evalkit.store.parsing import raise_problems
from evalkit.store.run_folder import RunFolder
from evalkit.store.traces import next_free_draw

Source = Path | str | Trace
# Reads a file or folder of any known format, given the ids of the cases.
TraceReader = Callable[[Path, Collection[str]], Iterable[SavedTrace]]


class Recording:
    """Traces from files of any format, or from memory. Each pass reads them again and gives every draw its own number.

    After a pass, `unmatched` describes the traces that belong to no case.
    """

    def __init__(self, sources: Iterable[Source], cases: Sequence[Case], read: TraceReader) -> None:
        self._read_file = read
        self.sources = list(sources)
        self.paths = [Path(source) for source in self.sources if not isinstance(source, Trace)]
        self.unmatched: list[str] = []
        self._ids = {case.id for case in cases}
        self._with_history = {case.id: case for case in cases if case.history}
        self._ids_by_prompt: dict[str, list[str]] = defaultdict(list)
        for case in cases:
            # A recording that includes the history opens with that.
            earlier = [message.content for message in spoken(case.history) if message.role == "user"]
            for key in {prompt_key(prompt) for prompt in (case.prompt, *earlier[:1])}:
                self._ids_by_prompt[key].append(case.id)

    def __iter__(self) -> Iterator[SavedTrace]:
        self.unmatched = []
        taken: dict[str, set[int]] = defaultdict(set)
        shards = set()
        for saved in self._read():
            trace, bookkeeping = saved
            shards.add(bookkeeping.shard)
            case_id = trace.case_id if trace.case_id in self._ids else self._match(trace)
            if case_id is None:
                self.unmatched.append(trace.case_id or trace.session_id or "one with no id")
                continue
            if case_id in self._with_history:
                trace = without_history(trace, self._with_history[case_id])
            draws = taken[case_id]
            if trace.draw in draws:
                trace, bookkeeping = replace(trace, draw=next_free_draw(draws)), replace(bookkeeping, round=None)
            draws.add(trace.draw)
            is_unchanged = trace is saved.trace and trace.case_id == case_id
            yield saved if is_unchanged else SavedTrace(replace(trace, case_id=case_id), bookkeeping)
        _refuse_missing_shards({shard for shard in shards if shard})

    @property
    def fingerprint(self) -> str:
        files = [file for path in self.paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        stats = [file.stat() for file in files if file.is_file()]
        return fingerprint([(stat.st_size, stat.st_mtime_ns) for stat in stats])

    def _read(self) -> Iterator[SavedTrace]:
        problems: list[str] = []
        seen = set()
        for source in self.sources:
            if isinstance(source, Trace):
                yield SavedTrace(source)
                continue
            path = Path(source)
            try:
                if path.resolve() in seen:
                    raise InputError(f"{path}: given twice, which would count its draws twice; give it once")
                seen.add(path.resolve())
                folder = RunFolder(path)
                yield from self._read_file(folder.traces if folder.saved_run.exists() else path, self._ids)
            except InputError as error:
                problems += error.problems
        raise_problems(problems)

    def _match(self, trace: Trace) -> str | None:
        if trace.session_id in self._ids:
            return trace.session_id
        ids = self._ids_by_prompt.get(prompt_key(trace.prompt or ""), [])
        if len(ids) > 1 and not trace.case_id:
            raise InputError(f'a trace fits both "{ids[0]}" and "{ids[1]}", which share a prompt; give it a case_id')
        return ids[0] if len(ids) == 1 else None


def prompt_key(prompt: str) -> str:
    return " ".join(prompt.split())


def _refuse_missing_shards(shards: set[str]) -> None:
    counts = {int(count) for shard in shards if (count := shard.partition("/")[2]).isdecimal()}
    missing = [f"{index}/{count}" for count in sorted(counts) for index in range(1, min(count, 10_000) + 1)]
    if missing := [shard for shard in missing if shard not in shards]:
        raise InputError(f"no traces from shard {', '.join(missing[:20])}; run it, and add its file with --traces")
