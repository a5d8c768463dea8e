"""This module gathers what author_cases.ipynb works on."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from evalkit.authoring.case_file import case_table
from evalkit.authoring.drafts import CaseBook, EditedCase
from evalkit.authoring.suggestions import Suggestion, checks_it_fails, checks_it_passes
from evalkit.discover.finds import FINDS_FILE, Find
from evalkit.integrations.traces import iter_traces
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, FrozenTrace, SavedTrace, Trace
from evalkit.running.recording import prompt_key
from evalkit.store.documents import read_lines
from evalkit.store.redaction import current_redactor, redacting
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import FROZEN_FILE, read_frozen

GOLDEN_TAG = "golden"
MOST_TRACES_A_SOURCE = 10
MOST_FINDS = 500


class Sample(NamedTuple):
    """A sample is a trace that a case can be tried on, and where it came from."""

    origin: str
    trace: Trace
    bookkeeping: Bookkeeping = NO_BOOKKEEPING


class Authoring:
    """This is a suite's cases, the traces at hand, and the finds that are not yet cases.

    `tools` are those given and those that any trace called. Every trace here is redacted.
    """

    def __init__(
        self, folder: Path, *, traces: Sequence[Path] = (), finds: Path | None = None, tools: Iterable[str] = ()
    ) -> None:
        self.folder = folder.absolute()
        self.book = CaseBook(folder / read_settings(folder / SETTINGS_FILE).cases)
        self.tools = set(tools)
        self.finds: list[Find] = []
        self.finds_left_out = 0
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        self._prompts = {case.id: case.prompt for case in self.book.cases}
        self._known = set(map(prompt_key, self._prompts.values()))

        with redacting(folder):
            self._read(folder, traces, finds)

    def _read(self, folder: Path, traces: Sequence[Path], finds: Path | None) -> None:
        found = finds or default_out(folder, "discover")
        found = found if finds and not found.is_dir() else found / FINDS_FILE
        for find in read_lines(found, Find) if finds or found.exists() else ():
            self._add_find(current_redactor().record(find), "the find")
        for path in traces:
            self._collect(iter_traces(path, case_ids=self._prompts), path.name)
        if (last_run := RunFolder(default_out(folder))).verdict.exists():
            self._collect(last_run.read_traces(), "last run")
        self._collect(read_frozen(folder / FROZEN_FILE), "baseline")

    def samples(self, draft: EditedCase) -> list[Sample]:
        """The traces of the draft's prompt, the newest first."""
        return self._samples.get(prompt_key(draft.prompt), [])

    def add_drawn(self, prompt: str, saved: SavedTrace) -> Sample:
        sample = Sample(f"the agent at {datetime.now():%H:%M:%S}", *saved)
        self._add_sample(prompt, sample)
        return sample

    def suggestions(self, draft: EditedCase, trace: Trace, *, is_good: bool) -> list[Suggestion]:
        """Checks that the draft does not have yet. An expected trajectory that it has is left alone."""
        if is_good:
            found = checks_it_passes(draft.prompt, trace)
        else:
            traces = [sample.trace for sample in self.samples(draft) if sample.trace is not trace]
            good = [each for each in traces if isinstance(each, FrozenTrace) and each.passed]
            found = checks_it_fails(draft.prompt, trace, good, sorted(self.tools))
        return [each for each in found if draft.case is None or _is_news(each, draft.case)]

    def case_from(self, find: Find, *, is_good: bool) -> EditedCase:
        """A weighted case that the find's trace passes, or with its likeliest check, one that it fails."""
        prompt = find.trace.prompt or ""
        if is_good:
            found = checks_it_passes(prompt, find.trace)
        else:
            found = checks_it_fails(prompt, find.trace, (), sorted(self.tools), " ".join(find.reasons))[:1]
        if not (prompt and found):
            raise InputError("This trace has no prompt or no answer, so no such case can be made from it.")
        draft = self.book.add({"input": prompt, "tags": [GOLDEN_TAG], "weight": find.weight})
        draft.add_checks(each.keys for each in found)
        return draft

    def have_cases(self) -> list[bool]:
        """For each find, whether a case has its prompt."""
        prompts = {prompt_key(draft.prompt) for draft in self.book.drafts if not draft.is_deleted}
        return [prompt_key(find.trace.prompt or "") in prompts for find in self.finds]

    def _collect(self, traces: Iterable[Trace], source: str) -> None:
        redactor = current_redactor()
        taken: dict[str, int] = defaultdict(int)
        for trace in traces:
            self.tools.update(redactor.text(call.name) for call in trace.tool_calls or [] if call.name)
            prompt = prompt_key(self._prompts.get(trace.case_id) or trace.prompt or "")
            if prompt in self._known and taken[prompt] < MOST_TRACES_A_SOURCE:
                self._samples[prompt].append(Sample(f"{source}, draw {trace.draw}", redactor.record(trace)))
            elif prompt and not taken[prompt] and prompt not in self._samples:
                self._add_find(Find(trace=redactor.record(trace), reasons=["no case has this prompt"]), source)
            taken[prompt] += 1

    def _add_find(self, find: Find, source: str) -> None:
        if len(self.finds) == MOST_FINDS:
            self.finds_left_out += 1
            return
        self.finds.append(find)
        self._add_sample(find.trace.prompt or "", Sample(source, find.trace))

    def _add_sample(self, prompt: str, sample: Sample) -> None:
        self.tools.update(call.name for call in sample.trace.tool_calls or [] if call.name)
        self._samples[prompt_key(prompt)] = [sample, *self._samples[prompt_key(prompt)]]


def _is_news(suggestion: Suggestion, case: Case) -> bool:
    if "expected_trajectory" in suggestion.keys:
        return case.expected_trajectory is None
    draft = EditedCase(case)
    draft.add_checks([suggestion.keys])
    return draft.case is not None and case_table(draft.case) != case_table(case)


def case_fields(case: Case) -> dict[str, str]:
    """What the case asks for, under the keys of its line in the case file."""
    written = case.table()
    asserts = {f"assert.{key}": value for key, value in written.pop("assert", {}).items()}
    return {key: _as_text(value) for key, value in (written | asserts).items() if key not in ("id", "input")}


def _as_text(value: object) -> str:
    if isinstance(value, list) and value:
        return "\n".join(map(_as_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
